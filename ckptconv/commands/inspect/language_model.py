"""What `inspect` says about a language model or an adapter, and the flags to convert it with."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from ckptconv.core.model import Model
from ckptconv.errors import CkptconvError
from ckptconv.formats.records import get_nested
from ckptconv.frameworks import registry
from ckptconv.hf import files as hf_files
from ckptconv.hf.config import read_config
from ckptconv.hf.kinds import get_kind, is_language_model
from ckptconv.hf.quantized import dense
from ckptconv.peft import names as peft_names
from ckptconv.pipeline.base import open_base
from ckptconv.storage.locate import redact_path
from ckptconv.storage.session import ReadSession

_MAX_TEXT = 200  # characters


@dataclass(frozen=True)
class LanguageModelInfo:
    """What a model's config and an adapter's record. Any field may be unknown."""

    type: str | None = None
    architecture: str | None = None
    quantization: str | None = None
    rank: int | None = None  # of a LoRA
    base: str | None = None  # what training started from


def is_for_transformers(model: Model) -> bool:
    return is_language_model(model) or registry.find_translator(model.tensors) is not None


def describe_language_model(model: Model) -> LanguageModelInfo | None:
    if not is_for_transformers(model):
        return None
    with suppress(CkptconvError):  # whatever needs a damaged config says what is wrong with it
        config = read_config(model.assets)
        return LanguageModelInfo(
            type=_as_text(config and config.model_type),
            architecture=_as_text(config and config.architecture),
            quantization=dense.describe_quantization(config) if config else None,
            rank=_find_rank(model),
            base=_find_base(model),
        )
    return LanguageModelInfo()


def list_convert_flags(model: Model) -> list[str]:
    """Return the flags that `convert` needs to write a folder that from_pretrained can load."""
    info = describe_language_model(model) or LanguageModelInfo()
    flags = []
    if info.rank or model.absent or hf_files.CONFIG not in model.assets:
        flags += ["--base", info.base if info.base and _is_reachable(info.base) else "BASE_MODEL"]
    if info.rank:
        flags += ["--merge-lora", *_list_dtype_flags(info.base)]
        if model.assets.keys().isdisjoint([hf_files.ADAPTER_CONFIG, hf_files.VERL_LORA]):
            flags += ["--lora-alpha", "ALPHA"]
    return flags


def _list_dtype_flags(base: str | None) -> list[str]:
    """Return --dtype if the adapter's base is known to be in bitsandbytes' 4 bits."""
    if not base or not _is_local_folder(base):
        return ["--dtype", "bfloat16"] if base and base.endswith("bnb-4bit") else []
    with suppress(CkptconvError), ReadSession() as session:
        opened = open_base(base, session)
        config = read_config(opened.assets) if opened else None
        if config and (dense.describe_quantization(config) or "").startswith("bitsandbytes"):
            return ["--dtype", dense.get_compute_dtype(config).name]
    return []


def _is_reachable(base: str) -> bool:
    return hf_files.is_hub_id(base) or _is_local_folder(base)


def _is_local_folder(base: str) -> bool:
    """Return whether a recorded base is a folder here. No network share or store is probed."""
    is_remote = base.replace("\\", "/").startswith("//") or "://" in base
    return not is_remote and os.path.isdir(base)


def _read_adapter_config(model: Model) -> dict[str, object]:
    return hf_files.read_optional_json(model.assets, hf_files.ADAPTER_CONFIG)


def _find_rank(model: Model) -> int | None:
    factors = filter(None, map(peft_names.FACTOR.fullmatch, model.tensors))
    shapes = [model.tensors[match.string].shape for match in factors if match["side"] == "A"]
    if not shapes and not registry.find_translator(model.tensors):
        return None
    config = _read_adapter_config(model)
    stated = config.get("r") or get_nested(config, "lora_parameters", "rank")
    if type(stated) is int:
        return stated
    return min((shape[0] for shape in shapes if shape), default=None)


def _find_base(model: Model) -> str | None:
    if get_kind(model) == "adapter":
        config = _read_adapter_config(model)
        if named := _as_text(config.get("base_model_name_or_path") or config.get("model")):
            return named
    return _as_text(hf_files.read_optional_json(model.assets, hf_files.CONFIG).get("_name_or_path"))


def _as_text(value: object) -> str | None:
    return redact_path(value)[:_MAX_TEXT] if value and isinstance(value, str) else None
