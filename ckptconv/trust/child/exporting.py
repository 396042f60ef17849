"""Export a live network, load the files back, and compare them with it.

Throughout, `live` is a LiveModule or a LiveModel from rebuilding.py. Its inputs are three lists
of tensors: the leaves of the observation, the previous action and reward (or nothing), and the
state. This may run on a Python older than 3.10, which has no zip(strict=True).
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree

_EXAMPLE_ROWS = 3  # in the batch that the network is traced with
_COMPARED_BATCH_SIZES = (1, 7)
_COMPARED_STEPS = 8  # for each batch size
_TOLERANCE = 1e-4
_LARGEST_SANE_DRAW = 1e6


class Unfaithful(Exception):
    """There can be no export that acts as the live network does. The message says why."""


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The live network as a module that takes and gives nothing but tensors.

        forward(*observation, *previous, *state) -> (dist_inputs, *next_state)

    A policy folder's state starts at zero. If the network's starts elsewhere, the state gets a
    flag as its last tensor, which is 0 in an episode's first step and 1 from then on.
    """

    def __init__(self, live: Any, leaf_count: int) -> None:
        super().__init__()
        self.network = live.network  # so that its parameters are this module's too
        self.live = live
        previous_count = 2 if live.takes_previous else 0  # an action and a reward
        self.previous_start = leaf_count
        self.state_start = leaf_count + previous_count
        self.has_flag = any(bool(value.any()) for value in live.initial_state)

    def forward(self, *inputs: Any) -> Any:
        leaves = list(inputs[: self.previous_start])
        previous = list(inputs[self.previous_start : self.state_start])
        state = list(inputs[self.state_start :])
        next_flag = []
        if self.has_flag:
            has_started = state.pop()
            next_flag = [torch.ones_like(has_started)]
            state = self._initial_unless_started(state, has_started)
        dist_inputs, next_state = self.live.forward(leaves, previous, state)
        outputs = tuple(value.clone() for value in (dist_inputs, *next_state, *next_flag))
        return outputs if len(outputs) > 1 else outputs[0]

    def _initial_unless_started(self, state: list[Any], has_started: Any) -> list[Any]:
        """Put the network's initial state into the rows whose episode has not started."""
        result = []
        for index, initial in enumerate(self.live.initial_state):
            ones = [1] * initial.dim()
            flag_per_row = has_started.reshape(-1, *ones)
            result.append(torch.where(flag_per_row > 0, state[index], initial))
        return result


def export(live: Any, folder: str, opset: int | None) -> dict[str, Any]:
    """Write network.pt2, and network.onnx if there is an `opset`, and check both.

    Return the shapes of the inputs, and the live network's results on the observations drawn.
    """
    if not hasattr(torch, "export"):
        raise Unfaithful(f"torch {torch.__version__} has no torch.export")
    _seed_everything(live)
    leaves, previous = _draw_inputs(live, _EXAMPLE_ROWS)
    flat = _Flat(live, len(leaves)).eval()
    state_shapes = [list(value.shape) for value in live.initial_state]
    if flat.has_flag:
        state_shapes.append([])
    example = (*leaves, *previous, *_zeros(_EXAMPLE_ROWS, state_shapes))

    with torch.no_grad():
        program = _trace(flat, example)
        runners = [_save_program(program, os.path.join(folder, "network.pt2"))]
        if opset:
            runners.append(_save_onnx(program, os.path.join(folder, "network.onnx"), opset))
        compared = _compare(live, runners, state_shapes)
    return {
        **compared,
        "width": len(compared["dist_inputs"][0]),
        "observation": [[list(leaf.shape[1:]), leaf.numpy().dtype.name] for leaf in leaves],
        "takes_previous": live.takes_previous,
        "state": state_shapes,
    }


def _seed_everything(live: Any) -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    spaces = [
        live.observation_space,
        getattr(live.observation_space, "original_space", None),
        getattr(live, "action_space", None),
    ]
    for space in spaces:
        if space is not None:
            space.seed(0)


