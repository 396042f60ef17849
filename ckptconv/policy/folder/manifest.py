"""policy.json: a policy's graph as plain data, for the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptconv.core.spaces import Path, Space
from ckptconv.policy.graph import REWARD, Graph, Node, Value
from ckptconv.policy.lowering.lower import PolicyGraph
from ckptconv.policy.lowering.observations import make_io_names
from ckptconv.policy.outline import describe_layers

# A folder uses the oldest format that can describe it, so that an older policy.py can load it too.
_FIRST_FORMAT = 1
_SECOND_FORMAT = 2  # adds masks and the primitives below
_SECOND_FORMAT_OPS = {
    "matmul",
    "take",
    "sqrt",
    "sin",
    "cos",
    "atan",
    "floor",
    "max",
    "less",
    "equal",
    "where",
    "lookup",
    "gather",
    "cast",  # the first format has these two, but not on torch
    "sign",
}


@dataclass(frozen=True)
class NetworkIo:
    """The network's inputs and outputs, in the order of its forward()."""

    inputs: list[Value]
    outputs: list[Value]


def find_network_io(policy_graph: PolicyGraph) -> NetworkIo:
    """Find what the network stage reads from earlier stages, and what later ones need of it.

    The states that the network itself updates come last, among both the inputs and the outputs.
    """
    graph = policy_graph.graph
    written = {node.output for node in graph.nodes("network")}
    own_states = {state: value for state, value in graph.state.items() if value in written}
    stored_names = graph.weights.keys() | graph.constants.keys()

    values_read = [value for node in graph.nodes("network") for value in node.inputs]
    inputs = []
    for value in dict.fromkeys(values_read):  # once each, in the order of first use
        is_internal = value in written or value.name in stored_names
        if not is_internal and value not in own_states:
            inputs.append(value)

    outputs = [policy_graph.outputs.dist_inputs]
    if policy_graph.outputs.value:
        outputs.append(policy_graph.outputs.value)
    return NetworkIo(inputs=[*inputs, *own_states.keys()], outputs=[*outputs, *own_states.values()])


def _name_onnx_outputs(policy_graph: PolicyGraph) -> dict[str, str]:
    """Map each output name of policy.onnx to the name of its graph value."""
    graph = policy_graph.graph
    action_names = make_io_names("action", policy_graph.actions)
    outputs = {action_names[path]: value.name for path, value in graph.action.items()}
    outputs["dist_inputs"] = policy_graph.outputs.dist_inputs.name
    if policy_graph.outputs.value:
        outputs["value"] = policy_graph.outputs.value.name
    for state, next_value in graph.state.items():
        outputs[f"next_{state.name}"] = next_value.name
    return outputs


def _uses_reward(graph: Graph, network_io: NetworkIo) -> bool:
    if REWARD in network_io.inputs:  # an exported network reads it without any node of ours
        return True
    return any(REWARD in node.inputs for node in graph.nodes())


