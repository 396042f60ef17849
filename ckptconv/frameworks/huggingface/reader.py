"""A Hugging Face folder: one file or shards, safetensors or .bin, or a PEFT adapter."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ckptconv.core.model import Checkpoint, Model, Opener, accept_unused_base
from ckptconv.core.tensor import Tensor
from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    IncompleteError,
    format_names,
    make_damaged_error,
)
from ckptconv.formats.safetensors.header import SOURCE_KEY, read_safetensors
from ckptconv.formats.sniff import detect_kind
from ckptconv.formats.text import read_json
from ckptconv.frameworks import registry
from ckptconv.frameworks.huggingface.adapter_parts import add_trained_parts
from ckptconv.hf import files as hf_files
from ckptconv.hf.folder.loading import restore_tied_names
from ckptconv.hf.matching.name_check import CONSTANT_BUFFER
from ckptconv.hf.trainer_state import read_trainer_step
from ckptconv.readers import ranks
from ckptconv.readers.saved_tree import make_unique_name
from ckptconv.readers.state_dict_file import make_safetensors_model, read_state_dict
from ckptconv.runs.copies import compare_tensors, is_comparable
from ckptconv.storage.tree import File, Folder
from ckptconv.warning_kinds import Warn, WarningText

_ADAPTER_STEM = "adapter_model"
_MAX_SUBFOLDERS = 20  # to look into for an adapter


@dataclass(frozen=True, order=True)
class _WeightSet:
    """One copy of a model in a folder that may have several. The best sorts first."""

    variant: str  # such as fp16; the model itself has none
    is_pickled: bool
    is_fsdp: bool
    is_one_file: bool
    stem: str


@dataclass(frozen=True)
class _WeightsFile:
    """A file that is named like a model's weights, a shard of them or their index."""

    file: File
    name: re.Match[str]  # of hf_files.WEIGHTS

    @property
    def is_index(self) -> bool:
        return bool(self.name["index"])

    @property
    def copy(self) -> _WeightSet:
        return _WeightSet(
            variant=self.name["variant"] or self.name["indexed_variant"] or "",
            is_pickled=self.name["suffix"] != "safetensors",
            is_fsdp="fsdp" in self.name["stem"],
            is_one_file=not self.name["number"] and not self.is_index,
            stem=self.name["stem"],
        )


def find(location: File | Folder) -> Opener | None:
    """Return an opener if `location` is a Hugging Face folder, or a weights file in one."""
    folder = location if isinstance(location, Folder) else location.parent
    files = _list_weights_files(folder)
    if isinstance(location, Folder):
        return partial(_read, folder, files, is_whole=True) if files else None

    name = hf_files.WEIGHTS.fullmatch(location.name)
    if name is None:
        return None
    copy = _WeightsFile(location, name).copy
    if copy.is_one_file and not hf_files.collect_assets(folder):
        return None  # an ordinary file that happens to have this name
    files = [entry for entry in files if entry.copy == copy]
    return partial(_read, folder, files, is_whole=False) if files else None


def _list_weights_files(folder: Folder) -> list[_WeightsFile]:
    return [_WeightsFile(file, name) for name, file in folder.matching(hf_files.WEIGHTS)]


def _read(folder: Folder, files: list[_WeightsFile], is_whole: bool) -> Checkpoint:
    """Describe the models in `files`. `is_whole` means that their folder was named, not a file."""
    adapter = [entry for entry in files if entry.copy.stem == _ADAPTER_STEM]
    full = [entry for entry in files if entry.copy.stem != _ADAPTER_STEM]
    adapters = {"adapter": partial(_load_model, folder, adapter)} if adapter else {}
    if not full:
        loaders = accept_unused_base({"model": adapters["adapter"]})
        return Checkpoint("peft", loaders, find_rivals=partial(_find_rivals, adapter))
    adapter_folders = _find_adapter_folders(folder) if is_whole else []
    for inner in adapter_folders:
        name = make_unique_name(inner.name, ["model", *adapters])
        adapters[name] = partial(_load_model, inner, _list_weights_files(inner))
    return Checkpoint(
        "huggingface",
        accept_unused_base({"model": partial(_load_model, folder, full), **adapters}),
        adapters=list(adapters),
        has_adapter_folder=bool(adapter_folders),
        find_rivals=partial(_find_rivals, full),
    )


