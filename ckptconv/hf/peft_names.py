"""PEFT's tensor names, as they are in memory and in an adapter's file."""

from __future__ import annotations

import re
from collections.abc import Iterable

PREFIX = "base_model.model."
FACTOR = re.compile(
    r"(?P<module>.*)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])"
    r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?(?:\.weight)?"
)
ORIGINAL = ".original_module."
SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")


def has_lora(names: Iterable[str]) -> bool:
    return any(".lora_" in name and FACTOR.fullmatch(name) for name in names)


def is_peft(names: Iterable[str]) -> bool:
    return any(name.startswith(PREFIX) for name in names) or has_lora(names)


def plain_name(name: str) -> str:
    """The name that a tensor has in the model without PEFT."""
    name = name.removeprefix(PREFIX).replace(".base_layer.", ".").replace(ORIGINAL, ".")
    return SAVED_COPY.sub("", name)
