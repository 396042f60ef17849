"""Accounting for the files in a checkpoint's folder that no reader opened."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from ckptconv.core import policy_files
from ckptconv.core.left_out import (
    ANOTHER_COPY,
    ANOTHER_FORM,
    LEFTOVER,
    NO_WEIGHTS,
    TRAINING_STATE,
    LeftOut,
    Reason,
)
from ckptconv.core.model import Checkpoint, Model
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import CkptconvError
from ckptconv.formats.signature import was_written_by_ckptconv
from ckptconv.frameworks import registry
from ckptconv.hf.kinds import get_kind
from ckptconv.readers import training_state
from ckptconv.readers.state_dict_file import read_state_dict
from ckptconv.runs.copies import compare_tensors
from ckptconv.storage.tree import File, Folder

HOLDS_WEIGHTS = Reason("weights that are no part of this model; convert them by their own path")
UNREADABLE = Reason("may hold weights, but cannot be read; `ckptconv inspect` on it says why")
UNSUPPORTED_FORMAT = Reason("may hold weights, in a format that ckptconv doesn't read")
_NOT_EXAMINED = Reason("too many files to examine")
EARLIER_OUTPUT = Reason("an earlier output of ckptconv", is_warning=False)
_DERIVED_FROM_POLICY = Reason("made from the policy", is_warning=False)

WEIGHTS_NAME = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors|pkl|pickle|zip|pth\.tar)", re.DOTALL)
_UNSUPPORTED_FORMAT_NAME = re.compile(
    r".*\.(onnx|h5|hdf5|keras|pb|tflite|npz|npy|ot|pt2|msgpack|joblib|distcp|tar|tgz)"
    r"|.*\.(pt|pth|bin|ckpt|safetensors|pkl|tar)\.(gz|xz|bz2|zst)",
    re.DOTALL,
)
# Not worth opening: in a bucket, each file costs a request.
_TEXT_OR_PICTURE = re.compile(
    r".*\.(jsonl?|txt|md|py|sh|csv|ya?ml|toml|jinja|log|html|png|jpe?g|gif|svg|mp4)"
    r"|events\.out\.tfevents\..*",
    re.DOTALL | re.IGNORECASE,
)
_SINGLE_FILE_NAME = re.compile(r"(pytorch_|adapter_)?model\.(bin|safetensors)")
_MAX_LISTED = 100_000
_MAX_EXAMINED = 100
_MAX_DEPTH = 6


def iter_unopened_files(folders: Iterable[Folder]) -> Iterator[tuple[Folder, File]]:
    """Yield (folder, file) for each file under `folders` that this job has not read."""
    for folder in folders:
        for file in islice(_iter_visible_files(folder, _MAX_DEPTH), _MAX_LISTED):
            if not file.was_opened:
                yield folder, file


def _iter_visible_files(folder: Folder, depth: int) -> Iterator[File]:
    """Yield a folder's files, skipping hidden folders: .cache and .venv are other programs'."""
    yield from folder.files.values()
    for name, inner in folder.folders.items():
        if depth > 0 and not name.startswith("."):
            yield from _iter_visible_files(inner, depth - 1)


def classify_unread_files(
    folders: Iterable[Folder], top: Folder, models: Collection[Model], leftovers: Iterable[Folder]
) -> list[LeftOut]:
    """Return why each unread file is not needed, or that it may be. Names are relative to `top`."""
    left_out = []
    examined = 0
    policy_folders = {model.policy_folder.folder.path for model in models if model.policy_folder}
    leftover_paths = tuple(f"{folder.path}/" for folder in leftovers)
    unopened = list(iter_unopened_files(folders))
    parents = {file.parent.path: file.parent for _, file in unopened}
    read_folders = {path for path, parent in parents.items() if _has_opened_files(parent)}
    for folder, file in unopened:
        path = folder.relative(file)
        path_in_save = file.name if file.parent.path in read_folders else path
        reason = registry.find_skip_reason(path_in_save) or _find_reason_by_name(path, file.name)
        if file.name in policy_files.COMPANIONS and file.parent.path in policy_folders:
            reason = _DERIVED_FROM_POLICY
        elif file.path.startswith(leftover_paths):
            reason = LEFTOVER
        elif reason is None:
            examined += 1
            reason = _find_reason_by_content(file) if examined <= _MAX_EXAMINED else _NOT_EXAMINED
        elif reason == ANOTHER_FORM:
            reason = _compare_with_models(file, models)
        left_out.append(LeftOut(top.relative(file), "file", reason))
    return left_out


def _has_opened_files(folder: Folder) -> bool:
    return any(file.was_opened for file in folder.files.values())


def find_extra_weight_files(folder: Folder, model: Model) -> list[File]:
    """Return the unread weights files beside a model that are too small to be a version of it."""
    files = [file for name, file in folder.files.items() if WEIGHTS_NAME.fullmatch(name)]
    unknown = [f for f in files if not f.was_opened and not _find_reason_by_name(f.name, f.name)]
    return [file for file in unknown[:_MAX_EXAMINED] if _is_model_part(file, model)]


def _load_models(file: File) -> dict[str, Model]:
    opener = registry.find_by_content(file)
    return opener().load_all() if opener else {}


def read_all_tensors(file: File) -> dict[str, Tensor]:
    """Read a file's tensors. If it has several models, each name starts with its model's."""
    models = _load_models(file)
    return {
        key if len(models) == 1 else f"{entry}.{key}": tensor
        for entry, part in models.items()
        for key, tensor in part.tensors.items()
    }


def _is_model_part(file: File, model: Model) -> bool:
    if _find_reason_by_content(file) != HOLDS_WEIGHTS:
        return False
    with suppress(CkptconvError), file.peek():
        parameters = sum(part.parameters for part in _load_models(file).values())
        return get_kind(model) == "adapter" or 2 * parameters < model.parameters
    return False


def _compare_with_models(file: File, models: Collection[Model]) -> Reason:
    """Return the reason for a file that is named like another form of `models`."""
    if not _SINGLE_FILE_NAME.fullmatch(file.name):
        return ANOTHER_FORM
    # An unreadable one may be a Git LFS pointer, which was never fetched.
    with suppress(CkptconvError), file.peek():
        tensors = read_state_dict(file).tensors
        if is_another_model(tensors, models):
            return HOLDS_WEIGHTS
        verdicts = {compare_tensors(tensors, _drop_other_ties(model, tensors)) for model in models}
        if "same" in verdicts:
            return ANOTHER_COPY
        if verdicts == {"different"}:
            return HOLDS_WEIGHTS
    return ANOTHER_FORM


def _drop_other_ties(model: Model, names: Collection[str]) -> dict[str, Tensor]:
    """Return a model's tensors, less the tied names that a file with these `names` omits."""
    named = {tensor for name, tensor in model.tensors.items() if name in names}
    return {name: t for name, t in model.tensors.items() if name in names or t not in named}


