"""Export a live network, load the files back, and compare them with it."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
import tree

_BATCHES, _STEPS = (1, 7), 8
_TOLERANCE = 1e-4


class Unfaithful(Exception):
    pass


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Tensors in and out. A policy folder's state starts at zero, so another start needs a flag."""

    def __init__(self, live: Any, leaves: int) -> None:
        super().__init__()
        self.network, self.live = live.network, live
        self.cuts = leaves, leaves + 2 * live.takes_previous
        self.has_flag = any(bool(value.any()) for value in live.state)

    def forward(self, *inputs: Any) -> Any:
        (first, second), flag = self.cuts, []
        state = list(inputs[second:])
        if self.has_flag:
            started, flag = state.pop(), [torch.ones_like(inputs[-1])]
            for index, start in enumerate(self.live.state):
                state[index] = torch.where(
                    started.reshape(-1, *[1] * start.dim()) > 0, state[index], start
                )
        logits, state = self.live.forward(list(inputs[:first]), list(inputs[first:second]), state)
        outputs = tuple(value.clone() for value in (logits, *state, *flag))
        return outputs if len(outputs) > 1 else outputs[0]


def _tensor(rows: list[Any]) -> Any:
    """As RLlib hands them over. Bounds of 1e38 stand for none, and would only give NaN."""
    array = np.stack(rows)
    if array.dtype.kind == "f":
        array = np.where(abs(array) > 1e6, np.random.standard_normal(array.shape), array).astype(
            np.float32
        )
    return torch.from_numpy(array)


def _draw(live: Any, rows: int) -> tuple[list[Any], list[Any]]:
    drawn = [tree.flatten(live.draw()) for _ in range(rows)]
    leaves = [_tensor([row[index] for row in drawn]) for index in range(len(drawn[0]))]
    if not live.takes_previous:
        return leaves, []
    actions = _tensor([live.actions.sample() for _ in range(rows)])
    return leaves, [actions if actions.is_floating_point() else actions.long(), torch.randn(rows)]


def export(live: Any, folder: str, opset: int | None) -> dict[str, Any]:
    if not hasattr(torch, "export"):
        raise Unfaithful(f"torch {torch.__version__} has no torch.export")
    torch.manual_seed(0)
    np.random.seed(0)
    for space in (
        live.space,
        getattr(live.space, "original_space", None),
        getattr(live, "actions", None),
    ):
        if space is not None:
            space.seed(0)
    leaves, previous = _draw(live, 3)
    flat = _Flat(live, len(leaves)).eval()
    shapes = [list(value.shape) for value in live.state] + [[]] * flat.has_flag
    example = (*leaves, *previous, *(torch.zeros(3, *shape) for shape in shapes))
    with torch.no_grad():
        flat(*example)  # so that a network's own error is the one reported
        batch = {0: torch.export.Dim("batch")}
        program = torch.export.export(
            flat, example, dynamic_shapes=((batch,) * len(example),), strict=False
        )
        runners = [_saved_program(program, os.path.join(folder, "network.pt2"))]
        if opset:
            runners.append(_saved_onnx(program, os.path.join(folder, "network.onnx"), opset))
        compared = _compare(live, runners, shapes)
    return {
        **compared,
        "width": len(compared["dist_inputs"][0]),
        "observation": [[list(leaf.shape[1:]), leaf.numpy().dtype.name] for leaf in leaves],
        "takes_previous": live.takes_previous,
        "state": shapes,
    }


def _saved_program(program: Any, path: str) -> Any:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            for key in ("stack_trace", "from_node"):  # they hold this machine's paths and addresses
                node.meta.pop(key, None)
    torch.export.save(program, path)
    loaded = torch.export.load(path).module()
    return lambda inputs: tree.flatten(loaded(*inputs))


def _saved_onnx(program: Any, path: str, opset: int) -> Any:
    import onnx
    import onnxruntime

    model = torch.onnx.export(
        program, (), dynamo=True, opset_version=opset, verbose=False
    ).model_proto
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        del part.metadata_props[:]
    onnx.save(model, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: [
        torch.from_numpy(a)
        for a in session.run(None, {n: inputs[i].numpy() for i, n in enumerate(names)})
    ]


def _compare(live: Any, runners: list[Any], shapes: list[list[int]]) -> dict[str, Any]:
    """Over a few steps, with each side carrying its own state."""
    worst, all_logits, all_actions = 0.0, [], []
    for rows in _BATCHES:
        state = [value.expand(rows, *value.shape).clone() for value in live.state]
        states = [[torch.zeros(rows, *shape) for shape in shapes] for _ in runners]
        for _ in range(_STEPS):
            leaves, previous = _draw(live, rows)
            logits, state, actions = live.reference(leaves, previous, state)
            for index, runner in enumerate(runners):
                got, *states[index] = runner([*leaves, *previous, *states[index]])
                gap = float(torch.where(got == logits, 0, (got - logits).abs()).max())
                if not torch.allclose(got, logits, rtol=_TOLERANCE, atol=_TOLERANCE):
                    raise Unfaithful(f"the export and the live network differ by {gap:.3g}")
                worst = max(worst, gap)
            all_logits += logits.tolist()
            all_actions += actions.tolist()
    return {"difference": worst, "dist_inputs": all_logits, "actions": all_actions}
