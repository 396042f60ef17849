"""From the network's output to what env.step takes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckptconv.core.spaces import Path, Space
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun


@dataclass(frozen=True)
class Distribution:
    """How a Box's part of dist_inputs is read. Discrete parts are always logits."""

    kind: Literal["gaussian", "deterministic"] = "gaussian"
    tanh_when_greedy: bool = False
    tanh_when_sampling: bool = False

    def __str__(self) -> str:
        return "squashed gaussian" if self.tanh_when_sampling else self.kind


GAUSSIAN, DETERMINISTIC = Distribution(), Distribution("deterministic")
SQUASHED = Distribution("gaussian", True, True)


@dataclass(frozen=True)
class Outputs:
    dist_inputs: Value
    distribution: Distribution = GAUSSIAN
    value: Value | None = None


def _choices(leaf: Space) -> tuple[int, ...]:
    """The old API takes a Box of integers for a MultiDiscrete."""
    if leaf.kind == "Box" and "int" in leaf.dtype:
        return (int(leaf.high.max()) - int(leaf.low.min()) + 1,) * math.prod(leaf.shape)
    return leaf.sizes or (2,) * math.prod(leaf.shape) * (leaf.kind == "MultiBinary")


def _width(leaf: Space, distribution: Distribution) -> int:
    if leaf.kind == "MultiBinary":
        return math.prod(leaf.shape)
    return sum(_choices(leaf)) or math.prod(leaf.shape) * (1 + (distribution.kind == "gaussian"))


def width_of(space: Space, distribution: Distribution) -> int:
    return sum(_width(leaf, distribution) for _, leaf in space.leaves())


def choose(g: Graph, outputs: Outputs, space: Space) -> dict[Path, Value]:
    """The unscaled action. The greedy and the sample stage write the same names."""
    logits, distribution = outputs.dist_inputs, outputs.distribution
    if logits.shape != (width_of(space, distribution),):
        raise CannotRun(
            f"its network gives {logits.size} values, and {space} needs"
            f" {width_of(space, distribution)}"
        )
    chosen: dict[Path, Value] = {}
    for g.stage in ("greedy", "sample"):
        pieces = g.split(logits, [_width(leaf, distribution) for _, leaf in space.leaves()])
        for (path, leaf), piece in zip(space.leaves(), pieces, strict=True):
            if not leaf.starts_at_zero:
                raise CannotRun(f"its action has a {leaf.kind} space that doesn't start at 0")
            action = (
                _discrete(g, piece, leaf)
                if _choices(leaf)
                else _continuous(g, piece, leaf, distribution)
            )
            nodes = g.stages[g.stage]
            if not nodes or nodes[-1].output != action:
                g.op("reshape", action, shape=list(action.shape))
            nodes[-1] = nodes[-1]._replace(output=chosen.setdefault(path, nodes[-1].output))
    g.stage = "finish"
    return chosen


def _discrete(g: Graph, logits: Value, leaf: Space) -> Value:
    op, sizes = "argmax" if g.stage == "greedy" else "categorical", _choices(leaf)
    if leaf.kind == "MultiBinary":  # one logit for each bit, against a logit of 0
        column = g.reshape(logits, (*leaf.shape, 1))
        return g.op(op, g.concat([g.mul(column, 0), column]), to=leaf.shape, like="int64")
    if len(set(sizes)) == 1:
        return g.op(op, g.reshape(logits, (*leaf.shape, sizes[0])), to=leaf.shape, like="int64")
    rows = [g.reshape(part, (1, part.size)) for part in g.split(logits, sizes)]
    return g.reshape(g.concat([g.op(op, row, to=(1,), like="int64") for row in rows]), leaf.shape)


def _continuous(g: Graph, inputs: Value, leaf: Space, distribution: Distribution) -> Value:
    size = math.prod(leaf.shape)
    x = g.slice(inputs, 0, size)
    if g.stage == "sample" and distribution.kind == "gaussian":
        log_std = g.slice(inputs, size, 2 * size)
        if distribution.tanh_when_sampling:
            log_std = g.clip(log_std, -20, 2)
        x = g.add(x, g.mul(g.op("exp", log_std), g.op("normal", x)))
    if distribution.tanh_when_greedy if g.stage == "greedy" else distribution.tanh_when_sampling:
        x = g.op("tanh", x)
    return g.reshape(x, leaf.shape)


def scale(g: Graph, x: Value, leaf: Space, settings: Settings) -> Value:
    if leaf.kind != "Box":
        return g.cast(x, leaf.dtype)
    normalizes, clips = (
        settings.switch("normalize_actions", True),
        settings.switch("clip_actions", False),
    )
    # Only the old API's connectors clip as well as normalize; elsewhere it is one or the other.
    clips = clips and (not normalizes or settings.peek("clip_reward_inputs") is not None)
    if x.dtype == "int64":
        x = g.add(x, leaf.low) if normalizes else x
    else:
        x = g.cast(x, "float64") if leaf.dtype == "float64" else x
        if normalizes and leaf.is_bounded:
            with np.errstate(over="ignore"):
                half = (leaf.high - leaf.low) / 2
            x, clips = g.add(g.mul(g.add(x, 1), half), leaf.low), True
    return g.cast(g.clip(x, leaf.low, leaf.high) if clips else x, leaf.dtype)