def is_another_model(tensors: Mapping[str, Tensor], models: Collection[Model]) -> bool:
    """Return whether most of these tensors have no counterpart in any of `models`."""
    own = [model.tensors for model in models]
    return 2 * len(list_counterparts(tensors, own)) < len(tensors)


def list_counterparts(
    tensors: Mapping[str, Tensor], others: Iterable[Mapping[str, Tensor]]
) -> list[str]:
    """List the tensors that are like one in `others`. A wrapper's prefix may differ."""
    signatures = {_get_tensor_signature(*item) for other in others for item in other.items()}
    return [name for name in tensors if _get_tensor_signature(name, tensors[name]) in signatures]


def _get_tensor_signature(name: str, tensor: Tensor) -> tuple[str, Shape]:
    """Return the name of the innermost module that owns a tensor, and the tensor's shape."""
    module = name.rpartition(".")[0]
    return module.rpartition(".")[2], tensor.shape


def _find_reason_by_name(path: str, name: str) -> Reason | None:
    if reason := registry.find_skip_reason(path):
        return reason
    if _TEXT_OR_PICTURE.fullmatch(name):
        return NO_WEIGHTS
    return UNSUPPORTED_FORMAT if _UNSUPPORTED_FORMAT_NAME.fullmatch(name) else None


def _find_reason_by_content(file: File) -> Reason:
    reason = classify_file(file)
    if reason != HOLDS_WEIGHTS:
        return reason
    with file.peek():
        return EARLIER_OUTPUT if was_written_by_ckptconv(file) else reason


def classify_file(file: File) -> Reason:
    """Look inside a file, and return the reason that would apply if it were left out."""
    with suppress(CkptconvError), file.peek():
        if opener := registry.find_by_content(file):
            return _classify_checkpoint(opener(), file)
    return UNREADABLE if WEIGHTS_NAME.fullmatch(file.name) else NO_WEIGHTS


def _classify_checkpoint(checkpoint: Checkpoint, file: File) -> Reason:
    if list(checkpoint.model_loaders) == ["model"]:  # any flat dict of arrays is read as a model
        tensors = checkpoint.load("model").tensors
        stem = file.name.partition(".")[0]
        if training_state.is_training_state(stem, tensors, tensors.__getitem__):
            return TRAINING_STATE
    if checkpoint.model_loaders:
        return HOLDS_WEIGHTS
    reasons = [item.reason for item in checkpoint.left_out]
    for reason in reasons:
        if reason.is_warning:
            return reason
    return TRAINING_STATE if TRAINING_STATE in reasons else NO_WEIGHTS
