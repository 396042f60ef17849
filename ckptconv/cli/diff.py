"""`ckptconv diff`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from ckptconv.cli.display import terminal
from ckptconv.cli.display.text import Row, Styled, Table, pluralize
from ckptconv.cli.flags import (
    FLAGS,
    UPLOAD_KEYS,
    Flag,
    FlagValues,
    argument,
    list_keywords,
    pick_keywords,
    switch,
    takes_flags,
)
from ckptconv.commands.diff.command import DiffReport, diff
from ckptconv.commands.diff.results import Difference
from ckptconv.errors import format_names

_MAX_ROWS = 20
_TENSOR_COLUMNS = ("rel norm", "cosine", "max abs")
_ACTION_COLUMNS = ("max abs", "max rel")
_KIND_TEXTS = {"only_in_a": "only in A", "only_in_b": "only in B", "empty": "empty in both"}
_COMPARING = "Comparing"
_A = Annotated[str, argument("A", "a checkpoint or a run")]
_B = Annotated[str, argument("B", "what was made from it, or another checkpoint")]
# These say only how `convert` writes, and are accepted so that one list of flags serves both.
_WRITING_KEYS = ("max_shard_size", "force", "sync", "ray", *UPLOAD_KEYS)


@takes_flags(
    *list_keywords(diff),
    "strict",
    atol=Flag("X", _COMPARING, "allow |a - b| up to this,", float, default=0.0),
    rtol=Flag("X", _COMPARING, "plus this times |b|", float, default=0.0),
    tensors_only=switch(_COMPARING, "ignore configs, tokenizers and the like"),
    actions=switch(_COMPARING, "compare what two policies do, and not their tensors"),
    seed=Flag("N", _COMPARING, "of the steps for --actions (0)", int),
    trust=replace(FLAGS["trust"], help="RUN the checkpoint's code, or with --actions a policy.pt2"),
    **{key: replace(FLAGS[key], is_hidden=True) for key in _WRITING_KEYS},
)
def run(a: _A, b: _B, flags: FlagValues) -> int:
    """Compare two checkpoints, in any two formats. Exit 1 if they differ.

    Given the flags of `convert`, it proves that B is what A converts to.

    \b
    Examples:
      ckptconv diff zero_run model.safetensors
      ckptconv diff zero_run model.gguf --base org/name --dtype q8_0
      ckptconv diff --actions checkpoint_000010 released_policy
    """
    with terminal.progress_bar("comparing", hidden=flags["quiet"] or flags["actions"]) as progress:
        report = diff(a, b, **pick_keywords(diff, flags), progress=progress)
    terminal.warn(*report.warnings)
    if flags["json"]:
        terminal.say_json(report.as_dict())
    elif flags["actions"] and not flags["quiet"]:
        _show_actions(report)
    elif not flags["quiet"]:
        _show(report)
    return 0 if report.equal and not (flags["strict"] and report.warnings) else 1


def _show_actions(report: DiffReport) -> None:
    steps = pluralize(report.compared, "step")
    if report.equal:
        within = f", within {report.max_abs:.3g}" if report.max_abs else ""
        terminal.say(Styled("Equal", "green"), f": the same actions in {steps}{within}")
        return
    terminal.say(Styled("Different", "red"), f": {steps} compared")
    rows = list(map(_make_action_row, report.differences))
    _show_table("part", ["difference", *_ACTION_COLUMNS], rows, _ACTION_COLUMNS)


def _show(report: DiffReport) -> None:
    if report.equal:
        _show_equal(report)
    else:
        _show_different(report)
    if report.not_compared:
        parts = format_names(report.not_compared)
        terminal.say(f"Not compared: {parts}, which only one side has. --base supplies the base's.")


def _show_equal(report: DiffReport) -> None:
    verdict = f": {pluralize(report.compared, 'tensor')}"
    if report.max_abs:
        verdict += f", within {report.max_abs:.3g} absolute"
    if report.max_abs and math.isfinite(report.max_rel):  # infinite where B's value is zero
        verdict += f" and {report.max_rel:.3g} relative"
    terminal.say(Styled("Equal", "green"), verdict)


def _show_different(report: DiffReport) -> None:
    settings = [one for one in report.differences if one.kind == "setting"]
    tensors = [one for one in report.differences if one.kind != "setting"]
    counts = {"setting": len(settings), "tensor": len(tensors)}
    found = " and ".join(pluralize(count, unit) for unit, count in counts.items() if count)
    compared = pluralize(report.compared, "tensor")
    terminal.say(Styled("Different", "red"), f": {found} ({compared} compared)")
    if settings:
        rows = [Row(one.name, [one.a or "absent", one.b or "absent"]) for one in settings]
        _show_table("setting", ["A", "B"], rows, numeric=())
    if tensors:
        rows = [_make_tensor_row(difference) for difference in tensors]
        _show_table("tensor", ["difference", *_TENSOR_COLUMNS], rows, _TENSOR_COLUMNS)


def _show_table(title: str, columns: list[str], rows: list[Row], numeric: Sequence[str]) -> None:
    terminal.say_table(Table(title, columns, rows[:_MAX_ROWS], numeric=numeric))
    if len(rows) > _MAX_ROWS:
        terminal.say(f"and {len(rows) - _MAX_ROWS:,} more, which --json lists")


def _make_tensor_row(difference: Difference) -> Row:
    cosine = "" if difference.cosine is None else f"{difference.cosine:.6f}"
    norm, largest = map(_format_error, (difference.relative_norm, difference.max_abs))
    return Row(difference.name, [_describe_difference(difference, "value"), norm, cosine, largest])


def _make_action_row(difference: Difference) -> Row:
    errors = map(_format_error, (difference.max_abs, difference.max_rel))
    return Row(difference.name, [_describe_difference(difference, "step"), *errors])


def _format_error(error: float | None) -> str:
    return f"{error:.3g}" if error else ""


def _describe_difference(difference: Difference, unit: str) -> str:
    if difference.kind == "values":
        return pluralize(difference.elements or 0, unit)
    return _KIND_TEXTS.get(difference.kind, f"{difference.a} against {difference.b}")
