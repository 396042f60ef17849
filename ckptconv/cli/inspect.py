from typing import Annotated

from ckptconv.cli import options as o
from ckptconv.cli import run_view, summary, tensor_tree, terminal
from ckptconv.cli.terminal import count, plural, say, size
from ckptconv.commands.inspect import inspect
from ckptconv.commands.reports import InspectReport, ModelInfo

_MOST_PROBLEMS = 20


def command(
    src: o.Src,
    tensors: Annotated[
        bool, o.flag("--tensors", "List the tensors, folding repeated layers.")
    ] = False,
    check: Annotated[
        bool, o.flag("--check", "Read every weight, and exit 1 if one is unsound.")
    ] = False,
    model: o.Model = None,
    tag: o.Tag = None,
    trial: o.Trial = None,
    iteration: o.Iteration = None,
    best: o.Best = None,
    mode: o.Mode = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Say what a checkpoint or run is, and what to do with it.

    \b
    Examples:
      ckptconv inspect checkpoint_000010 --tensors
      ckptconv inspect tune_run --best episode_reward_mean --mode max
      ckptconv inspect model.safetensors --check
    """
    with terminal.progress_bar("checking", quiet or not check) as progress:
        report = inspect(src, model=model, check=check, tag=tag, trial=trial,
                         iteration=iteration, best=best, mode=mode, progress=progress)  # fmt: skip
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
