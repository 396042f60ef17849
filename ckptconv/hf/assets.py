"""The config and tokenizer files, rewritten so that transformers 4.51 and 5 both read them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from ckptconv.core.model import Base, Model
from ckptconv.formats.sniff import refuse_stand_in
from ckptconv.formats.text import dump_json, parse_json, read_json, read_text
from ckptconv.hf import files as hf_files
from ckptconv.storage.sources import Memory, Source

_TOKENIZER_CONFIG, _GENERATION = "tokenizer_config.json", "generation_config.json"
_NOT_TOKENIZER = (hf_files.CONFIG, hf_files.ADAPTER_CONFIG, hf_files.VERL_LORA, _GENERATION)
_SMALL = 4 << 20


def json_asset(name: str, value: Any) -> dict[str, Source]:
    return {name: Memory(dump_json(value).encode())}


def with_assets(model: Model, config: dict[str, Any], base: Base | None) -> Model:
    files = tokenizer_files(model, base)
    if not files and ("vocab_size" in config or "text_config" in config):
        model = model.warned(f"{model.label} has no tokenizer. Pass a --base that has one.")
    if "auto_map" in config:
        model = model.warned(
            f"{model.label} has a config that names custom code, which is not copied."
        )
    generation = model.assets.get(_GENERATION) or (base and base.assets.get(_GENERATION))
    if generation and model.role != "critic":
        files |= json_asset(_GENERATION, read_json(generation))
    if model.role == "critic" and config.get("pad_token_id") is None:
        config = config | {"pad_token_id": _padding(config, files)}
    if config["model_type"].startswith("qwen") and "num_local_experts" in config:
        config = config | {"num_experts": config["num_local_experts"]}  # its name in version 4
    config = _with_dtype(_with_old_rope(config), model)
    if not hf_files.is_hub_id(config.get("_name_or_path")):
        config.pop("_name_or_path", None)
    return replace(model, assets=files | json_asset(hf_files.CONFIG, config))


def tokenizer_files(model: Model, base: Base | None) -> dict[str, Source]:
    """All from one place: two tokenizers' files don't mix."""
    for assets in (model.assets, base.assets if base else {}):
        files = {name: asset for name, asset in assets.items() if name not in _NOT_TOKENIZER}
        if any("token" in name or "vocab" in name or "processor" in name for name in files):
            files = {name: _sound(name, asset) for name, asset in files.items()}
            if _TOKENIZER_CONFIG in files:
                files |= json_asset(
                    _TOKENIZER_CONFIG, _for_version_4(read_json(files[_TOKENIZER_CONFIG]))
                )
            return files
    return {}


def _sound(name: str, asset: Source) -> Source:
    """Parsing a large tokenizer.json would take more memory than the conversion does."""
    head = asset.read(0, 512)
    if not name.endswith(".json"):
        if head or not name.endswith((".txt", ".jinja")):
            refuse_stand_in(asset.label, head)
        return asset
    if (
        asset.size > _SMALL
        and head.startswith(b"{")
        and asset.read(asset.size - 8).rstrip().endswith(b"}")
    ):
        return asset
    text = read_text(asset)
    parse_json(text, asset.label)
    return Memory(text.encode())  # without a byte-order mark, which transformers rejects


def _for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a dict here
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config


def _padding(config: dict[str, Any], files: dict[str, Source]) -> int | None:
    """A classifier scores the last token that isn't padding, so batches need this."""
    tokenizer = read_json(files[_TOKENIZER_CONFIG]) if _TOKENIZER_CONFIG in files else {}
    token = tokenizer.get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    listed = tokenizer.get("added_tokens_decoder")
    entries = (
        [{**e, "id": n} for n, e in listed.items() if isinstance(e, dict)]
        if isinstance(listed, dict)
        else []
    )
    if token and not entries and "tokenizer.json" in files:
        added = read_json(files["tokenizer.json"]).get("added_tokens")
        entries = (
            [entry for entry in added if isinstance(entry, dict)] if isinstance(added, list) else []
        )
    for entry in entries:
        if token and entry.get("content") == token and str(entry.get("id")).isdecimal():
            return int(entry["id"])
    end = config.get("eos_token_id")
    end = end[0] if isinstance(end, list) and end else end
    return end if isinstance(end, int) else None


def _with_old_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Version 4 ignores rope_parameters, and silently takes its default theta."""
    config = {
        k: _with_old_rope(v) if k == "text_config" and isinstance(v, dict) else v
        for k, v in config.items()
    }
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict):
        return config
    old: dict[str, Any] = {}
    if isinstance(local := rope.get("sliding_attention"), dict):  # Gemma 3 has a set for each kind
        old["rope_local_base_freq"] = local.get("rope_theta")
    if isinstance(rope.get("full_attention"), dict):
        rope = rope["full_attention"]
    old |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if config.get("model_type") == "gpt_neox":
        old |= {"rotary_emb_base": old["rope_theta"], "rotary_pct": old["partial_rotary_factor"]}
    if rope.get("rope_type", "default") != "default":
        old["rope_scaling"] = {key: value for key, value in rope.items() if key not in old}
    return config | {key: value for key, value in old.items() if value is not None}


def _with_dtype(config: dict[str, Any], model: Model) -> dict[str, Any]:
    """Version 5 loads in the config's dtype, whatever the files hold."""
    amounts: Counter[str] = Counter()
    for tensor in model.distinct:
        if tensor.dtype.is_floating and tensor.dtype.size > 1:
            amounts[tensor.dtype.name] += tensor.numel
    if not amounts:
        return dict(config)
    keys = dict.fromkeys(("dtype", "torch_dtype"), amounts.most_common(1)[0][0])
    inner = {
        k: v | keys
        for k, v in config.items()
        if k.endswith("_config") and isinstance(v, dict) and keys.keys() & v.keys()
    }
    return config | inner | keys
