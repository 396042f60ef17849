"""Removal of local paths and credentials from the configs that are written or pushed."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import Any

from ckptconv.core.model import Model
from ckptconv.errors import format_names, redact_secrets
from ckptconv.formats.text import read_json_value
from ckptconv.hf import files as hf_files
from ckptconv.storage.sources import MemorySource, Source

_CONFIG = re.compile(r"(\w+_)?config(_\w+)?\.json")
_LOCAL_PATH = re.compile(r"(~?/|\.\./|[A-Za-z]:[\\/]|\\\\|file://)[^\n]*?[\\/][^\n]*")
_HUB_CACHE_PATH = re.compile(r".*[\\/]models--(?P<id>[\w.-]+)[\\/]snapshots[\\/]\w+[\\/]?")
_HOME_PATH = re.compile(r"""(?<![\w.])(/home|/Users|/root|[A-Za-z]:\\Users)[\\/][^\s"',]+""")
_ORIGIN_KEY = re.compile(r"\w*name_or_path")  # a record of where a model was loaded from
_FILE_KEY = re.compile(r"\w*_(file|dir)")  # a path that a loader recomputes
_SECRET_KEY = re.compile(r"(?i)\w*((auth|hub|hf|access|api)_(token|key)|password|secret(_key)?)")
_HUB_TOKEN = re.compile(r"hf_\w{20,}")
# These hold the model's own text, in which a slash means nothing.
_TEXT_KEY = re.compile(r"id2label|label2id|prompts|\w*template|\w*tokens?|added_tokens_decoder")
_CARD_BASE_MODEL = re.compile(r"(?m)^base_model:\s+(- )?(?P<path>(~?/|[A-Za-z]:\\)\S+)\r?\n")
_MAX_CARD_BYTES = 1 << 20


def clean_assets(model: Model) -> Model:
    """Clean the model's configs, and note each shortened path, which a loader may have needed."""
    shortened: list[str] = []
    assets = {name: clean(name, file, shortened) for name, file in model.assets.items()}
    model = replace(model, assets=assets)
    if shortened:
        keys = format_names(shortened, 3)
        return model.with_notes(f"kept only the last part of the local path in {keys}")
    return model


def clean(path: str, file: Source, shortened: list[str] | None = None) -> Source:
    """Return a file without local paths or credentials, or `file` itself if it has none.

    Each key whose path is cut down to its last component is appended to `shortened`.
    """
    name = posixpath.basename(path)
    if name == hf_files.MODEL_CARD and file.size < _MAX_CARD_BYTES:
        return _clean_card(file)
    if not _CONFIG.fullmatch(name):
        return file
    values = read_json_value(file)
    cleaned = _clean_value("", values, [] if shortened is None else shortened)
    return file if repr(cleaned) == repr(values) else hf_files.make_json_file(cleaned)


def _clean_value(key: str, value: Any, shortened: list[str]) -> Any:
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if not _is_dropped(name, item)}
        return {name: _clean_value(name, item, shortened) for name, item in kept.items()}
    if isinstance(value, list):
        return [_clean_value(key, item, shortened) for item in value]
    if not isinstance(value, str):
        return value
    if cached := _HUB_CACHE_PATH.fullmatch(value):
        return cached["id"].replace("--", "/")
    if _ORIGIN_KEY.fullmatch(key):
        return value if _may_be_hub_id(value) else None
    if _LOCAL_PATH.fullmatch(value):
        shortened.append(key)
        return _get_basename(value)
    return clean_text(value)


def clean_text(text: str) -> str:
    """Remove tokens and credentials from text, and cut paths in home folders to their last part."""
    text = _HOME_PATH.sub(lambda path: _get_basename(path[0]), text)
    return redact_secrets(_HUB_TOKEN.sub("***", text))


def _is_dropped(key: str, value: Any) -> bool:
    if not isinstance(value, str) or _HUB_CACHE_PATH.fullmatch(value):
        return False
    if _SECRET_KEY.fullmatch(key) or _HUB_TOKEN.fullmatch(value):
        return True
    if key in ("_name_or_path", "name_or_path"):
        return not hf_files.is_hub_id(value)
    return bool(_FILE_KEY.fullmatch(key) and _LOCAL_PATH.fullmatch(value))


def _may_be_hub_id(name: str) -> bool:
    """Return whether this could be a Hub id. The oldest, such as gpt2, have no owner."""
    return hf_files.is_hub_id(name) or hf_files.is_hub_id(f"owner/{name}")


def _clean_card(card: Source) -> Source:
    """Remove the base's local path, which the Trainer and PEFT write into a model card."""
    text = card.read(0).decode(errors="surrogateescape")
    base = _CARD_BASE_MODEL.search(text)
    if base is None:
        return card
    text = text.replace(base[0], "").replace(base["path"], _get_basename(base["path"]))
    return MemorySource(text.encode(errors="surrogateescape"), name=card.label)


def _get_basename(path: str) -> str:
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]
