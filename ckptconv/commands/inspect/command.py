"""`ckptconv inspect`."""

from __future__ import annotations

from dataclasses import replace

from ckptconv.commands.inspect.describe import InspectReport, describe
from ckptconv.commands.inspect.divergence import find_divergence
from ckptconv.commands.inspect.exports import list_exports
from ckptconv.commands.inspect.inventory import take_inventory
from ckptconv.commands.inspect.run_listing import list_run, suggest_run_commands
from ckptconv.commands.inspect.weight_check import CheckResult, check_weights
from ckptconv.engine.progress import Progress
from ckptconv.errors import IncompleteError, UnreachableError, UnsupportedError, UsageError
from ckptconv.pipeline.command_line import suggests_commands
from ckptconv.pipeline.opening import locate_input, open_located
from ckptconv.runs.select import SelectOptions, find_question
from ckptconv.storage.locate import PathLike
from ckptconv.storage.session import ReadSession
from ckptconv.warning_kinds import Warn, make_no_effect_warning

NO_CHECKPOINT_SELECTED = "no checkpoint of the run is picked"


@suggests_commands
def inspect(
    src: PathLike,
    *,
    model: str | None = None,
    check: bool = False,
    statistics: bool = True,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
    progress: Progress | None = None,
) -> InspectReport:
    """Describe a checkpoint or a run from its metadata, and optionally check its weights.

    Args:
        src: A run, a checkpoint or a file in one: a path, `s3://...` or `hf://org/name`.
        model: Describe only this model of several, such as "actor" or a policy's id.
        check: Also read every weight, verify checksums, and look for NaN, infinity, placeholders
            and tensors that don't match the config. Findings go to the report's `check`, and are
            not raised. In a run, it also finds the checkpoint at which NaN first appears.
        statistics: With `check`, also report each tensor's range, mean and standard deviation.
            Without them the check is faster, and still counts NaN and infinity.
        tag: Select the checkpoint that has this name, or this path within the source.
        trial: Select this trial of a run that has several.
        iteration: Select the checkpoint of this iteration or step.
        best: Select the best checkpoint by this metric.
        mode: "max" or "min": which end of `best` is better, if the run doesn't record that.
        progress: With `check`, called with the bytes read and the total bytes.

    Returns:
        An `InspectReport`. For a run with no selection and no obvious default checkpoint, it lists
        the run's checkpoints, and its `models` is empty.

    Raises:
        UsageError: An argument is invalid, `src` doesn't exist, or the selection is ambiguous.
        UnsupportedError: `src` is not a checkpoint, is not supported, or exceeds a limit.
        DamagedError: The metadata is corrupt.
        IncompleteError: Files are missing or unreachable, or changed while being read.
    """
    selection = SelectOptions(tag, trial, iteration, best, mode)
    with ReadSession() as session:
        located = locate_input(src, session, model)
        given, run = located.given, located.run
        exports = list_exports(located.location)
        run_info = list_run(run, selection) if run else None
        question = find_question(run, selection) if run and not check else None
        if run and run_info and question:
            unused = [make_no_effect_warning("--model", NO_CHECKPOINT_SELECTED)] if model else []
            commands = suggest_run_commands(given, run, run_info, question)
            warnings = [*run.warnings, *session.warnings, *unused]
            report = InspectReport(given, run.kind, run=run_info, next=commands, warnings=warnings)
            return replace(report, inventory=take_inventory(located.location, run, None, ()))

    needs_checkpoint = check or bool(selection.flags)
    try:
        with session:
            source = open_located(located, selection)
            models = source.load(model)
    except IncompleteError as error:
        if not run or not run_info or needs_checkpoint or isinstance(error, UnreachableError):
            raise
        # The run is worth listing even though its default checkpoint is unfinished.
        warnings = [*run.warnings, *session.warnings, Warn.WOULD_BE_REFUSED(problem=error)]
        return InspectReport(given, run.kind, run=run_info, warnings=warnings)
    except (UsageError, UnsupportedError):
        if exports is None or needs_checkpoint or model:
            raise
        # Each export holds several models, or there is none yet.
        return InspectReport(given, "folder", exports=exports)

    with session:
        checked = None
        if check:
            checked = check_weights(models.values(), session, progress, counts_only=not statistics)
        report = describe(source, models, selection, checked.statistics if checked else {})
        inventory = take_inventory(located.location, run, source, report.left_out)
        if checked and (divergence := find_divergence(source, models, checked.statistics)):
            checked = replace(checked, check=replace(checked.check, divergence=divergence))
    report = replace(report, run=run_info, inventory=inventory, exports=exports)
    return _add_check_result(report, checked) if checked else report


def _add_check_result(report: InspectReport, result: CheckResult) -> InspectReport:
    """Add the check's result to the report. A problem is not repeated as a warning."""
    warnings = report.warnings + result.warnings
    others = [warning for warning in warnings if warning not in result.check.problems]
    commands = [] if result.check.problems else report.next
    return replace(report, check=result.check, warnings=others, next=commands)
