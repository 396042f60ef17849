"""The extra files of a Hugging Face folder: other trained tensors, and files named by --copy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ckptconv.core.left_out import LeftOut
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.errors import UnsupportedError, UsageError, format_names
from ckptconv.frameworks import other_files
from ckptconv.hf import files as hf_files
from ckptconv.pipeline.opening import Input
from ckptconv.pipeline.options import ConvertOptions
from ckptconv.pipeline.output import sanitize_name
from ckptconv.readers.saved_tree import make_unique_name
from ckptconv.readers.state_dict_file import read_state_dict
from ckptconv.storage.tree import File, Folder
from ckptconv.transforms.average import average_tensors
from ckptconv.writers.formats import HF

_EXTRA_TENSORS_STEM = "weights"  # the stem for extra tensors saved in the model's own file


def add_side_files(
    models: Mapping[str, Model], source: Input, options: ConvertOptions
) -> tuple[dict[str, Model], set[LeftOut]]:
    """Return the models with their side files, and the left-out items that those files keep."""
    if options.layout.format is not HF:
        if options.copy:
            raise UsageError("--copy is for a Hugging Face folder. Name a folder, and drop --to.")
        return dict(models), set()
    copies = _find_copies(options.copy, source)
    # With several models, nothing says which one owns the checkpoint's other tensors.
    is_single_model = len(models) == len(source.checkpoint.model_loaders) == 1
    completed = {}
    kept: set[LeftOut] = set()
    for name, model in models.items():
        items = [*model.history.left_out, *(source.checkpoint.left_out if is_single_model else ())]
        tensors_by_item = {item: item.load() for item in items if item.load}
        writable = {item: part for item, part in tensors_by_item.items() if _can_write(part)}
        kept.update(writable)
        by_stem = _read_sibling_parts(model, source, copies) if is_single_model else {}
        if writable:
            joined = {key: tensor for part in writable.values() for key, tensor in part.items()}
            by_stem[make_unique_name(_EXTRA_TENSORS_STEM, by_stem)] = joined
        completed[name] = _attach_files(model, by_stem, copies)
    return completed, kept


def read_side_tensors(model: Model) -> dict[str, Tensor]:
    """Return the tensors in a folder's other files, each named FILE/NAME."""
    by_file = dict(model.side_files)
    for path, file in model.assets.items():
        if isinstance(file, File) and hf_files.is_side_weights(path):
            by_file[path] = read_state_dict(file).tensors
    return {
        f"{path}/{name}": tensor
        for path, tensors in by_file.items()
        for name, tensor in tensors.items()
    }


def average_side_files(models: Sequence[Model]) -> Model:
    """Return the last model, with the mean of the weights in its folder's other files."""
    newest = models[-1]
    paths = list(filter(hf_files.is_side_weights, newest.assets))
    side_files = {}
    for path in paths:
        files = [model.assets.get(path) for model in models]
        if not all(files) or not path.endswith(".safetensors"):
            raise UnsupportedError(
                f"{newest.label} has weights in {path}, which can be averaged only if every save "
                "has them as safetensors. Leave --average out."
            )
        states = [read_state_dict(file) for file in files if file]
        tensors, labels = [one.tensors for one in states], [one.label for one in states]
        side_files[path] = average_tensors(tensors, labels, is_cast_later=False)
    assets = {path: file for path, file in newest.assets.items() if path not in side_files}
    return replace(newest, assets=assets, side_files=side_files)


def _attach_files(
    model: Model, by_stem: Mapping[str, Mapping[str, Tensor]], copies: Mapping[str, File]
) -> Model:
    assets = dict(copies) | dict(model.assets)
    side_files = dict(model.side_files)
    for stem, tensors in by_stem.items():
        path = f"{hf_files.SIDE_FOLDER}/{sanitize_name(stem)}.safetensors"
        while path in assets or path in side_files:
            path = path.replace(".safetensors", "_.safetensors")
        side_files[path] = tensors
        names = format_names(tensors, 2)
        model = model.with_notes(f"kept {names} in {path}, which from_pretrained ignores")
    return replace(model, assets=assets, side_files=side_files)


def _can_write(tensors: Mapping[str, Tensor]) -> bool:
    return bool(tensors) and all(
        tensor.dtype.safetensors and not isinstance(tensor, Unreadable)
        for tensor in tensors.values()
    )


def _read_sibling_parts(
    model: Model, source: Input, copies: Mapping[str, File]
) -> dict[str, Mapping[str, Tensor]]:
    """Read the tensors of each sibling file that holds part of the model, such as a projection."""
    parts: dict[str, Mapping[str, Tensor]] = {}
    for file in source.find_extra_weight_files(model):
        if file.name in copies:
            continue
        tensors = other_files.read_all_tensors(file)
        if _can_write(tensors):
            parts[make_unique_name(file.name.partition(".")[0], parts)] = tensors
        else:
            file.store.release(file.path)  # so that it is listed as left out
    return parts


def _find_copies(globs: Sequence[str], source: Input) -> dict[str, File]:
    """Find the files that --copy names, in the checkpoint's folder or else in its run's."""
    top = source.top_folder
    copies: dict[str, File] = {}
    for glob in globs:
        found = {
            folder.relative(file): file
            for folder in (top, *source.folders)
            for file in glob_files(glob, folder)
        }
        if not found:
            raise UsageError(
                f"--copy {glob} matches no file in {top.label}. Give a path inside it."
            )
        copies |= found
    is_weights = hf_files.SAVED_WEIGHTS.fullmatch
    return {path: file for path, file in copies.items() if not is_weights(path)}


def glob_files(glob: str, folder: Folder) -> Iterator[File]:
    """Yield the files in a folder that match a shell glob. A matching folder yields its files."""
    first, _, rest = glob.removeprefix("./").partition("/")

    def is_named(name: str) -> bool:
        is_hidden = name.startswith(".") and not first.startswith(".")
        return not is_hidden and (name == first or fnmatchcase(name, first))

    if not rest:
        yield from (file for name, file in folder.files.items() if is_named(name))
    for name, inner in folder.folders.items():
        if is_named(name):
            yield from glob_files(rest or "*", inner)
