"""Small language models with tokenizers of their own, saved as transformers saves them."""

import copy
import io
import json
import random
from functools import cache
from pathlib import Path

import peft
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers as cut

from tests.support.editors import edit_json
from tests.support.models import tiny

SAMPLE = "We've trained 12345 steps,\n\n  and IT'S fine: déjà vu, 東京 🚀!"
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BY_CASE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%s|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%s|"
    r"\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTRACTED = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# As the published tokenizers have them.
_PATTERNS = {
    "qwen2": [_PATTERN % ""],
    "qwen35": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    "gpt-4o": [_BY_CASE % (_CONTRACTED, _CONTRACTED, "{1,3}")],
    "tekken": [_BY_CASE % ("", "", "")],
    "deepseek-v3": [
        "\\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
        "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
DEFAULT_TOKENIZER = {
    "llama": "llama-bpe",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "qwen3_moe": "qwen2",
    "gemma2": "gemma",
    "gemma3_text": "gemma",
    "gpt2": "gpt-2",
    "gpt_neox": "gpt-2",
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], "qwen35"),
    **dict.fromkeys(["qwen3_next", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], "qwen2"),
    "gemma4_text": "gemma",
    "gpt_oss": "gpt-4o",
    "phi3": "llama",
    **dict.fromkeys(["olmo2", "olmo3"], "dbrx"),
    **dict.fromkeys(["glm4_moe", "smollm3"], "llama-bpe"),
    "deepseek_v3": "deepseek-v3",
    "ministral3": "tekken",
    "granite": "smollm",
}
WORDS = 400


def _sections(*sections, **more):
    settings = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": list(sections)}
    return {"rope_parameters": settings | more}


_DELTA = {"num_hidden_layers": 4, "head_dim": 64, "initializer_range": 0.02}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED |= {"first_k_dense_replace": 1, "num_hidden_layers": 3, "n_group": 4, "topk_group": 2}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "num_key_value_heads": 4, "v_head_dim": 48}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"global_head_dim": 64, "sliding_window": 9, "hidden_size_per_layer_input": 32}
_SIZES = {
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6},
    "qwen3_moe": {"norm_topk_prob": True, "moe_intermediate_size": 32},
    "qwen3_5_text": _DELTA | _sections(3, 3, 2, partial_rotary_factor=0.25),
    "qwen3_5_moe_text": _DELTA | _SHARED | _sections(3, 3, 2, partial_rotary_factor=0.25),
    "qwen3_next": _DELTA | _SHARED,
    "qwen2_vl": _sections(2, 3, 3),
    "qwen2_5_vl": _sections(2, 3, 3),
    "qwen3_vl": _sections(6, 5, 5),
    "qwen3_vl_moe": _EXPERTS | _sections(6, 5, 5) | {"moe_intermediate_size": 96},
    "gemma4_text": _GEMMA4 | {"vocab_size_per_layer_input": WORDS, "pad_token_id": 0},
    "gpt_oss": {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"sliding_window": 9, "rope_parameters": {"rope_type": "default", "rope_theta": 900.0}},
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 9},
    "glm4_moe": _ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": _ROUTED | _LATENT,
    "ministral3": {"head_dim": 32},
    "smollm3": {"num_hidden_layers": 4},
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
    | {"residual_multiplier": 0.5, "logits_scaling": 4.0},
}
_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
_TOWER |= {"embed_dim": 8, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}


def prose(lines=300, seed=0):
    draw = random.Random(seed)
    words = f"{SAMPLE} the weights of a model come out as they went in 2048 7".split(" ")
    made_up = ["".join(draw.choices("etaoinsrhl", k=draw.randint(2, 7))) for _ in range(200)]
    return [" ".join(draw.choices(words + made_up, k=12)) for _ in range(lines)]


def _cutter(kind):
    if kind in ("gpt-2", "smollm"):
        digits = [cut.Digits(individual_digits=True)] if kind == "smollm" else []
        return cut.Sequence([*digits, cut.ByteLevel(add_prefix_space=False)])
    patterns = map(tokenizers.Regex, _PATTERNS.get(kind, [_PATTERN % "{1,3}"]))
    to_bytes = cut.ByteLevel(add_prefix_space=False, use_regex=False)
    return cut.Sequence([*(cut.Split(pattern, "isolated") for pattern in patterns), to_bytes])


