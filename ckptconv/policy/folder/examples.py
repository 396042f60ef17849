"""Seeded example steps, which a policy folder stores and on which two policies are compared.

Each array has a step axis and then an episode axis.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise

import numpy as np

from ckptconv.core.arrays import Array
from ckptconv.core.spaces import Path
from ckptconv.policy.bounds import MAX_BOUNDED_RANGE, read_bounds
from ckptconv.policy.program import Json, PolicyProgram
from ckptconv.policy.runtime import policy as runtime

Steps = Mapping[str, Array]
_EXAMPLE_STEPS = 4
_NOISE_SCALES = (1, 1, 1, 8)  # some steps are outliers, so that a filter clips them
_VALUE_PRESERVING_OPS = ("cast", "reshape", "clip")  # the last, for all but outliers


def run_episodes(policy: runtime.Policy, inputs: Steps) -> dict[str, Array]:
    """Run each episode from its start, and return the dist_inputs and the action arrays."""
    with np.errstate(all="ignore"):
        return runtime._play(policy, dict(inputs))


def find_mismatch(policy: runtime.Policy, examples: Steps) -> str | None:
    """Replay the examples; describe any difference beyond rounding, or return None."""
    with np.errstate(all="ignore"):
        return runtime._mismatch(policy, dict(examples))


def make_examples(program: PolicyProgram) -> dict[str, Array]:
    """Return a few random inputs with the policy's outputs, or {} if NumPy cannot run it."""
    if not program.has_lowered_network:
        return {}
    inputs = sample_inputs(program, _EXAMPLE_STEPS, episodes=1, seed=0)
    # A custom network may index a table by an unbounded number, or take its square root.
    with suppress(IndexError, ValueError):
        return inputs | run_episodes(program.load(), inputs)
    return {}


def sample_inputs(program: PolicyProgram, steps: int, episodes: int, seed: int) -> dict[str, Array]:
    """Sample observations from their space, rewards, and masks that allow half the actions."""
    random = np.random.default_rng(seed)
    rows = (steps, episodes)
    inputs: dict[str, Array] = {"reward": random.standard_normal(rows).astype(np.float32)}
    for path, leaf in program.leaves("observation").items():
        shape = (*rows, *leaf["shape"])
        if "sizes" in leaf:
            drawn = random.integers(np.reshape(leaf["sizes"], leaf["shape"]), size=shape)
        else:
            drawn = _sample_box(program, path, random, shape)
        inputs[leaf["name"]] = drawn.astype(leaf["dtype"])
    if "mask" in program.spec:
        chances = random.random((*rows, *program.spec["mask"]["shape"]))
        inputs["mask"] = chances >= np.median(chances, axis=-1, keepdims=True)
    return inputs


def _sample_box(
    program: PolicyProgram, path: Path, random: np.random.Generator, shape: tuple[int, ...]
) -> Array:
    """Sample from a Box, following a filter's statistics if any, since it clips other values."""
    leaf = program.leaves("observation")[path]
    bounds = read_bounds(program, "observation", path)
    low, high = bounds.low, bounds.high
    spreads = random.choice(_NOISE_SCALES, shape[:2] + (1,) * len(leaf["shape"]))
    noise = random.standard_normal(shape) * spreads
    if moments := _find_filter_moments(program, leaf):
        mean, scale = moments
        drawn = mean + scale * noise
    else:
        with np.errstate(all="ignore"):
            uniform = low + (high - low) * random.random(shape)
            near_bound = np.minimum(np.maximum(low + abs(noise), 0), high - abs(noise))
            is_inside = (low < noise) & (noise < high)
            unbounded = np.where(is_inside, noise, near_bound)
            drawn = np.where(high - low < MAX_BOUNDED_RANGE, uniform, unbounded)
    drawn = np.nan_to_num(drawn, posinf=0, neginf=0)
    return np.asarray(np.clip(drawn.round() if bounds.is_whole else drawn, low, high))


def _find_filter_moments(program: PolicyProgram, leaf: Json) -> tuple[Array, Array] | None:
    """Return the mean and scale, if the leaf's first arithmetic is (leaf - mean) / scale."""
    names = {leaf["name"]}
    for node, next_node in pairwise(program.nodes("preprocess")):
        if node.inputs[0].name not in names:
            continue
        if node.op in _VALUE_PRESERVING_OPS:
            names.add(node.output.name)
        elif (node.op, next_node.op) == ("sub", "div"):
            mean, scale = (program.trace[op_node.inputs[1].name] for op_node in (node, next_node))
            if mean.size == scale.size == node.output.size:
                return mean.reshape(leaf["shape"]), scale.reshape(leaf["shape"])
    return None
