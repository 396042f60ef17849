"""The names that Meta, Mistral and torchtitan give a decoder's tensors, some of them fused."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckptconv.core import stacking
from ckptconv.core.left_out import Reason
from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import Suggestion, UnsupportedError, format_names
from ckptconv.frameworks.meta import layout
from ckptconv.frameworks.meta.layout import Heads, Names
from ckptconv.frameworks.meta.params import check_params
from ckptconv.readers.fused import split_qkv

_CONSTANTS = Reason("counters and constants that transformers does without", is_warning=False)
_CONSTANT = re.compile(r"(.*\.)?(freqs_cis|rope\.(freqs|cache)|rope_cache|tokens_per_expert(_E)?)")
_EXPERT_BIAS = re.compile(r".*\.expert_bias(_E)?")

_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wo": "self_attn.o_proj",
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attention.qkv_linear.w{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attention.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"feed_forward.{old}": f"mlp.{new}" for old, new in _PROJECTIONS.items()},
    **dict.fromkeys(
        ["feed_forward.gate", "feed_forward.router.gate", "moe.router.gate"], "mlp.gate"
    ),
}
_NAMES = Names(_MODULES, {"weight": "weight", "bias": "bias"})

_FUSED_QKV = re.compile(r"(?P<module>.*\.qkv_linear\.)wqkv\.(?P<kind>weight|bias)")
_FUSED_GATE_AND_UP = re.compile(r"(?P<module>.*\.feed_forward\.)w13\.(?P<kind>weight|bias)")
_EXPERTS = re.compile(
    r"(?P<layer>layers\.[0-9]+)\.(moe|feed_forward)\.(routed_experts\.inner_|routed_)?experts"
    r"\.((?P<number>[0-9]{1,6})\.)?(?P<part>w(1|2|3|13))(_EFD|_EDF|\.weight)?"
)


def translate(model: Model, base: Base | None) -> Model:
    config = layout.require_config(model, base)
    model = layout.remove_common_prefix(check_params(model, config))
    model = model.without(filter(_CONSTANT.fullmatch, model.tensors), _CONSTANTS)
    model = _drop_expert_biases(model)
    heads = layout.count_heads(config, model.label)
    unfused = {name: _unfuse(name, model.tensors, heads) for name in model.tensors}
    model = model.with_replacements({name: parts for name, parts in unfused.items() if parts})
    model = model.with_replacements(_fuse_experts(model.tensors))
    return layout.translate_layout(model, config, _NAMES)


def _drop_expert_biases(model: Model) -> Model:
    """Drop the biases by which torchtitan balances its experts, provided that they are zero."""
    biases = {name: t for name, t in model.tensors.items() if _EXPERT_BIAS.fullmatch(name)}
    if used := [name for name, bias in biases.items() if any(bias.read(0, bias.numel, None))]:
        exclude = ["--exclude", "*.expert_bias*"]
        raise UnsupportedError(
            f"{model.label} chooses its experts with a bias ({format_names(used, 2)}), which the "
            "config's model doesn't have. Without it, some tokens would go to other experts.",
            [Suggestion("To drop it, as torchtitan's own script does:", exclude)],
        )
    return model.without(biases, _CONSTANTS)


def _unfuse(name: str, tensors: Mapping[str, Tensor], heads: Heads) -> dict[str, Tensor]:
    """Split a tensor that torchtitan 0.4 fuses. The result is empty for any other."""
    fused = tensors[name]
    if not fused.shape or not fused.numel:
        return {}
    if match := _FUSED_QKV.fullmatch(name):
        head_size, rest = divmod(fused.shape[0], heads.queries + 2 * heads.keys)
        if not rest and heads.queries % heads.keys == 0:
            parts = split_qkv(fused, heads.queries * head_size, groups=heads.keys)
            names = [f"{match['module']}{part}.{match['kind']}" for part in ("wq", "wk", "wv")]
            return dict(zip(names, parts, strict=True))
    elif (match := _FUSED_GATE_AND_UP.fullmatch(name)) and fused.shape[0] == 2:
        names = [f"{match['module']}{part}.{match['kind']}" for part in ("w1", "w3")]
        return {name: stacking.select_row(fused, row) for row, name in enumerate(names)}
    return {}


def _fuse_experts(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Map the names of each layer's experts to the two tensors that transformers holds them in."""
    by_layer: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(_EXPERTS.fullmatch, tensors)):
        by_layer.setdefault(match["layer"], []).append(match)
    new_by_old_name: dict[str, dict[str, Tensor]] = {}
    for layer, matches in by_layer.items():
        parts = {match["part"] for match in matches}
        stacks = {part: _stack_experts(part, matches, tensors) for part in parts}
        gate_and_up, down = _join_gate_and_up(stacks), stacks.get("w2")
        if gate_and_up and down:
            module = f"model.{layer}.mlp.experts"
            fused = {f"{module}.gate_up_proj": gate_and_up, f"{module}.down_proj": down}
            new_by_old_name |= {match.string: fused for match in matches}
    return new_by_old_name


def _stack_experts(
    part: str, matches: list[re.Match[str]], tensors: Mapping[str, Tensor]
) -> Tensor | None:
    """Return one projection of all the experts, which Mistral saves one by one."""
    by_number = {m["number"]: tensors[m.string] for m in matches if m["part"] == part}
    if list(by_number) == [None]:
        return by_number[None]
    experts = [by_number[str(n)] for n in range(len(by_number)) if str(n) in by_number]
    are_alike = len({(expert.dtype, expert.shape) for expert in experts}) == 1
    return stacking.stack(experts) if are_alike and len(experts) == len(by_number) else None


def _join_gate_and_up(stacks: Mapping[str, Tensor | None]) -> Tensor | None:
    if stacks.keys() == {"w13", "w2"} and (fused := stacks["w13"]) and len(fused.shape) == 4:
        experts, parts, rows, columns = fused.shape
        return stacking.reshape(fused, (experts, parts * rows, columns))
    gate, up = stacks.get("w1"), stacks.get("w3")
    if "w13" in stacks or not gate or not up or not stacking.can_concatenate([gate, up], axis=1):
        return None
    return stacking.concatenate([gate, up], axis=1)
