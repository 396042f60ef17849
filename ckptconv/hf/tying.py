"""A Hugging Face folder leaves tied names out, and its config says that they are tied."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ckptconv.core.left_out import expected
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf import ties
from ckptconv.storage.sources import CHUNK

_TIED = expected("tied; from_pretrained restores them")


def drop_tied(model: Model, config: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    """For an unknown architecture every name stays, which from_pretrained also accepts."""
    tensors = dict(model.tensors)
    tied = ties.tied_names(config) or {}
    for name, owner in tied.items():
        if name in tensors and owner not in tensors:
            tensors[owner] = tensors[name]
    differing = [
        n for n, owner in tied.items() if n in tensors and not _equal(tensors[n], tensors[owner])
    ]
    if differing:
        config = config | {"tie_word_embeddings": False}
        tensors |= {
            n: tensors[owner] for n, owner in tied.items() if n not in tensors and owner in tensors
        }
        model = model.noted(f"{differing[0]} differs from the embedding, so the config unties them")
        tied = ties.tied_names(config) or {}
    dropped = [name for name in tensors if name in tied and name not in differing]
    return model.with_tensors(tensors).without(dropped, _TIED), config


def with_tied_names(model: Model) -> Model:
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
    for name, owner in tied.items():
        if name not in tensors and owner in tensors:
            tensors[name] = tensors[owner]
    return model.with_tensors(tensors)


def _has_output_layer(names: Iterable[str]) -> bool:
    output_layers = ("lm_head.weight", "embed_out.weight", "score.weight")
    return any(name.endswith(output_layers) for name in names)


def _equal(first: Tensor, second: Tensor) -> bool:
    """FSDP and safetensors save a tie as two copies. No other transform reads weights."""
    if first is second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first is second
    step = 4 * CHUNK // first.dtype.size
    for start in range(0, first.numel, step):
        count = min(step, first.numel - start)
        if first.read(start, count, None) != second.read(start, count, None):
            return False
    return True
