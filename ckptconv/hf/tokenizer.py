"""A tokenizer's files, and the ids of its special tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptconv.core.model import Base, Model
from ckptconv.errors import DamagedError
from ckptconv.formats.sniff import HEAD_BYTES, require_real_content
from ckptconv.formats.text import parse_json, read_json, read_text
from ckptconv.hf import files as hf_files
from ckptconv.hf.files import TOKENIZER_CONFIG, read_optional_json
from ckptconv.hf.version4 import downgrade_tokenizer_config
from ckptconv.storage.sources import MemorySource, Source

_FAST_TOKENIZER = "tokenizer.json"
_OVERLAP_BYTES = 512  # so that an entry which spans two chunks is still found
_MAX_PARSED_BYTES = 4 << 20  # parsing more would take more memory than the conversion does
_EMPTY_OK_SUFFIXES = (".txt", ".jinja")
_ADDED_TOKENS_KEY = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
_ID = re.compile("[0-9]{1,18}")


def has_tokenizer(assets: Iterable[str]) -> bool:
    """Return whether the files include a tokenizer or an image or audio processor.

    A chat template alone doesn't count.
    """
    names = filter(hf_files.is_tokenizer_file, assets)
    return any("chat_template" not in name for name in names)


def collect_tokenizer_files(
    model: Model, base: Base | None, unchecked: Container[str] = ()
) -> dict[str, Source]:
    """Return the model's own tokenizer files, or else the base's. The two are never mixed.

    Raise if one is damaged, unless it is in `unchecked` because the caller parses it.
    """
    assets = _choose_tokenizer_assets(model, base)
    files = {
        name: assets[name] if name in unchecked else _validate_file(name, assets[name])
        for name in filter(hf_files.is_tokenizer_file, assets)
    }
    if TOKENIZER_CONFIG in files:
        settings = downgrade_tokenizer_config(read_json(files[TOKENIZER_CONFIG]))
        files[TOKENIZER_CONFIG] = hf_files.make_json_file(settings)
    return files


def _choose_tokenizer_assets(model: Model, base: Base | None) -> Mapping[str, Source]:
    if has_tokenizer(model.assets):
        return model.assets
    return base.assets if base and has_tokenizer(base.assets) else {}


def _validate_file(name: str, file: Source) -> Source:
    """Return the file as it should be copied. Raise if it is damaged, or a Git LFS pointer."""
    head = file.read(0, HEAD_BYTES)
    if not name.endswith(".json"):
        if head or not name.endswith(_EMPTY_OK_SUFFIXES):
            require_real_content(file.label, head)
        return file
    if file.size > _MAX_PARSED_BYTES:
        tail = file.read(file.size - HEAD_BYTES)
        if head.startswith(b"{") and tail.rstrip().endswith(b"}"):
            return file
    text = read_text(file)
    parse_json(text, file.label)
    # This drops a byte-order mark, which transformers rejects.
    return MemorySource(text.encode(), name=file.label)


def read_special_token(files: Mapping[str, Source], role: str) -> str | None:
    """Return the text of a token such as "pad_token" or "eos_token"."""
    return get_token_text(read_optional_json(files, TOKENIZER_CONFIG).get(role))


def get_token_text(token: object) -> str | None:
    """Return a special token's text. Configs store it as a string or as {"content": text}."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def find_token_id(token: str | None, files: Mapping[str, Source]) -> int | None:
    """Return the id of a special token, or None if the files don't list it."""
    if token is None:
        return None
    added = _read_added_ids(files)
    if token in added:
        return added[token]
    encodings = {json.dumps(token, ensure_ascii=escaped).encode() for escaped in (True, False)}
    key = b"|".join(map(re.escape, encodings))
    return next(_find_ids_in_vocabulary(files, rb"[{,]\s*(?:" + key + rb")"), None)


def read_vocab_size(model: Model, base: Base | None) -> int | None:
    """Return the number of embedding rows that the tokenizer needs, or None if unknown."""
    files = _choose_tokenizer_assets(model, base)
    try:
        highest = max(_find_ids_in_vocabulary(files, rb'(?:[^\\]|\\\\)"'), default=None)
        return None if highest is None else max([highest, *_read_added_ids(files).values()]) + 1
    except DamagedError:
        return None  # any output that needs the tokenizer reports the damage


def _find_ids_in_vocabulary(files: Mapping[str, Source], key: bytes) -> Iterator[int]:
    """Yield the ids of the vocabulary entries whose key ends with the pattern `key`.

    Parsing a large vocabulary would take 100 MB, so its text is searched instead.
    """
    file = files.get(_FAST_TOKENIZER) or files.get("vocab.json")
    entry = re.compile(key + rb"\s*:\s*([0-9]{1,9})\s*(?=[,}])")
    is_in_vocabulary = file is not None and _FAST_TOKENIZER not in files
    overlap = b""
    for chunk in file.chunks() if file else ():
        text = overlap + chunk
        overlap = text[-_OVERLAP_BYTES:]
        if not is_in_vocabulary:  # earlier sections have numbers too, such as a truncation length
            _, found, text = text.partition(b'"vocab":')
            is_in_vocabulary = bool(found)
        yield from map(int, entry.findall(text))


def _read_added_ids(files: Mapping[str, Source]) -> dict[str, int]:
    ids = {}
    for entry in _read_added_tokens(files):
        token, number = get_token_text(entry), str(entry.get("id"))
        if token is not None and _ID.fullmatch(number):
            ids[token] = int(number)
    return ids


def _read_added_tokens(files: Mapping[str, Source]) -> list[dict[str, Any]]:
    """Return the added tokens.

    transformers 4 lists them in tokenizer_config.json, and version 5 only in tokenizer.json.
    """
    by_id = read_optional_json(files, TOKENIZER_CONFIG).get("added_tokens_decoder")
    if by_id and isinstance(by_id, dict):
        return [{**entry, "id": key} for key, entry in by_id.items() if isinstance(entry, dict)]
    if _FAST_TOKENIZER not in files:
        return []
    entries = _parse_added_tokens(files[_FAST_TOKENIZER])
    return [entry for entry in entries if isinstance(entry, dict)]


def _parse_added_tokens(file: Source) -> list[Any]:
    """Parse only the added_tokens list. The vocabulary after it would take 100 MB to parse."""
    head = file.read(0, _MAX_PARSED_BYTES).decode(errors="replace")
    if key := _ADDED_TOKENS_KEY.search(head):
        with suppress(ValueError, RecursionError):
            return list(json.JSONDecoder().raw_decode(head, key.end())[0])
    return []
