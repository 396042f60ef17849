"""What decides a policy's actions besides its weights, in a form that can be compared."""

from __future__ import annotations

from ckptconv.core import policy_files
from ckptconv.core.arrays import to_numpy
from ckptconv.core.model import Model, Provenance
from ckptconv.errors import CkptconvError
from ckptconv.policy.deployable import Deployable
from ckptconv.policy.folder import loading
from ckptconv.policy.folder.planning import compute_digest
from ckptconv.policy.lowering.lower import lower
from ckptconv.policy.program import Json, PolicyProgram
from ckptconv.policy.refusals import CannotRun

# The keys of policy.json that its runtime computes by.
_DECIDING_KEYS = (
    "observation_space",
    "action_space",
    "uses_reward",
    "mask",
    "state",
    "stages",
    "dist_inputs",
    "value",
)
_BOUND_KEYS = ("low", "high", "is_whole")  # only examples and tolerances use these


def describe_model(model: Model) -> Json | None:
    """Describe a policy folder or a checkpoint's policy, or return None if it is only weights."""
    if model.policy_folder:
        spec = loading.read_spec(model)
        with loading.report_manifest_errors(model):
            return _describe_spec(spec, spec.get("sha256", {})) if "stages" in spec else None
    assert model.load_policy is not None
    try:
        policy_graph = lower(model, model.load_policy({}), {})
    except (CannotRun, CkptconvError):
        return None
    program = Deployable(policy_graph, model.label).as_program(Provenance(""))
    constants = [name for name in program.tensors if name not in program.spec["weights"]]
    numbers = {name: to_numpy(program.tensors[name]).ravel().tolist() for name in constants}
    return describe_program(program) | numbers


def describe_program(program: PolicyProgram) -> Json:
    digests = {name: compute_digest(name, content) for name, content in program.files.items()}
    return _describe_spec(program.spec, digests)


def _describe_spec(spec: Json, digests: Json) -> Json:
    described = {key: spec[key] for key in _DECIDING_KEYS if key in spec}
    described |= {key: _drop_bounds(spec[key]) for key in ("observation", "action")}
    if spec["exported"]:
        described[policy_files.TORCH_PROGRAM] = digests.get(policy_files.TORCH_PROGRAM)
    return described


def _drop_bounds(layout: Json) -> Json:
    if "parts" in layout:
        return layout | {"parts": [[key, _drop_bounds(part)] for key, part in layout["parts"]]}
    return {key: value for key, value in layout.items() if key not in _BOUND_KEYS}
