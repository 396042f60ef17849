"""The preprocess stage, which turns the environment's observation into the network's input."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ckptconv.core.policy_spec import (
    ChannelsFirst,
    Clip,
    Flatten,
    Moments,
    Normalize,
    Preprocessor,
    ScalePixels,
    StackFrames,
    UnknownStep,
)
from ckptconv.core.spaces import Path, Space
from ckptconv.policy.graph import REWARD, Graph, Value
from ckptconv.policy.lowering.convolutions import channels_first
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun, Undecided

_DICT_ORDER_EXPLANATION = (
    "Training flattened its Dict by sorted keys if the environment returned plain dicts (sorted), "
    "and in the space's order if it returned OrderedDicts (space)"
)
_EMPTY_FILTER_EXPLANATION = (
    "Its filter has seen no observations, and divides by almost zero. If the workers' statistics "
    "never reached this save, choose another; if it was saved before training, keep the filter"
)

Leaves = Mapping[Path, Value]  # an observation or an action: a value for each leaf of its space

_MAX_KEY_LENGTH = 100
_WIDER_THAN_FLOAT32 = ("float64", "int32", "int64")
_ATARI_RAM_SHAPE = (128,)
_MAX_PIXEL_VALUE = 255
_BYTE_MIDPOINT = 128  # halfway through the values that a byte can have


@dataclass
class Observation:
    """The observation as preprocessed so far. Each step replaces `space` and `values`."""

    space: Space
    values: Leaves
    original: Space  # the environment's observation space
    # Callbacks that update a state from the unscaled action.
    after_action: list[Callable[[Leaves], None]] = field(default_factory=list)

    def require_single_array(self) -> Value:
        """Return the observation's only array, or raise if it is nested or discrete."""
        if self.space.kind not in ("Box", "MultiBinary"):
            raise CannotRun(f"its network takes one array, and nothing flattens {self.space}")
        return self.values[()]

    def get_array(self, path: Path) -> Value:
        if path not in self.values or self.values[path].dtype == "int64":
            raise CannotRun(f"its preprocessing needs an array where {self.space} has none")
        return self.values[path]

    def replace(self, path: Path, array: Value) -> None:
        """Replace the whole observation, or one entry of a Dict, with an array."""
        if not path:
            self.replace_all(array)
            return
        (key,) = path
        self.space = Space("Dict", children={**self.space.children, key: make_unbounded_box(array)})
        self.values = {**self.values, path: array}

    def replace_all(self, array: Value) -> None:
        """Replace the whole observation with one array."""
        self.space = make_unbounded_box(array)
        self.values = {(): array}


def make_unbounded_box(array: Value) -> Space:
    infinity = np.broadcast_to(np.inf, array.shape)
    return Space("Box", shape=array.shape, dtype="float32", low=-infinity, high=infinity)


def make_io_names(prefix: str, space: Space) -> dict[Path, str]:
    """Name each leaf after its path, such as obs.camera.0, with a number added where two clash."""
    names: dict[Path, str] = {}
    taken: set[str] = set()
    for position, (path, _) in enumerate(space.leaves()):
        keys = [re.sub(r"\W", "_", str(key))[:_MAX_KEY_LENGTH] for key in path]
        name = ".".join([prefix, *keys])
        if name in taken:
            name = f"{name}.{position}"
        names[path] = name
        taken.add(name)
    return names


def flatten_leaves(graph: Graph, space: Space, values: Leaves) -> Value:
    """Concatenate all leaves as one float32 vector, with keys sorted and discrete ones one-hot."""
    return graph.concat([_flatten_leaf(graph, leaf, values[path]) for path, leaf in space.leaves()])


def _flatten_leaf(graph: Graph, leaf: Space, value: Value) -> Value:
    if leaf.sizes:
        return graph.one_hot(value, leaf.sizes)
    return graph.cast(graph.flatten(value), "float32")


def flat_size(space: Space) -> int:
    """Return the length of the vector that a space flattens to, with discrete leaves one-hot."""
    return sum(sum(leaf.sizes) or int(np.prod(leaf.shape)) for _, leaf in space.leaves())


