"""What Megatron recorded of its model, and whether a config of transformers' says the same."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptconv.errors import UnsupportedError, UsageError
from ckptconv.hf.config import ABSENT, Config

_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# The only value of each setting that those families have. Another leaves no trace in the tensors.
_ONLY_VALUES = {
    "rotary_interleaved": False,
    "rotary_percent": 1,
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "apply_residual_connection_post_layernorm": False,
    "qk_l2_norm": False,
    "no_rope_freq": 0,
    "softmax_type": "vanilla",
    "activation_func_clamp_value": 0,
    "attention_output_gate": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "moe_router_group_topk": 0,
    "moe_mlp_glu_interleave_size": 0,
}
_USUAL_PADDING = 128 * 8  # the default multiple, on as many tensor ranks as a machine has GPUs


@dataclass(frozen=True)
class MegatronArguments:
    """Megatron-LM's `args`, or a TransformerConfig. Any of them may be unrecorded."""

    values: Mapping[str, Any] = field(default_factory=dict)

    def first(self, *spellings: str) -> Any:
        found = (self.values.get(spelling) for spelling in spellings)
        return next((value for value in found if value is not None), None)

    def count(self, *spellings: str) -> int | None:
        value = self.first(*spellings)
        return value if type(value) is int and value > 0 else None

    @property
    def groups(self) -> int | None:
        """The number of key-value heads. `args` has a 1 for it that counts only with its switch."""
        if self.values.get("group_query_attention") is False:
            return self.count("num_attention_heads")
        return self.count("num_query_groups", "num_attention_heads")

    @property
    def experts(self) -> int | None:
        return self.count("num_experts", "num_moe_experts")

    @property
    def is_tied(self) -> bool | None:
        untied = self.first("untie_embeddings_and_output_weights")
        if untied is not None:
            return not untied
        shared = self.first("share_embeddings_and_output_weights")
        return None if shared is None else bool(shared)

    @property
    def stores_norms_less_one(self) -> bool:
        flags = ("apply_layernorm_1p", "layernorm_zero_centered_gamma")
        return any(self.values.get(flag) is True for flag in flags)

    @property
    def padding_multiple(self) -> int:
        """What the vocabulary's size is rounded up to a multiple of."""
        each = self.count("make_vocab_size_divisible_by")
        if each is None:
            return _USUAL_PADDING
        ranks = self.count("tensor_model_parallel_size") or 1
        return each * ranks


def require_a_known_design(arguments: MegatronArguments, label: str) -> None:
    for setting, only_value in _ONLY_VALUES.items():
        value = arguments.first(setting)
        if value is not None and value != only_value:
            raise UnsupportedError(
                f"{label} was trained with {setting}={str(value)[:40]}, which Llama, Mistral and "
                "Qwen don't have. Convert it with its trainer's own script."
            )


def require_agreement(arguments: MegatronArguments, config: Config, label: str) -> None:
    """The wrong base can have the right shapes."""
    if config.model_type not in _FAMILIES:
        raise UnsupportedError(
            f"{label} is Megatron's, whose names are known for {', '.join(_FAMILIES)}, and the "
            f"config is of a {config.model_type}. Check --base."
        )
    if (activation := config.get("hidden_act")) not in (ABSENT, "silu", "swish"):
        raise disagreement(label, f"hidden_act is {activation} in the config, and was silu")
    for name, recorded, stated in _both_values(arguments, config):
        if _is_a_number(recorded) and _is_a_number(stated) and not math.isclose(recorded, stated):
            raise disagreement(label, f"{name} is {stated} in the config, and was {recorded}")


def disagreement(label: str, difference: str) -> UsageError:
    return UsageError(
        f"{label} doesn't match its config: {difference} in training. Pass --base with the model "
        "that training started from, or with a config that says what was trained."
    )


def _is_a_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def _both_values(arguments: MegatronArguments, config: Config) -> Iterator[tuple[str, Any, Any]]:
    """Each field's name in the config, its value in training, and its value in the config."""
    recorded = {
        "num_hidden_layers": arguments.count("num_layers"),
        "hidden_size": arguments.count("hidden_size"),
        "num_attention_heads": arguments.count("num_attention_heads"),
        "head_dim": arguments.count("kv_channels"),
        "rms_norm_eps": arguments.first("norm_epsilon", "layernorm_epsilon"),
    }
    if arguments.experts:
        recorded["num_experts_per_tok"] = arguments.count("moe_router_topk")
    yield from ((name, value, config.get(name)) for name, value in recorded.items())
    yield "num_key_value_heads", arguments.groups, groups_in(config)
    yield "rope_theta", arguments.first("rotary_base"), _of_rope(config, "rope_theta")


def groups_in(config: Config) -> int | None:
    return config.size("num_key_value_heads") or config.size("num_attention_heads")


def _of_rope(config: Config, key: str) -> Any:
    """Version 5 has these together, where version 4 had the base at the top."""
    places = (
        config.values.get("rope_parameters"),
        config.values.get("rope_scaling"),
        config.values,
    )
    return next((one[key] for one in places if isinstance(one, dict) and key in one), ABSENT)


def _scaling_of(arguments: MegatronArguments) -> str:
    if arguments.first("use_rope_scaling"):
        return "llama3"
    return "linear" if arguments.first("rotary_seq_len_interpolation_factor") else "default"


def _scaling_in(config: Config) -> str:
    kinds = (_of_rope(config, key) for key in ("rope_type", "type"))
    return next((kind for kind in kinds if isinstance(kind, str)), "default")


def doubts(arguments: MegatronArguments, config: Config, label: str) -> list[str]:
    """Differences that people make on purpose, or that trainers record wrongly."""
    return [
        f"{label} and its config disagree about {what}: {stated} in the config, and {recorded} in "
        "training."
        for what, recorded, stated in _doubtful_values(arguments, config)
        if recorded != stated
    ]


def _doubtful_values(
    arguments: MegatronArguments, config: Config
) -> Iterator[tuple[str, str, str]]:
    """Each such setting that Megatron recorded, as it was in training and as the config has it."""
    if "use_rope_scaling" in arguments.values:
        yield "the scaling of rotary positions", _scaling_of(arguments), _scaling_in(config)[:40]
    if "window_size" in arguments.values:
        has_window = config.size("sliding_window") and config.get("use_sliding_window") is not False
        yield "the sliding window", _switch(arguments.first("window_size")), _switch(has_window)
    chooses_after_softmax = arguments.first("moe_router_pre_softmax")  # and so they sum to less
    if arguments.experts and isinstance(chooses_after_softmax, bool):
        sum_to_one = config.get("norm_topk_prob") is not False
        what = "making the chosen experts' weights sum to 1"
        yield what, _switch(not chooses_after_softmax), _switch(sum_to_one)


def _switch(value: object) -> str:
    return "on" if value else "off"
