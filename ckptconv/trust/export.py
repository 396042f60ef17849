"""Asks the child process for a custom network, and puts the usual policy around it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from ckptconv import extras
from ckptconv.core.agent import Agent
from ckptconv.core.arrays import to_numpy
from ckptconv.core.model import Model
from ckptconv.errors import UsageError
from ckptconv.policy.deployable import Exported
from ckptconv.policy.graph import Value
from ckptconv.policy.lowering import observations
from ckptconv.policy.lowering.actions import Outputs
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.lowering.lower import Lowered, lower
from ckptconv.policy.manifest import Ports
from ckptconv.policy.onnx_graph import OPSET
from ckptconv.policy.refusals import CannotRun
from ckptconv.policy.runtime.policy import NUMPY
from ckptconv.storage.locate import PathLike
from ckptconv.trust import child_process
from ckptconv.trust.child_process import ChildAnswer


def run(
    model: Model, agent: Agent, overrides: Mapping[str, Any], python: PathLike | None, onnx: bool
) -> tuple[Lowered, Exported, str]:
    """Return the policy, its exported network, and a note on how well that agrees with the live."""
    _require_rebuildable(model, agent)
    if onnx:
        extras.require("onnx", "onnx", "--onnx")
    request = {
        **agent.paths_for_trust,
        "opset": OPSET if onnx else None,
        "custom_model": overrides.get("custom_model"),
    }

    @cache
    def ask_child() -> ChildAnswer:  # only once lowering has got as far as the network
        return child_process.export_in_child(
            request, os.fspath(python or sys.executable), model.label
        )

    # Lowering calls connect() once for each agent that may feed the network, and keeps one result.
    ports_by_dist_inputs: dict[Value, Ports] = {}

    def connect(context: Context, width: int) -> Outputs:
        ports = _connect(context, ask_child(), width)
        dist_inputs = ports.outputs[0]
        ports_by_dist_inputs[dist_inputs] = ports
        return Outputs(dist_inputs)

    lowered = lower(model, agent, overrides, external_network=connect)
    answer = ask_child()
    _require_same_actions(lowered, answer)
    ports = ports_by_dist_inputs[lowered.outputs.dist_inputs]
    note = (
        f"the export and the live network differ by at most {answer.difference:.2g} on "
        f"{len(answer.dist_inputs)} observations drawn from its space"
    )
    return lowered, Exported(ports=ports, program=answer.program, onnx=answer.onnx), note


def _require_rebuildable(model: Model, agent: Agent) -> None:
    if not agent.paths_for_trust or agent.framework != "torch":
        raise CannotRun(
            "--trust rebuilds only torch policies that Ray 2.1 or later saved as a folder"
        )
    if not all(map(os.path.exists, agent.paths_for_trust.values())):
        raise UsageError(
            f"{model.label} is not a file on this machine. Download or unpack it, and then use "
            "--trust."
        )


def _connect(context: Context, answer: ChildAnswer, width: int) -> Ports:
    """Make the graph's values for the exported network's inputs and outputs, in the child's order.

    The inputs are the observation, perhaps the previous action and reward, and the states. The
    outputs are dist_inputs, of which the action space needs `width`, and the next states.
    """
    if answer.width != width:
        raise CannotRun(
            f"its network gives {answer.width} values, and {context.actions} needs {width}"
        )
    graph = context.graph
    dist_inputs = graph.fresh((width,))
    with graph.in_stage("preprocess"):
        inputs = _observation_inputs(context, answer)
        if answer.takes_previous:
            action = observations.previous_action(graph, context.observation, context.actions)
            reward = observations.previous_reward(graph, context.settings)
            inputs += [*action.values(), reward]

    outputs = [dist_inputs]
    for index, shape in enumerate(answer.state_shapes):
        state = graph.new_state(f"network{index}", shape)
        next_state = graph.fresh(shape)
        graph.state[state] = next_state
        inputs.append(state)
        outputs.append(next_state)
    return Ports(inputs, outputs)


def _observation_inputs(context: Context, answer: ChildAnswer) -> list[Value]:
    """List the leaves of the preprocessed observation, in the dtypes that the network takes."""
    space = context.observation.space
    leaves = [context.observation.values[path] for path, _ in space.leaves()]
    if [leaf.shape for leaf in leaves] != [wanted.shape for wanted in answer.observation]:
        raise CannotRun(f"its network doesn't take {space}, which is what its connectors give")
    return [
        context.graph.cast(leaf, wanted.dtype)
        for leaf, wanted in zip(leaves, answer.observation, strict=True)
    ]


def _require_same_actions(lowered: Lowered, answer: ChildAnswer) -> None:
    """Refuse the policy unless we choose the live network's actions from its dist_inputs.

    A module can bring an action distribution of its own, which dist_inputs alone don't show.
    """
    theirs = np.asarray(answer.actions)
    ours = _greedy_actions(lowered, np.asarray(answer.dist_inputs, np.float32))
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
        raise CannotRun("its action distribution is not the usual one for its action space")


def _greedy_actions(lowered: Lowered, dist_inputs: Any) -> Any:
    """Run the greedy stage on a batch, and return each row's action, leaves side by side."""
    graph = lowered.graph
    values = {name: to_numpy(tensor) for name, tensor in graph.constants.items()}
    values[lowered.outputs.dist_inputs.name] = dist_inputs
    for node in graph.nodes("greedy"):
        arguments = [values[value.name] for value in node.inputs]
        values[node.output.name] = NUMPY[node.op](*arguments, **node.options)
    rows = len(dist_inputs)
    leaves = [values[leaf.name].reshape(rows, -1) for leaf in lowered.chosen.values()]
    return np.concatenate(leaves, axis=1)
