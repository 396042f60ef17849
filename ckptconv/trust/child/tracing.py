"""Tracing of a live network with torch.export."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from . import padding
from .errors import CannotExport, format_error_location, summarize_error
from .live import LiveNetwork

_DATA_DEPENDENCE_MARKERS = ("data-dependent", "data dependent", ".numpy()", "unbacked", "tolist")


class FlatNetwork(torch.nn.Module):  # type: ignore[misc]
    """The live network as a module that takes and returns only tensors.

        forward(*observation, *previous, *state) -> (dist_inputs, *next_state)

    A policy folder's state starts at zero. If the network's starts elsewhere, the state gets a
    flag as its last tensor, which is 0 in an episode's first step and 1 from then on.
    """

    def __init__(self, live: LiveNetwork, leaf_count: int) -> None:
        super().__init__()
        self.network = live.network  # so that its parameters are this module's too
        self.live = live
        previous_count = 2 if live.takes_previous else 0  # an action and a reward
        self.previous_start = leaf_count
        self.state_start = leaf_count + previous_count
        self.has_flag = any(bool(value.any()) for value in live.initial_state)

    @property
    def state_shapes(self) -> list[list[int]]:
        shapes = [list(value.shape) for value in self.live.initial_state]
        return [*shapes, []] if self.has_flag else shapes

    def zero_state(self, rows: int) -> list[Any]:
        return [torch.zeros(rows, *shape) for shape in self.state_shapes]

    def forward(self, *tensors: Any) -> Any:
        inputs = [tensor.clone() for tensor in tensors]  # a network may change them in place
        leaves = inputs[: self.previous_start]
        previous = inputs[self.previous_start : self.state_start]
        state = inputs[self.state_start :]
        next_flag = []
        if self.has_flag:
            has_started = state.pop()
            next_flag = [torch.ones_like(has_started)]
            state = self._apply_initial_state(state, has_started)
        with padding.zero_padded_rows(self.network):
            dist_inputs, next_state = self.live.forward(leaves, previous, state)

        rows = leaves[0].shape[0]  # not len(), which would make the export's batch size static
        results = [dist_inputs, *next_state, *next_flag]
        shapes = [[-1], *self.state_shapes]
        outputs = [results[index].reshape(rows, *shape) for index, shape in enumerate(shapes)]
        copies = tuple(output.float().clone() for output in outputs)
        return copies if len(copies) > 1 else copies[0]

    def _apply_initial_state(self, state: list[Any], has_started: Any) -> list[Any]:
        """Put the network's initial state into the rows whose episode has not started."""
        result = []
        for value, initial in zip(state, self.live.initial_state):
            ones = [1] * initial.dim()
            flag_per_row = has_started.reshape(-1, *ones)
            result.append(torch.where(flag_per_row > 0, value, initial))
        return result


def export_core_aten(module: Any, example: tuple[Any, ...]) -> Any:
    """Export a Core ATen program for inputs of exactly the example's shapes."""
    # oneDNN has operations of its own for recurrent layers.
    with torch.backends.mkldnn.flags(enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _export(module, example, dynamic_shapes=None).run_decompositions()


def export_dynamic_batch(module: Any, example: tuple[Any, ...]) -> Any:
    input_shapes = ({0: torch.export.Dim("batch")},) * len(example)
    # There is an entry for each parameter of forward(), and *inputs counts as one.
    return _export(module, example, dynamic_shapes=(input_shapes,))


def _export(module: Any, example: tuple[Any, ...], dynamic_shapes: Any) -> Any:
    """Run torch.export, which traces with fake tensors and so cannot branch on the data."""
    if not hasattr(torch, "export"):
        raise CannotExport(f"torch {torch.__version__} has no torch.export")
    try:
        return torch.export.export(module, example, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        if any(marker in str(error).lower() for marker in _DATA_DEPENDENCE_MARKERS):
            raise CannotExport(
                f"its Python code depends on its data{format_error_location(error)}"
            ) from error
        raise CannotExport(f"torch.export fails with {summarize_error(error)}") from error
