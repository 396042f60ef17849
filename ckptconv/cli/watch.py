import sys
import time
from contextlib import suppress
from typing import Annotated

from ckptconv.cli import options as o
from ckptconv.cli import summary, terminal
from ckptconv.commands.extract_policy import Extraction, plan_policies
from ckptconv.commands.output import Output, Writing
from ckptconv.commands.recipe import Recipe, format_for, parse_size, plan_models
from ckptconv.commands.source import Source
from ckptconv.commands.watch import Schedule, Watcher, WatchReport
from ckptconv.errors import UsageError
from ckptconv.runs.choose import Choice
from ckptconv.storage.destination import Rules
from ckptconv.transforms.cast import parse_dtype


def command(
    run: Annotated[str, o.place("RUN", "A run's folder, which may still be training.")],
    dst: Annotated[str, o.place("DST", "A folder that gets a sub-folder for each export.")],
    extract_policy: Annotated[
        bool, o.flag("--extract-policy", "Export as extract-policy does, not as convert.")
    ] = False,
    every: Annotated[
        int | None,
        o.flag("--every", "Only the first checkpoint at or after every N steps.", "N", min=1),
    ] = None,
    keep: Annotated[
        int | None,
        o.flag("--keep", "Keep the N newest exports, or with --best the N best.", "N", min=1),
    ] = None,
    once: Annotated[bool, o.flag("--once", "Export what is ready, and exit.")] = False,
    interval: Annotated[
        float, o.flag("--interval", "Seconds between looks (10).", "SECONDS", min=0.01)
    ] = 10.0,
    trial: o.Trial = None,
    best: o.Best = None,
    mode: o.Mode = None,
    model: o.Model = None,
    to: o.To = None,
    dtype: o.Dtype = None,
    base: o.Base = None,
    merge_lora: o.MergeLora = False,
    lora_alpha: o.LoraAlpha = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    unwrap: o.Unwrap = False,
    max_shard_size: o.MaxShardSize = "5GB",
    policy: o.Policy = None,
    with_value: o.WithValue = False,
    onnx: o.Onnx = False,
    settings: o.Settings = None,
    weights_only: o.WeightsOnly = False,
    trust: o.Trust = False,
    python: o.Python = None,
    push: o.Push = None,
    revision: o.Revision = None,
    public: o.Public = False,
    no_sync: o.NoSync = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Export each new checkpoint of a run while it trains.

    It waits for a save to finish, never writes in RUN, and carries on where it stopped.

    \b
    Examples:
      ckptconv watch rlhf_run models --every 100 --base org/name
      ckptconv watch tune_run best --extract-policy --keep 3 \\
          --best episode_reward_mean --mode max
    """
    extraction = Extraction(onnx, o.pairs("--set", settings), weights_only, trust, python)
    extracts = extract_policy or policy is not None or extraction != Extraction()
    if extracts and (to or include or exclude or rename or unwrap):
        raise UsageError("--to, --include, --exclude, --rename and --unwrap are not for policies.")
    recipe = Recipe(
        format_for("", to)[0], dtype=parse_dtype(dtype) if dtype else None, base=base,
        merge_lora=merge_lora, lora_alpha=lora_alpha, with_value=with_value,
        include=include or (), exclude=exclude or (), rename=o.pairs("--rename", rename),
        unwrap=unwrap, max_shard_size=parse_size(max_shard_size),
    )  # fmt: skip

    def plan(source: Source) -> Output:
        if not extracts:
            return plan_models(source, model, recipe)
        words = ["ckptconv", "watch", run, dst, "--extract-policy"]
        return plan_policies(source, policy or model, extraction, recipe, words)

    def tell(event: str, text: str) -> None:
        if event == "warning":
            terminal.warn(text)
        elif not quiet and not as_json:
            terminal.say((time.strftime("%H:%M:%S "), "dim"), (event, "green"), " ", text)
            sys.stdout.flush()

    if trust:
        terminal.warn(summary.TRUST_WARNING)
    report = WatchReport(run, dst)
    schedule = Schedule(Choice(trial=trial, best=best, mode=mode), every, keep, interval, once)
    target = o.hub_target(push, revision, public, dst)
    if not once:
        tell("watching", f"{run}; Ctrl-C stops")
    with suppress(terminal.Stopped):
        Watcher(report, schedule, plan, Writing(Rules(sync=not no_sync)), target, tell).run()
    if as_json:
        terminal.say_json(report.as_dict())
    elif not quiet:
        waiting = f", {len(report.waiting):,} not complete yet" if report.waiting else ""
        terminal.say(f"{len(report.exported):,} exported, {len(report.pruned):,} pruned{waiting}")
    return max(report.failed.values(), default=0) if once else 0
