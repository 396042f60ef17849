"""The config from which each model type is built: its default, if that builds."""

import copy

from transformers import AutoConfig

_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_HEAD_SIZE = {"head_dim": 128}
_RESNET = {"backbone_config": {"model_type": "resnet", "out_indices": [2, 3, 4]}}
_FORECAST = {"prediction_length": 24}
_EXPERTS = {"num_experts": 12, "top_k_experts": 2, "moe_intermediate_size": 704}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_DENSE_THEN_SPARSE = {"num_hidden_layers": 12, "mlp_layer_types": ["dense"] + ["sparse"] * 11}

# What a default lacks. The catalogue records formulas, so no value here ends up as a fact.
_SETTINGS = {
    "autoformer": _FORECAST,
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "beit": {"out_indices": [3, 5, 7, 11]},
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "conditional_detr": _RESNET,
    "convnext": {"hidden_sizes": [96, 192, 384, 768]},
    "convnextv2": {"hidden_sizes": [96, 192, 384, 768]},
    "dab-detr": _RESNET,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": _DENSE_THEN_SPARSE},
    "deepseek_ocr2_text": _DENSE_THEN_SPARSE,
    "deformable_detr": _RESNET,
    "detr": _RESNET,
    "diffusion_gemma": {"text_config": _EXPERTS},
    "diffusion_gemma_text": _EXPERTS,
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 2, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 5}},
    "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": _DECODER},
    "esm": {"vocab_size": 33},
    "hunyuan_v1_dense": _HEAD_SIZE,
    "hunyuan_v1_moe": _HEAD_SIZE,
    "hunyuan_vl": {"text_config": _HEAD_SIZE},
    "hunyuan_vl_text": _HEAD_SIZE,
    "informer": _FORECAST,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": _HEAD_SIZE,
    "moshi": {"audio_vocab_size": 2048},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "table-transformer": _RESNET,
    "time_series_transformer": _FORECAST,
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "vision-text-dual-encoder": {
        "vision_config": {"model_type": "vit"},
        "text_config": {"model_type": "bert"},
    },
    "vitmatte": {
        "fusion_hidden_sizes": [256, 128, 64, 32],
        "convstream_hidden_sizes": [48, 96, 192],
    },
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
}


def default_config(model_type, **changes):
    settings = copy.deepcopy(_SETTINGS.get(model_type, {}))  # some configs pop from their parts
    return AutoConfig.for_model(model_type, **settings | changes)
