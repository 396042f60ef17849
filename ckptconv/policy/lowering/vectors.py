"""Helpers for a policy from one vector to another, whose sizes only its weights record."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ckptconv.core.arrays import Array, to_numpy
from ckptconv.core.policy_spec import Moments, Normalize, UnknownStep
from ckptconv.core.spaces import Space
from ckptconv.core.tensor import Tensor
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.refusals import CannotRun

Tensors = Mapping[str, Tensor]
Steps = tuple[Normalize | UnknownStep, ...]

_EPSILON, _CLIP = 1e-5, 5.0  # of RunningMeanStd, which no file records


def make_box(size: int | None, low: Any = -np.inf, high: Any = np.inf) -> Space | None:
    """Return the space of a vector, or None if its size is unknown."""
    if not size:
        return None
    low, high = (np.broadcast_to(np.float32(bound), (size,)) for bound in (low, high))
    return Space("Box", shape=(size,), dtype="float32", low=low, high=high)


def list_widths(tensors: Tensors, prefix: str) -> list[int]:
    """List the outputs of each numbered linear layer under a prefix, in their order."""
    pattern = re.compile(re.escape(prefix) + r"\.(?P<index>[0-9]{1,6})\.weight")
    matches = filter(None, map(pattern.fullmatch, tensors))
    shapes = {int(match["index"]): tensors[match.string].shape for match in matches}
    return [shape[0] for _, shape in sorted(shapes.items()) if len(shape) == 2]


def get_size(tensors: Tensors, axis: int, *names: str) -> int | None:
    """Return the size along an axis of the first of these tensors that exists."""
    shapes = (tensors[name].shape for name in names if name in tensors)
    return next((shape[axis] for shape in shapes if shape), None)


def read_normalizer(
    tensors: Tensors,
    names: tuple[str, str],
    to_scale: Callable[[Array], Array],
    clip: float | None,
    source: str,
) -> Steps:
    """Return the step for a saved normalizer, or none if there is no such thing.

    `names` are of its mean and its spread. `to_scale` turns that spread into the divisor.
    """
    if tensors.keys().isdisjoint(names):
        return ()
    sizes = {tensors[name].numel if name in tensors else None for name in names}
    if len(sizes) > 1 or any(not tensors[name].dtype.is_floating for name in names):
        return (UnknownStep(f"its normalizer, {source}, is not whole"),)
    mean, spread = (to_numpy(tensors[name]).astype(np.float32).ravel() for name in names)
    with np.errstate(all="ignore"):
        moments = Moments(mean, to_scale(spread))
    return (Normalize((moments,), clip, source, precision="float32", weight_names=names),)


def read_running_mean_std(tensors: Tensors, module: str, source: str) -> Steps:
    """Read the RunningMeanStd of rl_games, or Sample Factory's copy of that class."""
    names = f"{module}.running_mean", f"{module}.running_var"
    return read_normalizer(tensors, names, lambda var: np.sqrt(var + _EPSILON), _CLIP, source)


def read_empirical_normalizer(tensors: Tensors, module: str, epsilon: float) -> Steps:
    """Read the EmpiricalNormalization of rsl_rl, which its exported files have too."""
    names = f"{module}._mean", f"{module}._std"
    return read_normalizer(tensors, names, lambda std: std + epsilon, None, module)


def get_normalized_size(steps: Iterable[object]) -> int | None:
    normalizers = [step for step in steps if isinstance(step, Normalize) and step.weight_names]
    moments = normalizers[0].moments[0] if normalizers else None
    return moments.mean.size if moments else None


def read_vector(graph: Graph, name: str, size: int) -> Array:
    """Return the values of a small weight, from which a constant is to be made."""
    tensor = graph.available[name]
    if tensor.shape not in ((size,), (1, size), ()) or not tensor.dtype.is_floating:
        raise CannotRun(f"{name} has the shape {list(tensor.shape)}, and {size} values are needed")
    return np.broadcast_to(to_numpy(tensor).ravel(), (size,))


def split_in_two(graph: Graph, x: Value) -> list[Value]:
    return graph.split(graph.reshape(x, (x.size // 2 * 2,)), [x.size // 2] * 2)


def as_number(value: Any, default: float) -> float:
    """Return a setting as a number. YAML reads one such as 1e-8 as text."""
    try:
        return default if value is None or value == {} else float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def as_range(value: Any, default: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(value, list) or len(value) != 2:
        return default
    return as_number(value[0], default[0]), as_number(value[1], default[1])
