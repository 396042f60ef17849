"""A LoRA adapter's factors and settings, as PEFT saves them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError, UsageError, damaged, listing
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf import peft_names
from ckptconv.hf.peft_names import FACTOR


@dataclass(frozen=True)
class Factors:
    a: Tensor
    b: Tensor
    is_embedding: bool

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


def factors_of(model: Model) -> dict[str, Factors]:
    """By the plain name of the module that they adapt."""
    matches = {name: match for name in model.tensors if (match := FACTOR.fullmatch(name))}
    if strange := [name for name in model.tensors if ".lora_" in name and name not in matches]:
        raise unsupported_variant(model, strange[0])
    if len(adapters := {match["adapter"] for match in matches.values()}) > 1:
        raise UsageError(
            f"{model.label} holds several adapters ({listing(sorted(map(str, adapters)))}). "
            "Leave the others out, as in --exclude '*.NAME.*'."
        )
    sides = {(m["module"], m["side"]): model.tensors[name] for name, m in matches.items()}
    found = {}
    for match in matches.values():
        a, b = (sides.get((match["module"], side)) for side in "AB")
        if not a or not b or len(a.shape) < 2 or b.shape[1:2] != a.shape[:1] or not a.numel:
            raise damaged(model.label, f"the LoRA factors of {match['module']} don't fit together")
        module = match["module"].removeprefix(peft_names.PREFIX)
        found[module] = Factors(a, b, bool(match["embedding"]))
    return found


def settings_of(model: Model, alpha: float | None) -> dict[str, Any]:
    """adapter_config.json, or what verl keeps of it."""
    asset = model.assets.get(hf_files.ADAPTER_CONFIG) or model.assets.get(hf_files.VERL_LORA)
    settings = read_json(asset) if asset else {}
    if alpha is not None and not is_number(alpha):
        raise UsageError(f"--lora-alpha {alpha} is not a number that alpha can be.")
    if alpha is not None:
        return settings | {"lora_alpha": alpha, "alpha_pattern": {}}
    if settings.get("peft_type", "LORA") == "LORA" and not is_number(settings.get("lora_alpha")):
        raise UsageError(
            f"{model.label} holds LoRA weights, and their alpha is recorded nowhere. Pass the one "
            "that training used with --lora-alpha (OpenRLHF's default is 16)."
        )
    return settings


def unsupported_variant(model: Model, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{model.label} is a kind of adapter that ckptconv cannot merge or rewrite ({what}). "
        "Use PEFT's merge_and_unload(), or convert it as it is with --to safetensors."
    )


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30
