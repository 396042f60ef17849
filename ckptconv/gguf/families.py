"""The model types that can be written as GGUF, and what llama.cpp assumes about each.

tests/gguf/test_families.py checks these tables against transformers' own configs.
"""

from __future__ import annotations

from functools import partial

from ckptconv.formats.records import get_fields
from ckptconv.gguf.errors import make_gguf_error
from ckptconv.gguf.options import SILU, Allowed, GgufFamily, ModelOptions
from ckptconv.gguf.settings import attention
from ckptconv.gguf.settings.experts import make_expert_fields, make_sigmoid_routing_fields
from ckptconv.gguf.settings.gemma import (
    make_gemma4_fields,
    make_soft_cap_fields,
    require_usual_query_scale,
)
from ckptconv.hf.config import Config

# llama.cpp has only the tanh form, which is within 0.0005 of the exact one.
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
_UNSET = (None, False)

_LLAMA = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "hidden_act": "silu",
}
_MISTRAL = _LLAMA | {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_QWEN = _LLAMA | {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_GEMMA = {
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA_ASSUMED = {"hidden_activation": _GELU, "use_bidirectional_attention": _UNSET}
_LLAMA_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
_ALL_LAYERS_ROUTED: Allowed = {
    "hidden_act": SILU,
    "decoder_sparse_step": (1,),
    "mlp_only_layers": (None, []),
    "norm_topk_prob": (True,),
}
# transformers ignores the last three, but the models' own code doesn't.
_SIGMOID_ASSUMED: Allowed = {
    "hidden_act": SILU,
    "scoring_func": (None, "sigmoid"),
    "topk_method": (None, "noaux_tc"),
    "moe_layer_freq": (None, 1),
}
_DELTA = _LLAMA | {
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_5 = _DELTA | {"mrope_section": [11, 11, 10]}
_QWEN2_VL = GgufFamily(
    "qwen2vl",
    defaults=_QWEN
    | {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    | {"max_window_layers": 80, "rms_norm_eps": 1e-5}
    | {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    rope_aliases={"mrope": "default"},
    allows_custom_head_dim=False,
)
_QWEN3_VL = _LLAMA | {
    "max_position_embeddings": 128_000,
    "rope_theta": 500_000.0,
    "mrope_section": [24, 20, 20],
}
_ROUTED = _LLAMA | {
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_OLMO = _LLAMA | {"rms_norm_eps": 1e-5}
_PLAIN_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}

FAMILIES = {
    "llama": GgufFamily("llama", _LLAMA, rope_types=_LLAMA_ROPE_TYPES),
    "mistral": GgufFamily(
        "llama", _MISTRAL | {"sliding_window": 4096}, rope_types=_LLAMA_ROPE_TYPES
    ),
    "mixtral": GgufFamily(
        "llama",
        defaults=_MISTRAL
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
        | {"num_experts_per_tok": 2},
        features=(make_expert_fields,),
    ),
    "qwen2": GgufFamily("qwen2", _QWEN | {"max_window_layers": 28}, allows_custom_head_dim=False),
    "qwen3": GgufFamily("qwen3", _QWEN | {"max_window_layers": 28, "head_dim": 128}),
    "qwen3_moe": GgufFamily(
        "qwen3moe",
        defaults=_QWEN
        | {"num_hidden_layers": 24, "num_key_value_heads": 4, "num_experts_per_tok": 8}
        | {"norm_topk_prob": False, "decoder_sparse_step": 1},
        assumed=_ALL_LAYERS_ROUTED,
        features=(make_expert_fields,),
    ),
    "gemma2": GgufFamily(
        "gemma2",
        defaults=_GEMMA
        | {"max_position_embeddings": 8192, "rope_theta": 10_000.0}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        assumed=_GEMMA_ASSUMED,
        features=(partial(require_usual_query_scale, layers_of_27b=46), make_soft_cap_fields),
        full_attention_period=2,
        rope_types=("default", "linear"),
    ),
    "gemma3_text": GgufFamily(
        "gemma3",
        defaults=_GEMMA
        | {"max_position_embeddings": 131_072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 10_000.0, "final_logit_softcapping": None},
        assumed=_GEMMA_ASSUMED | {"attn_logit_softcapping": (None,)},
        features=(partial(require_usual_query_scale, layers_of_27b=62), make_soft_cap_fields),
        full_attention_period=6,
        rope_types=("default", "linear"),
    ),
    "gpt2": GgufFamily(
        "gpt2",
        defaults={
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "max_position_embeddings": 1024,
            "layer_norm_epsilon": 1e-5,
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
        },
        assumed={
            "activation_function": _GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": _UNSET,
            "add_cross_attention": _UNSET,
        },
        rope_types=(),
    ),
    "gpt_neox": GgufFamily(
        "gptneox",
        defaults={
            "num_hidden_layers": 44,
            "num_attention_heads": 64,
            "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5,
            "hidden_act": "gelu",
            "use_parallel_residual": True,
            "attention_bias": True,
            "rotary_emb_base": 10_000.0,
            "rotary_pct": 0.25,
        },
        assumed={"hidden_act": _GELU, "attention_bias": (True,)},
        features=(attention.make_parallel_residual_fields,),
        rope_types=("default", "linear"),
    ),
    "qwen3_5_text": GgufFamily(
        "qwen35",
        defaults=_QWEN3_5 | {"num_key_value_heads": 4},
        features=(attention.make_linear_attention_fields,),
    ),
    "qwen3_5_moe_text": GgufFamily(
        "qwen35moe",
        defaults=_QWEN3_5 | {"num_hidden_layers": 40, "num_experts_per_tok": 8},
        features=(attention.make_linear_attention_fields, make_expert_fields),
    ),
    "qwen3_next": GgufFamily(
        "qwen3next",
        defaults=_DELTA
        | {"num_hidden_layers": 48, "num_experts_per_tok": 10}
        | {"norm_topk_prob": True, "decoder_sparse_step": 1},
        assumed=_ALL_LAYERS_ROUTED,
        features=(attention.make_linear_attention_fields, make_expert_fields),
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3_vl_text": GgufFamily(
        "qwen3vl",
        defaults=_QWEN3_VL | {"num_key_value_heads": 32, "head_dim": 128},
        features=(attention.make_deepstack_fields,),
    ),
    "qwen3_vl_moe_text": GgufFamily(
        "qwen3vlmoe",
        defaults=_QWEN3_VL
        | {"num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16}
        | {"num_experts_per_tok": 4, "decoder_sparse_step": 1},
        assumed={**_ALL_LAYERS_ROUTED, "norm_topk_prob": (None, True)},
        features=(attention.make_deepstack_fields, make_expert_fields),
    ),
    "gemma4_text": GgufFamily(
        "gemma4",
        defaults={
            "num_hidden_layers": 30,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "hidden_activation": "gelu_pytorch_tanh",
            "sliding_window": 512,
            "final_logit_softcapping": None,
            "per_layer_config": None,
            "num_kv_shared_layers": 0,
            "top_k_experts": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 10_000.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            },
        },
        assumed={"hidden_activation": _GELU, "use_bidirectional_attention": (None, "vision")},
        features=(make_gemma4_fields, make_soft_cap_fields),
        rope_types=("proportional",),
        full_attention_period=6,
        has_any_layer_types=True,
        has_gemma4_tokenizer=True,
    ),
    "gpt_oss": GgufFamily(
        "gpt-oss",
        defaults={
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "sliding_window": 128,
            "num_experts_per_tok": 4,
            "attention_bias": True,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
            "hidden_act": "silu",
            "rope_theta": 150_000.0,
            "rope_parameters": _PLAIN_YARN
            | {"factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096},
        },
        assumed={"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7,)},
        features=(make_expert_fields,),
        yarn_assumed={"truncate": (None, True, False)},
        full_attention_period=2,
    ),
    "phi3": GgufFamily(
        "phi3",
        defaults=_LLAMA
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, "sliding_window": None},
        rope_types=("default", "longrope"),
        rope_aliases={"su": "longrope", "yarn": "longrope"},
        allows_custom_head_dim=False,
        published_code="modeling_phi3",
    ),
    "olmo2": GgufFamily("olmo2", _OLMO, allows_custom_head_dim=False),
    "olmo3": GgufFamily(
        "olmo2",
        defaults=_OLMO
        | {"rope_theta": 500_000.0, "rope_local_base_freq": None, "sliding_window": 4096},
        full_attention_period=4,
        allows_custom_head_dim=False,
    ),
    "glm4_moe": GgufFamily(
        "glm4moe",
        defaults=_ROUTED
        | {"num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8}
        | {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
        | {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1},
        assumed=_SIGMOID_ASSUMED,
        features=(make_expert_fields, make_sigmoid_routing_fields),
    ),
    "deepseek_v3": GgufFamily(
        "deepseek2",
        defaults=_ROUTED
        | {"num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128}
        | {"max_position_embeddings": 4096, "rope_interleave": True}
        | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
        # The norms of its latent vectors have this epsilon, whatever the config says.
        assumed={**_SIGMOID_ASSUMED, "rope_interleave": (True,), "rms_norm_eps": (1e-6,)},
        features=(
            attention.make_latent_attention_fields,
            make_expert_fields,
            make_sigmoid_routing_fields,
        ),
        rope_types=("default", "yarn"),
        yarn_assumed={"mscale": (1,), "mscale_all_dim": (1,)},
        yarn_log_multiplier=0.1,
        published_code="modeling_deepseek",
    ),
    "ministral3": GgufFamily(
        "mistral3",
        defaults=_MISTRAL
        | {"num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262_144}
        | {"rms_norm_eps": 1e-5, "sliding_window": None, "llama_4_scaling_beta": 0.1}
        | {
            "rope_parameters": _PLAIN_YARN
            | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        },
        yarn_assumed={"mscale": (None, 1), "mscale_all_dim": (None, 0, 1)},
        yarn_log_multiplier=1.0,
        reads_yarn_betas=True,
    ),
    "smollm3": GgufFamily(
        "smollm3",
        defaults=_QWEN
        | {"num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4}
        | {"rope_theta": 2e6, "sliding_window": None}
        | {"no_rope_layers": None, "no_rope_layer_interval": 4},
        features=(attention.require_usual_rope_layers,),
    ),
    "granite": GgufFamily(
        "granite",
        defaults=_LLAMA
        | {"attention_multiplier": 1.0, "embedding_multiplier": 1.0}
        | {"residual_multiplier": 1.0, "logits_scaling": 1.0},
        features=(attention.make_multiplier_fields,),
    ),
}
# On text alone, each of these computes what its language model does.
_MULTIMODAL_TYPES = (
    *("gemma3", "gemma4", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def read_options(config: Config, label: str) -> ModelOptions:
    """Return the options of a model's language part. Raise unless its type is supported."""
    text = config.text if config.model_type in _MULTIMODAL_TYPES else config
    family = FAMILIES.get(text.model_type)
    if family is None:
        why = f"its type is {text.model_type[:60]}, and not one of those in docs/gguf.md"
        raise make_gguf_error(label, why)
    if config.is_custom and _list_code_modules(config) != {family.published_code}:
        raise make_gguf_error(label, "its config names custom code in auto_map")
    return ModelOptions(family, config, label)


def _list_code_modules(config: Config) -> set[str]:
    """Return the modules of the models in auto_map, which has [repository--]module.Class."""
    classes = get_fields(config.values.get("auto_map"))
    paths = [str(path) for name, path in classes.items() if name.startswith("AutoModel")]
    return {path.rpartition("--")[2].partition(".")[0] for path in paths}
