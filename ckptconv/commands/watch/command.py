"""`ckptconv watch`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ckptconv.commands.watch.journal import Journal
from ckptconv.commands.watch.watcher import WatchOptions, run_watch
from ckptconv.errors import UsageError
from ckptconv.pipeline.convert import plan_models
from ckptconv.pipeline.opening import Input
from ckptconv.pipeline.options import ConvertOptions, NameOptions
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.policies.extract import plan_policies
from ckptconv.pipeline.policies.options import PolicyOptions
from ckptconv.writers.formats import HF


def make_planner(
    model: str | None, options: ConvertOptions, policy_options: PolicyOptions | None
) -> Callable[[Input], Output]:
    """Return what plans each export, as `convert` or else `extract_policy` would."""
    if policy_options is None:
        return lambda source: plan_models(source, model, options)
    if options.naming != NameOptions() or options.layout.format is not HF:
        raise UsageError("--to, --include, --exclude, --rename and --unwrap are not for policies.")
    return lambda source: plan_policies(source, model, policy_options, options)


def watch(options: WatchOptions, journal: Journal) -> None:
    """Export each new checkpoint until Ctrl-C or, with --once, only those that are ready."""
    if not options.schedule.once:
        journal.on_event("watching", f"{journal.report.source}; Ctrl-C stops")
    with suppress(KeyboardInterrupt):
        run_watch(options, journal)
