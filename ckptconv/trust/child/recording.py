"""A recording of a few steps of the live network, on inputs sampled from its spaces.

For each batch size B the arrays are "B.input0", "B.input1" and so on, "B.dist_inputs" and perhaps
"B.actions". The first axis of each counts the steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from . import padding
from .errors import CannotBuild, CannotExport, MissingSettings, summarize_error
from .live import LiveNetwork

BATCH_SIZES = (1, 7)
STEPS = 8
_MAX_SAMPLE_MAGNITUDE = 1e6


def record(live: LiveNetwork) -> dict[str, Any]:
    original = getattr(live.observation_space, "original_space", None)
    for space in (live.observation_space, original, live.action_space):
        if space is not None:
            space.seed(0)
    arrays = {}
    for rows in BATCH_SIZES:
        try:
            with padding.enable_fast_path(live.network):
                steps = _run_steps(live, rows)
        except (CannotBuild, MissingSettings, CannotExport):
            raise
        except Exception as error:
            raise CannotExport(
                f"on a batch of {rows} drawn from its space, it fails with {summarize_error(error)}"
            ) from error
        for key in steps[0]:
            arrays[f"{rows}.{key}"] = np.stack([step[key] for step in steps])
    return arrays


def _run_steps(live: LiveNetwork, rows: int) -> list[dict[str, Any]]:
    state = live.make_initial_state(rows)
    steps = []
    for _ in range(STEPS):
        leaves, previous = draw_inputs(live, rows)
        step = {f"input{n}": tensor.numpy().copy() for n, tensor in enumerate(leaves + previous)}
        result = live.reference(leaves, previous, state)
        state = result.state
        step["dist_inputs"] = result.dist_inputs.detach().float().reshape(rows, -1).numpy().copy()
        steps.append(step if result.actions is None else {**step, "actions": result.actions})
    return steps


def draw_inputs(live: LiveNetwork, rows: int) -> tuple[list[Any], list[Any]]:
    """Draw a random batch: the observation's leaves, and the previous action and reward if used."""
    observations = [live.draw_observation() for _ in range(rows)]
    if padding.find_packing_encoders(live.network):
        observations = list(map(padding.pad_at_random, observations))
    leaves = [_stack(samples) for samples in zip(*observations)]
    return leaves, draw_previous(live, rows) if live.takes_previous else []


def draw_previous(live: LiveNetwork, rows: int) -> list[Any]:
    actions = _stack([live.action_space.sample() for _ in range(rows)])
    return [actions if actions.is_floating_point() else actions.long(), torch.randn(rows)]


def _stack(rows: Sequence[Any]) -> Any:
    """Stack samples of a space into one tensor, with floats as float32 as frameworks pass them."""
    array = np.stack(rows)
    # Bounds such as 1e38 mean unbounded, and values sampled between them only produce NaN.
    is_huge = abs(array.astype(float)) > _MAX_SAMPLE_MAGNITUDE
    replacements = np.random.standard_normal(array.shape)
    if array.dtype.kind == "f":
        return torch.from_numpy(np.where(is_huge, replacements, array).astype(np.float32))
    return torch.from_numpy(np.where(is_huge, abs(replacements), array).astype(array.dtype))
