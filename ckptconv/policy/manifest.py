"""policy.json: a lowered policy as plain data, for the runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptconv.core.spaces import Path, Space
from ckptconv.policy.graph import REWARD, Graph, Node, Value
from ckptconv.policy.lowering.lower import Lowered
from ckptconv.policy.lowering.observations import port_names
from ckptconv.policy.runtime.policy import FORMAT_VERSION


@dataclass(frozen=True)
class Ports:
    """The network's inputs and outputs, in the order of its forward()."""

    inputs: list[Value]
    outputs: list[Value]


def network_ports(lowered: Lowered) -> Ports:
    """What the network's nodes read from earlier stages, and what later ones need of them."""
    g, outputs = lowered.graph, lowered.outputs
    made = {node.output for node in g.nodes("network")}
    read = dict.fromkeys(value for node in g.nodes("network") for value in node.inputs)
    outside = [v for v in read if v not in made and v.name not in g.weights | g.constants]
    states = [state for state, following in g.state.items() if following in made]
    return Ports(
        [value for value in outside if value not in states] + states,
        [
            outputs.dist_inputs,
            *filter(None, [outputs.value]),
            *(g.state[state] for state in states),
        ],
    )


def onnx_inputs(g: Graph, ports: Ports) -> list[Value]:
    return [*g.observation.values(), *([REWARD] if uses_reward(g, ports) else []), *g.state]


def onnx_outputs(lowered: Lowered) -> dict[str, Value]:
    g, names = lowered.graph, port_names("action", lowered.actions)
    outputs = {names[path]: value for path, value in g.action.items()}
    outputs["dist_inputs"] = lowered.outputs.dist_inputs
    if lowered.outputs.value:
        outputs["value"] = lowered.outputs.value
    return outputs | {f"next_{state.name}": following for state, following in g.state.items()}


def uses_reward(g: Graph, ports: Ports) -> bool:
    return REWARD in ports.inputs or any(REWARD in node.inputs for node in g.nodes())


def weights_alone(names: list[str], source: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "source": source, "weights": names}


def describe(
    lowered: Lowered, ports: Ports, backends: list[str], exported: bool, source: Mapping[str, Any]
) -> dict[str, Any]:
    g, seen, outputs = lowered.graph, lowered.observation, lowered.outputs
    takes_observation_only = set(ports.inputs) == set(seen.values.values())
    network_input = _layout(seen.space, lambda path, _: {"name": seen.values[path].name})
    return weights_alone(list(g.weights), source) | {
        "algorithm": lowered.algorithm,
        "observation_space": str(seen.original),
        "action_space": str(lowered.actions),
        "settings": {key: setting._asdict() for key, setting in lowered.settings.items()},
        "backends": backends,
        "exported": exported,
        "observation": _layout(seen.original, lambda path, leaf: _input(g.observation[path], leaf)),
        "uses_reward": uses_reward(g, ports),
        "state": [_port(state) | {"next": following.name} for state, following in g.state.items()],
        "network": {
            "inputs": [value.name for value in ports.inputs],
            "outputs": [value.name for value in ports.outputs],
            "observation": network_input if takes_observation_only else None,
            "width": outputs.dist_inputs.size,
        },
        "dist_inputs": outputs.dist_inputs.name,
        "value": outputs.value and outputs.value.name,
        "action": _layout(lowered.actions, lambda path, _: {"name": g.action[path].name}),
        "onnx_outputs": {port: value.name for port, value in onnx_outputs(lowered).items()},
        "stages": {name: [_node(node) for node in nodes] for name, nodes in g.stages.items()},
    }


def _layout(space: Space, leaf: Callable[[Path, Space], Any], path: Path = ()) -> Any:
    if not space.is_nested:
        return leaf(path, space)
    parts = [[key, _layout(child, leaf, (*path, key))] for key, child in space.children.items()]
    return {"kind": space.kind, "parts": parts}


def _port(value: Value) -> dict[str, Any]:
    return {"name": value.name, "shape": list(value.shape), "dtype": value.dtype}


def _input(value: Value, leaf: Space) -> dict[str, Any]:
    return _port(value) | ({"sizes": list(leaf.sizes)} if leaf.sizes else {})


def _node(node: Node) -> dict[str, Any]:
    entry = {"op": node.op, "in": [value.name for value in node.inputs], "out": node.output.name}
    return entry | ({"with": dict(node.options)} if node.options else {})