def add_preprocessing(
    graph: Graph, preprocessor: Preprocessor, space: Space, actions: Space, settings: Settings
) -> Observation:
    """Declare the graph's inputs, add the preprocessing steps, and return the network's input."""
    is_filtered = any(isinstance(step, Normalize) for step in preprocessor.steps)
    _declare_inputs(graph, space, is_filtered)
    graph.axis_permutations = preprocessor.axis_permutations
    observation = Observation(space, values=dict(graph.observation), original=space)
    for step in preprocessor.steps:
        match step:
            case UnknownStep() if step.suggestions:
                raise Undecided(step.why, step.suggestions)
            case UnknownStep():
                raise CannotRun(step.why)
            case Flatten():
                _flatten(graph, observation, step, settings)
            case Normalize():
                _normalize(graph, observation, step, settings)
            case Clip():
                if limit := settings.limit(step.key):
                    observation.replace_all(graph.clip(observation.get_array(()), -limit, limit))
            case ChannelsFirst():
                for path in step.paths:
                    observation.replace(path, channels_first(graph, observation.get_array(path)))
            case ScalePixels():
                for path in step.paths:
                    pixels = observation.get_array(path)
                    observation.replace(path, graph.div(pixels, _MAX_PIXEL_VALUE))
            case StackFrames():
                _stack_frames(graph, observation, step, settings)
            case _:
                step.apply(graph, observation, actions, settings)
    observation.values = {
        path: _cast_unless_discrete(graph, value) for path, value in observation.values.items()
    }
    return observation


def _declare_inputs(graph: Graph, space: Space, is_filtered: bool) -> None:
    names = make_io_names("obs", space)
    for path, leaf in space.leaves():
        if not leaf.starts_at_zero:
            raise CannotRun(f"its observation has a {leaf.kind} space that doesn't start at 0")
        dtype = _choose_input_dtype(leaf, is_filtered)
        graph.observation[path] = Value(names[path], leaf.shape, dtype)


def _choose_input_dtype(leaf: Space, is_filtered: bool) -> str:
    if leaf.sizes:
        return "int64"
    if is_filtered and leaf.dtype in _WIDER_THAN_FLOAT32:
        return "float64"  # a filter works in float64, so it needs full precision
    return "float32"


def _cast_unless_discrete(graph: Graph, value: Value) -> Value:
    return value if value.dtype == "int64" else graph.cast(value, "float32")


def _flatten(graph: Graph, observation: Observation, step: Flatten, settings: Settings) -> None:
    leaves = list(observation.space.leaves(step.sort_keys))
    if step.sorts_plain_dicts:
        leaves = _order_leaves(observation.space, settings)
    parts = []
    for path, leaf in leaves:
        if path and path[0] in step.without:
            continue
        part = _flatten_leaf(graph, leaf, observation.values[path])
        if step.scales_atari_ram and leaf.shape == _ATARI_RAM_SHAPE and not leaf.sizes:
            part = graph.div(graph.sub(part, _BYTE_MIDPOINT), _BYTE_MIDPOINT)  # onto [-1, 1)
        parts.append(part)
    if not parts:
        raise CannotRun("its FlattenObservations leaves nothing of the observation")
    observation.replace_all(graph.concat(parts))


def _order_leaves(space: Space, settings: Settings) -> list[tuple[Path, Space]]:
    """Return the leaves in training order, which the user must state if it is ambiguous."""
    as_listed = list(space.leaves(sort_keys=False))
    as_sorted = list(_sort_dicts(space).leaves(sort_keys=False))
    if [path for path, _ in as_listed] == [path for path, _ in as_sorted]:
        return as_listed
    order = settings.ask("dict_order", ["sorted", "space"], _DICT_ORDER_EXPLANATION)
    return as_sorted if order == "sorted" else as_listed


def _sort_dicts(space: Space) -> Space:
    """Sort each Dict's keys if that keeps the flat size at each position.

    Training fails on any other Dict.
    """
    children = {key: _sort_dicts(child) for key, child in space.children.items()}
    by_key = {key: children[key] for key in sorted(children)}
    sizes = [flat_size(child) for child in children.values()]
    sorted_sizes = [flat_size(child) for child in by_key.values()]
    return replace(space, children=by_key if sorted_sizes == sizes else children)


