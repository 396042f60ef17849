"""The export of a network that cannot be lowered: torch's own files, reloaded and verified."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import recording, tracing
from .errors import CannotExport

_EXAMPLE_ROWS = 3  # in the batch that the network is traced with
_TOLERANCE = 1e-4


def save(
    flat: tracing.FlatNetwork, recorded: dict[str, Any], folder: str, opset: int | None
) -> None:
    """Write network.pt2, and network.onnx if there is an `opset`."""
    leaves, previous = recording.draw_inputs(flat.live, _EXAMPLE_ROWS)
    example = (*leaves, *previous, *flat.zero_state(_EXAMPLE_ROWS))
    program = tracing.export_dynamic_batch(flat, example)
    _compare(_save_program(program, os.path.join(folder, "network.pt2")), flat, recorded)
    if opset:
        _compare(_save_onnx(program, os.path.join(folder, "network.onnx"), opset), flat, recorded)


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
        outputs = loaded(*inputs)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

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
    input_names = [io.name for io in session.get_inputs()]

    def run(inputs: list[Any]) -> list[Any]:
        arrays = {name: inputs[index].numpy() for index, name in enumerate(input_names)}
        return [torch.from_numpy(output) for output in session.run(None, arrays)]

    return run


def _compare(
    run: Callable[[list[Any]], list[Any]], flat: tracing.FlatNetwork, recorded: dict[str, Any]
) -> None:
    for rows in recording.BATCH_SIZES:
        state = flat.zero_state(rows)
        for step, expected in enumerate(recorded[f"{rows}.dist_inputs"]):
            inputs = [recorded[f"{rows}.input{n}"][step] for n in range(flat.state_start)]
            dist_inputs, *state = run([*map(torch.from_numpy, inputs), *state])
            if not np.allclose(dist_inputs.numpy(), expected, _TOLERANCE, _TOLERANCE):
                difference = np.nanmax(abs(dist_inputs.numpy() - expected))
                raise CannotExport(f"the export and the live network differ by {difference:.3g}")
