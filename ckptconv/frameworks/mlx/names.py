"""Converting an adapter of mlx-lm to PEFT's names, orientation and settings."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ckptconv.core import stacking
from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor
from ckptconv.formats.records import get_fields
from ckptconv.hf import files as hf_files
from ckptconv.peft.settings import make_variant_error

_TENSOR = re.compile(r"(?P<module>.*)\.(?P<part>lora_a|lora_b|m)")
_PEFT_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EXPERTS = re.compile(r"(?P<mlp>.*)\.switch_mlp\.(?P<projection>(gate|up|down)_proj)")
_MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def translate(model: Model, base: Base | None) -> Model:
    has_config = hf_files.ADAPTER_CONFIG in model.assets
    if not has_config and not all(map(_TENSOR.fullmatch, model.tensors)):
        return model  # a network of the user's own, with such a name in it
    converted = {name: _convert_tensor(name, t, model.label) for name, t in model.tensors.items()}
    settings = _convert_settings(hf_files.read_optional_json(model.assets, hf_files.ADAPTER_CONFIG))
    assets = {**model.assets, hf_files.ADAPTER_CONFIG: hf_files.make_json_file(settings)}
    return replace(model.with_replacements(converted), assets=assets)


def _convert_tensor(name: str, tensor: Tensor, label: str) -> dict[str, Tensor]:
    match = _TENSOR.fullmatch(name)
    # With tied weights, mlx-lm's update of the embedding changes the head too, and PEFT's doesn't.
    if not match or not tensor.numel or "embed" in match["module"].rpartition(".")[2]:
        raise make_variant_error(label, f"MLX's {name}")
    module = re.sub(r"^language_model\.model\.", "model.language_model.", match["module"])
    part = _PEFT_NAMES[match["part"]]
    experts = _EXPERTS.fullmatch(module)
    if experts and len(tensor.shape) == 3:  # these already have PEFT's orientation
        mlp, projection = experts["mlp"], experts["projection"]
        if mlp.endswith("block_sparse_moe"):
            projection = _MIXTRAL_PROJECTIONS[projection]
        return {
            f"{mlp}.experts.{number}.{projection}.{part}": stacking.select_row(tensor, number)
            for number in range(tensor.shape[0])
        }
    is_matrix = len(tensor.shape) == 2
    return {f"{module}.{part}": stacking.transpose(tensor, 0, 1) if is_matrix else tensor}


def _convert_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return PEFT's settings. They lack alpha if the config doesn't settle it."""
    lora = get_fields(config.get("lora_parameters"))
    rank, scale = lora.get("rank"), lora.get("scale")
    settings = {"task_type": "CAUSAL_LM", "base_model_name_or_path": config.get("model")}
    # Some of the releases that had `lora_layers` multiplied the scale by alpha / rank.
    is_ambiguous = "lora_layers" in config and lora.get("alpha", rank) != rank
    if type(rank) is int and isinstance(scale, int | float) and not is_ambiguous:
        settings |= {"r": rank, "lora_alpha": scale * rank}
    return settings