def _find_adapter_folders(folder: Folder) -> list[Folder]:
    """Return the sub-folders that hold an adapter alone, as verl's lora_adapter does."""
    return [
        inner
        for inner in list(folder.folders.values())[:_MAX_SUBFOLDERS]
        if {entry.copy.stem for entry in _list_weights_files(inner)} == {_ADAPTER_STEM}
    ]


def _find_rivals(files: list[_WeightsFile]) -> list[File]:
    """Return a file of the safetensors and one of the .bin, if they are of different saves.

    Saving in one format leaves the other in place, so either may be the later.
    """
    best = min(entry.copy for entry in files)
    shards = [entry for entry in files if not entry.is_index]
    chosen = [entry.file for entry in shards if entry.copy == best]
    pickled = [entry.file for entry in shards if entry.copy.is_pickled and not entry.copy.variant]
    if best.is_pickled or best.variant or not chosen or not pickled:
        return []
    with suppress(CkptconvError), chosen[0].store.peek():
        if _differ(read_state_dict(chosen[0]).tensors, read_state_dict(pickled[0]).tensors):
            return [chosen[0], pickled[0]]
    return []


def _differ(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Return whether the tensors that two files both have differ in their values."""
    names = [name for name in first if name in second and is_comparable(first[name], second[name])]
    first, second = ({name: tensors[name] for name in names} for tensors in (first, second))
    return compare_tensors(first, second) == "different"


def _load_model(folder: Folder, files: list[_WeightsFile]) -> Model:
    """Read the best copy among `files`."""
    files = _drop_stale_indexes(folder, files)
    best = min(entry.copy for entry in files)
    used = [entry for entry in files if entry.copy == best]
    if best.is_one_file:
        label = used[0].file.label
        parts = [read_state_dict(used[0].file)]
    else:
        label = folder.label
        parts = _read_shards(folder, used)
    if value_head := folder.files.get(hf_files.VALUE_HEAD):
        parts.append(read_state_dict(value_head))

    model = _merge_shards(parts, label).with_warnings(*_make_stale_file_warnings(best, files))
    model = replace(
        model,
        step=read_trainer_step(folder),
        assets=hf_files.collect_model_files(folder),
        key_source="module" if best.is_fsdp else "save_pretrained",
        load_policy=registry.find_policy_loader(model.tensors),
    )
    if best.stem == _ADAPTER_STEM:
        return add_trained_parts(model, folder)
    return restore_tied_names(model)


def _drop_stale_indexes(folder: Folder, files: list[_WeightsFile]) -> list[_WeightsFile]:
    """Drop indexes of earlier saves: saving as one file removes old shards, but not their index."""
    with_weights = {entry.copy for entry in files if not entry.is_index}

    def is_stale(index: _WeightsFile) -> bool:
        if index.copy in with_weights or replace(index.copy, is_one_file=True) not in with_weights:
            return False
        shards = set(_read_weight_map(index.file).values())
        return all(hf_files.WEIGHTS.fullmatch(name) or name not in folder.files for name in shards)

    return [entry for entry in files if not (entry.is_index and is_stale(entry))]


def _merge_shards(parts: Sequence[Model], label: str) -> Model:
    """Merge the files' tensors, metadata, left-out items and warnings into one model."""
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for part in parts:
        if shared := part.tensors.keys() & tensors.keys():
            raise _make_mismatch_error(part.label, "the other shards", sorted(shared))
        tensors.update(part.tensors)
        metadata.update(part.metadata)
    left_out = [item for part in parts for item in part.history.left_out]
    warnings = [warning for part in parts for warning in part.history.warnings]
    return Model(tensors, label, metadata=metadata).with_left_out(left_out).with_warnings(*warnings)


def _make_stale_file_warnings(chosen: _WeightSet, files: list[_WeightsFile]) -> list[WarningText]:
    one_file = replace(chosen, is_one_file=True)
    stale = [entry.file for entry in files if entry.copy == one_file and chosen != one_file]
    return [Warn.STALE_FILE(file=file.label) for file in stale]


def _read_shards(folder: Folder, files: list[_WeightsFile]) -> list[Model]:
    """Read each shard, and check the shards against their index if there is one."""
    index = next((entry.file for entry in files if entry.is_index), None)
    if index is None:
        shard_files = _require_files(folder, _infer_shard_names(files), named_in=files[0].file)
        return list(_read_matching_shards(shard_files).values())

    weight_map = _read_weight_map(index)
    shard_files = _require_files(folder, sorted(set(weight_map.values())), named_in=index)
    shards = _read_matching_shards(shard_files)
    for shard_name, shard in shards.items():
        listed = [name for name in shard.tensors if name in weight_map]
        if misplaced := [name for name in listed if weight_map[name] != shard_name]:
            raise _make_mismatch_error(shard.label, index.label, misplaced)
        shards[shard_name] = _warn_unlisted_tensors(shard, weight_map, index)
    missing = [name for name, shard in weight_map.items() if name not in shards[shard].tensors]
    if missing:
        raise _make_mismatch_error(shards[weight_map[missing[0]]].label, index.label, missing)
    return list(shards.values())


def _warn_unlisted_tensors(shard: Model, weight_map: dict[str, str], index: File) -> Model:
    """Add a warning for tensors that the index omits, since transformers loads them anyway."""
    unlisted = [name for name in shard.tensors if name not in weight_map]
    if unexpected := [name for name in unlisted if not CONSTANT_BUFFER.fullmatch(name)]:
        return shard.with_warnings(
            Warn.NOT_IN_INDEX(shard=shard.label, names=format_names(unexpected), index=index.name)
        )
    return shard


def _require_files(folder: Folder, names: list[str], named_in: File) -> dict[str, File]:
    found = {name: file for name in names if (file := folder.find_listed_file(named_in, name))}
    if missing := [name for name in names if name not in found]:
        raise IncompleteError(
            f"{folder.label} lacks {format_names(missing)}. "
            "Finish the download or the save, and try again."
        )
    return found


def _read_matching_shards(files: dict[str, File]) -> dict[str, Model]:
    """Read shards by name. Those that ckptconv wrote record their source, which must agree."""
    shards = {}
    labels_by_source: dict[str, str] = {}
    for name, file in files.items():
        source = None
        if detect_kind(file) == "safetensors":
            content = read_safetensors(file)
            source = content.metadata.get(SOURCE_KEY)
            shards[name] = make_safetensors_model(content, file.label)
        else:
            shards[name] = read_state_dict(file)
        labels_by_source.setdefault(str(source), file.label)
    if len(labels_by_source) > 1:
        raise DamagedError(
            f"{format_names(labels_by_source.values())} were converted from different checkpoints. "
            "Convert the model again."
        )
    return shards


def _read_weight_map(index: File) -> dict[str, str]:
    """Return the index's map from tensor names to shard names."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or {type(name) for name in weight_map.values()} != {str}:
        raise make_damaged_error(index.label, "it has no weight_map from tensors to files")
    return weight_map


def _infer_shard_names(files: list[_WeightsFile]) -> list[str]:
    """Return the shard names that a missing index would have listed."""
    if len({entry.name["count"] for entry in files}) > 1:
        names = [entry.file.name for entry in files]
        raise ranks.make_mixed_saves_error(files[0].file.parent, names)
    number, count, suffix = files[0].name.group("number", "count", "suffix")
    stem = files[0].file.name[: files[0].name.start("number") - 1]  # with its variant
    first = min(int(number), 1)  # some tools count from 0
    numbers = range(first, first + int(count))
    return [f"{stem}-{n:0{len(number)}}-of-{count}.{suffix}" for n in numbers]


def _make_mismatch_error(shard: str, other: str, names: Iterable[str]) -> DamagedError:
    return DamagedError(
        f"{shard} doesn't match {other}: they disagree about {format_names(names)}. "
        "They come from different saves; copy the folder again."
    )
