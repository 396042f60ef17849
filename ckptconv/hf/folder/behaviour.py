"""The files and settings of a Hugging Face folder that decide what its model computes."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from ckptconv.core.model import Model
from ckptconv.formats.text import read_json_value
from ckptconv.hf import files as hf_files
from ckptconv.hf.config import Config
from ckptconv.hf.folder import custom_code, privacy
from ckptconv.hf.folder.assets import DTYPE_KEYS, LIBRARY_NAME
from ckptconv.hf.version4 import (
    add_version_4_keys,
    downgrade_tokenizer_config,
    fold_rope_parameters,
)
from ckptconv.storage.sources import Source

OTHER_FILES = "other files"

# These record who saved a file, or matter only in training, or change only the speed.
_HARMLESS_KEY = re.compile(
    r"\w+_version|__version__|_?name_or_path|_commit_hash|_from_model_config|is_local"
    r"|local_files_only|backend|use_cache|_?attn_implementation\w*|gradient_checkpointing"
    r"|return_dict|output_(attentions|hidden_states)|torchscript|initializer_range|inference_mode"
    # ESM's token_dropout and the dropout of a speech decoder's prenet apply at inference too.
    r"|(?!token_dropout|\w*prenet_)\w*dropout(_prob|_rate)?|\w+_pdrop"
)
_UNORDERED_KEYS = ("target_modules", "modules_to_save")  # PEFT saves sets as lists
_DATA_KEYS = ("id2label", "label2id", "prompts")  # whose own keys are the user's text


def list_deciding_files(model: Model) -> dict[str, Source]:
    """Return a model's configs, tokenizer and code, but no card, licence or weights."""
    model = custom_code.add_custom_code(model, custom_code.list_parent_folders(model.assets))
    return {path: file for path, file in model.assets.items() if _is_deciding(path, file)}


def _is_deciding(path: str, file: Source) -> bool:
    if path == hf_files.CONFIG:
        values = read_json_value(file)
        return not isinstance(values, dict) or values.get("library_name") != LIBRARY_NAME
    is_for_people = path == hf_files.MODEL_CARD or hf_files.LICENCE.fullmatch(path)
    return not is_for_people and not hf_files.is_side_weights(path)


def get_part(path: str) -> str:
    """Return the part of a model that a file belongs to. --base supplies whole parts."""
    if path in hf_files.CONFIGS:
        return "config"
    if path == hf_files.GENERATION_CONFIG:
        return "generation config"
    return "tokenizer" if hf_files.is_tokenizer_file(path) else OTHER_FILES


def read_settings(path: str, file: Source, has_dtype: bool) -> Any:
    """Parse a JSON file, leaving one spelling of each setting, and none that is harmless."""
    values = read_json_value(privacy.clean(path, file))
    name = posixpath.basename(path)
    if not isinstance(values, dict) or "config" not in name:
        return values
    if name == hf_files.CONFIG:
        values = dict(add_version_4_keys(Config(values)).values)
    elif name == hf_files.TOKENIZER_CONFIG:
        values = downgrade_tokenizer_config(values)
    return _drop_harmless(values, has_dtype)


def _drop_harmless(values: dict[str, Any], has_dtype: bool) -> dict[str, Any]:
    values = fold_rope_parameters(values)
    dtypes = {str(values.pop(key)) for key in DTYPE_KEYS if values.get(key)}
    kept: dict[str, Any] = {"dtype": " or ".join(sorted(dtypes))} if dtypes and has_dtype else {}
    for key, value in values.items():
        if key in DTYPE_KEYS or _HARMLESS_KEY.fullmatch(key):
            continue
        if key in _UNORDERED_KEYS and isinstance(value, list):
            kept[key] = sorted(value, key=str)
        elif key == "eos_token_id" and isinstance(value, list) and len(value) == 1:
            kept[key] = value[0]
        elif isinstance(value, dict) and key not in _DATA_KEYS:
            kept[key] = _drop_harmless(value, has_dtype)
        else:
            kept[key] = value
    return kept
