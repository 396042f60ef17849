"""A Hugging Face folder: one file or shards, safetensors or .bin, or a PEFT adapter."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from ckptconv.core.model import Checkpoint, Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import DamagedError, IncompleteError, damaged, listing
from ckptconv.formats.safetensors_file import SOURCE_KEY
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf import ties
from ckptconv.hf.files import assets_in
from ckptconv.hf.trainer_state import trainer_step
from ckptconv.readers.rllib.bare import bare_agent
from ckptconv.readers.single_file import read_state_dict
from ckptconv.storage.tree import File, Folder

Files = list[tuple[re.Match[str], File]]


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    folder = place if isinstance(place, Folder) else place.parent
    files = list(folder.matching(hf_files.WEIGHTS))
    if isinstance(place, File):
        if not (chosen := hf_files.WEIGHTS.fullmatch(place.name)):
            return None
        if not _is_sharded(chosen) and not assets_in(folder):
            return None  # an ordinary file that happens to have this name
        files = [(match, file) for match, file in files if _variant(match) == _variant(chosen)]
    return partial(_read, folder, files) if files else None


def _is_sharded(match: re.Match[str]) -> bool:
    return bool(match["number"] or match["index"])


def _variant(match: re.Match[str]) -> tuple[bool, bool, bool, str]:
    """Sorts the copies of a model in one folder, best first."""
    return (
        match["suffix"] != "safetensors",
        "fsdp" in match["stem"],
        not _is_sharded(match),
        match["stem"],
    )


def _read(folder: Folder, files: Files) -> Checkpoint:
    adapter = [entry for entry in files if entry[0]["stem"] == "adapter_model"]
    whole = [entry for entry in files if entry[0]["stem"] != "adapter_model"]
    if not whole:
        return Checkpoint("peft", {"model": partial(_model, folder, adapter)})
    models = {"model": partial(_model, folder, whole)}
    if adapter:
        models["adapter"] = partial(_model, folder, adapter)
    return Checkpoint("huggingface", models)


def _model(folder: Folder, files: Files) -> Model:
    best = min(_variant(match) for match, _ in files)
    used = [(match, file) for match, file in files if _variant(match) == best]
    is_sharded = _is_sharded(used[0][0])
    tensors = _read_shards(folder, used) if is_sharded else read_state_dict(used[0][1])[0]
    if head := folder.files.get(hf_files.VALUE_HEAD):
        tensors |= read_state_dict(head)[0]
    label = folder.label if is_sharded else used[0][1].label
    model = Model(
        tensors, label, trainer_step(folder), assets_in(folder), agent=bare_agent(tensors)
    )
    stale = [
        f
        for m, f in files
        if is_sharded and not _is_sharded(m) and m["suffix"] == used[0][0]["suffix"]
    ]
    if stale:
        model = model.warned(
            f"{stale[0].label} lies beside shards, and from_pretrained would load it instead of "
            "them. The shards were read; to read that file, pass its path."
        )
    return model if used[0][0]["stem"] == "adapter_model" else _with_ties(model)


def _read_shards(folder: Folder, files: Files) -> dict[str, Tensor]:
    index = next((file for match, file in files if match["index"]), None)
    weight_map = _weight_map(index) if index else {}
    names = sorted(set(weight_map.values())) if index else _numbered_shards(files)
    shards = {name: folder.named_by(index or files[0][1], name) for name in names}
    if missing := [name for name, file in shards.items() if file is None]:
        raise IncompleteError(
            f"{folder.label} lacks {listing(missing)}. Finish the download or the save, and try"
            " again."
        )
    tensors: dict[str, Tensor] = {}
    origins: dict[str, File] = {}
    for shard_name, file in shards.items():
        assert file is not None
        content, metadata = read_state_dict(file)
        origins.setdefault(str(metadata.get(SOURCE_KEY)), file)
        wrong = (
            [n for n in content if weight_map.get(n) != shard_name]
            if index
            else content.keys() & tensors.keys()
        )
        if wrong:
            raise _mismatch(file.label, index.label if index else "the other shards", wrong)
        tensors |= content
    if index and (lacking := [name for name in weight_map if name not in tensors]):
        raise _mismatch(f"{folder.label}/{weight_map[lacking[0]]}", index.label, lacking)
    if len(origins) > 1:
        raise DamagedError(
            f"{listing(file.label for file in origins.values())} were converted from different "
            "checkpoints. Convert the model again."
        )
    return tensors


def _weight_map(index: File) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or {type(name) for name in weight_map.values()} != {str}:
        raise damaged(index.label, "it has no weight_map from tensors to files")
    return weight_map


def _numbered_shards(files: Files) -> list[str]:
    """The names that a lost index would have had."""
    match = files[0][0]
    if len({other["count"] for other, _ in files}) > 1:
        raise DamagedError(
            f"{files[0][1].parent.label} has shards of different saves and no index: "
            f"{listing(file.name for _, file in files)}. Remove the stale ones."
        )
    width, first = len(match["number"]), min(int(match["number"]), 1)
    numbers = range(first, first + int(match["count"]))
    return [f"{match['stem']}-{n:0{width}}-of-{match['count']}.{match['suffix']}" for n in numbers]


def _mismatch(shard: str, other: str, names: Iterable[str]) -> DamagedError:
    return DamagedError(
        f"{shard} doesn't match {other}: they disagree about {listing(names)}. "
        "They come from different saves; copy the folder again."
    )


def _with_ties(model: Model) -> Model:
    """Put back the names that save_pretrained left out."""
    tensors = dict(model.tensors)
    if hf_files.CONFIG not in model.assets:
        if ties.looks_like_transformers(tensors) and not _has_output_layer(tensors):
            return model.warned(
                f"{model.label} has no config.json, so tied weights cannot be restored."
            )
        return model
    config = read_json(model.assets[hf_files.CONFIG])
    tied = ties.tied_names(config)
    if tied is None:
        may_tie = ties.has_language_head(config) and config.get("tie_word_embeddings", True)
        if may_tie and not _has_output_layer(tensors):
            return model.warned(
                f"{model.label}: the tied weights of {ties.architecture(config)} are not known, so "
                "they are not restored. Call tie_weights() after loading with strict=False."
            )
        return model
    for name, owner in tied.items():
        if owner not in tensors and name in tensors:
            tensors[owner] = tensors[name]
    tensors |= {
        n: tensors[owner] for n, owner in tied.items() if n not in tensors and owner in tensors
    }
    return replace(model, tensors=tensors)


def _has_output_layer(tensors: Mapping[str, Tensor]) -> bool:
    return any(
        name.endswith(("lm_head.weight", "embed_out.weight", "score.weight")) for name in tensors
    )
