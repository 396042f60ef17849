"""Checks on which existing files an output may replace.

--force replaces one model, or the sub-folders that this command writes. It never removes a
collection of models, a file of the user's own, or any part of the input.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Mapping

from ckptconv.core import policy_files
from ckptconv.core.file_set import FileSet
from ckptconv.core.plan import FilePlan
from ckptconv.errors import CkptconvError, UsageError, format_names
from ckptconv.formats import file_record
from ckptconv.formats.signature import was_written_by_ckptconv
from ckptconv.frameworks.other_files import is_another_model
from ckptconv.hf import files as hf_files
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.publishing import own_files
from ckptconv.pipeline.publishing.known_files import FILE_SETS, is_junk, is_weights
from ckptconv.readers.state_dict_file import read_state_dict
from ckptconv.runs.run import Run
from ckptconv.storage.destination import ONE_FILE, Destination, ReplaceOptions
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File, Folder

_ROOT = ""  # stands for the destination itself, among the names of its sub-folders


def check_input_preserved(target: Destination, output: Output, options: ReplaceOptions) -> None:
    """Raise if writing to `target` would replace any part of the checkpoint or of the base."""
    existing = target.list_existing()
    opened = output.source.session.opened_paths
    if replaced := options.replaces_only:
        opened_names = [posixpath.basename(path) for path in opened if target.contains(path)]
        if any(map(replaced.fullmatch, opened_names)):
            raise UsageError(
                f"{target.label} holds the input under the output's name. Choose another."
            )
        existing = list(filter(replaced.fullmatch, existing))
    elif existing and any(map(target.contains, [*output.input_paths, *opened])):
        raise UsageError(
            f"{target.label} is the input or holds it, and inputs are never replaced. "
            "Choose another destination."
        )

    is_inside = any(map(target.is_inside, output.input_paths))
    if existing and is_inside and not _is_earlier_output(target, existing, output):
        raise UsageError(
            f"{target.label} is a part of the input, and inputs are never replaced. "
            "Choose another destination."
        )


def _is_earlier_output(target: Destination, existing: list[str], output: Output) -> bool:
    """Return whether ckptconv wrote the existing files, and they are not part of the input."""
    source = output.source
    if posixpath.basename(target.path) in source.checkpoint.model_loaders:
        return False
    if source.run and _holds_checkpoint(target, source.run):
        return False

    if existing == [ONE_FILE]:
        return _was_written_by_us(target.path)
    weights = [name for name in existing if is_weights(name) and not name.endswith(".json")]
    paths = [posixpath.join(target.path, name) for name in weights]
    return bool(paths) and all(map(_was_written_by_us, paths))


def _holds_checkpoint(target: Destination, run: Run) -> bool:
    return any(target.contains(location.path) for ref in run.saved for location in ref.locations)


def _was_written_by_us(path: str) -> bool:
    try:
        with ReadSession() as session:
            file = session.locate(path)
            return isinstance(file, File) and was_written_by_ckptconv(file)
    except CkptconvError:
        return False


def check_replaceable(target: Destination, output: Output, options: ReplaceOptions) -> None:
    """Raise unless `target` is empty, or --force was given and may remove all that it holds."""
    if options.replaces_only:
        return
    existing = target.list_existing()
    if not existing:
        return

    is_file = existing == [ONE_FILE]
    if is_file != output.is_single_file:
        found, wanted = ("file", "folder") if is_file else ("folder", "file")
        raise UsageError(
            f"{target.label} is a {found}, and the output is a {wanted}. Choose another name."
        )
    if not is_file and (
        protected := _find_protected_files(target, existing, output)
        or _find_second_models(target, existing)
    ):
        raise UsageError(
            f"{target.label} exists and holds files that are your own, or that you have edited "
            f"({format_names(protected, 3)}), and those are never removed. Move them away, or "
            f"choose another destination, such as a new folder inside {target.label}."
        )
    if not options.force:
        raise UsageError(f"{target.label} already exists. Pass --force to replace it.")


def _find_protected_files(target: Destination, existing: list[str], output: Output) -> list[str]:
    """List the existing files to protect: all but the unedited files of a model being replaced."""
    by_folder: dict[str, list[str]] = {}
    for path in existing:
        if is_junk(path):
            continue
        first, slash, rest = path.partition("/")
        if slash and first in output.folders.values():
            by_folder.setdefault(first, []).append(rest)
        else:
            by_folder.setdefault(_ROOT, []).append(path)

    plans = {plan.name: plan for plan in output.plans}
    protected = []
    for folder, names in by_folder.items():
        paths = {name: posixpath.join(folder, name) for name in names}
        planned = {name: plans[path] for name, path in paths.items() if path in plans}
        if target.is_partly_published():  # an earlier ckptconv run died before writing the weights
            user_files = _find_unowned_files(names, planned, FILE_SETS)
        else:
            user_files = _find_user_files(posixpath.join(target.path, folder), names, planned)
        protected += [paths[name] for name in user_files]
    return protected


def _find_user_files(path: str, names: list[str], planned: Mapping[str, FilePlan]) -> list[str]:
    """List the user's files in a folder, which would be lost if its model were replaced.

    A folder without weights holds no model, so a lone README.md or config.json is the user's.
    """
    formats = [files for files in FILE_SETS if any(map(files.weights.fullmatch, names))]
    unowned = _find_unowned_files(names, planned, formats)
    companions = [name for name in names if not _is_weights_file(name)]
    if not formats or not companions:
        return unowned
    with ReadSession() as session:
        folder = session.locate(path)
        assert isinstance(folder, Folder)
        recorded = own_files.read_digests(folder) or {}
        unowned = [name for name in unowned if name not in recorded]
        if not recorded:  # a template or tokenizer that isn't rewritten may be the user's
            tokenizer_files = filter(hf_files.is_tokenizer_file, companions)
            unowned += [name for name in tokenizer_files if name not in (*planned, *unowned)]
        edited = own_files.find_edited(folder, [name for name in companions if name not in unowned])
        return unowned + [name for name in edited if not _matches_plan(folder, name, planned)]


def _is_weights_file(name: str) -> bool:
    """Return whether a file is top-level weights. policy.json is not, since people edit it."""
    return "/" not in name and is_weights(name) and name != policy_files.MANIFEST


def _matches_plan(folder: Folder, name: str, planned: Mapping[str, FilePlan]) -> bool:
    file = folder.find_file(name)
    if file is None or name not in planned:
        return False
    return file_record.digest_file(file) == file_record.digest_plan(planned[name])


def _find_second_models(target: Destination, existing: list[str]) -> list[str]:
    """List each pytorch_model.bin that is next to a model.safetensors and isn't a copy of it."""
    others = []
    for path in existing:
        folder, name = posixpath.split(path)
        twin = posixpath.join(folder, "model.safetensors")
        if name == "pytorch_model.bin" and twin in existing and _are_two_models(target, path, twin):
            others.append(path)
    return others


def _are_two_models(target: Destination, *paths: str) -> bool:
    try:
        with ReadSession() as session:
            first, second = (session.locate(posixpath.join(target.path, path)) for path in paths)
            assert isinstance(first, File) and isinstance(second, File)
            return is_another_model(read_state_dict(first).tensors, [read_state_dict(second)])
    except CkptconvError:
        return True  # unreadable, so they may be different models


def _find_unowned_files(
    names: list[str], planned: Collection[str], formats: Iterable[FileSet]
) -> list[str]:
    """Return the names that remain without one model's files, in the format that fits best."""
    fewest = names
    for files in formats:
        unowned = [name for name in names if not files.owns(name) and name not in planned]
        fewest = min(fewest, unowned, key=len)
    return fewest
