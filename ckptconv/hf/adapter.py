"""A PEFT model as the adapter folder that PeftModel.from_pretrained opens."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from ckptconv.core.left_out import expected
from ckptconv.core.model import Base, Model
from ckptconv.errors import UnsupportedError
from ckptconv.hf import assets, peft_lora, peft_names
from ckptconv.hf import files as hf_files
from ckptconv.hf.peft_names import FACTOR, PREFIX, plain_name

_HEADS = ("score", "classifier", "value_head")


def as_adapter(model: Model, base: Base | None, alpha: float | None) -> Model:
    config = peft_lora.settings_of(model, alpha)
    in_memory = any(
        (match := FACTOR.fullmatch(name)) and match["adapter"] for name in model.tensors
    )
    if in_memory:
        model, config = _from_memory(model, config)
    elif "peft_type" not in config:
        config = _described(model, [], config)
    elif any(".default" in name for name in model.tensors):
        raise UnsupportedError(
            f"{model.label} is a {config['peft_type']} adapter inside a whole model, and only LoRA "
            "can be taken out. Write it as it is with --to safetensors."
        )
    if peft_names.has_lora(model.tensors):  # without the prefix, an adapter loads and does nothing
        model = model.renamed(
            lambda name: name if name.startswith("base_model.") else PREFIX + name
        )
    if base and base.hub_id:
        config["base_model_name_or_path"] = base.hub_id
    files = assets.tokenizer_files(model, base) | assets.json_asset(hf_files.ADAPTER_CONFIG, config)
    return replace(model, assets=files).noted(
        "this is an adapter; --merge-lora gives a whole model"
    )


def _from_memory(model: Model, config: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    """What ZeRO and FSDP save is the whole wrapped model, with the adapter's name in each key."""
    peft_lora.factors_of(model)
    extras = [
        name for name in model.tensors if ".lora_" not in name and _is_kept(name, model, config)
    ]

    def saved_name(name: str) -> str:
        if match := FACTOR.fullmatch(name):
            embedding = match["embedding"] or ""
            return (
                f"{match['module']}.lora_{embedding}{match['side']}{'' if embedding else '.weight'}"
            )
        return peft_names.SAVED_COPY.sub("", name)

    if "peft_type" not in config or extras:
        config = _described(model, extras, config)
    kept = set(extras)
    frozen = [name for name in model.tensors if name not in kept and not FACTOR.fullmatch(name)]
    adapter = replace(model, absent={}, lacks_frozen=False)
    adapter = adapter.without(frozen, expected("frozen, and so in the base model"))
    return adapter.renamed(saved_name), config


def _is_kept(name: str, model: Model, config: dict[str, Any]) -> bool:
    """What was trained, and a critic's head, which no base has even where it was frozen."""
    if peft_names.ORIGINAL in name:
        return False
    if peft_names.SAVED_COPY.search(name) or plain_name(name).partition(".")[0] in _HEADS:
        return True
    if model.trained is not None:
        return name in model.trained
    bias = config.get("bias")
    return name.endswith(".bias") and (
        bias == "all" or (bias == "lora_only" and ".base_layer." in name)
    )


def _described(model: Model, extras: list[str], known: dict[str, Any]) -> dict[str, Any]:
    """The config that the weights imply. What the checkpoint records wins."""
    factors = peft_lora.factors_of(model)
    rank = Counter(pair.rank for pair in factors.values()).most_common(1)[0][0]
    modules = {
        plain_name(name).rpartition(".")[0] for name in model.tensors if ".lora_" not in name
    }
    endings = {module.rpartition(".")[2] for module in factors}
    is_regular = modules and all(m in factors for m in modules if m.rpartition(".")[2] in endings)
    whole = {plain_name(name).rpartition(".")[0] for name in extras if not name.endswith(".bias")}
    has_biases = any(plain_name(name).rpartition(".")[0] not in whole for name in extras)
    is_classifier = model.role == "critic" or bool(whole & set(_HEADS))
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM" if model.role else None,
        "r": rank,
        "rank_pattern": {
            module: pair.rank for module, pair in factors.items() if pair.rank != rank
        },
        "target_modules": sorted(endings if is_regular else factors),
        "bias": "all" if has_biases else "none",
        "inference_mode": True,
    } | known
    listed = (
        config.get("modules_to_save") if isinstance(config.get("modules_to_save"), list) else []
    )
    unlisted = [m for m in sorted(whole) if not any(m.endswith(str(end)) for end in listed or ())]
    return config | {"modules_to_save": [*(listed or ()), *unlisted] or None}
