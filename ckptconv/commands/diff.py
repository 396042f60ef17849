"""`ckptconv diff`."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptconv.commands.reports import Report
from ckptconv.engine.compare import Tolerance
from ckptconv.engine.progress import Progress
from ckptconv.pipeline.accounting import Omission
from ckptconv.pipeline.compare import Difference, compare, open_sides
from ckptconv.runs.choose import Choice
from ckptconv.storage.locate import PathLike, as_shown
from ckptconv.storage.session import ReadSession


@dataclass(frozen=True)
class DiffReport(Report):
    """How two checkpoints differ. The largest gaps are those among the `compared` tensors."""

    a: str
    b: str
    equal: bool
    compared: int
    max_abs: float
    max_rel: float
    differences: list[Difference]  # worst first
    warnings: list[str]
    left_out: list[Omission] = field(default_factory=list)


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    model: str | None = None,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare two checkpoints in any formats. Values are close if |a - b| <= atol + rtol * |b|.

    NaN equals NaN. Different dtypes are a difference only when both tolerances are zero.
    `model` picks a model of each side that has several. The arguments from `tag` to `mode` pick a
    checkpoint of each side that is a run.
    """
    tolerance = Tolerance(absolute=atol, relative=rtol)
    choice = Choice(tag, trial, iteration, best, mode)
    with ReadSession() as session:
        side_a, side_b = open_sides(a, b, model, choice, session)
        comparison = compare(side_a.tensors, side_b.tensors, tolerance, session, progress)
    return DiffReport(
        a=as_shown(a),
        b=as_shown(b),
        equal=not comparison.differences,
        compared=comparison.compared,
        max_abs=comparison.gap.max_abs,
        max_rel=comparison.gap.max_rel,
        differences=comparison.differences,
        warnings=list(dict.fromkeys(side_a.warnings + side_b.warnings)),
        left_out=side_a.left_out + side_b.left_out,
    )
