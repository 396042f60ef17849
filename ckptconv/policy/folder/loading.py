"""Reading a policy folder back. Only its data is used: its policy.py is never imported."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckptconv import limits
from ckptconv.core import policy_files
from ckptconv.core.arrays import to_numpy
from ckptconv.core.model import Model
from ckptconv.errors import IncompleteError, UnsupportedError, make_damaged_error
from ckptconv.formats.text import read_json
from ckptconv.policy.backends.options import Options
from ckptconv.policy.backends.table import BACKENDS
from ckptconv.policy.folder import examples
from ckptconv.policy.outline import describe_layers
from ckptconv.policy.program import Json, PolicyProgram
from ckptconv.policy.runtime.policy import FORMAT_VERSION
from ckptconv.readers.state_dict_file import read_state_dict
from ckptconv.storage.tree import File

_MALFORMED_MANIFEST_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_COMMON_KEY_TYPES = {"format_version": int, "source": dict, "weights": list}
_RUNNABLE_KEY_TYPES = {
    "algorithm": str | None,
    "observation_space": str,
    "action_space": str,
    "settings": dict,
    "backends": list,
    "exported": bool,
    "uses_reward": bool,
    "onnx_outputs": dict,
}
_OPTIONAL_KEY_TYPES = {"layers": list} | dict.fromkeys(
    ("onnx", "c", "sha256", "origin", "robot"), dict
)


def require_file(model: Model, name: str) -> File:
    assert model.policy_folder is not None
    folder = model.policy_folder.folder
    if name not in folder.files:
        raise IncompleteError(f"{folder.label} lacks {name}. Copy the whole folder again.")
    return folder.files[name]


def read_file_bytes(model: Model, name: str) -> bytes:
    file = require_file(model, name)
    limits.check(file.label, "bytes in a policy", file.size, limits.POLICY_BYTES)
    return bytes(file.read())


@contextmanager
def report_manifest_errors(model: Model) -> Iterator[None]:
    """Report an error from interpreting policy.json as damage to it, since anyone can edit it."""
    try:
        yield
    except _MALFORMED_MANIFEST_ERRORS as error:
        cause = f"it doesn't describe a policy with these tensors ({str(error)[:200]})"
        raise make_damaged_error(require_file(model, policy_files.MANIFEST).label, cause) from None


def read_spec(model: Model) -> Json:
    file = require_file(model, policy_files.MANIFEST)
    spec = read_json(file)
    with report_manifest_errors(model):
        if spec["format_version"] > FORMAT_VERSION:
            raise UnsupportedError(f"{file.label} is of a later format. Upgrade ckptconv.")
        expected_types = _COMMON_KEY_TYPES | (_RUNNABLE_KEY_TYPES if "stages" in spec else {})
        expected_types |= {key: kind for key, kind in _OPTIONAL_KEY_TYPES.items() if key in spec}
        for key, kind in expected_types.items():
            if not isinstance(spec[key], kind):
                raise TypeError(f"its {key} is of the wrong kind")
    return spec


def read_program(model: Model) -> PolicyProgram:
    """Read the policy, and run it once to check that its parts fit together."""
    size = sum(tensor.nbytes for tensor in model.unique_tensors)
    limits.check(model.label, "bytes in a policy", size, limits.POLICY_BYTES)
    spec = read_spec(model)
    if "stages" not in spec:
        raise UnsupportedError(
            f"{model.label} holds weights alone, which cannot act. Extract it again with --code."
        )
    program = PolicyProgram(spec, model.tensors, model.label)
    with report_manifest_errors(model):
        actions = [leaf["name"] for leaf in program.leaves("action").values()]
        network_io = [*actions, *program.states.values(), *spec["onnx_outputs"].values()]
        for name in [*spec["weights"], spec["dist_inputs"], *network_io]:
            program.value(name)
        examples.make_examples(program)  # a trial run
        spec.setdefault("layers", describe_layers(program.nodes("network")))
    return program


def add_exported_files(program: PolicyProgram, model: Model) -> PolicyProgram:
    """Return the program with the bytes of its exported network's files, without loading them."""
    if not program.spec["exported"]:
        return program
    names = [policy_files.TORCH_PROGRAM]
    if "onnx" in program.spec["backends"]:
        names.append(policy_files.ONNX_GRAPH)
    return replace(program, files={name: read_file_bytes(model, name) for name in names})


def read_examples(model: Model) -> examples.Steps | None:
    assert model.policy_folder is not None
    file = model.policy_folder.folder.files.get(policy_files.EXAMPLES)
    if file is None:
        return None
    return {name: to_numpy(tensor) for name, tensor in read_state_dict(file).tensors.items()}


def list_backends(spec: Json) -> list[str]:
    """List a folder's back ends.

    policy.json lists those that run in Python under "backends". Any other, such as C, has its own
    key.
    """
    present = {*spec["backends"], *spec}
    return [backend.name for backend in BACKENDS if backend.name in present]


def get_optional_backends(spec: Json) -> dict[str, Options]:
    """Return the options of each optional back end of a folder. Release 1.0.0 recorded none."""
    optional = [backend.name for backend in BACKENDS if backend.is_optional]
    return {name: spec.get(name, {}) for name in list_backends(spec) if name in optional}
