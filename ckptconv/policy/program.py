"""A policy in the form that its folder stores, whether just extracted or read back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ckptconv import limits
from ckptconv.core.arrays import Array, to_numpy
from ckptconv.core.spaces import Path
from ckptconv.core.tensor import Tensor
from ckptconv.policy.graph import REWARD, Node, Value
from ckptconv.policy.runtime import policy as runtime

Json = dict[str, Any]
GREEDY_STAGES = ("preprocess", "network", "greedy", "finish")
_INDEX_INPUT_POSITION = {"lookup": 0, "gather": 1}  # which input of the op holds the indexes


@dataclass(frozen=True)
class PolicyProgram:
    """policy.json and its tensors. Back ends write their files from this, and commands run it."""

    spec: Json
    tensors: Mapping[str, Tensor]
    label: str  # the checkpoint or folder to name in messages
    # The files of a network that torch exported, which we cannot regenerate.
    files: Mapping[str, bytes] = field(default_factory=dict)
    onnx_network: bytes | None = None  # that network in ONNX, not yet joined to the other stages

    @property
    def has_lowered_network(self) -> bool:
        """Whether the network is made of our primitives, so that it runs on NumPy."""
        return bool(self.spec.get("stages", {}).get("network"))

    @property
    def has_network(self) -> bool:
        return self.has_lowered_network or bool(self.spec.get("exported"))

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: to_numpy(tensor) for name, tensor in self.tensors.items()}

    def leaves(self, key: str) -> dict[Path, Json]:
        """Return the entry of each array of the "observation" or the "action", sorted by path."""
        return dict(sorted(runtime._leaves(self.spec[key]), key=lambda leaf: leaf[0]))

    @property
    def states(self) -> dict[Value, str]:
        """Each state, mapped to the name of its value in the next step."""
        return {_parse_value(state): state["next"] for state in self.spec["state"]}

    @property
    def inputs(self) -> list[Value]:
        """The inputs of a step: the observation, any reward or mask, and the states."""
        inputs = [_parse_value(leaf) for leaf in self.leaves("observation").values()]
        if self.spec["uses_reward"]:
            inputs.append(REWARD)
        if "mask" in self.spec:
            inputs.append(_parse_value(self.spec["mask"]))
        return [*inputs, *self.states]

    def nodes(self, *stages: str) -> Iterator[Node]:
        """Yield the nodes of these stages, or else of the whole greedy policy."""
        for stage in stages or GREEDY_STAGES:
            for node in self.spec["stages"][stage]:
                inputs = tuple(map(self.value, node["in"]))
                yield Node(node["op"], inputs, self.value(node["out"]), node.get("with", {}))

    def value(self, name: str) -> Value:
        array = self.trace[name]
        shape = array.shape if name in self.tensors else array.shape[1:]
        return Value(name, shape, array.dtype.name)

    @cached_property
    def trace(self) -> dict[str, Array]:
        """Every value of one greedy step on zero inputs, which gives their shapes and dtypes."""
        values = self.arrays | {value.name: self._zeros(value) for value in self.inputs}
        for stage in GREEDY_STAGES:
            if stage == "network" and not self.has_lowered_network:
                values |= self._make_placeholder_outputs()
            for node in self.spec["stages"][stage]:
                if node["out"] in values:
                    raise ValueError(f"{node['out']} is written twice")
                values[node["out"]] = self._evaluate_node(node, values)
        return values

    def _zeros(self, value: Value) -> Array:
        limits.check(self.label, "numbers in a value", value.size, limits.POLICY_VALUE)
        return np.zeros((1, *value.shape), value.dtype)

    def _make_placeholder_outputs(self) -> dict[str, Array]:
        """Return zeros for the outputs of a network that is exported or supplied by the user."""
        network_io = self.spec["network"]
        results = [Value(self.spec["dist_inputs"], (network_io["width"],))]
        for state, next_name in self.states.items():
            if next_name in network_io["outputs"]:
                results.append(replace(state, name=next_name))
        return {value.name: self._zeros(value) for value in results}

    def _evaluate_node(self, node: Json, values: Mapping[str, Array]) -> Array:
        arguments = [values[name] for name in node["in"]]
        if (position := _INDEX_INPUT_POSITION.get(node["op"])) is not None:
            # The traced indexes may be out of range.
            arguments[position] = np.zeros_like(arguments[position])
        with np.errstate(all="ignore"):
            result = np.asarray(runtime.NUMPY[node["op"]](*arguments, **node.get("with", {})))
        if result.dtype.kind not in "biuf":
            raise TypeError(f"{node['out']} is not numeric")
        limits.check(self.label, "numbers in a value", result.size, limits.POLICY_VALUE)
        return result

    def load(self, backend: str = "numpy", file: bytes = b"") -> runtime.Policy:
        """Load the policy on our own runtime. `file` is the file that the back end runs, if any."""
        contents = runtime._Contents(self.arrays, file)
        return runtime.Policy(contents, self.spec, backend, network=None, seed=0)


def _parse_value(entry: Json) -> Value:
    return Value(entry["name"], tuple(entry["shape"]), np.dtype(entry["dtype"]).name)
