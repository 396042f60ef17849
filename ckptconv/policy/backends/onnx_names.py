"""The inputs and outputs of rsl_rl's exporter, for the runtimes on robots that expect them.

obs, h_in, c_in -> actions, h_out, c_out. Each state is [layers, batch, size].
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ckptconv.errors import UnsupportedError
from ckptconv.policy.graph import Value
from ckptconv.policy.program import PolicyProgram

_STATE = re.compile(r"state\.(?P<kind>[hc])[0-9]*")


@dataclass(frozen=True)
class Ports:
    """The values of a policy that get rsl_rl's names."""

    observation: Value
    action: Value
    layers: dict[str, list[Value]]  # the states of each layer, for "h" and for "c"


def find_ports(program: PolicyProgram) -> Ports:
    """Return the values to rename, or raise if the policy has others than rsl_rl's can."""
    others = [value for value in program.inputs if value not in program.states]
    actions = [program.value(leaf["name"]) for leaf in program.leaves("action").values()]
    layers: dict[str, list[Value]] = {}
    for state in program.states:
        named = _STATE.fullmatch(state.name)
        layers.setdefault(named["kind"] if named else "", []).append(state)
    are_vectors = all(len(one.shape) == 1 and "float" in one.dtype for one in others + actions)
    are_stackable = all(len({state.shape for state in states}) == 1 for states in layers.values())
    if len(others) > 1 or len(actions) > 1 or "" in layers or not (are_vectors and are_stackable):
        raise UnsupportedError(
            f"{program.label} cannot have rsl_rl's ONNX names, which are for a vector in, a vector "
            "out, and the state of a stock LSTM or GRU. Leave --onnx-names out."
        )
    return Ports(others[0], actions[0], layers)
