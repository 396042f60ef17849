"""From the environment's observation to the network's input."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ckptconv.core.agent import AddHistory, Flatten, Normalize, Observer, StackFrames, Unknown
from ckptconv.core.spaces import Path, Space
from ckptconv.policy.graph import REWARD, Graph, Value
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun

Leaves = Mapping[Path, Value]


@dataclass
class Observation:
    space: Space
    values: Leaves
    original: Space  # the environment's own
    # Each gets the action, before it is scaled, to update a state with.
    after_action: list[Callable[[Leaves], None]] = field(default_factory=list)

    @property
    def only(self) -> Value:
        if self.space.kind not in ("Box", "MultiBinary"):
            raise CannotRun(f"its network takes one array, and nothing flattens {self.space}")
        return self.values[()]


def box(value: Value, dtype: str = "float32") -> Space:
    bound = np.broadcast_to(np.inf, value.shape)
    return Space("Box", value.shape, dtype, -bound, bound)


def port_names(prefix: str, space: Space) -> dict[Path, str]:
    names: dict[Path, str] = {}
    for path, _ in space.leaves():
        name = ".".join([prefix, *(re.sub(r"\W", "_", str(key))[:100] for key in path)])
        names[path] = name if name not in names.values() else f"{name}.{len(names)}"
    return names


def flattened(g: Graph, space: Space, values: Leaves, sort_keys: bool = True) -> Value:
    return g.concat([flat_leaf(g, leaf, values[path]) for path, leaf in space.leaves(sort_keys)])


def flat_leaf(g: Graph, leaf: Space, value: Value) -> Value:
    return g.one_hot(value, leaf.sizes) if leaf.sizes else g.cast(g.flat(value), "float32")


def flat_size(space: Space) -> int:
    return sum(sum(leaf.sizes) or int(np.prod(leaf.shape)) for _, leaf in space.leaves())


def observe(
    g: Graph, observer: Observer, space: Space, actions: Space, settings: Settings
) -> Observation:
    is_filtered = any(isinstance(step, Normalize) for step in observer.steps)
    for (path, leaf), name in zip(space.leaves(), port_names("obs", space).values(), strict=True):
        if not leaf.starts_at_zero:
            raise CannotRun(f"its observation has a {leaf.kind} space that doesn't start at 0")
        is_wide = is_filtered and leaf.dtype in ("float64", "int32", "int64")
        dtype = "int64" if leaf.sizes else "float64" if is_wide else "float32"
        g.observation[path] = Value(name, leaf.shape, dtype)
    seen = Observation(space, dict(g.observation), space)
    for step in observer.steps:
        if isinstance(step, Unknown):
            raise CannotRun(step.why)
        if isinstance(step, Flatten):
            _flatten(g, seen, step)
        elif isinstance(step, Normalize):
            _normalize(g, seen, step)
            settings.record("observation filter", "mean and standard deviation", step.source)
        elif isinstance(step, StackFrames):
            _stack_frames(g, seen, step, settings)
        else:
            _add_history(g, seen, step, actions, settings)
    seen.values = {
        p: v if v.dtype == "int64" else g.cast(v, "float32") for p, v in seen.values.items()
    }
    return seen


def _flatten(g: Graph, seen: Observation, step: Flatten) -> None:
    parts = []
    for path, leaf in seen.space.leaves(step.sort_keys):
        if not path or path[0] not in step.without:
            parts.append(flat_leaf(g, leaf, seen.values[path]))
            if step.scales_atari_ram and leaf.shape == (128,) and not leaf.sizes:
                parts[-1] = g.div(g.sub(parts[-1], 128), 128)
    if not parts:
        raise CannotRun("its FlattenObservations leaves nothing of the observation")
    vector = g.concat(parts)
    seen.space, seen.values = box(vector), {(): vector}


def _normalize(g: Graph, seen: Observation, step: Normalize) -> None:
    leaves, values = list(seen.space.leaves()), dict(seen.values)
    if len(leaves) != len(step.moments):
        raise CannotRun(f"the filter in {step.source} doesn't fit {seen.space}")
    for (path, leaf), moments in zip(leaves, step.moments, strict=True):
        if moments is None:
            continue
        if leaf.sizes or moments.mean.shape != leaf.shape:
            raise CannotRun(f"the filter in {step.source} doesn't fit {leaf}")
        x = g.div(g.sub(g.cast(values[path], "float64"), moments.mean), moments.scale)
        if step.clip:
            x = g.clip(x, -step.clip, step.clip)
        if step.keeps_dtype and "float" not in leaf.dtype:
            x = g.cast(x, "int64")
        values[path] = g.cast(g.cast(x, leaf.dtype) if step.keeps_dtype else x, "float32")
    seen.values = values


def _window(g: Graph, name: str, newest: Value, count: int) -> Value:
    """The last `count` values along the last axis, oldest first, and zeros before the episode."""
    if count == 1:
        return newest
    width = newest.shape[-1]
    earlier = g.new_state(name, (*newest.shape[:-1], (count - 1) * width))
    window = g.concat([earlier, newest])
    g.state[earlier] = g.slice(window, width, count * width)
    return window


def _stack_frames(g: Graph, seen: Observation, step: StackFrames, settings: Settings) -> None:
    frame, stacked = g.cast(seen.only, "float32"), settings.agent.network_space
    if not frame.size or not frame.shape or not (step.count or (stacked and stacked.shape)):
        raise CannotRun("the number of frames that it stacks is not recorded")
    count = step.count or max(1, (stacked.shape[-1] if stacked else 0) // frame.shape[-1])
    settings.record("num_frames", count, "the connector" if step.count else "the module's space")
    window = _window(g, "frames", frame, count)
    seen.space, seen.values = box(window), {(): window}


def _add_history(
    g: Graph, seen: Observation, step: AddHistory, actions: Space, settings: Settings
) -> None:
    def count(key: str, recorded: int | None) -> int:
        if recorded is None:
            return int(settings.number(key, 1, required=True))
        return int(settings.record(key, recorded, "the connector"))

    past_actions, past_rewards = (
        count("n_prev_actions", step.actions),
        count("n_prev_rewards", step.rewards),
    )
    extra: dict[str, Value] = {}
    if past_actions > 0:
        width = flat_size(actions)
        history = extra["prev_n_actions"] = g.new_state("actions", (past_actions * width,))

        def remember(action: Leaves) -> None:
            older = [g.slice(history, width, history.size)] if past_actions > 1 else []
            g.state[history] = g.concat([*older, flattened(g, actions, action)])

        seen.after_action.append(remember)
    if past_rewards > 0:
        extra["prev_n_rewards"] = _window(g, "rewards", g.flat(REWARD), past_rewards)
    seen.space = Space(
        "Dict", children={"_orig_obs": seen.space} | {k: box(v) for k, v in extra.items()}
    )
    seen.values = {("_orig_obs", *p): v for p, v in seen.values.items()} | {
        (k,): v for k, v in extra.items()
    }


def previous_action(g: Graph, seen: Observation, actions: Space) -> Leaves:
    """The old API's: zero at the start, so a discrete one is choice 0."""
    names = port_names("action", actions)
    state = {
        path: g.new_state(names[path], leaf.shape, "float32" if "float" in leaf.dtype else "int64")
        for path, leaf in actions.leaves()
    }
    seen.after_action.append(lambda action: g.state.update({state[p]: action[p] for p in state}))
    return state


def previous_reward(g: Graph, settings: Settings) -> Value:
    """Only the old API's connectors clip a reward before the policy sees it."""
    limit = settings.get("clip_reward_inputs", False)
    if limit is True:
        return g.op("sign", REWARD)
    return g.clip(REWARD, -limit, limit) if limit and type(limit) in (int, float) else REWARD
