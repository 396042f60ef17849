"""Markdown in which text from a checkpoint stays text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence

_UNSAFE = re.compile(r"[`|<>]|[^\x20-\x7e\w]")


def code(value: object) -> str:
    """A code span that cannot be closed, leave its table cell, or hold a tag."""
    return "`" + _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", str(value)[:400]) + "`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def front_matter(library: str, tags: Sequence[str], base_model: str | None = None) -> str:
    """JSON strings and lists are valid YAML, and need no YAML library."""
    values = {"library_name": library, "tags": list(tags), "base_model": base_model}
    lines = (f"{key}: {json.dumps(value)}\n" for key, value in values.items() if value)
    return f"---\n{''.join(lines)}---\n"
