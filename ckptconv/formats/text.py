"""Reading JSON and other text files, however an editor saved them."""

import codecs
import json
from types import SimpleNamespace
from typing import Any, Literal

from ckptconv import limits
from ckptconv.errors import DamagedError, make_damaged_error
from ckptconv.formats.sniff import HEAD_BYTES, require_real_content
from ckptconv.formats.source_file import SourceFile
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder

_LOG_BYTES = 4 * limits.TEXT_BYTES


def decode(data: bytes, errors: Literal["strict", "replace"]) -> str:
    """Turn bytes into text. They may be UTF-8, -16 or -32, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors=errors)


def read_text(source: Source) -> str:
    """Return the whole text of a finished file, and raise if it is not text."""
    limits.check(source.label, "bytes of text", source.size, limits.TEXT_BYTES)
    data = source.read()
    require_real_content(source.label, data)
    try:
        return decode(data, errors="strict")
    except UnicodeDecodeError as error:
        raise DamagedError(f"{source.label} is not UTF-8 text. Save it as UTF-8.") from error


def open_as_utf8(source: Source) -> SimpleNamespace:
    """Return an object whose `read` gives a finished file's text in UTF-8, or a `UnicodeError`."""
    limits.check(source.label, "bytes of text", source.size, limits.TEXT_BYTES)
    head = source.read(0, HEAD_BYTES)
    require_real_content(source.label, head)
    recoder = codecs.EncodedFile(SourceFile(source), "utf-8", json.detect_encoding(head))
    return SimpleNamespace(read=recoder.read)  # its `readinto` would give the bytes as stored


def read_log(file: File) -> str:
    """Return the text of a file that a running trainer may append to or rewrite.

    Such a file can be empty, or end anywhere, even inside a character.
    """
    return decode(read_log_bytes(file), errors="replace")


def read_log_bytes(file: File) -> bytes:
    limits.check(file.label, "bytes of text", file.store.get_listed_size(file.path), _LOG_BYTES)
    data = file.store.read_snapshot(file.path, _LOG_BYTES)
    if data:
        require_real_content(file.label, data)
    return data


def parse_json(text: str, label: str) -> Any:
    """Parse JSON, and blame any fault in it on the file that `label` names."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")  # as in "Unterminated string starting at"
        cause = f"{problem} at line {error.lineno}, column {error.colno}"
        raise DamagedError(
            f"{label} is cut off or is not valid JSON ({cause}). Correct it, or copy it again."
        ) from error
    except ValueError as error:  # Python limits the digits of an integer
        raise make_damaged_error(label, "a number in it is too long") from error
    except RecursionError:
        raise limits.make_limit_error(label, "levels of nesting", limits.NESTING) from None


def read_json_value(source: Source) -> Any:
    """Read a file that holds any JSON value."""
    return parse_json(read_text(source), source.label)


def read_json(source: Source) -> dict[str, Any]:
    """Read a file that must hold one JSON object."""
    value = read_json_value(source)
    if not isinstance(value, dict):
        raise make_damaged_error(source.label, "it should hold a JSON object")
    return value


def read_json_record(folder: Folder, name: str) -> dict[str, Any]:
    """Read a record that no conversion needs. It is {} if absent, and with a warning if damaged."""
    if file := folder.files.get(name):
        with file.warn_if_unreadable():
            return read_json(file)
    return {}


def dump_json(value: Any) -> str:
    """Return the text of a JSON file: indented, and with a newline at the end."""
    return json.dumps(value, indent=2) + "\n"