def _draw_inputs(live: Any, rows: int) -> tuple[list[Any], list[Any]]:
    """Draw a random batch: the observation's leaves, and the previous action and reward if used."""
    observations = [tree.flatten(live.draw_observation()) for _ in range(rows)]
    leaves = []
    for index in range(len(observations[0])):
        leaves.append(_stack([observation[index] for observation in observations]))
    if not live.takes_previous:
        return leaves, []
    actions = _stack([live.action_space.sample() for _ in range(rows)])
    if not actions.is_floating_point():
        actions = actions.long()
    rewards = torch.randn(rows)
    return leaves, [actions, rewards]


def _stack(rows: list[Any]) -> Any:
    """Stack samples of a space into one tensor, with floats as float32 as RLlib hands them over."""
    array = np.stack(rows)
    if array.dtype.kind == "f":
        # Bounds such as 1e38 stand for no bounds, and values drawn between them only give NaN.
        is_huge = abs(array) > _LARGEST_SANE_DRAW
        array = np.where(is_huge, np.random.standard_normal(array.shape), array)
        array = array.astype(np.float32)
    return torch.from_numpy(array)


def _zeros(rows: int, shapes: list[list[int]]) -> list[Any]:
    return [torch.zeros(rows, *shape) for shape in shapes]


def _trace(flat: _Flat, example: tuple[Any, ...]) -> Any:
    """Return the network as a torch.export program, for a batch of any size."""
    flat(*example)  # a plain run first, so that a network's own error is the one reported
    dynamic_batch = {0: torch.export.Dim("batch")}
    for_each_input = (dynamic_batch,) * len(example)
    # There is an entry for each parameter of forward(), and *inputs counts as one.
    return torch.export.export(flat, example, dynamic_shapes=(for_each_input,), strict=False)


def _save_program(program: Any, path: str) -> Callable[[list[Any]], list[Any]]:
    """Save the program, and return a function that runs what was saved."""
    for module in program.graph_module.modules():
        if not hasattr(module, "graph"):
            continue
        for node in module.graph.nodes:
            # These hold this machine's paths and addresses.
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
    torch.export.save(program, path)
    loaded = torch.export.load(path).module()

    def run(inputs: list[Any]) -> list[Any]:
        return list(tree.flatten(loaded(*inputs)))

    return run


def _save_onnx(program: Any, path: str, opset: int) -> Callable[[list[Any]], list[Any]]:
    """Save the program as ONNX, without metadata, and return a function that runs the file."""
    import onnx
    import onnxruntime

    converted = torch.onnx.export(program, (), dynamo=True, opset_version=opset, verbose=False)
    model = converted.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]
    onnx.save(model, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    input_names = [port.name for port in session.get_inputs()]

    def run(inputs: list[Any]) -> list[Any]:
        arrays = {name: inputs[index].numpy() for index, name in enumerate(input_names)}
        return [torch.from_numpy(output) for output in session.run(None, arrays)]

    return run


def _compare(live: Any, runners: list[Any], state_shapes: list[list[int]]) -> dict[str, Any]:
    """Run the live network and each export side by side, with each carrying its own state.

    Return the largest difference between them, and the live network's dist_inputs and actions.
    """
    largest_difference = 0.0
    all_dist_inputs = []
    all_actions = []
    for rows in _COMPARED_BATCH_SIZES:
        live_state = [value.expand(rows, *value.shape).clone() for value in live.initial_state]
        runner_states = [_zeros(rows, state_shapes) for _ in runners]
        for _ in range(_COMPARED_STEPS):
            leaves, previous = _draw_inputs(live, rows)
            expected = live.reference(leaves, previous, live_state)
            live_state = expected.state
            for index, run in enumerate(runners):
                dist_inputs, *next_state = run([*leaves, *previous, *runner_states[index]])
                runner_states[index] = next_state
                difference = _checked_difference(dist_inputs, expected.dist_inputs)
                largest_difference = max(largest_difference, difference)
            all_dist_inputs += expected.dist_inputs.tolist()
            all_actions += expected.actions.tolist()
    return {
        "difference": largest_difference,
        "dist_inputs": all_dist_inputs,
        "actions": all_actions,
    }


def _checked_difference(actual: Any, expected: Any) -> float:
    """Return the largest difference between two tensors, and refuse one beyond the tolerance."""
    # Equal entries are set apart, since two equal infinities would differ by NaN.
    differences = torch.where(actual == expected, 0, (actual - expected).abs())
    largest = float(differences.max())
    if not torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise Unfaithful(f"the export and the live network differ by {largest:.3g}")
    return largest
