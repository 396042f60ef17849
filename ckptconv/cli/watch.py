"""Export each new checkpoint of a run while it trains. This waits for a save to
finish, never writes in RUN, and carries on where it stopped.

Examples:
  ckptconv watch rlhf_run models --every 100 --base org/name
  ckptconv watch tune_run best --extract-policy --keep 3 \\
      --best episode_reward_mean --mode max
"""

import sys
import time
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from ckptconv.cli import options as o
from ckptconv.cli import summary, terminal
from ckptconv.cli.push import checked_target
from ckptconv.commands.extract_policy import Extraction, plan_policies
from ckptconv.commands.output import Output, Writing
from ckptconv.commands.recipe import Recipe, plan_models
from ckptconv.commands.source import Source
from ckptconv.commands.watch import Schedule, Watcher, WatchReport
from ckptconv.errors import UsageError
from ckptconv.runs.choose import Choice
from ckptconv.storage.destination import Rules

_WATCHING = {
    "--extract-policy": o.switch("export as extract-policy does, not as convert"),
    "--every": o.value("N", "only the first checkpoint at or after every N steps", type=o.positive),
    "--keep": o.value("N", "keep the N newest exports, or with --best the N best", type=o.positive),
    "--once": o.switch("export what is ready, and exit"),
    "--interval": o.value("SECONDS", "between looks (10)", type=float, default=10.0),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("src", **o.value("RUN", "a run's folder, which may still be training"))
    parser.add_argument("dst", **o.value("DST", "a folder that gets a sub-folder for each export"))
    o.add(parser, "watching", _WATCHING | o.CHOOSING)
    o.add(parser, "as for convert", o.MODEL | o.TENSORS | o.LANGUAGE | o.WITH_VALUE)
    o.add(parser, "as for extract-policy", o.POLICY | o.EXTRACTING)
    o.add(parser, "writing", o.WRITING | o.PUSHING | o.PRINTING)


def run(src: str, dst: str, as_json: bool, quiet: bool, **options: Any) -> int:
    def take(*names: str) -> list[Any]:
        return [options.pop(name) for name in names]

    choice = Choice(*take("tag", "trial", "iteration", "best", "mode"))
    writing = Writing(Rules(*take("force", "sync")), *take("dry_run"))
    options["once"] |= writing.dry_run
    schedule = Schedule(choice, *take("every", "keep", "interval", "once"))
    extraction = Extraction(*take("onnx", "settings", "weights_only", "trust", "python"))
    extracts, policy, model = take("extract_policy", "policy", "model")
    extracts = extracts or policy is not None or extraction != Extraction()
    repo, revision, public = take("push", "revision", "public")
    target = checked_target(repo, revision, public, dst) if repo or revision or public else None
    if extracts and any(options[name] for name in ("to", "include", "exclude", "rename", "unwrap")):
        raise UsageError("--to, --include, --exclude, --rename and --unwrap are not for policies.")
    recipe = Recipe.parse("", **options)

    def plan(source: Source) -> Output:
        if not extracts:
            return plan_models(source, model, recipe)
        words = ["ckptconv", "watch", src, dst, "--extract-policy"]
        return plan_policies(source, policy or model, extraction, recipe, words)

    def tell(event: str, text: str) -> None:
        if event == "warning":
            terminal.warn(text)
        elif not quiet and not as_json:
            terminal.say((time.strftime("%H:%M:%S "), "dim"), (event, "green"), " ", text)
            sys.stdout.flush()

    if extraction.trust:
        terminal.warn(summary.TRUST_WARNING)
    if not schedule.once:
        tell("watching", f"{src}; Ctrl-C stops")
    report = WatchReport(src, dst)
    with suppress(terminal.Stopped):
        Watcher(report, schedule, plan, writing, None if writing.dry_run else target, tell).run()
    if as_json:
        terminal.say_json(report.as_dict())
    elif not quiet and not writing.dry_run:
        waiting = f", {len(report.waiting):,} not complete yet" if report.waiting else ""
        terminal.say(f"{len(report.exported):,} exported, {len(report.pruned):,} pruned{waiting}")
    return max(report.failed.values(), default=0) if schedule.once else 0
