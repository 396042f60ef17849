"""Say what a checkpoint or run is, and what to do with it.

Examples:
  ckptconv inspect checkpoint_000010 --tensors
  ckptconv inspect tune_run --best episode_reward_mean --mode max
  ckptconv inspect model.safetensors --check
"""

from argparse import ArgumentParser
from typing import Any

from ckptconv.cli import options as o
from ckptconv.cli import run_view, summary, tensor_tree, terminal
from ckptconv.cli.terminal import count, plural, say, size
from ckptconv.commands.inspect import inspect
from ckptconv.commands.inspect_report import InspectReport, ModelInfo

_MOST_PROBLEMS = 20
_SHOWING = {
    "--tensors": o.switch("list the tensors, folding repeated layers"),
    "--check": o.switch("read every weight, and exit 1 if one is unsound"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("src", **o.SRC)
    o.add(parser, "showing", _SHOWING | o.PRINTING)
    o.add(parser, "choosing", o.MODEL | o.CHOOSING)


def run(tensors: bool, as_json: bool, quiet: bool, **options: Any) -> int:
    with terminal.progress_bar("checking", quiet or not options["check"]) as progress:
        report = inspect(**options, progress=progress)
    if as_json:
        terminal.say_json(report.as_dict())
    elif not quiet:
        _show(report, tensors)
    problems = report.check.problems if report.check else []
    terminal.warn(*report.warnings, *problems[:_MOST_PROBLEMS])
    return int(bool(problems))


def _fact(label: str, *pieces: terminal.Piece) -> None:
    say((f"  {label:<14}", "dim"), *pieces)


def _show(report: InspectReport, tensors: bool) -> None:
    say((report.source, "bold"))
    _fact("format", report.format, f", from {report.producer}" if report.producer else "")
    if report.run:
        say()
        run_view.show(report.run)
    if report.selected:
        say()
        say(("Selected ", "bold"), summary.selection(report.selected))
    for name, model in report.models.items():
        say()
        _show_model(name, model)
        if tensors:
            say()
            tensor_tree.show(model.tensors)
    if report.check:
        say()
        problems = report.check.problems
        verdict = (
            (f"Unsound: {plural(len(problems), 'problem')}", "red")
            if problems
            else ("Sound: no NaN, infinity or placeholder", "green")
        )
        say(verdict)
        if text := summary.checked(report.check.checksums):
            _fact("checksums", text)
    if report.next:
        say()
        say(("Next", "bold"))
        for line in report.next:
            say("  ", (line, "cyan"))


def _show_model(name: str, model: ModelInfo) -> None:
    say((name, "bold"), f" at step {model.step:,}" if model.step is not None else "")
    _fact("parameters", f"{count(model.parameters)} in {plural(len(model.tensors), 'tensor')}")
    _fact(
        "size", f"{size(model.bytes)} of {', '.join(model.dtypes)}" if model.dtypes else "nothing"
    )
    if policy := model.policy:
        facts = {
            "algorithm": policy.algorithm,
            "observations": policy.observation_space,
            "actions": policy.action_space,
        }
        for label, text in facts.items():
            if text:
                _fact(label, text)
        _fact(
            "extractable",
            ("yes", "green") if policy.extractable else (f"no: {policy.reason}", "yellow"),
        )
