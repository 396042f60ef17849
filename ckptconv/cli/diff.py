"""Compare two checkpoints, in any two formats. Exit 1 if they differ.

Examples:
  ckptconv diff zero_run model.safetensors
  ckptconv diff rlhf_run actor_bf16 --model actor --rtol 0.004
"""

from argparse import ArgumentParser
from typing import Any

from ckptconv.cli import options as o
from ckptconv.cli import terminal
from ckptconv.cli.terminal import plural, say
from ckptconv.commands.diff import Difference, DiffReport, diff

_MOST_ROWS = 20
_TOLERANCES = {
    "--atol": o.value("X", "allow |a - b| up to this,", type=float, default=0.0),
    "--rtol": o.value("X", "plus this times |b|", type=float, default=0.0),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", **o.value("A", "a checkpoint or a run"))
    parser.add_argument("b", **o.value("B", "another"))
    o.add(parser, "comparing", _TOLERANCES | o.PRINTING)
    o.add(parser, "choosing", o.MODEL | o.CHOOSING)


def run(as_json: bool, quiet: bool, **options: Any) -> int:
    with terminal.progress_bar("comparing", quiet) as progress:
        report = diff(**options, progress=progress)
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
