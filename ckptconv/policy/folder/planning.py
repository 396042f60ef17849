"""The file plans of a policy folder."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from ckptconv.core import policy_files
from ckptconv.core.arrays import from_numpy
from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan, plan_text_file
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError
from ckptconv.formats import file_record
from ckptconv.formats.text import dump_json
from ckptconv.policy.backends.options import Options
from ckptconv.policy.backends.table import BACKENDS, Backend, Files
from ckptconv.policy.folder import examples as example_steps
from ckptconv.policy.folder import manifest, readme
from ckptconv.policy.program import PolicyProgram
from ckptconv.writers import safetensors_file

_NODE_START = re.compile(r'(?<=[\[ ])(?=\{"op": )')
_MULTI_AGENT_FORMAT = 1
_TEXT_SUFFIXES = (".py", ".c", ".h")
_INIT_SOURCE = b'''"""A trained policy. README.md shows how to run it."""

from .policy import Policy, Step, load, load_weights

__all__ = ["Policy", "Step", "load", "load_weights"]
'''


def plan(
    program: PolicyProgram,
    requested: Mapping[str, Options],
    examples: example_steps.Steps | None = None,
) -> list[FilePlan]:
    """Plan a policy's files. `requested` has the options of each optional back end, by name."""
    if examples is None:
        examples = example_steps.make_examples(program)
    backends = _select_backends(program, requested)
    files = get_python_files()
    for backend in backends:
        files |= backend.write(program, requested.get(backend.name, {}), examples)

    spec = program.spec | dict(requested)
    spec["backends"] = [
        backend.name
        for backend in backends
        if backend.runs_in_python(requested.get(backend.name, {}))
    ]
    spec["example_steps"] = len(examples.get("reward", ()))
    example_plans = []
    if examples:
        tensors = {name: from_numpy(array) for name, array in examples.items()}
        source = json.dumps(spec["source"])
        example_plans.append(safetensors_file.plan(policy_files.EXAMPLES, tensors, source))
    readme_text = readme.render_policy(program, spec)
    return _plan_common_files(program.tensors, spec, files, readme_text, example_plans)


def _select_backends(program: PolicyProgram, requested: Mapping[str, Options]) -> list[Backend]:
    for backend in BACKENDS:
        if backend.name in requested and not backend.can_run(program):
            where = "is in policy.pt2" if program.has_network else "is custom code that you supply"
            raise UnsupportedError(
                f"{program.label} cannot be written for --{backend.name}, since its network "
                f"{where}. Leave the flag out."
            )
    runnable = [backend for backend in BACKENDS if backend.can_run(program)]
    return [backend for backend in runnable if not backend.is_optional or backend.name in requested]


def plan_weights(model: Model, provenance: Provenance, why: str) -> list[FilePlan]:
    """Plan the files of a weights-only folder, whose README says `why` it cannot be run."""
    spec = manifest.describe_weights(list(model.tensors), provenance.as_dict())
    text = readme.render_weights(model.tensors, spec["source"], why)
    return _plan_common_files(model.tensors, spec, get_python_files(), text)


def plan_multi_agent(sub_folders: Mapping[str, str]) -> list[FilePlan]:
    """Plan the top-level files of a multi-agent folder, which load each policy by its id."""
    plans = [FilePlan(name, (content,)) for name, content in get_python_files().items()]
    plans.append(plan_text_file(policy_files.README, readme.render_multi_agent(sub_folders)))
    files = file_record.digest_plans(plans)
    multi_agent = {"format_version": _MULTI_AGENT_FORMAT, "policies": sub_folders, "files": files}
    return [*plans, plan_text_file(policy_files.MULTI_AGENT, dump_json(multi_agent))]


def get_python_files() -> dict[str, bytes]:
    """Return policy.py and __init__.py, which are the same in every folder."""
    runtime = resources.files("ckptconv.policy.runtime").joinpath(policy_files.RUNTIME)
    return {policy_files.RUNTIME: runtime.read_bytes(), policy_files.PACKAGE: _INIT_SOURCE}


def compute_digest(name: str, content: bytes) -> str:
    """Return a file's SHA-256. For text, it stays the same when Git converts line endings."""
    if name.endswith(_TEXT_SUFFIXES):
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def _plan_common_files(
    tensors: Mapping[str, Tensor],
    spec: dict[str, Any],
    files: Files,
    readme_text: str,
    extra_plans: Sequence[FilePlan] = (),
) -> list[FilePlan]:
    digests = {name: compute_digest(name, content) for name, content in files.items()}
    companions = [
        *extra_plans,
        *(FilePlan(name, (content,)) for name, content in files.items()),
        plan_text_file(policy_files.README, readme_text),
    ]
    manifest_text = _format_manifest(spec | {"sha256": digests})
    manifest_plan = plan_text_file(policy_files.MANIFEST, manifest_text)
    record = file_record.make_metadata([*companions, manifest_plan])
    source = json.dumps(spec["source"])
    weights = safetensors_file.plan(policy_files.WEIGHTS, tensors, source, record)
    return [*companions, weights, manifest_plan]


def _format_manifest(spec: dict[str, Any]) -> str:
    """Format JSON with one line per top-level key and per graph node, so that it diffs well."""
    last = [*(backend.name for backend in BACKENDS), "backends", "example_steps", "sha256"]
    keys = [key for key in spec if key not in last] + [key for key in last if key in spec]
    lines = [f" {json.dumps(key)}: {json.dumps(spec[key])}" for key in keys]
    body = _NODE_START.sub("\n  ", ",\n".join(lines))
    without_trailing_spaces = body.replace(" \n", "\n")
    return f"{{\n{without_trailing_spaces}\n}}\n"
