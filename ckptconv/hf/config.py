"""A model's config.json, parsed once."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckptconv.core.model import Base, Model
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf.catalogue import table
from ckptconv.storage.sources import Source

ABSENT: Any = object()  # marks a field that the file doesn't have, since None means null
TEXT_CONFIG_KEY = "text_config"

_DEFAULT_LABELS = 2
_MAX_SIZE = 1 << 48
_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


@dataclass(frozen=True)
class Config:
    """A model's config, or one of its sub-configs. Fields are named by dotted paths."""

    values: Mapping[str, Any]
    default_type: str = ""  # for a sub-config that has no model_type
    is_own: bool = True  # saved with the weights, rather than taken from --base
    outer_type: str = ""  # of the config that this is a part of

    @property
    def model_type(self) -> str:
        stated = self.values.get("model_type")
        if stated == self.outer_type and self.default_type:  # as transformers 4 wrote Qwen-VL's
            return self.default_type
        return stated if isinstance(stated, str) and stated else self.default_type

    @property
    def family(self) -> table.Family | None:
        """The type's catalogue row. None for custom code, or a type newer than the catalogue."""
        return table.family(self.model_type)

    @property
    def is_custom(self) -> bool:
        """Whether it names custom code for its model."""
        classes = self.values.get("auto_map")
        return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)

    @property
    def architecture(self) -> str:
        """The name of the class that the config declares, or ""."""
        names = self.values.get("architectures")
        if isinstance(names, list) and names and isinstance(names[0], str):
            return names[0]
        return ""

    @property
    def text(self) -> Config:
        """The language model's config: a multimodal config's text_config, or else this one."""
        is_multimodal = self.family is not None and TEXT_CONFIG_KEY in self.family.parts
        return self.part(TEXT_CONFIG_KEY) if is_multimodal else self

    @cached_property
    def common_to_all_layers(self) -> Config:
        """The config without the fields that some layers override."""
        by_layer = self.values.get("per_layer_config")
        if not isinstance(by_layer, dict):
            return self
        overrides = [fields for fields in by_layer.values() if isinstance(fields, dict)]
        return self.without(*(field for fields in overrides for field in fields))

    def get(self, path: str) -> Any:
        """Return a field's value, under whichever alias the file uses, or ABSENT."""
        field, _, rest = path.partition(".")
        if rest:
            return self.part(field).get(rest)
        if field == "num_labels":
            labels = self.values.get("id2label")
            if isinstance(labels, dict):
                return len(labels)
            return self.values.get(field, _DEFAULT_LABELS)
        return self.values.get(self._resolve_key(field), ABSENT)

    def resolve_alias(self, name: str) -> str:
        """Return this type's own name for a common field, such as GPT-2's n_head."""
        return self.family.aliases.get(name, name) if self.family else name

    def part(self, path: str) -> Config:
        """Return the sub-config at `path`, which is empty if absent. "" is this config itself."""
        if not path:
            return self
        field, _, rest = path.partition(".")
        values = self.values.get(self._resolve_key(field))
        if not isinstance(values, dict):
            values = {key: self.values[key] for key in self._list_flat_keys(field)}
        default_type = self.family.parts.get(field, "") if self.family else ""
        return Config(values, default_type, self.is_own, self.model_type).part(rest)

    def size(self, formula: str) -> int | None:
        """Evaluate a formula from the catalogue. Return None if it uses a non-numeric field."""
        if formula == "_":
            return None
        return self._evaluate_node(ast.parse(formula, mode="eval").body)

    def was_saved_with(self, model: Model) -> bool:
        """Return whether save_pretrained wrote both this config and the model's weights."""
        return self.is_own and model.is_from_save_pretrained

    def updated(self, changes: Mapping[str, Any]) -> Config:
        """Return the config with these top-level keys set."""
        return replace(self, values={**self.values, **changes})

    def with_field(self, path: str, value: Any) -> Config:
        """Return the config with a field set, wherever the file stores it."""
        field, _, rest = path.partition(".")
        if not rest:
            return self.updated({self._resolve_key(field): value})
        is_flat = not isinstance(self.values.get(field), dict) and self._list_flat_keys(field)
        if is_flat:
            return self.updated({rest: value})
        part = self.part(field)
        changed = self.updated({field: dict(part.with_field(rest, value).values)})
        is_also_top_level = rest in self.values and self.values[rest] == part.get(rest)
        return changed.updated({rest: value}) if is_also_top_level else changed

    def without(self, *keys: str) -> Config:
        kept = {key: value for key, value in self.values.items() if key not in keys}
        return replace(self, values=kept)

    def _resolve_key(self, field: str) -> str:
        """Return the key that this file uses for a field. transformers 4 named some differently."""
        if field in self.values or self.family is None:
            return field
        for alias, canonical in self.family.aliases.items():
            if canonical == field and alias in self.values:
                return alias
        return field

    def _list_flat_keys(self, part: str) -> list[str]:
        """Return the top-level keys that belong to a sub-config, in an old, flat config."""
        family = self.family
        if family is None:
            return []
        old_keys = family.old_keys
        keys = [key for key in old_keys if f"{part}.{key}" in old_keys[key] and key in self.values]
        if "num_hidden_layers" not in keys:
            return keys
        # The whole model was at the top, as in Qwen2.5-VL, and so are settings such as RoPE's.
        outer_keys = {"model_type", "architectures", "auto_map", *family.parts}
        return [key for key in self.values if key not in outer_keys]

    def _evaluate_node(self, node: ast.expr) -> int | None:
        if isinstance(node, ast.BinOp):
            left, right = self._evaluate_node(node.left), self._evaluate_node(node.right)
            if left is None or not right:
                return None
            return int(_OPERATIONS[type(node.op)](left, right))
        value = node.value if isinstance(node, ast.Constant) else self.get(ast.unparse(node))
        return value if type(value) is int and 0 <= value < _MAX_SIZE else None


def read_config(assets: Mapping[str, Source]) -> Config | None:
    """Return the config among a model's files, or None unless it has transformers' model_type."""
    if hf_files.CONFIG not in assets:
        return None
    config = Config(read_json(assets[hf_files.CONFIG]))
    return config if config.model_type else None


def read_base_config(base: Base | None) -> Config | None:
    return read_config(base.assets) if base else None


def find_config(model: Model, base: Base | None) -> Config | None:
    """Return the model's own config, or else its base's."""
    if own := read_config(model.assets):
        return own
    base_config = read_base_config(base)
    return replace(base_config, is_own=False) if base_config else None
