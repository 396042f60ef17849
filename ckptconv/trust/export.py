"""Our side: ask the child for the network, and put the usual policy around it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ckptconv import extras
from ckptconv.core.agent import Agent
from ckptconv.core.arrays import to_numpy
from ckptconv.core.model import Model
from ckptconv.errors import UnsupportedError, UsageError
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
from ckptconv.storage.locate import PathLike, is_url

_CHILD = Path(__file__).with_name("child")


def run(
    model: Model, agent: Agent, overrides: Mapping[str, Any], python: PathLike | None, onnx: bool
) -> tuple[Lowered, Exported, str]:
    """The policy, its exported network, and a note on how well the two networks agree."""
    if not agent.code or agent.framework != "torch":
        raise CannotRun(
            "--trust rebuilds only torch policies that Ray 2.1 or later saved as a folder"
        )
    if any(map(is_url, agent.code.values())):
        raise UsageError(
            f"{model.label} is not on this machine. Download it, and then use --trust."
        )
    if onnx:
        extras.require("onnx", "onnx", "--onnx")
    request = {
        **agent.code,
        "opset": OPSET if onnx else None,
        "custom_model": overrides.get("custom_model"),
    }
    answer: dict[str, Any] = {}
    ports: dict[Value, Ports] = {}

    def network(c: Context, width: int) -> Outputs:
        if not answer:
            answer.update(_ask(request, os.fspath(python or sys.executable), model.label))
        if answer["width"] != width:
            raise CannotRun(
                f"its network gives {answer['width']} values, and {c.actions} needs {width}"
            )
        dist_inputs = c.graph.fresh((width,))
        ports[dist_inputs] = _connect(c, answer, dist_inputs)
        return Outputs(dist_inputs)

    lowered = lower(model, agent, overrides, external_network=network)
    _require_same_actions(lowered, answer)
    note = (
        f"the export and the live network differ by at most {answer['difference']:.2g} on "
        f"{len(answer['dist_inputs'])} observations drawn from its space"
    )
    return (
        lowered,
        Exported(ports[lowered.outputs.dist_inputs], answer["program"], answer["onnx"]),
        note,
    )


def _ask(request: Mapping[str, Any], python: str, label: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="ckptconv-") as name:
        folder = Path(name)
        (folder / "request.json").write_text(json.dumps(request))
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
        try:
            done = subprocess.run(
                [python, str(_CHILD), name], env=environment, stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace",
            )  # fmt: skip
        except OSError as error:
            raise UsageError(f"--python {python} cannot be run: {error.strerror}.") from error
        if not (folder / "answer.json").exists():
            last = done.stderr.strip().rpartition("\n")[2][:200]
            raise UsageError(
                f"{python} died rebuilding {label} ({last or f'status {done.returncode}'}). Another"
                " Python version's bytecode does that: pass the training environment's with"
                " --python."
            )
        answer: dict[str, Any] = json.loads((folder / "answer.json").read_text())
        if "environment" in answer:
            raise UsageError(f"{label} cannot be rebuilt by {python}: {answer['environment']}")
        if "refusal" in answer:
            raise UnsupportedError(
                f"{label} cannot be exported faithfully: {answer['refusal']}. Use --weights-only, "
                "and bring the network yourself."
            )
        onnx = (folder / "network.onnx").read_bytes() if request["opset"] else None
        return answer | {"program": (folder / "network.pt2").read_bytes(), "onnx": onnx}


def _connect(c: Context, answer: Mapping[str, Any], dist_inputs: Value) -> Ports:
    """In the child's order: observation, previous action and reward, state."""
    g, seen = c.graph, c.observation
    leaves = [seen.values[path] for path, _ in seen.space.leaves()]
    if [list(leaf.shape) for leaf in leaves] != [shape for shape, _ in answer["observation"]]:
        raise CannotRun(f"its network doesn't take {seen.space}, which is what its connectors give")
    with g.in_stage("preprocess"):
        inputs = [
            g.cast(leaf, dtype)
            for leaf, (_, dtype) in zip(leaves, answer["observation"], strict=True)
        ]
        if answer["takes_previous"]:
            inputs += observations.previous_action(g, seen, c.actions).values()
            inputs.append(observations.previous_reward(g, c.settings))
    states = [g.new_state(f"network{i}", tuple(shape)) for i, shape in enumerate(answer["state"])]
    g.state.update({state: g.fresh(state.shape) for state in states})
    return Ports(inputs + states, [dist_inputs, *(g.state[state] for state in states)])


def _require_same_actions(lowered: Lowered, answer: Mapping[str, Any]) -> None:
    """A module can bring an action distribution of its own, which dist_inputs don't show."""
    g = lowered.graph
    values = {name: to_numpy(tensor) for name, tensor in g.constants.items()}
    values[lowered.outputs.dist_inputs.name] = np.asarray(answer["dist_inputs"], np.float32)
    for node in g.nodes("greedy"):
        values[node.output.name] = NUMPY[node.op](
            *(values[v.name] for v in node.inputs), **node.options
        )
    theirs = np.asarray(answer["actions"])
    ours = np.concatenate(
        [values[v.name].reshape(len(theirs), -1) for v in lowered.chosen.values()], 1
    )
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
        raise CannotRun("its action distribution is not the usual one for its action space")
