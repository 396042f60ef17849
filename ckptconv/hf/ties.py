"""Which names common transformers architectures tie, and so leave out of their files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Ties(NamedTuple):
    by_default: bool  # version 4 omits tie_word_embeddings from the config when it is the default
    head: Mapping[str, str]  # a tied name: its owner, when the config ties the output layer
    always: Mapping[str, str] = {}


def _causal(embedding: str, by_default: bool, head: str = "lm_head.weight") -> Ties:
    return Ties(by_default, {head: f"{embedding}.weight"})


def _masked(backbone: str, head: str) -> Ties:
    decoder = {f"{head}.decoder.weight": f"{backbone}.embeddings.word_embeddings.weight"}
    return Ties(True, decoder | {f"{head}.decoder.bias": f"{head}.bias"})


def _seq2seq(prefix: str) -> Ties:
    shared = f"{prefix}shared.weight"
    stacks = {f"{prefix}{stack}.embed_tokens.weight": shared for stack in ("encoder", "decoder")}
    return Ties(True, {"lm_head.weight": shared}, stacks)


_LLAMA_KIN = (
    "llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe phi phi3 olmo olmo2 granite stablelm"
)
_TABLE = {
    **dict.fromkeys(_LLAMA_KIN.split(), _causal("model.embed_tokens", False)),
    **dict.fromkeys(
        ["gemma", "gemma2", "gemma3_text", "cohere", "smollm3", "starcoder2"],
        _causal("model.embed_tokens", True),
    ),
    **dict.fromkeys(["gpt2", "gpt_neo", "gpt_bigcode", "mpt"], _causal("transformer.wte", True)),
    **dict.fromkeys(["bloom", "falcon"], _causal("transformer.word_embeddings", True)),
    **dict.fromkeys(["t5", "mt5"], _seq2seq("")),
    **dict.fromkeys(["bart", "mbart", "pegasus"], _seq2seq("model.")),
    **dict.fromkeys(["roberta", "xlm-roberta"], _masked("roberta", "lm_head")),
    "bert": _masked("bert", "cls.predictions"),
    "distilbert": _causal("distilbert.embeddings.word_embeddings", True, "vocab_projector.weight"),
    "gptj": _causal("transformer.wte", False),
    "gpt_neox": _causal("gpt_neox.embed_in", False, "embed_out.weight"),
    "opt": _causal("model.decoder.embed_tokens", True),
    "whisper": _causal("model.decoder.embed_tokens", True, "proj_out.weight"),
}
_WITH_LANGUAGE_HEAD = (
    "CausalLM",
    "LMHeadModel",
    "MaskedLM",
    "ConditionalGeneration",
    "PreTraining",
    "WithLMHead",
)


def architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else ""


def has_language_head(config: Mapping[str, Any]) -> bool:
    return architecture(config).endswith(_WITH_LANGUAGE_HEAD)


def tied_names(config: Mapping[str, Any]) -> dict[str, str] | None:
    """{tied name: owner} for this config, or None if its architecture isn't in the table."""
    ties = _TABLE.get(str(config.get("model_type")))
    if ties is None:
        return None
    has_head = has_language_head(config) or not architecture(config)
    is_tied = has_head and config.get("tie_word_embeddings", ties.by_default)
    always = ties.always
    if architecture(config).endswith("EncoderModel"):
        always = {name: owner for name, owner in always.items() if "decoder" not in name}
    return {**always, **(ties.head if is_tied else {})}


def looks_like_transformers(names: Any) -> bool:
    marks = (".embed_tokens.", ".self_attn.q_proj.", ".self_attn.o_proj.", ".wte.", ".attn.c_attn.",
             ".embed_in.", ".word_embeddings.", ".attention.query_key_value.", ".SelfAttention.",
             ".attention.self.query.", ".attention.attention.query.")  # fmt: skip
    return any(mark in f".{name}" for name in names for mark in marks)
