"""The version of Ray that wrote a checkpoint.

The weights don't depend on the files that record it, so a missing or damaged one is not an error.
"""

from __future__ import annotations

import re
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_nested
from ckptconv.formats.text import read_json
from ckptconv.storage.tree import File

_MAX_VERSION_LENGTH = 40


def read_record(file: File | None) -> dict[str, Any]:
    """Return an rllib_checkpoint.json or a metadata.json, or {} if it is absent or unreadable."""
    try:
        return read_json(file) if file else {}
    except CkptconvError:
        return {}


def read_json_version(file: File | None) -> str | None:
    """Return the version in an rllib_checkpoint.json or a metadata.json, if it can be read."""
    return _as_version(read_record(file).get("ray_version"))


def read_tune_metadata_version(file: File | None) -> str | None:
    """Return the version in a .tune_metadata pickle, if it can be read."""
    try:
        return _as_version(get_nested(Document(file).root, "ray_version")) if file else None
    except CkptconvError:
        return None


def _as_version(saved: object) -> str | None:
    return saved[:_MAX_VERSION_LENGTH] if isinstance(saved, str) else None


def parse_major_minor(version: str | None) -> tuple[int, ...]:
    """Turn "2.42.1" into (2, 42), and an unknown version into ()."""
    numbers = re.findall("[0-9]{1,6}", version or "")
    return tuple(int(number) for number in numbers[:2])


def format_producer(version: str | None) -> str:
    return f"Ray {version}" if version else "Ray"
