"""The layers of a TensorFlow policy, by the names that RLlib gives them in graph mode."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.refusals import CannotRun

# TensorFlow adds _1, _2 and so on to a name that an earlier network has taken.
_STOCK_LAYER = re.compile(
    r"(?P<name>(fc_|fc_value_|conv|conv_value_|post_fcnet_)[0-9]{1,6}|(fc|conv|conv_value|value)_out)"
    r"(_[0-9]+)?"
)
_POLICY_OUTPUTS = {"fc_out", "conv_out"}
_VALUE_OUTPUTS = {"value_out", "conv_value_out"}
_LAYER_NORM_EPS = 1e-3

Network = Mapping[str, str]  # each layer's path, by RLlib's name for the layer, such as fc_1


@dataclass(frozen=True)
class TfLayers:
    """A policy's layers. A layer's path is its variables' names up to the last slash."""

    graph: Graph
    # For each variable's name in graph mode, its name in the checkpoint, in the checkpoint's order.
    names: Mapping[str, str]

    def find(self, pattern: str) -> list[str]:
        """Return the paths that end with `pattern`, in the checkpoint's order."""
        compiled = re.compile(rf"(.*/)?({pattern})")
        paths = dict.fromkeys(name.rpartition("/")[0] for name in self.names)
        return list(filter(compiled.fullmatch, paths))

    def find_one(self, pattern: str) -> str:
        """Return the single path that ends with `pattern`, or raise."""
        found = self.find(pattern)
        if len(found) != 1:
            raise CannotRun(f"its weights should have one layer {pattern}, and have {len(found)}")
        return found[0]

    def find_unnamed(self, kind: str) -> list[str]:
        """Return the layers that Keras named automatically, in creation order: dense, dense_1..."""
        return sorted(self.find(rf"{kind}(_[0-9]{{1,6}})?"), key=get_creation_order)

    @cached_property
    def networks(self) -> list[Network]:
        """The default networks among the layers. SAC has three: the actor and its Q-networks."""
        networks: list[dict[str, str]] = [{}]
        for name, path in self._find_stock_layers():
            current = networks[-1].keys()
            is_complete = current & _POLICY_OUTPUTS and current & _VALUE_OUTPUTS
            if name in current or (is_complete and not name.startswith("post_fcnet")):
                networks.append({})
            networks[-1][name] = path
        return list(networks)

    @cached_property
    def input_networks(self) -> list[Network]:
        """The subnetworks of a ComplexInputNetwork, each of which ends with a value layer."""
        networks: list[dict[str, str]] = [{}]
        for name, path in self._find_stock_layers():
            networks[-1][name] = path
            if name in _VALUE_OUTPUTS:
                networks.append({})
        return list(networks[:-1])

    def _find_stock_layers(self) -> Iterator[tuple[str, str]]:
        """Yield RLlib's name and the path of each layer of a default network."""
        for path in self.find(".*"):
            if match := _STOCK_LAYER.fullmatch(path.rpartition("/")[2]):
                yield match["name"], path

    def saved_name(self, variable: str) -> str:
        return self.names.get(variable, variable)

    def dense(self, x: Value, path: str, activation: object = None) -> Value:
        kernel, bias = self.saved_name(f"{path}/kernel"), self.saved_name(f"{path}/bias")
        output = layers.affine(self.graph, x, kernel, bias, transposed=True)
        return layers.activate(self.graph, output, activation)

    def layer_norm(self, x: Value, path: str) -> Value:
        names = (self.saved_name(f"{path}/{part}") for part in ("gamma", "beta"))
        gamma, beta = (self.graph.weight(name, x.shape[-1]) for name in names)
        return self.graph.op("layer_norm", x, gamma, beta, options={"eps": _LAYER_NORM_EPS})

    def with_free_log_std(self, means: Value) -> Value:
        for variable, saved_name in self.names.items():
            if variable.rpartition("/")[2] == "log_std":
                return layers.append_free_log_std(self.graph, means, saved_name)
        return means


def list_numbered_layers(network: Network, prefix: str) -> list[str]:
    """Return the paths of the layers named `prefix` plus a number, sorted by that number."""
    numbers = [name.removeprefix(prefix) for name in network if name.startswith(prefix)]
    return [network[prefix + number] for number in sorted(filter(str.isdecimal, numbers), key=int)]


def get_creation_order(path: str) -> tuple[int, str]:
    """Return a key that sorts layers of one name by the number that TensorFlow added to it."""
    name = path.rpartition("/")[2]
    return len(name), name
