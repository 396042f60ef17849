"""Backward compatibility: the keys that transformers 4 needs in a config from version 5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckptconv.formats.records import get_nested
from ckptconv.hf.config import Config

_SCALING = "rope_scaling"
_TOP_LEVEL_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def add_version_4_keys(config: Config) -> Config:
    """Return the config with the keys that transformers 4 reads added.

    Version 4 ignores unknown keys and silently uses its own defaults. The catalogue lists the keys
    that it needs for each model type that it supports. Other types are left unchanged.
    """
    if config.family is None:
        return config
    changes: dict[str, Any] = {}
    for field, value in config.values.items():
        if isinstance(value, dict) and (field in config.family.parts or "model_type" in value):
            changes[field] = dict(add_version_4_keys(config.part(field)).values)
    for key, paths in config.family.old_keys.items():
        value = _get_old_value(config, key, paths)
        if key not in config.values and value is not None:
            changes[key] = value
    return config.updated(changes)


def _get_old_value(config: Config, key: str, paths: Sequence[str]) -> Any:
    """Return the value for a version 4 key, or None if no single value would be right."""
    values = [get_nested(config.values, *path.split(".")) for path in paths]
    if key == _SCALING:
        values = list(map(_extract_rope_scaling, values))
    first, *others = values
    return None if any(other != first for other in others) else first


def _extract_rope_scaling(rope: Any) -> Any:
    """Return version 4's rope_scaling: the RoPE settings that have no top-level key, or None."""
    if not isinstance(rope, dict):
        return None
    scaling = {key: value for key, value in rope.items() if key not in _TOP_LEVEL_ROPE_KEYS}
    return None if scaling in ({}, {"rope_type": "default"}) else scaling


def downgrade_tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a dict here
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config


def fold_rope_parameters(values: dict[str, Any]) -> dict[str, Any]:
    """Return a config's values with RoPE under version 4's keys alone, unless the two disagree."""
    rope = values.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        old = {key: rope[key] for key in _TOP_LEVEL_ROPE_KEYS if key in rope}
        old[_SCALING] = _extract_rope_scaling(rope)
        if all(values.get(key, value) == value for key, value in old.items()):
            values = {key: values[key] for key in values if key != "rope_parameters"} | old
    return {key: value for key, value in values.items() if key != _SCALING or value is not None}
