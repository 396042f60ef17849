"""How a model's outputs are used: sampled from, or pooled into one vector."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gguf import Keys, PoolingType

from ckptconv.core.model import Base, Model
from ckptconv.formats.records import get_fields
from ckptconv.formats.text import read_json_value
from ckptconv.gguf.errors import make_gguf_error
from ckptconv.gguf.options import Fields
from ckptconv.hf.files import GENERATION_CONFIG, SENTENCE_MODULES, read_optional_json
from ckptconv.storage.sources import Source

_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
    "top_k": Keys.General.SAMPLING_TOP_K,
}
_MAX_SAMPLING_VALUE = 1 << 31
# By the names in both forms of sentence-transformers' config.
_POOLING_TYPES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_MODE_PREFIX = "pooling_mode_"
_ADVICE = "Convert it to a folder, and run it in sentence-transformers."


def select_assets(name: str, model: Model, base: Base | None) -> Mapping[str, Source]:
    """Return the model's own files if they include `name`, and otherwise the base's."""
    return model.assets if name in model.assets or not base else base.assets


def make_sampling_fields(model: Model, base: Base | None) -> Fields:
    settings = read_optional_json(select_assets(GENERATION_CONFIG, model, base), GENERATION_CONFIG)
    if settings.get("do_sample") is False:
        return {}
    fields: Fields = {}
    for name, key in _SAMPLING.items():
        value: Any = settings.get(name)
        if type(value) in (int, float) and 0 <= value < _MAX_SAMPLING_VALUE:
            fields[key] = int(value) if name == "top_k" else float(value)
    return fields


def find_pooling(model: Model, base: Base | None) -> PoolingType | None:
    """Return how sentence-transformers pools the model's tokens, if it is an embedding model."""
    assets = select_assets(SENTENCE_MODULES, model, base)
    file = assets.get(SENTENCE_MODULES)
    modules = read_json_value(file) if file else []
    pooling = None
    for module in map(get_fields, modules if isinstance(modules, list) else []):
        kind = str(module.get("type")).rpartition(".")[2]
        if kind == "Pooling":
            settings = read_optional_json(assets, f"{module.get('path')}/config.json")
            pooling = _parse_pooling(settings, model.label)
        elif kind not in ("Transformer", "Normalize"):  # llama.cpp normalizes on request
            why = f"its {SENTENCE_MODULES} has a {kind[:40]}, which llama.cpp doesn't run"
            raise make_gguf_error(model.label, why, _ADVICE)
    return pooling


def _parse_pooling(settings: Mapping[str, Any], label: str) -> PoolingType:
    stated = settings.get("pooling_mode")
    switches = [name for name in settings if name.startswith(_MODE_PREFIX) and settings[name]]
    modes = [name.removeprefix(_MODE_PREFIX) for name in switches]
    modes = (stated if isinstance(stated, list) else [stated]) if stated else modes
    pooling = _POOLING_TYPES.get(str(modes[0])) if len(modes) == 1 else None
    skips_prompt = settings.get("include_prompt") is False and pooling != PoolingType.LAST
    if pooling is None or skips_prompt:
        why = "it doesn't pool by its first token, its last or the mean of all"
        raise make_gguf_error(label, why, _ADVICE)
    return pooling
