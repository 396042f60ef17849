"""A run's trials and checkpoints, in 80 columns."""

from __future__ import annotations

import math

from ckptconv.cli import terminal
from ckptconv.cli.terminal import say, size
from ckptconv.commands.inspect_report import Best, RunInfo, TrialInfo

_WIDTH = 24
_MOST_CHECKPOINTS = 10


def show(run: RunInfo) -> None:
    values = [value for trial in run.trials for _, value in trial.curve if math.isfinite(value)]
    if run.metric:
        say(
            ("Metric ", "bold"),
            run.metric,
            f", from {min(values):.4g} to {max(values):.4g}" if values else "",
        )
    for trial in run.trials:
        curve = (
            sparkline([value for _, value in trial.curve], min(values), max(values))
            if values
            else ""
        )
        if trial.trial or curve:
            status = (
                (f"  {trial.status}", "red" if trial.status == "ERROR" else "dim")
                if trial.status
                else ""
            )
            say((f"{trial.trial}  " if trial.trial else "", "bold"), (curve, "cyan"), status)
        _show_trial(trial, run.best_on_disk)
    if run.best_on_disk or run.best_ever:
        say()
    for label, best in (("Best on disk ", run.best_on_disk), ("Best ever    ", run.best_ever)):
        if best:
            where = f" of trial {best.trial}" if best.trial else ""
            lost = "" if best.checkpoint else ", which has no checkpoint"
            say((label, "bold"), f"{best.value:.6g} at step {best.training_iteration}{where}{lost}")


def _show_trial(trial: TrialInfo, best: Best | None) -> None:
    def is_best(checkpoint: str) -> bool:
        return best is not None and best.checkpoint == checkpoint

    recent = trial.checkpoints[-_MOST_CHECKPOINTS:]
    shown = [one for one in trial.checkpoints if one in recent or is_best(one.checkpoint)]
    names = [
        "(final)" if one.checkpoint == "." else one.checkpoint.rpartition("/")[2] for one in shown
    ]
    if hidden := len(trial.checkpoints) - len(shown):
        say((f"  {hidden:,} earlier checkpoints, which --json lists", "dim"))
    for name, one in zip(names, shown, strict=True):
        step = "?" if one.training_iteration is None else one.training_iteration
        value = "" if one.value is None else f"{one.value:.6g}"
        mark = (
            ("  incomplete", "yellow")
            if not one.complete
            else ("  best" * is_best(one.checkpoint), "green")
        )
        say(
            f"  {name:<{max(map(len, names))}}  step {step:<7} {value:>10}  {size(one.bytes):>8}",
            mark,
        )
    if not shown:
        say(("  no checkpoint on disk", "dim"))
    exploits = [
        f"{exploit.donor} at step {exploit.training_iteration}" for exploit in trial.exploits
    ]
    if exploits:
        more = f" and {len(exploits) - 2} earlier" if len(exploits) > 2 else ""
        say((f"  PBT exploit: copied {', '.join(exploits[-2:])}{more}", "dim"))
    if trial.failure:
        say(("  died: ", "red"), trial.failure)


def sparkline(values: list[float], low: float, high: float) -> str:
    marks, count = "▁▂▃▄▅▆▇█" if terminal.can_draw() else "_.-=+*#@", min(_WIDTH, len(values))
    line = ""
    for index in range(count):
        group = values[index * len(values) // count : (index + 1) * len(values) // count]
        share = (sum(group) / len(group) - low) / ((high - low) or 1)
        line += marks[min(7, max(0, int(share * 8)))] if math.isfinite(share) else "?"
    return line
