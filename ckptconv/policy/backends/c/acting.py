"""The C act function: check the observation, run the nodes, and write the action."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from ckptconv.core.spaces import Path
from ckptconv.policy.backends.c import loops
from ckptconv.policy.backends.c.body import Body
from ckptconv.policy.backends.c.memory import Buffer, to_c_type
from ckptconv.policy.backends.c.operations import OPERATIONS, narrow_to_dtype
from ckptconv.policy.graph import REWARD, Node, Value
from ckptconv.policy.program import GREEDY_STAGES, PolicyProgram

_COMMENTS = {
    "preprocess": "Prepare the network's input.",
    "network": "Run the network.",
    "greedy": "Choose the action.",
    "finish": "Bring it into the environment's terms.",
}


@dataclass(frozen=True)
class FlatPart:
    """One array of the observation or the action, with its offset in the flat float array."""

    path: Path
    value: Value
    offset: int


def list_flat_parts(program: PolicyProgram, key: str) -> list[FlatPart]:
    """List the parts of the "observation" or the "action", in flat order."""
    values = {path: program.value(leaf["name"]) for path, leaf in program.leaves(key).items()}
    offsets = accumulate((value.size for value in values.values()), initial=0)
    return [FlatPart(*item, offset) for item, offset in zip(values.items(), offsets, strict=False)]


def make_state_members(program: PolicyProgram) -> dict[Value, Buffer]:
    """Return the struct member that holds each state."""
    return {
        state: Buffer(f"memory_{number}", to_c_type(state.dtype), (1, *state.shape))
        for number, state in enumerate(program.states, start=1)
    }


def write_body(program: PolicyProgram) -> Body:
    body = Body(program)
    actions = list_flat_parts(program, "action")
    dist_inputs = program.value(program.spec["dist_inputs"])
    results = [*(part.value.name for part in actions), *program.states.values(), dist_inputs.name]
    stages = _find_needed_nodes(program, results)
    last_reads = _find_last_reads(stages.values(), results)

    _check_observation(body, program)
    _read_inputs(body, program, last_reads.keys())
    position = 0
    for stage, nodes in stages.items():
        if any(node.op != "reshape" for node in nodes):
            _begin_paragraph(body, _COMMENTS[stage])
        for node in nodes:
            if any(value.name in body.buffers for value in node.inputs):
                OPERATIONS[node.op](body, node)
            position += 1
            body.keep_only(name for name, last in last_reads.items() if last >= position)
    _begin_paragraph(body, "An infinite input can make the network give NaN, which is no action.")
    _add_guard(body, body.floats(dist_inputs))
    _write_results(body, program, actions)
    return body


def _begin_paragraph(body: Body, comment: str) -> None:
    if body.lines and body.lines[-1].startswith("/*"):  # the previous paragraph is empty
        del body.lines[-2:]
    body.lines += ["", f"/* {comment} */"]


def _find_needed_nodes(program: PolicyProgram, results: Iterable[str]) -> dict[str, list[Node]]:
    """Return the nodes that the results depend on, by stage. This omits a value function."""
    needed = set(results)
    for node in reversed(list(program.nodes())):
        if node.output.name in needed:
            needed.update(value.name for value in node.inputs)
    return {
        stage: [node for node in program.nodes(stage) if node.output.name in needed]
        for stage in GREEDY_STAGES
    }


def _find_last_reads(stages: Iterable[list[Node]], results: Iterable[str]) -> dict[str, int]:
    """Return the position of the last node that reads each value. Results are read at the end."""
    nodes = [node for stage_nodes in stages for node in stage_nodes]
    reads = {value.name: position for position, node in enumerate(nodes) for value in node.inputs}
    return reads | dict.fromkeys(results, len(nodes))


def _make_argument_buffer(part: FlatPart, array: str) -> Buffer:
    return Buffer(array, "float", (1, *part.value.shape), part.offset)


def _check_observation(body: Body, program: PolicyProgram) -> None:
    _begin_paragraph(body, "Refuse what is no observation, before anything is changed.")
    if program.spec["uses_reward"]:
        body.lines.append("if (isnan(reward)) return -1;")
    leaves = program.leaves("observation")
    for part in list_flat_parts(program, "observation"):
        buffer, sizes = _make_argument_buffer(part, "obs"), leaves[part.path].get("sizes")
        counts = None
        if sizes:
            counts = body.tables.add("choices", np.broadcast_to(sizes, (buffer.size,)), "int")
        _add_guard(body, buffer, counts)


def _add_guard(body: Body, buffer: Buffer, counts: Buffer | None = None) -> None:
    """Make the function return -1 for a NaN or, with `counts`, for a choice that doesn't exist."""

    def statement(index: str) -> str:
        if counts is None:
            return f"if (isnan({buffer.at(index)})) return -1;"
        return f"if (!is_a_choice({buffer.at(index)}, {counts.at(index)})) return -1;"

    body.lines += loops.make_loops((buffer.size,), [[1]], statement)


def _read_inputs(body: Body, program: PolicyProgram, names_read: Iterable[str]) -> None:
    _begin_paragraph(body, "Take the inputs.")
    for part in list_flat_parts(program, "observation"):
        value, argument = part.value, _make_argument_buffer(part, "obs")
        if value.dtype not in ("float16", "float64"):
            body.buffers[value.name] = argument
        elif value.name in names_read:
            body.assign(body.result(value), [argument], partial(narrow_to_dtype, dtype=value.dtype))
    if REWARD.name in names_read:
        body.assign(body.result(REWARD), [], lambda: "reward")
    if "mask" in program.spec and (name := program.spec["mask"]["name"]) in names_read:
        allowed = body.result(program.value(name))
        argument = Buffer("mask", "unsigned char", allowed.shape)
        body.assign(allowed, [argument], lambda entry: f"!mask || {entry} ? 1.0f : 0.0f")
    for state, member in make_state_members(program).items():
        body.buffers[state.name] = replace(member, name=f"state->{member.name}")


def _write_results(body: Body, program: PolicyProgram, actions: list[FlatPart]) -> None:
    _begin_paragraph(body, "Give the action, and keep what the next step needs.")
    members = [body.buffers[state.name] for state in program.states]
    next_states = [body.operand(program.value(name)) for name in program.states.values()]
    # Copy any that is still in the state, or in an `obs` that aliases `action`, before overwriting.
    at_risk = {"obs", *(member.name for member in members)}
    next_states = [
        body.copy_of(source, source.type) if source.name in at_risk else source
        for source in next_states
    ]
    for part in actions:
        body.assign(_make_argument_buffer(part, "action"), [body.operand(part.value)], str)
    for member, buffer in zip(members, next_states, strict=True):
        body.assign(member, [buffer], str)