def _normalize(graph: Graph, observation: Observation, step: Normalize, settings: Settings) -> None:
    if step.is_empty:
        settings.ask("empty_filter", ["keep"], _EMPTY_FILTER_EXPLANATION)
    leaves = list(observation.space.leaves())
    if len(leaves) != len(step.moments):
        raise CannotRun(f"the filter in {step.source} doesn't fit {observation.space}")
    values = dict(observation.values)
    for (path, leaf), moments in zip(leaves, step.moments, strict=True):
        if moments is not None:
            values[path] = _normalize_leaf(graph, values[path], leaf, moments, step)
    observation.values = values
    settings.record("observation filter", "mean and standard deviation", step.source)


def _normalize_leaf(
    graph: Graph, value: Value, leaf: Space, moments: Moments, step: Normalize
) -> Value:
    if leaf.sizes or moments.mean.shape != leaf.shape:
        raise CannotRun(f"the filter in {step.source} doesn't fit {leaf}")
    value = graph.cast(value, step.precision)
    value = graph.div(graph.sub(value, moments.mean), moments.scale)
    if step.clip:
        value = graph.clip(value, -step.clip, step.clip)
    if step.keeps_dtype:
        if "float" not in leaf.dtype:
            value = graph.cast(value, "int64")  # which truncates
        value = graph.cast(value, leaf.dtype)
    return graph.cast(value, "float32")


def stack_history(graph: Graph, state_name: str, newest: Value, count: int) -> Value:
    """Concatenate the last `count` values along the last axis, oldest first.

    The earlier ones are kept in a state, so those from before the episode are zeros.
    """
    if count == 1:
        return newest
    width = newest.shape[-1]
    earlier = graph.new_state(state_name, (*newest.shape[:-1], (count - 1) * width))
    joined = graph.concat([earlier, newest])
    graph.state[earlier] = graph.slice(joined, width, count * width)  # all but the oldest
    return joined


def _stack_frames(
    graph: Graph, observation: Observation, step: StackFrames, settings: Settings
) -> None:
    """Stack frames of one array, or of each entry of a Dict of arrays."""
    if observation.space.kind != "Dict":
        observation.require_single_array()  # raises for any other space
    names = make_io_names("frames", observation.space)
    for path, name in names.items():
        if len(path) > 1:
            raise CannotRun(f"it stacks frames of {observation.space}, which is nested too deeply")
        frame = graph.cast(observation.get_array(path), "float32")
        count = _get_frame_count(frame, step, settings)
        observation.replace(path, stack_history(graph, name, frame, count))


def _get_frame_count(frame: Value, step: StackFrames, settings: Settings) -> int:
    """Return the step's frame count, or else the number that fills the network's input."""
    can_be_stacked = bool(frame.size and frame.shape)
    if can_be_stacked and step.count:
        settings.record("num_frames", step.count, step.source)
        return step.count
    stacked = settings.policy_spec.network_space
    if can_be_stacked and stacked and stacked.shape:
        count = max(1, stacked.shape[-1] // frame.shape[-1])
        settings.record("num_frames", count, "the module's space")
        return count
    raise CannotRun("the number of frames that it stacks is not recorded")


def add_previous_action(graph: Graph, observation: Observation, actions: Space) -> Leaves:
    """Return states that hold the last action, for a network that takes it as an input.

    They are zero when an episode starts, so a discrete action is then choice 0.
    """
    names = make_io_names("action", actions)
    states = {}
    for path, leaf in actions.leaves():
        dtype = "float32" if "float" in leaf.dtype else "int64"
        states[path] = graph.new_state(names[path], leaf.shape, dtype)

    def remember(action: Leaves) -> None:
        for path, state in states.items():
            graph.state[state] = action[path]

    observation.after_action.append(remember)
    return states


def add_previous_reward(graph: Graph, settings: Settings) -> Value:
    """Return the last reward as the network sees it, clipped if training clipped it."""
    limit = settings.get("clip_reward_inputs", False)
    if limit is True:
        return graph.op("sign", REWARD)
    if limit and type(limit) in (int, float):
        return graph.clip(REWARD, -limit, limit)
    return REWARD
