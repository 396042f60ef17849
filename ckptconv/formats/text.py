"""JSON and other text, however an editor saved it."""

import json
from typing import Any

from ckptconv import limits
from ckptconv.errors import DamagedError, damaged
from ckptconv.formats.sniff import refuse_stand_in
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors="replace")


def read_text(source: Source) -> str:
    limits.check(source.label, "bytes of text", source.size, limits.TEXT_BYTES)
    data = source.read()
    refuse_stand_in(source.label, data[:512])
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise DamagedError(f"{source.label} is not UTF-8 text. Save it as UTF-8.") from error


def read_log(file: File) -> str:
    """A file that a running trainer may append to or rewrite. It can end anywhere."""
    most = 4 * limits.TEXT_BYTES
    limits.check(file.label, "bytes of text", file.store.listed_size(file.path), most)
    data = file.store.snapshot(file.path, most)
    if data:
        refuse_stand_in(file.label, data[:512])
    return decode(data)


def parse_json(text: str, label: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise DamagedError(
            f"{label} is cut off or is not valid JSON ({cause}). Correct it, or copy it again."
        ) from error
    except ValueError as error:
        raise damaged(label, "a number in it is too long") from error
    except RecursionError:
        raise limits.past_limit(label, "levels of nesting", limits.NESTING) from None


def read_json(source: Source) -> dict[str, Any]:
    value = parse_json(read_text(source), source.label)
    if not isinstance(value, dict):
        raise damaged(source.label, "it should hold a JSON object")
    return value


def dump_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"
