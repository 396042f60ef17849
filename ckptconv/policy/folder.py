"""The contents of a policy folder."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan, text_file
from ckptconv.core.tensor import Tensor
from ckptconv.policy import manifest, onnx_graph, readme
from ckptconv.policy.lowering.actions import Outputs
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.lowering.lower import Lowered
from ckptconv.policy.manifest import Ports
from ckptconv.writers import safetensors_file


@dataclass(frozen=True)
class Exported:
    """A network that --trust took from the live framework."""

    ports: Ports
    program: bytes  # torch.export's file
    onnx: bytes | None


def left_to_the_user(context: Context, width: int) -> Outputs:
    """The network of --weights-only."""
    return Outputs(context.graph.fresh((width,)))


def plan(
    lowered: Lowered,
    label: str,
    provenance: Provenance,
    onnx: bool,
    exported: Exported | None = None,
) -> list[FilePlan]:
    g, plans = lowered.graph, []
    if exported:
        ports, backends = exported.ports, ["torch"]
        plans.append(FilePlan("policy.pt2", (exported.program,)))
    elif g.stages["network"]:
        ports, backends = manifest.network_ports(lowered), ["numpy", "torch"]
    else:
        ports = Ports(list(lowered.observation.values.values()), [lowered.outputs.dist_inputs])
        backends = []
    if onnx:
        backends.append("onnx")
        graph = onnx_graph.build(lowered, ports, label, exported.onnx if exported else None)
        plans.append(FilePlan("policy.onnx", (graph,)))
    spec = manifest.describe(lowered, ports, backends, bool(exported), provenance.as_dict())
    text = readme.for_policy(lowered, ports, backends, provenance)
    return plans + _always(g.weights | g.constants, spec, text, provenance)


def plan_weights(model: Model, provenance: Provenance, why: str) -> list[FilePlan]:
    spec = manifest.weights_alone(list(model.tensors), provenance.as_dict())
    return _always(
        model.tensors, spec, readme.for_weights(model.tensors, provenance, why), provenance
    )


def _always(
    tensors: Mapping[str, Tensor], spec: dict[str, Any], text: str, provenance: Provenance
) -> list[FilePlan]:
    runtime = resources.files("ckptconv.policy.runtime").joinpath("policy.py").read_bytes()
    return [
        FilePlan("policy.py", (runtime,)),
        text_file("README.md", text),
        safetensors_file.plan("model.safetensors", tensors, provenance.as_json()),
        text_file("policy.json", _readable(spec)),
    ]


def _readable(spec: dict[str, Any]) -> str:
    """A line for each key, and for each node."""
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in spec.items())
    return "{\n" + re.sub(r'(?<=[\[ ])(?=\{"op": )', "\n  ", lines).replace(" \n", "\n") + "\n}\n"
