"""transformers 5 renames some weights in memory, and only save_pretrained changes them back."""

from __future__ import annotations

import re
from typing import Any

from ckptconv.core.model import Model
from ckptconv.core.tensor import Segment, Tensor

_FUSED = re.compile(r"(.*\.)?mlp\.experts\.(gate_up_proj|down_proj)")
_QWEN = ("mlp", "gate_proj", "up_proj", "down_proj")
EXPERT_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN,
}


def restore(model: Model, config: dict[str, Any]) -> Model:
    kind = config["model_type"]
    if kind == "gpt_neox":
        return model.renamed(lambda name: "embed_out.weight" if name == "lm_head.weight" else name)
    if kind not in EXPERT_NAMES or not any(map(_FUSED.fullmatch, model.tensors)):
        return model
    block, gate, up, down = EXPERT_NAMES[kind]
    successors: dict[str, dict[str, Tensor]] = {}
    for name, tensor in model.tensors.items():
        match = _FUSED.fullmatch(name)
        parts = (gate, up) if match and match[2] == "gate_up_proj" else (down,)
        if not match or len(tensor.shape) != 3 or tensor.shape[1] % len(parts) or not tensor.numel:
            successors[name] = {name.replace("mlp.gate.", f"{block}.gate."): tensor}
            continue
        experts, rows, columns = tensor.shape[0], tensor.shape[1] // len(parts), tensor.shape[2]
        pieces = successors[name] = {}
        for index in range(experts * len(parts)):
            expert, part = divmod(index, len(parts))
            piece = Segment(tensor, index * rows * columns, (rows, columns))
            pieces[f"{match[1] or ''}{block}.experts.{expert}.{parts[part]}.weight"] = piece
    return model.regrouped(successors).noted("split the fused experts, as save_pretrained does")
