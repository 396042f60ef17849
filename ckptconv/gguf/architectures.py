"""How llama.cpp names and stores the tensors of each of its architectures.

In a module's name, # stands for any layer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from gguf import MODEL_TENSOR as Role

from ckptconv.core.tensor import Tensor
from ckptconv.gguf import rearranging as rules
from ckptconv.gguf.rearranging import Heads, Parts

Reordering = Callable[[Tensor, Heads], Tensor]

_QKV = {Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V}
_FEED_FORWARD = {Role.FFN_GATE, Role.FFN_UP, Role.FFN_DOWN}
_SHARED = {Role.FFN_GATE_SHEXP, Role.FFN_UP_SHEXP, Role.FFN_DOWN_SHEXP}
_LINEAR_LAYERS = _QKV | _FEED_FORWARD | _SHARED | {Role.ATTN_QKV, Role.ATTN_OUT, Role.OUTPUT}


@dataclass(frozen=True)
class Architecture:
    """The tensors of one architecture. Rules are keyed by role, and apply in the order below."""

    roles: Mapping[str, Role]  # of each module that has a weight
    with_bias: Collection[Role] = ()
    # The role of each tensor that is no module's weight or bias, and what ends its name in GGUF.
    parameters: Mapping[str, tuple[Role, str]] = field(default_factory=dict)
    row_orders: Mapping[Role, Reordering] = field(default_factory=dict)
    column_orders: Mapping[Role, Reordering] = field(default_factory=dict)
    forms: Mapping[Role, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    splits: Mapping[Role, Callable[[Tensor, Heads], Parts]] = field(default_factory=dict)
    has_norms_minus_one: bool = False  # transformers stores each norm's weight minus 1
    # Without an output layer llama.cpp takes the embedding, unless one is "required".
    output_layer: Literal["optional", "required", "tied"] = "optional"
    # llama.cpp adds a LoRA's update to these, and silently ignores one for any other weight.
    adaptable: Collection[Role] = frozenset(_LINEAR_LAYERS)


_DECODER = {
    "embed_tokens": Role.TOKEN_EMBD,
    "norm": Role.OUTPUT_NORM,
    "lm_head": Role.OUTPUT,
    "#.input_layernorm": Role.ATTN_NORM,
    "#.self_attn.q_proj": Role.ATTN_Q,
    "#.self_attn.k_proj": Role.ATTN_K,
    "#.self_attn.v_proj": Role.ATTN_V,
    "#.self_attn.o_proj": Role.ATTN_OUT,
    "#.post_attention_layernorm": Role.FFN_NORM,
    "#.mlp.gate_proj": Role.FFN_GATE,
    "#.mlp.up_proj": Role.FFN_UP,
    "#.mlp.down_proj": Role.FFN_DOWN,
}
_HEAD_NORMS = {"#.self_attn.q_norm": Role.ATTN_Q_NORM, "#.self_attn.k_norm": Role.ATTN_K_NORM}
_ROUTER = {"#.mlp.gate": Role.FFN_GATE_INP, "#.block_sparse_moe.gate": Role.FFN_GATE_INP}
_POST_NORM = {"#.post_attention_layernorm": Role.ATTN_POST_NORM}
_POST_NORMS = _POST_NORM | {"#.post_feedforward_layernorm": Role.FFN_POST_NORM}
_GEMMA = _DECODER | _POST_NORMS | {"#.pre_feedforward_layernorm": Role.FFN_PRE_NORM}
_GPT2 = {
    "wte": Role.TOKEN_EMBD,
    "wpe": Role.POS_EMBD,
    "ln_f": Role.OUTPUT_NORM,
    "lm_head": Role.OUTPUT,
    "#.ln_1": Role.ATTN_NORM,
    "#.attn.c_attn": Role.ATTN_QKV,
    "#.attn.c_proj": Role.ATTN_OUT,
    "#.ln_2": Role.FFN_NORM,
    "#.mlp.c_fc": Role.FFN_UP,
    "#.mlp.c_proj": Role.FFN_DOWN,
}
_NEOX = {
    "embed_in": Role.TOKEN_EMBD,
    "final_layer_norm": Role.OUTPUT_NORM,
    "embed_out": Role.OUTPUT,
    "lm_head": Role.OUTPUT,
    "#.input_layernorm": Role.ATTN_NORM,
    "#.attention.query_key_value": Role.ATTN_QKV,
    "#.attention.dense": Role.ATTN_OUT,
    "#.post_attention_layernorm": Role.FFN_NORM,
    "#.mlp.dense_h_to_4h": Role.FFN_UP,
    "#.mlp.dense_4h_to_h": Role.FFN_DOWN,
}
_OLMO = _DECODER | _HEAD_NORMS | _POST_NORMS
_PHI = _DECODER | {"#.self_attn.qkv_proj": Role.ATTN_QKV, "#.mlp.gate_up_proj": Role.FFN_UP}
_SHARED_EXPERTS = {
    f"#.mlp.{module}.{projection}": role
    for module in ("shared_expert", "shared_experts")
    for projection, role in (
        ("gate_proj", Role.FFN_GATE_SHEXP),
        ("up_proj", Role.FFN_UP_SHEXP),
        ("down_proj", Role.FFN_DOWN_SHEXP),
    )
}
_LATENT_ATTENTION = {
    "#.self_attn.q_a_proj": Role.ATTN_Q_A,
    "#.self_attn.q_a_layernorm": Role.ATTN_Q_A_NORM,
    "#.self_attn.q_b_proj": Role.ATTN_Q_B,
    "#.self_attn.kv_a_proj_with_mqa": Role.ATTN_KV_A_MQA,
    "#.self_attn.kv_a_layernorm": Role.ATTN_KV_A_NORM,
    "#.self_attn.kv_b_proj": Role.ATTN_KV_B,
}
_LINEAR_ATTENTION = {
    "#.linear_attn.in_proj_qkvz": Role.SSM_IN,
    "#.linear_attn.in_proj_ba": Role.SSM_BETA_ALPHA,
    "#.linear_attn.in_proj_qkv": Role.ATTN_QKV,
    "#.linear_attn.in_proj_z": Role.ATTN_GATE,
    "#.linear_attn.in_proj_a": Role.SSM_ALPHA,
    "#.linear_attn.in_proj_b": Role.SSM_BETA,
    "#.linear_attn.conv1d": Role.SSM_CONV1D,
    "#.linear_attn.norm": Role.SSM_NORM,
    "#.linear_attn.out_proj": Role.SSM_OUT,
    "#.mlp.shared_expert_gate": Role.FFN_GATE_INP_SHEXP,
}
_GEMMA4 = {
    "embed_tokens_per_layer": Role.PER_LAYER_TOKEN_EMBD,
    "per_layer_model_projection": Role.PER_LAYER_MODEL_PROJ,
    "per_layer_projection_norm": Role.PER_LAYER_PROJ_NORM,
    "#.per_layer_input_gate": Role.PER_LAYER_INP_GATE,
    "#.per_layer_projection": Role.PER_LAYER_PROJ,
    "#.post_per_layer_input_norm": Role.PER_LAYER_POST_NORM,
    "#.router.proj": Role.FFN_GATE_INP,
    "#.pre_feedforward_layernorm_2": Role.FFN_PRE_NORM_2,
    "#.post_feedforward_layernorm_1": Role.FFN_POST_NORM_1,
    "#.post_feedforward_layernorm_2": Role.FFN_POST_NORM_2,
}

_FUSED_EXPERTS = {
    f"#.{module}.{projection}": (role, "weight")
    for module in ("mlp.experts", "block_sparse_moe.experts", "experts")
    for projection, role in (
        ("gate_up_proj", Role.FFN_GATE_UP_EXP),
        ("down_proj", Role.FFN_DOWN_EXP),
    )
}
_ROUTING_BIAS = {"#.mlp.gate.e_score_correction_bias": (Role.FFN_EXP_PROBS_B, "bias")}
_DECAY = {"#.linear_attn.A_log": (Role.SSM_A, ""), "#.linear_attn.dt_bias": (Role.SSM_DT, "bias")}
_GEMMA4_SCALES = {
    "#.layer_scalar": (Role.LAYER_OUT_SCALE, "weight"),
    "#.router.scale": (Role.FFN_GATE_INP, "scale"),
    "#.router.per_expert_scale": (Role.FFN_DOWN_EXP, "scale"),
}
_GPT_OSS_PARAMETERS = {
    "#.self_attn.sinks": (Role.ATTN_SINKS, "weight"),
    "#.mlp.experts.gate_up_proj_bias": (Role.FFN_GATE_UP_EXP, "bias"),
    "#.mlp.experts.down_proj_bias": (Role.FFN_DOWN_EXP, "bias"),
}

_GPT_LINEAR_LAYERS = {Role.ATTN_QKV, Role.ATTN_OUT, Role.FFN_UP, Role.FFN_DOWN}
_BIASED_IN_GPT = _GPT_LINEAR_LAYERS | {Role.ATTN_NORM, Role.FFN_NORM, Role.OUTPUT_NORM}
_BY_VALUE_HEAD = (Role.ATTN_GATE, Role.SSM_ALPHA, Role.SSM_BETA, Role.SSM_A, Role.SSM_DT)
_DELTA_LAYERS = {Role.SSM_IN, Role.SSM_BETA_ALPHA, Role.SSM_OUT, Role.FFN_GATE_INP_SHEXP}

_MIXTURE = Architecture(
    _DECODER | _HEAD_NORMS | _ROUTER,
    parameters=_FUSED_EXPERTS,
    splits={Role.FFN_GATE_UP_EXP: rules.split_gate_and_up},
)
_LLAMA = replace(
    _MIXTURE,
    roles=_DECODER | _ROUTER,
    with_bias=_QKV | _FEED_FORWARD | {Role.ATTN_OUT},
    row_orders={Role.ATTN_Q: rules.pair_query_halves, Role.ATTN_K: rules.pair_key_halves},
)
_QWEN2 = Architecture(_DECODER, _QKV)
_QWEN3 = Architecture(_DECODER | _HEAD_NORMS)
_QWEN3_NEXT = Architecture(
    {**_MIXTURE.roles, **_POST_NORM, **_SHARED_EXPERTS, **_LINEAR_ATTENTION},
    parameters=_FUSED_EXPERTS | _DECAY,
    forms={
        Role.SSM_A: rules.NegativeExp,
        Role.SSM_CONV1D: rules.drop_unit_axes,
        Role.FFN_GATE_INP_SHEXP: rules.drop_unit_axes,
    },
    splits={**_MIXTURE.splits, Role.SSM_IN: rules.split_linear_qkvz},
    has_norms_minus_one=True,
    adaptable={*_LINEAR_LAYERS, *_DELTA_LAYERS, *_BY_VALUE_HEAD},
)
_QWEN3_5 = replace(
    _QWEN3_NEXT,
    row_orders=dict.fromkeys(_BY_VALUE_HEAD, rules.tile_value_rows)
    | dict.fromkeys((Role.ATTN_QKV, Role.SSM_CONV1D), rules.tile_values_after_keys),
    column_orders={Role.SSM_OUT: rules.tile_value_columns},
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral3": _LLAMA,
    "granite": _LLAMA,
    "smollm3": replace(_LLAMA, with_bias=()),
    "qwen2": _QWEN2,
    "qwen2vl": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3vl": _QWEN3,
    "qwen3moe": _MIXTURE,
    "qwen3vlmoe": _MIXTURE,
    "qwen3next": _QWEN3_NEXT,
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "gemma2": Architecture(_GEMMA, has_norms_minus_one=True, output_layer="tied"),
    "gemma3": Architecture(_GEMMA | _HEAD_NORMS, has_norms_minus_one=True),
    "gemma4": Architecture(
        _GEMMA | _HEAD_NORMS | _GEMMA4,
        parameters=_FUSED_EXPERTS | _GEMMA4_SCALES,
        adaptable=_LINEAR_LAYERS | {Role.PER_LAYER_INP_GATE, Role.PER_LAYER_PROJ},
    ),
    "gpt-oss": Architecture(
        _DECODER | _POST_NORM | {"#.mlp.router": Role.FFN_GATE_INP},
        with_bias=_QKV | {Role.ATTN_OUT, Role.FFN_GATE_INP},
        parameters=_FUSED_EXPERTS | _GPT_OSS_PARAMETERS,
        forms={Role.FFN_DOWN_EXP: rules.put_outputs_first},
        splits={Role.FFN_GATE_UP_EXP: rules.split_alternate_outputs},
        output_layer="required",
    ),
    "phi3": Architecture(_PHI),
    "olmo2": Architecture(_OLMO, output_layer="required"),
    "glm4moe": replace(
        _MIXTURE,
        roles={**_MIXTURE.roles, **_POST_NORM, **_SHARED_EXPERTS},
        with_bias=_QKV,
        parameters=_FUSED_EXPERTS | _ROUTING_BIAS,
        # b9222 aborts on an update to these, as it raises their precision.
        adaptable=_LINEAR_LAYERS - {Role.ATTN_OUT, Role.FFN_DOWN, Role.FFN_DOWN_SHEXP},
    ),
    "deepseek2": Architecture(
        _DECODER | _ROUTER | _SHARED_EXPERTS | _LATENT_ATTENTION,
        parameters=_FUSED_EXPERTS | _ROUTING_BIAS,
        splits={**_MIXTURE.splits, Role.ATTN_KV_B: rules.split_latent_kv},
        adaptable=_FEED_FORWARD | _SHARED | {Role.ATTN_OUT},
    ),
    "gpt2": Architecture(
        _GPT2, _BIASED_IN_GPT, forms=dict.fromkeys(_GPT_LINEAR_LAYERS, rules.transpose_matrix)
    ),
    "gptneox": Architecture(
        _NEOX,
        _BIASED_IN_GPT,
        row_orders={Role.ATTN_QKV: rules.regroup_qkv},
        output_layer="required",
    ),
}