def describe_weights(names: list[str], source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the policy.json of a weights-only folder."""
    return {"format_version": _FIRST_FORMAT, "source": source, "weights": names}


def describe(
    policy_graph: PolicyGraph, network_io: NetworkIo, exported: bool, source: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the policy.json of a runnable policy. If `exported`, its network is policy.pt2."""
    graph = policy_graph.graph
    value = policy_graph.outputs.value
    header = describe_weights(list(graph.weights), source)
    if graph.mask:
        header["mask"] = _describe_value(graph.mask)
    if graph.mask or any(node.op in _SECOND_FORMAT_OPS for node in graph.nodes("network")):
        header["format_version"] = _SECOND_FORMAT
    if robot := policy_graph.describe_robot():
        header["robot"] = robot
    return header | {
        "algorithm": policy_graph.algorithm,
        "observation_space": str(policy_graph.observation.original),
        "action_space": str(policy_graph.actions),
        "settings": {key: vars(setting) for key, setting in policy_graph.settings.items()},
        "backends": [],  # filled in as the folder is planned
        "distribution": str(policy_graph.outputs.distribution),
        "layers": describe_layers(graph.nodes("network")),
        "exported": exported,
        "observation": _describe_observation(graph, policy_graph.observation.original),
        "uses_reward": _uses_reward(graph, network_io),
        "state": _describe_states(graph),
        "network": _describe_network(policy_graph, network_io),
        "dist_inputs": policy_graph.outputs.dist_inputs.name,
        "value": value.name if value else None,
        "action": _describe_action(graph, policy_graph.actions),
        "onnx_outputs": _name_onnx_outputs(policy_graph),
        "stages": _describe_stages(graph),
    }


def _describe_observation(graph: Graph, space: Space) -> dict[str, Any]:
    """Return the observation's layout, with what the runtime checks each leaf against."""
    entries = {}
    for path, leaf in space.leaves():
        entries[path] = _describe_value(graph.observation[path])
        if leaf.sizes:
            entries[path]["sizes"] = list(leaf.sizes)
        else:
            entries[path] |= _describe_bounds(leaf)
        if path in graph.axis_permutations:
            entries[path]["other_layout"] = list(graph.axis_permutations[path])
    return _make_layout(space, entries)


def _describe_action(graph: Graph, space: Space) -> dict[str, Any]:
    entries: dict[Path, dict[str, Any]] = {}
    for path, leaf in space.leaves():
        bounds = _describe_bounds(leaf) if leaf.kind == "Box" else {}
        entries[path] = {"name": graph.action[path].name, **bounds}
    return _make_layout(space, entries)


def _describe_bounds(leaf: Space) -> dict[str, Any]:
    """Return a leaf's bounds. JSON has no infinity, so null is unbounded."""
    if leaf.kind == "MultiBinary":
        return {"low": [0], "high": [1], "is_whole": True}
    bounds: dict[str, Any] = {"is_whole": "float" not in leaf.dtype}
    for key, bound in (("low", leaf.low), ("high", leaf.high)):
        entries = np.ravel(bound).astype(float)
        if (entries == entries[:1]).all():
            entries = entries[:1]
        bounds[key] = np.where(np.isfinite(entries), entries, np.array(None)).tolist()
    return bounds


def _describe_states(graph: Graph) -> list[dict[str, Any]]:
    return [
        _describe_value(state) | {"next": next_value.name}
        for state, next_value in graph.state.items()
    ]


def _describe_network(policy_graph: PolicyGraph, network_io: NetworkIo) -> dict[str, Any]:
    """Describe the network's inputs and outputs, and the observation's nesting if it is alone."""
    preprocessed = policy_graph.observation
    layout = None
    if set(network_io.inputs) == set(preprocessed.values.values()):
        entries = {path: {"name": value.name} for path, value in preprocessed.values.items()}
        layout = _make_layout(preprocessed.space, entries)
    return {
        "inputs": [value.name for value in network_io.inputs],
        "outputs": [value.name for value in network_io.outputs],
        "observation": layout,
        "width": policy_graph.outputs.dist_inputs.size,
    }


def _describe_stages(graph: Graph) -> dict[str, list[dict[str, Any]]]:
    return {stage: list(map(_describe_node, nodes)) for stage, nodes in graph.stages.items()}


def _describe_node(node: Node) -> dict[str, Any]:
    input_names = [value.name for value in node.inputs]
    entry: dict[str, Any] = {"op": node.op, "in": input_names, "out": node.output.name}
    if node.options:
        entry["with"] = dict(node.options)
    return entry


def _describe_value(value: Value) -> dict[str, Any]:
    return {"name": value.name, "shape": list(value.shape), "dtype": value.dtype}


def _make_layout(
    space: Space, entries: Mapping[Path, dict[str, Any]], path: Path = ()
) -> dict[str, Any]:
    """Nest the leaves' entries as the space is nested: {"kind": ..., "parts": [[key, layout]]}."""
    if not space.is_nested:
        return entries[path]
    children = space.children.items()
    parts = [[key, _make_layout(child, entries, (*path, key))] for key, child in children]
    return {"kind": space.kind, "parts": parts}
