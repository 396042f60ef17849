from typing import Annotated

from ckptconv.cli import options as o
from ckptconv.cli import terminal
from ckptconv.cli.terminal import plural, say
from ckptconv.commands.diff import diff
from ckptconv.commands.reports import Difference, DiffReport

_MOST_ROWS = 20


def command(
    a: Annotated[str, o.place("A", "A checkpoint, in any format.")],
    b: Annotated[str, o.place("B", "Another.")],
    atol: Annotated[float, o.flag("--atol", "Allow |a - b| up to this,", "X")] = 0.0,
    rtol: Annotated[float, o.flag("--rtol", "plus this times |b|.", "X")] = 0.0,
    model: o.Model = None,
    tag: o.Tag = None,
    trial: o.Trial = None,
    iteration: o.Iteration = None,
    best: o.Best = None,
    mode: o.Mode = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Compare two checkpoints. Exit 1 if they differ.

    \b
    Examples:
      ckptconv diff zero_run model.safetensors
      ckptconv diff rlhf_run actor_bf16 --model actor --rtol 0.004
    """
    with terminal.progress_bar("comparing", quiet) as progress:
        report = diff(a, b, atol=atol, rtol=rtol, model=model, tag=tag, trial=trial,
                      iteration=iteration, best=best, mode=mode, progress=progress)  # fmt: skip
    terminal.warn(*report.warnings)
    if as_json:
        terminal.say_json(report.as_dict())
    elif not quiet:
        _show(report)
    return int(not report.equal)


def _show(report: DiffReport) -> None:
    tensors, found = plural(report.compared, "tensor"), report.differences
    if report.equal:
        largest = f", within {report.max_abs:.3g} absolute and {report.max_rel:.3g} relative"
        say(("Equal", "green"), f": {tensors}{largest if report.max_abs else ''}")
        return
    say(
        ("Different", "red"),
        f": {plural(len(found), 'tensor')}, worst first ({report.compared:,} compared)",
    )
    rows = [
        (one.name, _what(one), *(f"{gap:.3g}" if gap else "" for gap in (one.max_abs, one.max_rel)))
        for one in found[:_MOST_ROWS]
    ]
    terminal.table(["tensor", "difference", "max abs", "max rel"], rows, ["max abs", "max rel"])
    if len(found) > _MOST_ROWS:
        say(f"and {len(found) - _MOST_ROWS:,} more, which --json lists")


def _what(one: Difference) -> str:
    if one.kind == "values":
        return plural(one.elements or 0, "value")
    return f"{one.a} against {one.b}" if one.a and one.b else f"only in {'A' if one.a else 'B'}"
