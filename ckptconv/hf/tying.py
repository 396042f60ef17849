"""A Hugging Face folder leaves tied names out, and its config says that they are tied."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.hf import ties
from ckptconv.storage.sources import CHUNK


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
    kept = {name: t for name, t in tensors.items() if name not in tied or name in differing}
    return replace(model, tensors=kept), config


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
