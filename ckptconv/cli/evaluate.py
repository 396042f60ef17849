"""`ckptconv evaluate`."""

import math
from itertools import pairwise
from typing import Annotated

import numpy as np

from ckptconv.cli.display import summary, terminal
from ckptconv.cli.display.text import Styled, pluralize
from ckptconv.cli.flags import (
    TRUST_PT2,
    Flag,
    FlagValues,
    argument,
    list_keywords,
    pick_keywords,
    takes_flags,
)
from ckptconv.cli.isolation import evaluate_in_child
from ckptconv.commands.evaluate.command import EpisodeStats, EvaluateReport, evaluate
from ckptconv.commands.evaluate.replay import Replay

_PLAYING = "Playing"
_LABEL_WIDTH = 9
_MAX_BINS = 5
_MAX_BAR_LENGTH = 30
_MAX_NUMBERS_SHOWN = 6
_Src = Annotated[str, argument("SRC", "a policy folder, a checkpoint or a run")]


@takes_flags(
    *list_keywords(evaluate),
    "strict",
    env=Flag("ID", _PLAYING, "a Gymnasium environment, or MODULE:ID for your own"),
    episodes=Flag("N", _PLAYING, "how many to play (10)", int),
    seed=Flag("N", _PLAYING, "of the first episode (0)", int),
    min_return=Flag("X", _PLAYING, "exit 1 if the mean return is lower", float),
    replay=Flag("FILE", _PLAYING, "exit 1 unless it takes these recorded actions"),
    trust=TRUST_PT2,
)
def run(src: _Src, flags: FlagValues) -> int:
    """Play a policy in an environment, or check it against recorded steps.

    \b
    Examples:
      ckptconv evaluate policy --env CartPole-v1 --min-return 475
      ckptconv evaluate checkpoint_000010 --env my_envs:Warehouse-v0
      ckptconv evaluate policy --replay recorded.json
    """
    keywords = pick_keywords(evaluate, flags)
    with terminal.progress_bar("playing", hidden=flags["quiet"], counts_bytes=False) as progress:
        if flags["env"]:
            report = evaluate_in_child(src, keywords, flags["verbose"], progress)
        else:
            report = evaluate(src, **keywords, progress=progress)
    terminal.warn(*report.warnings)
    if flags["json"]:
        terminal.say_json(report.as_dict())
    elif not flags["quiet"]:
        _show(report)
    return 0 if report.passed and not (flags["strict"] and report.warnings) else 1


def _show_fact(label: str, text: str) -> None:
    terminal.say_fact(label, _LABEL_WIDTH, text)


def _show(report: EvaluateReport) -> None:
    if report.selected:
        terminal.say(Styled("Selected ", "bold"), summary.format_selection(report.selected))
    if report.replay:
        _show_replay(report.replay)
    if report.played:
        _show_episodes(report.played)


def _show_replay(replay: Replay) -> None:
    steps = pluralize(replay.steps, "recorded step")
    wrong = replay.first_wrong
    if wrong is None:
        terminal.say(Styled("Acts as recorded", "green"), f": {steps}, within {replay.max_abs:.2g}")
        return
    terminal.say(Styled("Acts differently", "red"), f": {replay.wrong_steps:,} of {steps}")
    _show_fact("first", f"episode {wrong.episode}, step {wrong.step}")
    _show_fact("action", _format_numbers(wrong.action))
    _show_fact("recorded", _format_numbers(wrong.recorded))


def _format_numbers(numbers: list[float]) -> str:
    shown = " ".join(f"{number:.6g}" for number in numbers[:_MAX_NUMBERS_SHOWN])
    return f"{shown} ..." if len(numbers) > _MAX_NUMBERS_SHOWN else shown


def _show_episodes(played: EpisodeStats) -> None:
    returns = played.returns
    terminal.say(Styled(played.env, "bold"), f", {pluralize(len(returns), 'episode')}")
    _show_fact("return", f"{played.mean:.6g} on average, with a deviation of {played.std:.3g}")
    _show_fact("range", f"{min(returns):.6g} to {max(returns):.6g}")
    _show_fact("length", f"{np.mean(played.lengths):.6g} steps on average")
    if all(map(math.isfinite, returns)):
        terminal.say()
        for line in _format_histogram(returns):
            terminal.say_verbatim("  ", line)
    if played.min_return is None:
        return
    terminal.say()
    threshold = f"{played.min_return:g}"
    if played.is_good_enough:
        terminal.say(Styled("Good enough", "green"), f": the mean is at least {threshold}")
    elif math.isfinite(played.mean):
        terminal.say(Styled("Not good enough", "red"), f": the mean should reach {threshold}")
    else:
        terminal.say(Styled("Not good enough", "red"), ": a reward was NaN or infinite")


def _format_histogram(returns: list[float]) -> list[str]:
    distinct = sorted({float(f"{value:.6g}") for value in returns})
    if len(distinct) == 1:
        labels, counts = [f"{distinct[0]:.6g}"], [len(returns)]
    else:
        bin_counts, edges = np.histogram(returns, min(_MAX_BINS, len(distinct)))
        labels = [f"{low:.5g} to {high:.5g}" for low, high in pairwise(edges)]
        counts = bin_counts.tolist()
    block = "█" if terminal.can_show("█") else "#"
    width, scale = max(map(len, labels)), min(1, _MAX_BAR_LENGTH / max(counts))
    return [
        f"{label:>{width}}  {block * math.ceil(count * scale)} {count or ''}"
        for label, count in zip(labels, counts, strict=True)
    ]
