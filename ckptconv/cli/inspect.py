"""`ckptconv inspect`."""

from ckptconv.cli.display import run_view, summary, tensor_tree, terminal
from ckptconv.cli.display.terminal import say
from ckptconv.cli.display.text import (
    Piece,
    Row,
    Styled,
    Table,
    format_count,
    format_size,
    pluralize,
)
from ckptconv.cli.flags import (
    FlagValues,
    SrcArgument,
    list_keywords,
    pick_keywords,
    switch,
    takes_flags,
)
from ckptconv.commands.inspect.command import NO_CHECKPOINT_SELECTED, inspect
from ckptconv.commands.inspect.describe import InspectReport, ModelInfo, PolicyInfo
from ckptconv.commands.inspect.exports import ExportInfo
from ckptconv.commands.inspect.language_model import LanguageModelInfo
from ckptconv.commands.inspect.weight_check import Check, Divergence
from ckptconv.errors import format_names
from ckptconv.warning_kinds import Warn, make_no_effect_warning

_MAX_PROBLEMS = 20
_MAX_ITEMS = 10
_LABEL_WIDTH = 14
_ROLE_TEXTS = {
    "copy": "a copy of {}",
    "leftover": "left by an earlier save",
    "other_training": "not known to be of this training",
}


@takes_flags(
    *list_keywords(inspect),
    "strict",
    tensors=switch("Showing", "list the tensors, folding repeated layers"),
    check=switch("Showing", "read every weight, and exit 1 if one is unsound"),
)
def run(src: SrcArgument, flags: FlagValues) -> int:
    """Say what a checkpoint or run is, and what to do with it.

    \b
    Examples:
      ckptconv inspect checkpoint_000010 --tensors
      ckptconv inspect tune_run --best episode_reward_mean --mode max
      ckptconv inspect model.safetensors --check
    """
    with terminal.progress_bar("checking", hidden=flags["quiet"] or not flags["check"]) as progress:
        shows_statistics = flags["json"] or flags["tensors"]
        keywords = pick_keywords(inspect, flags)
        report = inspect(src, **keywords, statistics=shows_statistics, progress=progress)
    if flags["tensors"] and not report.models:
        report.warnings.append(make_no_effect_warning("--tensors", NO_CHECKPOINT_SELECTED))
    if flags["json"]:
        terminal.say_json(report.as_dict())
    elif not flags["quiet"]:
        _show(report, flags["tensors"], flags["verbose"])
    problems = report.check.problems if report.check else []
    shown = problems[:_MAX_PROBLEMS]
    if flags["quiet"] and report.check and report.check.divergence:
        shown.append(f"NaN first appears in {_describe_divergence(report.check.divergence)}.")
    failures = [Warn.CHECK_FAILED(problem=problem) for problem in shown]
    terminal.warn(*report.warnings, *failures)
    return 1 if problems or (flags["strict"] and report.warnings) else 0


def _show_fact(label: str, *pieces: Piece) -> None:
    terminal.say_fact(label, _LABEL_WIDTH, *pieces)


def _show(report: InspectReport, lists_tensors: bool, verbose: bool) -> None:
    terminal.say_verbatim(Styled(report.source, "bold"))
    _show_fact("format", report.format, f", from {report.producer}" if report.producer else "")
    if report.run:
        say()
        run_view.show(report.run)
    if report.exports:
        say()
        terminal.say_table(_make_exports_table(report.exports))
    if report.selected:
        say()
        say(Styled("Selected ", "bold"), summary.format_selection(report.selected))
    for name, model in report.models.items():
        say()
        _show_model(name, model)
        if lists_tensors:
            say()
            terminal.say_table(tensor_tree.as_table(model.tensors))
    _show_other_weights(report)
    if lines := summary.format_left_out(report.left_out, len(report.models) > 1, verbose):
        say()
        say(Styled("Left out", "bold"))
        for text in lines:
            terminal.say_fact("", 0, text)
    if report.check:
        say()
        _show_check(report.check)
    if report.next:
        say()
        say(Styled("Next", "bold"))
        for command in report.next:
            terminal.say_verbatim("  ", Styled(command, "cyan"))


def _show_other_weights(report: InspectReport) -> None:
    """Show the inventory, less the routine and what the run's listing has shown."""
    trials = report.run.trials if report.run else []
    listed = {info.checkpoint for trial in trials for info in trial.checkpoints}
    items = [item for item in report.inventory if item.role in _ROLE_TEXTS]
    items = [item for item in items if item.copy_of or item.path not in listed]
    if not items:
        return
    say()
    say(Styled("Other weights", "bold"), ", which --tag PATH chooses")
    for item in items[:_MAX_ITEMS]:
        original = "the model" if item.copy_of == "." else item.copy_of
        say(f"  {item.path}  ", Styled(_ROLE_TEXTS[item.role].format(original), "dim"))
    if len(items) > _MAX_ITEMS:
        say(Styled(f"  {len(items) - _MAX_ITEMS:,} more, which --json lists", "dim"))


def _make_exports_table(exports: list[ExportInfo]) -> Table:
    rows = []
    for export in exports:
        step = "" if export.step is None else f"{export.step:,}"
        score = "" if export.value is None else f"{export.value:.6g}"
        cells = [step, export.metric or "", score]
        rows.append(Row(export.folder, cells, remark="best" if export.is_best else ""))
    return Table("export", ["step", "metric", "score"], rows, ["step", "score"])


def _show_model(name: str, model: ModelInfo) -> None:
    say(Styled(name, "bold"), "" if model.step is None else f" at step {model.step:,}")
    tensors = pluralize(len(model.tensors), "tensor")
    _show_fact("parameters", f"{format_count(model.parameters)} in {tensors}")
    if model.dtypes:
        _show_fact("size", f"{format_size(model.bytes)} of {', '.join(model.dtypes)}")
    else:
        _show_fact("size", "nothing")
    if model.policy:
        _show_policy(model.policy)
    if model.language_model:
        _show_language_model(model.language_model)


def _show_known_fact(label: str, value: object) -> None:
    if value:
        _show_fact(label, str(value))


def _show_language_model(info: LanguageModelInfo) -> None:
    _show_known_fact("type", ", ".join(filter(None, [info.type, info.architecture])))
    _show_known_fact("quantization", info.quantization)
    _show_known_fact("LoRA rank", info.rank)
    _show_known_fact("base", info.base)


def _show_policy(policy: PolicyInfo) -> None:
    _show_known_fact("algorithm", policy.algorithm)
    _show_known_fact("observations", policy.observation_space)
    _show_known_fact("actions", policy.action_space)
    if policy.backends is not None:
        _show_fact("runs on", ", ".join(policy.backends) or "a network that you bring")
    elif policy.extractable:
        _show_fact("extractable", Styled("yes", "green"))
    else:
        _show_fact("extractable", Styled(f"no: {policy.reason}", "yellow"))


def _show_check(check: Check) -> None:
    if check.problems:
        say(Styled(f"Unsound: {pluralize(len(check.problems), 'problem')}", "red"))
    else:
        say(Styled("Sound: no NaN, infinity or placeholder", "green"))
    if first := check.divergence:
        _show_fact("first NaN", _describe_divergence(first))
        _show_fact("last finite", first.last_finite or "none on disk")
    _show_known_fact("checksums", summary.format_checksums(check.checksums))


def _describe_divergence(first: Divergence) -> str:
    step = "" if first.training_iteration is None else f" at step {first.training_iteration:,}"
    return f"{first.checkpoint}{step}, in {format_names(first.tensors)}"
