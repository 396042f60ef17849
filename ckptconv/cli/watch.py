"""`ckptconv watch`."""

import sys
import time
from typing import Annotated

import typer

from ckptconv.cli.display import terminal
from ckptconv.cli.display.text import Styled
from ckptconv.cli.flags import (
    CHANGING,
    EXTRACTING,
    FLAGS,
    UPLOAD_KEYS,
    Flag,
    FlagValues,
    argument,
    list_keywords,
    merge_model_into_policy,
    switch,
    takes_flags,
)
from ckptconv.commands.convert import convert
from ckptconv.commands.extract_policy import extract_policy
from ckptconv.commands.watch.command import make_planner, watch
from ckptconv.commands.watch.flags import serialize_flags
from ckptconv.commands.watch.journal import Journal, WatchReport
from ckptconv.commands.watch.schedule import Schedule
from ckptconv.commands.watch.watcher import WatchOptions
from ckptconv.errors import require_no_warnings
from ckptconv.pipeline.command_line import name_flag
from ckptconv.pipeline.options import ConvertOptions, build_dataclass, parse_convert_options
from ckptconv.pipeline.policies.options import parse_policy_options
from ckptconv.pipeline.publishing.publish import parse_write_options
from ckptconv.pipeline.publishing.push import parse_repository
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.locate import redact_path
from ckptconv.warning_kinds import Warn

_WATCHING = "Watching"
_Run = Annotated[str, argument("RUN", "a run's folder, which may still be training")]
_Dst = Annotated[str, argument("DST", "a folder that gets a sub-folder for each export")]
_EXPORT_KEYS = {*list_keywords(convert), *list_keywords(extract_policy)} - {"ray", "average"}


@takes_flags(
    *_EXPORT_KEYS,
    *UPLOAD_KEYS,
    extract_policy=switch(_WATCHING, "export as extract-policy does, not as convert"),
    every=Flag("N", _WATCHING, "only the first checkpoint at or after every N steps", int, min=1),
    keep=Flag("N", _WATCHING, "keep the N newest exports, or with --best the N best", int, min=1),
    once=switch(_WATCHING, "export what is ready, and exit"),
    interval=Flag("SECONDS", _WATCHING, "between polls (10)", float, Schedule.interval),
)
def run(context: typer.Context, src: _Run, dst: _Dst, flags: FlagValues) -> int:
    """Export each new checkpoint of a run while it trains. This waits for a save to
    finish, never writes in RUN, and carries on where it stopped.

    \b
    Examples:
      ckptconv watch rlhf_run models --every 100 --base org/name
      ckptconv watch tune_run best --extract-policy --keep 3 \\
          --best episode_reward_mean --mode max
    """
    once = flags["once"] or flags["dry_run"]
    choice = build_dataclass(SelectOptions, flags)
    schedule = build_dataclass(Schedule, flags, choice=choice, once=once)
    policy_options, facts = parse_policy_options(flags)
    has_policy_flags = flags["policy"] is not None or not policy_options.is_default
    extracts = flags["extract_policy"] or has_policy_flags
    options = parse_convert_options("", flags | {"settings": facts})

    if flags["trust"]:
        terminal.warn(Warn.RUNS_CODE())
    flag_warnings = merge_model_into_policy(flags)
    if flags["strict"]:
        require_no_warnings(flag_warnings)
    terminal.warn(*flag_warnings)

    watch_options = WatchOptions(
        src,
        dst,
        schedule,
        plan=make_planner(flags["model"], options, policy_options if extracts else None),
        flags=_record_flags(flags, options, extracts),
        command_line=context.obj,
        write_options=parse_write_options(flags),
        repository=parse_repository(dst, flags),
    )
    report = WatchReport(redact_path(src), dst)
    on_event = (lambda verb, text: None) if flags["quiet"] or flags["json"] else _show_event
    watch(watch_options, Journal(report, on_event, terminal.warn))
    if flags["json"]:
        terminal.say_json(report.as_dict())
    elif not flags["quiet"] and not flags["dry_run"]:
        _show_totals(report, schedule.every)
    return _exit_code(report, schedule, flags["strict"])


def _record_flags(flags: FlagValues, options: ConvertOptions, extracts: bool) -> dict[str, str]:
    """Return the flags that determine an export's content, as watch.json records them."""
    keys = [key for key, flag in FLAGS.items() if flag.heading in (CHANGING, EXTRACTING)]
    given = {name_flag(key): flags[key] for key in ["model", "best", "mode", *keys]}
    # Each of these can be written in several ways, so their parsed values are recorded.
    parsed = {
        "--extract-policy": extracts,
        "--to": options.layout.format.name,
        "--dtype": options.dtype and options.dtype.name,
        "--max-shard-size": options.layout.max_shard_size,
    }
    return serialize_flags(given | parsed)


def _exit_code(report: WatchReport, schedule: Schedule, strict: bool) -> int:
    if schedule.once and report.failed:
        return max(report.failed.values())
    return 1 if strict and report.warnings else 0


def _show_event(verb: str, text: str) -> None:
    terminal.say(Styled(time.strftime("%H:%M:%S "), "dim"), Styled(verb, "green"), " ", text)
    sys.stdout.flush()  # a log file should show it now, and not when a buffer fills


def _show_totals(report: WatchReport, every: int | None) -> None:
    totals = f"{len(report.exported):,} exported, {len(report.pruned):,} pruned"
    if report.waiting:
        totals += f", {len(report.waiting):,} not complete yet"
    if every and not (report.exported or report.failed or report.waiting):
        totals += f". With --every, no new checkpoint has reached the next multiple of {every:,}."
    terminal.say(totals)
