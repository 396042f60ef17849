"""The tensors that transformers keeps in float32 when it loads a model in 16 bits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ckptconv.core import dtypes
from ckptconv.core.model import Model, PrepareOptions
from ckptconv.hf.catalogue.model_spec import ModelSpec, compile_union
from ckptconv.hf.config import find_config
from ckptconv.hf.kinds import get_kind
from ckptconv.hf.matching import class_match


def list_kept_in_float32(
    names: Iterable[str], spec: ModelSpec, dtype: dtypes.DType | None
) -> list[str]:
    """Return the in-memory names that a cast to `dtype` should skip, such as a router's bias."""
    if dtype not in (dtypes.FLOAT16, dtypes.BFLOAT16):
        return []
    globs: list[str] = []
    for part in spec.parts:
        globs += part.model_class.kept_from_16_bits
        if dtype == dtypes.FLOAT16:  # whose range is too small for a few more, as in T5
            globs += part.model_class.kept_from_float16
    pattern = compile_union(glob.replace("*", ".*") for glob in globs)

    def is_kept(name: str) -> bool:
        tensor_spec = spec.tensor_spec(name)
        return bool(pattern.search(name)) or (tensor_spec is not None and tensor_spec.is_float32)

    return list(filter(is_kept, names))


def mark_kept_in_float32(model: Model, preparation: PrepareOptions) -> Model:
    """Record which tensors a cast should skip, for an output that keeps the names unchanged."""
    config = find_config(model, preparation.base) if preparation.dtype else None
    specs = class_match.list_candidate_specs(config)
    if not specs or get_kind(model) == "adapter":
        return model
    match = class_match.match_class(model.tensors, specs[0], model.is_from_save_pretrained)
    kept = set(list_kept_in_float32(match.tensors, match.spec, preparation.dtype))
    new_by_old_name = match.converted.new_by_old_name
    names = frozenset(name for name in model.tensors if not kept.isdisjoint(new_by_old_name[name]))
    return replace(model, kept_in_float32=names)