def byte_level(kind):
    """`kind` is llama.cpp's name for the way that it cuts words."""
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(ignore_merges=kind in ("llama-bpe", "gpt-4o", "tekken"))
    )
    core.pre_tokenizer = _cutter(kind)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=WORDS - 2, initial_alphabet=cut.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator(prose(), trainer)
    core.add_special_tokens(["<|start|>", "<|stop|>"])
    if kind == "llama-bpe":
        start = [("<|start|>", core.token_to_id("<|start|>"))]
        core.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", None, start)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|stop|>"
    )


def from_merges(kind, ids, merges):
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    core.normalizer, core.pre_tokenizer = tokenizers.normalizers.NFC(), _cutter(kind)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


@cache
def sentencepiece_model(adds_a_space=True, **options):
    model = io.BytesIO()
    usual = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose()),
        model_writer=model,
        vocab_size=WORDS,
        add_dummy_prefix=adds_a_space,
        minloglevel=2,
        **usual | options,
    )
    return model.getvalue()


def save_tokenizer(folder, kind):
    """Returns the live tokenizer."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if kind not in ("llama", "gemma"):
        tokenizer = byte_level(kind)
    else:
        Path(folder, "tokenizer.model").write_bytes(sentencepiece_model(kind == "llama"))
        names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
        wrapper = transformers.LlamaTokenizer if kind == "llama" else transformers.GemmaTokenizer
        tokenizer = wrapper.from_pretrained(folder, add_bos_token=True, **names)
        Path(folder, "tokenizer.model").unlink()
    tokenizer.save_pretrained(folder)
    return tokenizer


def small(model_type, tokenizer, **options):
    """Its rows are whole blocks of q8_0, and none of its norms or biases is at its start."""
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 512, "initializer_range": 0.1, "pad_token_id": None}
    sizes |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    if model_type.startswith(("gemma", "qwen3")):
        sizes |= {"head_dim": 32}
    sizes |= copy.deepcopy(_SIZES.get(model_type, {}) | options)
    if "_vl" in model_type:
        text = {"num_hidden_layers": 2} | sizes
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=_TOWER
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    else:
        model = tiny(model_type, **sizes)
    model.set_attn_implementation("eager")  # the others skip Gemma 2's cap
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        for name, values in model.state_dict().items():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):  # which are buffers
                values += 0.1 * torch.randn_like(values)
            elif name.endswith("A_log"):
                values.uniform_(-3, 0)  # so that it remembers
            elif name.endswith("k_norm.weight") and model_type == "gemma4_text":
                values *= 0.2  # nothing else scales its attention down
    return model


def saved(model_type, folder="model", kind=None, **options):
    """Returns the live model and its tokenizer."""
    tokenizer = save_tokenizer(folder, kind or DEFAULT_TOKENIZER.get(model_type, "gpt-2"))
    model = small(model_type, tokenizer, **options)
    model.save_pretrained(folder)
    return model, tokenizer


def put_experts_in_mxfp4(folder):
    """Replaces a saved gpt-oss's experts with random codes. Returns all its tensors."""
    tensors = load_file(f"{folder}/model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 122, shape, dtype=torch.uint8)
    save_file(tensors, f"{folder}/model.safetensors")
    edit_json(f"{folder}/config.json", quantization_config={"quant_method": "mxfp4"})
    return tensors


def saved_in_mxfp4(folder="model"):
    """A gpt-oss as it is published. Returns the live model, dequantized, and its tokenizer."""
    _, tokenizer = saved("gpt_oss", folder)
    put_experts_in_mxfp4(folder)
    as_dense = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=as_dense)
    return model.float(), tokenizer


def saved_embedder(**pooling):
    """A Qwen 3 backbone, with the files that sentence-transformers saves beside it."""
    model, tokenizer = saved("qwen3")
    model.model.save_pretrained("model")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/1_Pooling").mkdir()
    Path("model/1_Pooling/config.json").write_text(json.dumps(pooling))
    return model.model, tokenizer


def adapt(model, folder="adapter", **settings):
    """Save a LoRA of the language model's linear layers, and return the live PEFT model."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for name, weight in adapted.state_dict().items():
        if "lora_B" in name:
            weight.normal_(std=0.15)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
