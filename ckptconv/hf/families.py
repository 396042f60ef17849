"""The names and shapes on disk that a config implies, for common families of models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ckptconv import limits
from ckptconv.core.tensor import Shape
from ckptconv.hf.disk_names import EXPERT_NAMES

Config = dict[str, Any]
Shapes = dict[str, Shape]


def backbone(config: Config) -> Shapes | None:
    """None for a family that isn't here, or a config that lacks a size."""
    family = _FAMILIES.get(config["model_type"])
    if (
        not family
        or config.keys() & {"quantization_config", "auto_map"}
        or config.get("add_cross_attention")
    ):
        return None
    shapes: Shapes = {}
    try:
        for name, shape in family(config):
            if len(shapes) > limits.TENSORS or not all(type(size) is int for size in shape):
                return None
            shapes[name] = shape
    except (KeyError, TypeError, ZeroDivisionError):
        return None
    return shapes


def _linear(name: str, outputs: int, inputs: int, bias: object) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _sizes(config: Config, *keys: str) -> list[int]:
    if not all(type(config[key]) is int for key in keys):
        raise TypeError
    return [config[key] for key in keys]


def _llama(config: Config) -> Iterator[tuple[str, Shape]]:
    kind = config["model_type"]
    width, heads, layers = _sizes(config, "hidden_size", "num_attention_heads", "num_hidden_layers")
    default = 256 if "gemma" in kind else 128 if kind == "qwen3" else width // heads
    sizes = {"head_dim": default, "num_key_value_heads": heads} | {
        k: v for k, v in config.items() if v
    }
    head, shared_heads = _sizes(sizes, "head_dim", "num_key_value_heads")
    bias = config.get("attention_bias") and kind not in ("mistral", "mixtral", "qwen2", "qwen2_moe")
    qkv_bias = config.get("qkv_bias", True) if kind in ("qwen2", "qwen2_moe") else bias
    norms = ["input_layernorm", "post_attention_layernorm"]
    if kind in ("gemma2", "gemma3_text"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    yield "model.norm.weight", (width,)
    for index in range(layers):
        layer = f"model.layers.{index}"
        for part, count in (("q", heads), ("k", shared_heads), ("v", shared_heads)):
            yield from _linear(f"{layer}.self_attn.{part}_proj", count * head, width, qkv_bias)
        yield from _linear(f"{layer}.self_attn.o_proj", width, heads * head, bias)
        yield from ((f"{layer}.{norm}.weight", (width,)) for norm in norms)
        if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
            yield from ((f"{layer}.self_attn.{part}_norm.weight", (head,)) for part in "qk")
        is_dense = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get(
            "decoder_sparse_step", 1
        )
        if kind in EXPERT_NAMES and not is_dense:
            yield from _experts(layer, config, width)
        else:
            yield from _mlp(
                f"{layer}.mlp", config["intermediate_size"], width, config.get("mlp_bias")
            )


def _mlp(
    name: str,
    inner: int,
    width: int,
    bias: object,
    parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
) -> Iterator[tuple[str, Shape]]:
    for part, shape in zip(parts, [(inner, width), (inner, width), (width, inner)], strict=True):
        yield from _linear(f"{name}.{part}", *shape, bias)


def _experts(layer: str, config: Config, width: int) -> Iterator[tuple[str, Shape]]:
    block, *parts = EXPERT_NAMES[config["model_type"]]
    count = config.get("num_local_experts") or config["num_experts"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    yield f"{layer}.{block}.gate.weight", (count, width)
    for expert in range(count):
        yield from _mlp(f"{layer}.{block}.experts.{expert}", inner, width, False, tuple(parts))
    if config["model_type"] == "qwen2_moe":
        yield from _mlp(
            f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"], width, False
        )
        yield f"{layer}.mlp.shared_expert_gate.weight", (1, width)


def _layer_norms(width: int, *names: str) -> Iterator[tuple[str, Shape]]:
    return ((f"{name}.{part}", (width,)) for name in names for part in ("weight", "bias"))


def _gpt2(config: Config) -> Iterator[tuple[str, Shape]]:
    width, layers = _sizes(config, "n_embd", "n_layer")
    inner = config.get("n_inner") or 4 * width
    yield "transformer.wte.weight", (config["vocab_size"], width)
    yield "transformer.wpe.weight", (config["n_positions"], width)
    yield from _layer_norms(width, "transformer.ln_f")
    shapes = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width),
              "mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}  # fmt: skip
    for layer in (f"transformer.h.{index}" for index in range(layers)):
        yield from _layer_norms(width, f"{layer}.ln_1", f"{layer}.ln_2")
        for name, shape in shapes.items():
            yield f"{layer}.{name}.weight", shape
            yield f"{layer}.{name}.bias", shape[1:]


def _neox(config: Config) -> Iterator[tuple[str, Shape]]:
    width, inner, layers = _sizes(config, "hidden_size", "intermediate_size", "num_hidden_layers")
    bias = config.get("attention_bias", True)
    yield "gpt_neox.embed_in.weight", (config["vocab_size"], width)
    yield from _layer_norms(width, "gpt_neox.final_layer_norm")
    for layer in (f"gpt_neox.layers.{index}" for index in range(layers)):
        yield from _layer_norms(
            width, f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
        )
        yield from _linear(f"{layer}.attention.query_key_value", 3 * width, width, bias)
        yield from _linear(f"{layer}.attention.dense", width, width, bias)
        yield from _linear(f"{layer}.mlp.dense_h_to_4h", inner, width, True)
        yield from _linear(f"{layer}.mlp.dense_4h_to_h", width, inner, True)


_LLAMA_KIN = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", *EXPERT_NAMES)
_FAMILIES: dict[str, Callable[[Config], Iterator[tuple[str, Shape]]]] = {
    **dict.fromkeys(_LLAMA_KIN, _llama),
    "gpt2": _gpt2,
    "gpt_neox": _neox,
}
