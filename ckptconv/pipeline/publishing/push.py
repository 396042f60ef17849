"""Choosing which local files go to which repository of the Hugging Face Hub."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptconv.core import policy_files
from ckptconv.engine.progress import Progress, make_progress_counter
from ckptconv.errors import UsageError
from ckptconv.formats.signature import was_written_by_ckptconv
from ckptconv.hf import files as hf_files
from ckptconv.hf.folder import custom_code, privacy
from ckptconv.pipeline import watch_record
from ckptconv.pipeline.publishing import hub, own_files
from ckptconv.pipeline.publishing.hub import Commit, Repository
from ckptconv.pipeline.publishing.known_files import is_entry_point, is_weights
from ckptconv.pipeline.side_files import glob_files
from ckptconv.storage.locate import is_url
from ckptconv.storage.session import ReadSession
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder

_MODEL_PLACEHOLDER = "{model}"
_HIDDEN_PREFIXES = (".", "__pycache__")  # name prefixes of files and folders
_SAFE_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx")  # formats that hold only a model


def _check_can_upload(folder: str, repository: Repository) -> None:
    """Raise if `folder`, which need not exist yet, could not be uploaded."""
    if is_url(folder):
        raise UsageError(f"{folder} is not on this machine, and only local files can be pushed.")
    hub.load_hub_library(repository.name.replace(_MODEL_PLACEHOLDER, "model"))


def parse_repository(dst: str, flags: Mapping[str, Any]) -> Repository | None:
    """Validate the --push flags early, so that a missing token isn't found after a conversion."""
    push, revision, public = flags["push"], flags["revision"], flags["public"]
    if not (push or revision or public):
        return None
    if push is None:
        raise UsageError("--revision and --public are only for --push.")
    repository = Repository(push, revision, public, flags["copy"])
    _check_can_upload(dst, repository)
    return repository


def push_folder(
    folder: str, repository: Repository, inside: str = "", progress: Progress | None = None
) -> list[Commit]:
    """Upload a folder, or one file. `inside` is a folder of the repository to put it in."""
    _check_can_upload(folder, repository)
    with ReadSession() as session:
        location = session.locate(folder)
        watch_record.hide_best(location)
        locations = _assign_repositories(location, folder, repository.name)
        uploads = {
            name: _choose_files(model_location, folder, repository.copy)
            for name, model_location in locations.items()
        }
        if session.warnings:  # a folder that can't be listed must not be treated as empty
            raise UsageError(session.warnings[0])
        total = sum(file.size for chosen in uploads.values() for file in chosen.files.values())
        advance = make_progress_counter(total, progress)
        commits = []
        for name, selection in uploads.items():
            placed = {posixpath.join(inside, path): file for path, file in selection.files.items()}
            overriding = [posixpath.join(inside, path) for path in selection.asked_for]
            commit = hub.upload(placed, replace(repository, name=name), overriding, advance)
            commits.append(replace(commit, left_out=selection.left_out))
        return commits


def _assign_repositories(
    location: File | Folder, label: str, pattern: str
) -> Mapping[str, File | Folder]:
    if _MODEL_PLACEHOLDER not in pattern:
        return {pattern: location}
    if models := _list_model_folders(location):
        return {pattern.replace(_MODEL_PLACEHOLDER, folder.name): folder for folder in models}
    raise UsageError(f"{label} holds one model, so {pattern} needs no {_MODEL_PLACEHOLDER}.")


def _list_model_folders(location: File | Folder) -> list[Folder]:
    """List the sub-folders that hold files, or none if the location is itself one model."""
    if isinstance(location, File) or any(map(is_weights, location.files)):
        return []
    folders = location.folders.items()
    visible = [inner for name, inner in folders if not name.startswith(_HIDDEN_PREFIXES)]
    return [folder for folder in visible if _list_visible_files(folder)]


@dataclass(frozen=True)
class _Selection:
    """The files to upload from one folder, by path."""

    files: Mapping[str, Source]
    asked_for: Collection[str]  # by --copy
    left_out: list[str]


def _choose_files(location: File | Folder, label: str, globs: Sequence[str]) -> _Selection:
    """Select a model's files and those that --copy names, with local paths removed from them."""
    if isinstance(location, File):
        chosen = _Selection({location.name: location}, asked_for=(), left_out=[])
    else:
        chosen = _choose_in_folder(location, globs)
    if not any(map(is_entry_point, chosen.files)):
        raise UsageError(
            f"{label} holds no model. Push what `ckptconv convert` or `extract-policy` wrote."
        )
    return chosen


def _choose_in_folder(top: Folder, globs: Sequence[str]) -> _Selection:
    visible = _list_visible_files(top)
    model_paths = {file.path for file in _iter_model_files(top, visible.values())}
    asked_for = {top.relative(file): file for glob in globs for file in glob_files(glob, top)}
    files = {path: file for path, file in visible.items() if file.path in model_paths} | asked_for
    left_out = [path for path in visible if path not in files and path != watch_record.FILE_NAME]
    cleaned = {path: privacy.clean(path, file) for path, file in files.items()}
    return _Selection(cleaned, asked_for, left_out)


def _list_visible_files(top: Folder) -> dict[str, File]:
    files = {top.relative(file): file for file in top.walk()}
    return {
        path: file
        for path, file in files.items()
        if not any(part.startswith(_HIDDEN_PREFIXES) for part in path.split("/"))
    }


def _iter_model_files(top: Folder, files: Collection[File]) -> Iterator[File]:
    """Yield the weights among these files, and every file that a loader reads with them."""
    weights = list(filter(_holds_model, files))
    yield from weights
    folders = {file.parent.path: file.parent for file in weights} | {top.path: top}
    for folder in folders.values():
        inside = {folder.relative(f): f for f in files if f.path.startswith(f"{folder.path}/")}
        model_files = {path: file for path, file in inside.items() if hf_files.is_model_file(path)}
        yield from model_files.values()
        for module in custom_code.list_code_modules(model_files):
            yield from custom_code.collect_module_files(module, folder).values()
        known = [*(own_files.read_digests(folder) or ())]
        if folder.first(policy_files.MANIFEST, policy_files.MULTI_AGENT):
            known += policy_files.COMPANIONS
        yield from (inside[path] for path in known if path in inside)


def _holds_model(file: File) -> bool:
    """Return whether a file holds model weights and is safe to upload.

    Another program's pickle, such as training_args.bin, may hold a token.
    """
    if is_weights(file.name) or hf_files.WEIGHTS.fullmatch(file.name):
        return True
    if file.name.endswith(_SAFE_WEIGHT_SUFFIXES):
        return True
    return is_entry_point(file.name) and was_written_by_ckptconv(file)
