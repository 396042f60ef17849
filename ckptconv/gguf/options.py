"""What a family of models is, and validated access to the options in its config."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError
from ckptconv.formats.gguf.fields import FieldValue
from ckptconv.gguf.errors import USE_TRANSFORMERS_ADVICE, make_gguf_error
from ckptconv.hf.config import ABSENT, Config

SILU = ("silu", "swish")

_MAX_COUNT = (1 << 31) - 1
_MAX_NUMBER = 1e38  # roughly the float32 maximum
_MAX_SHOWN = 80  # characters of a value


Fields = dict[str, FieldValue]  # with {arch} still in their keys
Tensors = Mapping[str, Tensor]  # by llama.cpp's names
Allowed = Mapping[str, tuple[Any, ...]]  # the values of options that have no GGUF field


@dataclass(frozen=True)
class GgufFamily:
    """How one transformers model type maps to llama.cpp."""

    architecture: str  # as llama.cpp calls it
    defaults: Mapping[str, Any]  # of the options that are read, for a config that omits them
    assumed: Allowed = field(default_factory=lambda: {"hidden_act": SILU})
    # Each returns the fields of one thing that the family has, or refuses what they cannot express.
    features: tuple[Callable[[ModelOptions, Tensors], Fields], ...] = ()
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # older names of those types
    yarn_assumed: Allowed = field(default_factory=dict)  # where it differs from plain YaRN
    yarn_log_multiplier: float | None = None  # what llama.cpp takes for an mscale_all_dim of 1
    reads_yarn_betas: bool = False
    full_attention_period: int | None = None  # llama.cpp gives all other layers a sliding window
    has_any_layer_types: bool = False  # unless the file says which layers those are
    allows_custom_head_dim: bool = True  # if not, llama.cpp assumes hidden size / heads
    published_code: str | None = None  # the module that its makers' configs name in auto_map
    has_gemma4_tokenizer: bool = False


@dataclass(frozen=True)
class ModelOptions:
    """The config of a language model of a supported type. `label` names it in messages."""

    family: GgufFamily
    whole_config: Config  # which may be that of a multimodal model around it
    label: str

    @property
    def config(self) -> Config:
        return self.whole_config.text

    @property
    def layers(self) -> int:
        return self.get_positive_int("num_hidden_layers")

    def get(self, name: str) -> Any:
        value = self.config.get(self.config.resolve_alias(name))
        return self.family.defaults.get(name) if value is ABSENT else value

    def get_positive_int(self, name: str, if_null: int | None = None) -> int:
        value = self.get(name)
        return self.as_positive_int(name, if_null if value is None else value)

    def number(self, name: str) -> float:
        return self.as_number(name, self.get(name))

    def as_positive_int(self, name: str, value: Any) -> int:
        if type(value) is not int or not 0 < value <= _MAX_COUNT:
            raise self.make_malformed_error(name, value, "a positive whole number")
        return value

    def as_number(self, name: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < _MAX_NUMBER:
            raise self.make_malformed_error(name, value, "a positive number")
        return float(value)

    def require(self, name: str, value: Any, allowed: Collection[Any]) -> None:
        if value not in allowed:
            raise self.make_unsupported_error(name, value, " or ".join(map(_format_value, allowed)))

    def make_mismatch_error(self, what: str) -> UnsupportedError:
        why = f"its config implies {what}, and its tensors don't"
        return make_gguf_error(self.label, why, "Check --base, or the model's config.json.")

    def make_malformed_error(self, name: str, value: Any, needed: str) -> UnsupportedError:
        why = f"its config has {name} = {_format_value(value)}, where llama.cpp needs {needed}"
        advice = "Correct the config or, if that is meant, convert the model to a folder."
        return make_gguf_error(self.label, why, advice)

    def make_unsupported_error(self, name: str, value: Any, needed: str) -> UnsupportedError:
        stated = f"its config has {name} = {_format_value(value)}"
        why = f"{stated}, where llama.cpp would assume {needed}"
        return make_gguf_error(self.label, why, USE_TRANSFORMERS_ADVICE)


def _format_value(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
