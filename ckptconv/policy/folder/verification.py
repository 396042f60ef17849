"""`inspect --check` for a policy folder: verify each file, and replay the example steps.

The steps run on our own runtime.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from ckptconv.core import policy_files
from ckptconv.core.model import Model
from ckptconv.errors import DamagedError, IncompleteError
from ckptconv.formats.text import read_json, read_text
from ckptconv.policy.backends import onnx_file
from ckptconv.policy.folder import examples as example_steps
from ckptconv.policy.folder import loading, readme
from ckptconv.policy.folder.planning import compute_digest, get_python_files
from ckptconv.policy.program import Json, PolicyProgram
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import Warn, WarningText

# The SHA-256 of policy.py in release 1.0.0, whose folders record no digests.
_RUNTIME_1_0_0_SHA256 = "048d46833a489e061732015ae3e507b42c27df199022576a2f6243e1b10cc091"


@dataclass
class FolderFindings:
    """What is wrong with a folder, and what could not be checked."""

    problems: list[str] = field(default_factory=list)
    warnings: list[WarningText] = field(default_factory=list)


def check(model: Model) -> FolderFindings:
    findings = FolderFindings()
    try:
        spec = loading.read_spec(model)
        findings.problems += _check_file_digests(model, spec)
        if "stages" in spec:
            _check_inference(model, loading.read_program(model), findings)
    except (DamagedError, IncompleteError) as error:
        findings.problems.append(str(error))
    return findings


def _check_file_digests(model: Model, spec: Json) -> list[str]:
    """Return a message for each missing or changed file but the README, which users may edit."""
    return [
        f"{folder.files[name].label} is not the file that was written."
        if name in folder.files
        else f"{folder.label} lacks {name}."
        for _, folder, name in _find_changed_files(model, spec)
    ]


def describe_changed_files(model: Model, spec: Json) -> dict[str, str]:
    """Describe each file of a policy that is missing, or is not as it was written, by its path."""
    changes = {}
    for path, folder, name in _find_changed_files(model, spec):
        if name in folder.files:
            digest = compute_digest(name, bytes(folder.files[name].read()))
            changes[path] = f"changed (SHA-256 {digest[:16]})"
        else:
            changes[path] = "gone"
    return changes


def _find_changed_files(model: Model, spec: Json) -> Iterator[tuple[str, Folder, str]]:
    """Yield the path from the policy, the folder and the name of each missing or changed file."""
    assert model.policy_folder is not None
    own_folder, recorded = model.policy_folder.folder, _get_recorded_digests(spec)
    places = [("", own_folder, recorded)]
    if model.policy_folder.has_parent:
        places.append(("../", own_folder.parent, _select_shared_digests(recorded)))
    for prefix, folder, digests in places:
        for name in filter(digests.__contains__, policy_files.COMPANIONS):
            if name not in folder.files or _is_modified(folder, name, digests):
                yield prefix + name, folder, name


def is_replaced(model: Model, spec: Json, name: str) -> bool:
    """Return whether a policy's folder has a file of this name that is not as it was written."""
    assert model.policy_folder is not None
    folder, recorded = model.policy_folder.folder, _get_recorded_digests(spec)
    return name in recorded and name in folder.files and _is_modified(folder, name, recorded)


def find_edited_files(folder: Folder, model: Model) -> list[str]:
    """List the code files and README that were edited, in a folder that has no file record."""
    recorded = _get_recorded_digests(loading.read_spec(model))
    if model.policy_folder and model.policy_folder.has_parent:
        recorded = _select_shared_digests(recorded)
    present = [name for name in recorded if name in folder.files]
    edited = [name for name in present if _is_modified(folder, name, recorded)]
    if readme_file := folder.files.get(policy_files.README):
        text = read_text(readme_file).replace("\r\n", "\n")
        if text != _render_expected_readme(folder, model):
            edited.append(policy_files.README)
    return edited


def _render_expected_readme(folder: Folder, model: Model) -> str:
    """Return the README that this release would write for the folder."""
    if model.policy_folder and model.policy_folder.has_parent:
        sub_folders = read_json(folder.files[policy_files.MULTI_AGENT])["policies"]
        return readme.render_multi_agent(sub_folders)
    program = loading.read_program(model)
    with loading.report_manifest_errors(model):
        return readme.render_policy(program, program.spec)


def _get_recorded_digests(spec: Json) -> Mapping[str, str]:
    recorded: Mapping[str, str] = spec.get("sha256", {policy_files.RUNTIME: _RUNTIME_1_0_0_SHA256})
    return recorded


def _select_shared_digests(recorded: Mapping[str, str]) -> Mapping[str, str]:
    """Return the digests of the files that the top of a multi-agent folder has too."""
    return {name: recorded[name] for name in get_python_files() if name in recorded}


def _is_modified(folder: Folder, name: str, recorded: Mapping[str, str]) -> bool:
    """Return whether a file differs from its recorded digest.

    The current runtime is accepted in place of an older one.
    """
    digest = compute_digest(name, bytes(folder.files[name].read()))
    current = get_python_files().get(name)
    is_current = current is not None and digest == compute_digest(name, current)
    return digest != recorded[name] and not is_current


def _check_inference(model: Model, program: PolicyProgram, findings: FolderFindings) -> None:
    examples = loading.read_examples(model)
    if examples is None and program.spec.get("example_steps"):
        findings.problems.append(f"{model.label} lacks {policy_files.EXAMPLES}.")
    if examples and (problem := check_examples(model, program, examples)):
        findings.problems.append(problem)
        return
    if program.spec["exported"]:
        label = loading.require_file(model, policy_files.TORCH_PROGRAM).label
        findings.warnings.append(Warn.NOT_RUN(file=label, why="it is code"))
    if "onnx" in loading.list_backends(program.spec) and not findings.problems:
        _check_onnx(model, program, examples, findings)


def check_examples(
    model: Model, program: PolicyProgram, examples: example_steps.Steps
) -> str | None:
    """Replay the examples; return an error message or None."""
    with loading.report_manifest_errors(model):
        problem = example_steps.find_mismatch(program.load(), examples)
    if problem is None:
        return None
    return f"{model.label} no longer reproduces its example steps: {problem}."


def _check_onnx(
    model: Model,
    program: PolicyProgram,
    examples: example_steps.Steps | None,
    findings: FolderFindings,
) -> None:
    label = loading.require_file(model, policy_files.ONNX_GRAPH).label
    if find_spec("onnxruntime") is None:
        findings.warnings.append(Warn.NOT_RUN(file=label, why="onnxruntime is not installed"))
        return
    if examples is None:
        examples = example_steps.make_examples(program)
    graph = loading.read_file_bytes(model, policy_files.ONNX_GRAPH)
    names = program.spec.get("onnx", {}).get("names")
    if problem := onnx_file.check_graph(graph, program, examples, names):
        findings.problems.append(f"{label} is damaged: {problem}.")
