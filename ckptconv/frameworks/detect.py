"""Opening a file or folder: a known layout, an actor and a critic, or loose checkpoints."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from ckptconv.core.model import Base, Checkpoint, Model, Opener
from ckptconv.errors import IncompleteError, UnsupportedError, UsageError, format_names
from ckptconv.frameworks import other_files, registry
from ckptconv.frameworks.rlhf import roles as rlhf
from ckptconv.readers import training_state
from ckptconv.runs.run import CheckpointRef
from ckptconv.storage.tree import File, Folder

logger = logging.getLogger(__name__)


def find(location: File | Folder) -> Opener | None:
    """Return an opener for a checkpoint of a known layout, judging by file names alone."""
    if opener := registry.find_by_name(location):
        return lambda: _finish_reading(opener(), location, "file names")
    roles = rlhf.find_role_folders(
        location, is_checkpoint=lambda folder: bool(registry.find_by_name(folder))
    )
    return partial(read_roles, roles) if roles else None


def read(location: File | Folder) -> Checkpoint:
    """Open any file or folder, or raise an error that says why it is not a checkpoint."""
    if isinstance(location, Folder):
        _reject_flattened_zip(location)
    if opener := find(location):
        return opener()
    if isinstance(location, File):
        return _read_file(location)

    location.require_readable()
    parts = find_loose_checkpoints(location)
    if not parts:
        contents = [*(f"{name}/" for name in location.folders), *location.files]
        raise UnsupportedError(
            f"{location.label} holds no checkpoint that ckptconv knows "
            f"(it holds {format_names(contents) or 'nothing'}). "
            "Pass a run folder, a checkpoint folder or a weights file, which may be further in."
        )
    if len(parts) == 1:
        (part,) = parts.values()
        return read(part)
    return Checkpoint(
        "folder", {name: partial(_read_only_model, part) for name, part in parts.items()}
    )


def _reject_flattened_zip(folder: Folder) -> None:
    """Raise if a zip from Windows was unpacked with its backslashes as part of the file names."""
    for name in folder.files:
        if "\\" in name and other_files.WEIGHTS_NAME.fullmatch(name):
            raise UnsupportedError(
                f"{folder.label} has files with backslashes in their names, such as {name}, so it "
                "was unpacked wrongly from a zip made on Windows. Pass the zip itself."
            )


def read_roles(folders: dict[str, Folder]) -> Checkpoint:
    """Read an actor and a critic that were saved as two checkpoints."""
    models = {role: partial(_read_only_model, folder) for role, folder in folders.items()}
    return Checkpoint(rlhf.detect_format(folders), models)


def find_loose_checkpoints(folder: Folder) -> dict[str, File | Folder]:
    """Return the model files in a folder of no known layout, or else its checkpoint folders."""
    files = {name: file for name, file in folder.files.items() if may_be_model(file)}
    if files:
        return dict(files)
    return {name: inner for name, inner in folder.folders.items() if find(inner)}


def may_be_model(file: File) -> bool:
    """Return whether a file holds a model, or is damaged and should be opened to report how."""
    if not other_files.WEIGHTS_NAME.fullmatch(file.name):
        return False
    content = other_files.classify_file(file)
    if content == other_files.UNREADABLE:
        return not training_state.is_trainer_file_name(file.name)
    return content == other_files.HOLDS_WEIGHTS


def _read_file(file: File) -> Checkpoint:
    opener = registry.find_by_content(file)
    if opener is None and file.name.lower().endswith(".onnx"):
        raise UnsupportedError(
            f"{file.label} is not a checkpoint. `ckptconv diff --actions` and `ckptconv evaluate` "
            "can run an ONNX file as a policy."
        )
    if opener is None:
        raise UnsupportedError(
            f"{file.label} is not a checkpoint: it is not a torch file, a pickle, safetensors, "
            "GGUF or RLlib's msgpack. If it is compressed, unpack it first."
        )
    checkpoint = opener()
    if not checkpoint.model_loaders:
        raise UnsupportedError(
            f"{file.label} holds no model's weights. It may be an optimizer's state or a config: "
            "pass the folder that it is in."
        )
    return _finish_reading(checkpoint, file, "content")


def _finish_reading(checkpoint: Checkpoint, location: File | Folder, evidence: str) -> Checkpoint:
    """Log what identified the checkpoint's format, and name its models by their RLHF roles."""
    logger.info("%s: read as %s, going by its %s", location.label, checkpoint.format, evidence)
    return rlhf.assign_roles(checkpoint, location)


def _read_only_model(location: File | Folder, base: Base | None) -> Model:
    return load_only_model(read(location), location.label, base)


def load_only_model(checkpoint: Checkpoint, label: str, base: Base | None) -> Model:
    """Load a checkpoint's only model, and add to it what the checkpoint left out."""
    names = [*checkpoint.model_loaders, *checkpoint.missing_models]
    if len(names) != 1 or checkpoint.missing_models:
        raise UsageError(
            f"{label} holds several models ({format_names(names)}). "
            "Pass that path itself, with --model."
        )
    (load,) = checkpoint.model_loaders.values()
    return load(base).with_left_out(checkpoint.left_out)


def read_run_checkpoint(folder: Folder) -> Checkpoint:
    """Read a checkpoint of a run, where a folder without weights is unfinished, not unknown."""
    folder.require_readable()
    if not find(folder) and not find_loose_checkpoints(folder):
        raise IncompleteError(
            f"{folder.label} holds no weights yet. Wait until the save has finished."
        )
    return read(folder)


def read_unless_empty(folder: Folder) -> Checkpoint:
    folder.require_readable()
    if not any(folder.walk()):
        raise IncompleteError(f"{folder.label} is empty. Wait until the save has finished.")
    return read(folder)


def make_step_ref(
    folder: Folder, step: int | None, read: Callable[[Folder], Checkpoint] = read_run_checkpoint
) -> CheckpointRef:
    """Make a reference to a checkpoint that is a sub-folder of its run."""
    return CheckpointRef(folder.name, [folder], partial(read, folder), lambda: step)
