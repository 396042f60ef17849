"""The contents of a policy folder."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any

from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan, text_file
from ckptconv.core.tensor import Tensor
from ckptconv.policy import backends, manifest, readme
from ckptconv.policy.backends import BACKENDS, Backend
from ckptconv.policy.deployable import Deployable
from ckptconv.policy.lowering.actions import Distribution, Outputs, width_of
from ckptconv.policy.lowering.context import Context
from ckptconv.writers import safetensors_file

_BEFORE_A_NODE = re.compile(r'(?<=[\[ ])(?=\{"op": )')


def left_to_the_user(context: Context, distribution: Distribution) -> Outputs:
    """The network of --weights-only: a gap in the graph, from which dist_inputs come."""
    width = width_of(context.actions, distribution)
    return Outputs(context.graph.fresh((width,)), distribution)


def plan(policy: Deployable, provenance: Provenance, asked: Collection[Backend]) -> list[FilePlan]:
    """The files of a policy that acts. `asked` are the optional back ends to include."""
    wanted = [backend for backend in BACKENDS if not backend.is_optional or backend in asked]
    chosen = [backend for backend in wanted if backend.can_run(policy)]
    plans = [file for backend in chosen for file in backend.plan(policy)]

    lowered, ports = policy.lowered, policy.ports
    names = [backend.name for backend in chosen]
    spec = manifest.describe(lowered, ports, names, bool(policy.exported), provenance.as_dict())
    if policy.origin:
        spec["origin"] = policy.origin._asdict()
    text = readme.for_policy(lowered, ports, names, provenance, policy.origin)
    tensors = lowered.graph.weights | lowered.graph.constants
    return plans + _common_files(tensors, spec, text, provenance)


def plan_weights(model: Model, provenance: Provenance, why: str) -> list[FilePlan]:
    """The files of a folder that only loads its weights. Its README says `why` it cannot act."""
    spec = manifest.weights_alone(list(model.tensors), provenance.as_dict())
    text = readme.for_weights(model.tensors, provenance, why)
    return _common_files(model.tensors, spec, text, provenance)


def _common_files(
    tensors: Mapping[str, Tensor], spec: dict[str, Any], readme_text: str, provenance: Provenance
) -> list[FilePlan]:
    runtime = resources.files("ckptconv.policy.runtime").joinpath(backends.RUNTIME).read_bytes()
    return [
        FilePlan(backends.RUNTIME, (runtime,)),
        text_file(backends.README, readme_text),
        safetensors_file.plan(backends.WEIGHTS, tensors, provenance.as_json()),
        text_file(backends.MANIFEST, _readable_json(spec)),
    ]


def _readable_json(spec: dict[str, Any]) -> str:
    """JSON with a line for each top-level key and for each node of the graph, so that it diffs."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in spec.items()]
    body = _BEFORE_A_NODE.sub("\n  ", ",\n".join(lines))
    without_trailing_spaces = body.replace(" \n", "\n")
    return f"{{\n{without_trailing_spaces}\n}}\n"
