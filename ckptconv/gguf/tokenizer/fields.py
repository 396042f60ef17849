"""The fields of a model's tokenizer: its vocabulary, its special tokens and its chat templates."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf import Keys, TokenType

from ckptconv.core.model import Base, Model
from ckptconv.errors import UsageError, format_names
from ckptconv.formats.gguf.fields import FieldValue, TextList
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.formats.text import read_text
from ckptconv.gguf.names import EMBEDDING
from ckptconv.gguf.options import ModelOptions
from ckptconv.gguf.settings.usage import select_assets
from ckptconv.gguf.tokenizer import fast, slow
from ckptconv.gguf.tokenizer.vocabulary import (
    BYTE_LEVEL,
    GEMMA4,
    SENTENCEPIECE,
    Vocabulary,
    is_token_id,
    make_tokenizer_error,
)
from ckptconv.hf import tokenizer as hf_tokenizer
from ckptconv.hf.config import Config
from ckptconv.hf.files import GENERATION_CONFIG, TOKENIZER_CONFIG, read_optional_json
from ckptconv.storage.sources import Source

_ROLES = ("bos", "eos", "unk", "pad")
_EOS_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_ALL_EOS_KEY = "tokenizer.ggml.eos_token_ids"  # which only Ollama reads
_DEFAULT_TEMPLATE = "default"
_STREAMED_FILES = ("tokenizer.json", "vocab.json")
# The special tokens of the classes that may be saved with no settings at all.
_DEFAULT_TOKENS = {"gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")}


def add_tokenizer_fields(model: Model, options: ModelOptions, base: Base | None) -> Model:
    """Add the tokenizer's fields to the network's, with notes on where llama.cpp will differ."""
    assert model.gguf_fields is not None
    config = options.whole_config
    rows = model.tensors[EMBEDDING].shape[0]
    files = hf_tokenizer.collect_tokenizer_files(model, base, unchecked=_STREAMED_FILES)
    settings = {
        **_DEFAULT_TOKENS.get(config.model_type, {}),
        **read_optional_json(files, "special_tokens_map.json"),
        **read_optional_json(files, TOKENIZER_CONFIG),
    }
    vocabulary = _read_vocabulary(files, settings, options)
    if vocabulary.tokenizer_type.kind == BYTE_LEVEL and settings.get("add_prefix_space"):
        what = "the add_prefix_space in tokenizer_config.json"
        raise make_tokenizer_error(vocabulary.label, what)
    special = _find_special_ids(vocabulary, settings, config)
    special = {role: number for role, number in special.items() if number < rows}
    if "unk" in special and vocabulary.tokenizer_type.kind == SENTENCEPIECE:
        vocabulary.types[special["unk"]] = TokenType.UNKNOWN
    stated_eos_ids = [special.get("eos"), *_find_generation_eos_ids(model, config, base)]
    eos_ids = _filter_eos_ids(vocabulary, stated_eos_ids, rows)

    gguf_fields = {**model.gguf_fields, **vocabulary.fields(rows)}
    gguf_fields |= _make_special_fields(vocabulary, special, eos_ids, rows)
    gguf_fields |= _make_template_fields(_read_chat_templates(files, settings))
    model = model.with_notes(*vocabulary.notes, *vocabulary.tokenizer_type.remarks)
    model = model.with_notes(*_make_version_5_notes(vocabulary, settings))
    return replace(model, gguf_fields=gguf_fields)


def _filter_eos_ids(vocabulary: Vocabulary, stated: list[int | None], rows: int) -> list[int]:
    eos_ids = [number for number in dict.fromkeys(stated) if number is not None]
    if out_of_range := [number for number in eos_ids if number >= rows]:
        shown = format_names(out_of_range)
        vocabulary.notes.append(f"left out the end ids {shown}, which have no rows")
    return [number for number in eos_ids if number < rows]


def _make_version_5_notes(vocabulary: Vocabulary, settings: Mapping[str, Any]) -> list[str]:
    """Return a note if transformers 5 would use the class's own steps instead of the files'."""
    class_name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    tokenizer_type = vocabulary.tokenizer_type
    if class_name == "LlamaTokenizer":
        wants_prefix_space = settings.get("add_prefix_space") is not False
        has_same_prefix = tokenizer_type.adds_prefix_space == wants_prefix_space
        agrees = tokenizer_type.kind == SENTENCEPIECE and has_same_prefix
    else:
        type_of_class = slow.TYPE_BY_CLASS.get(class_name, tokenizer_type)
        agrees = type_of_class.pre_tokenizer == tokenizer_type.pre_tokenizer
    if agrees:
        return []
    note = f"the tokenizer's files are followed, where transformers 5 has {class_name}'s own steps"
    return [note]


def _read_vocabulary(
    files: Mapping[str, Source], settings: Mapping[str, Any], options: ModelOptions
) -> Vocabulary:
    """Read the vocabulary, preferring tokenizer.json as transformers does."""
    config, label = options.whole_config, options.label
    if "tokenizer.json" in files:
        vocabulary = fast.read(files["tokenizer.json"], options.family.has_gemma4_tokenizer)
        entries = _read_added_tokens(files, settings)
        vocabulary.add(entry for entry in entries if entry["id"] not in vocabulary.added)
        stated, adds_bos = settings.get("add_bos_token"), vocabulary.added_bos is not None
        if stated is not None and stated != adds_bos:
            note = "followed tokenizer.json against add_bos_token, as transformers 5 does"
            vocabulary.notes.append(note)
        if vocabulary.tokenizer_type.kind == GEMMA4 and not adds_bos:
            vocabulary.notes.append("llama.cpp starts any text of Gemma 4's with BOS")
        return vocabulary

    if "tokenizer.model" in files:
        vocabulary = slow.read_sentencepiece(files["tokenizer.model"], settings)
    elif files.keys() >= {"vocab.json", "merges.txt"}:
        tokens, merges = files["vocab.json"], files["merges.txt"]
        vocabulary = slow.read_vocabulary_and_merges(tokens, merges, settings, config.model_type)
    else:
        raise UsageError(
            f"{label} has no tokenizer.json or tokenizer.model, and GGUF holds the tokenizer too. "
            "Pass --base with the folder or Hub id of the model that training started from."
        )
    vocabulary.add(_read_added_tokens(files, settings))
    _add_special_tokens(vocabulary, settings, config)
    return vocabulary


def _read_added_tokens(
    files: Mapping[str, Source], settings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the added tokens that transformers 4 lists outside tokenizer.json."""
    by_id = get_fields(settings.get("added_tokens_decoder"))
    if by_id:
        return [get_fields(entry) | {"id": _as_int(key)} for key, entry in by_id.items()]
    by_text = read_optional_json(files, "added_tokens.json")
    return [{"id": _as_int(number), "content": text} for text, number in by_text.items()]


def _as_int(value: Any) -> int | None:
    text = str(value)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else None


def _add_special_tokens(
    vocabulary: Vocabulary, settings: Mapping[str, Any], config: Config
) -> None:
    """Mark the special tokens, and set BOS and EOS, from the settings of a slow tokenizer."""
    special = _find_special_ids(vocabulary, settings, config)
    tokens = vocabulary.ids.select(special.values()).iter_by_id()
    vocabulary.add({"id": number, "content": text, "special": True} for number, text in tokens)
    if settings.get("add_bos_token", vocabulary.tokenizer_type.kind == SENTENCEPIECE):
        vocabulary.added_bos = special.get("bos")
    if settings.get("add_eos_token"):
        vocabulary.added_eos = special.get("eos")


def _find_special_ids(
    vocabulary: Vocabulary, settings: Mapping[str, Any], config: Config
) -> dict[str, int]:
    """Return the id for each role: the tokenizer's own, or else the config's."""
    ids = {}
    for role in _ROLES:
        text = hf_tokenizer.get_token_text(settings.get(f"{role}_token"))
        number = None if text is None else vocabulary.ids.get(text)
        if number is None:
            number = config.text.values.get(f"{role}_token_id")
        if is_token_id(number):
            ids[role] = number
    return ids


def _find_generation_eos_ids(model: Model, config: Config, base: Base | None) -> list[int]:
    """Return the ids at which transformers' generate() stops."""
    assets = select_assets(GENERATION_CONFIG, model, base)
    sources = (read_optional_json(assets, GENERATION_CONFIG), config.values, config.text.values)
    stated = [settings.get("eos_token_id") for settings in sources]
    eos_ids = next((value for value in stated if value is not None), None)
    return list(filter(is_token_id, eos_ids if isinstance(eos_ids, list) else [eos_ids]))


def _make_special_fields(
    vocabulary: Vocabulary, special: Mapping[str, int], eos_ids: list[int], rows: int
) -> dict[str, FieldValue]:
    """Return the special tokens' fields.

    llama.cpp can add only its BOS token before a text, and only its first EOS token after it.
    """
    first, last = vocabulary.added_bos, vocabulary.added_eos
    if max(first or 0, last or 0) >= rows:
        raise make_tokenizer_error(vocabulary.label, "adding a token that the model has no row for")
    if last is not None:
        eos_ids = list(dict.fromkeys([last, *eos_ids]))
    ids = {
        Keys.Tokenizer.BOS_ID: special.get("bos") if first is None else first,
        Keys.Tokenizer.UNK_ID: special.get("unk"),
        Keys.Tokenizer.PAD_ID: special.get("pad"),
        **dict(zip(_EOS_KEYS, eos_ids, strict=False)),
    }
    if not eos_ids:
        vocabulary.notes.append("there is no end token, so llama.cpp will choose one to stop at")
    if more := eos_ids[len(_EOS_KEYS) :]:
        note = f"llama.cpp takes three end tokens, and may not stop at the ids {format_names(more)}"
        vocabulary.notes.append(note)
    return {
        **{key: number for key, number in ids.items() if number is not None},
        **({_ALL_EOS_KEY: eos_ids} if len(eos_ids) > 1 else {}),
        Keys.Tokenizer.ADD_BOS: first is not None,
        Keys.Tokenizer.ADD_EOS: last is not None,
    }


def _read_chat_templates(
    files: Mapping[str, Source], settings: Mapping[str, Any]
) -> dict[str, str]:
    """Return the templates by name. Template files win over the settings, as in transformers."""
    templates = {}
    for path, file in files.items():
        if path == "chat_template.jinja":
            templates[_DEFAULT_TEMPLATE] = read_text(file)
        elif path.endswith(".jinja") and posixpath.dirname(path):
            templates[posixpath.basename(path).removesuffix(".jinja")] = read_text(file)
    if templates:
        return templates
    stated = settings.get("chat_template")
    stated = stated or read_optional_json(files, "chat_template.json").get("chat_template")
    if isinstance(stated, list):
        stated = {str(get_nested(entry, "name")): get_nested(entry, "template") for entry in stated}
    by_name = stated if isinstance(stated, dict) else {_DEFAULT_TEMPLATE: stated}
    return {name: text for name, text in by_name.items() if isinstance(text, str)}


def _make_template_fields(templates: Mapping[str, str]) -> dict[str, FieldValue]:
    gguf_fields: dict[str, FieldValue] = {}
    if _DEFAULT_TEMPLATE in templates:
        gguf_fields[Keys.Tokenizer.CHAT_TEMPLATE] = templates[_DEFAULT_TEMPLATE]
    others = sorted(templates.keys() - {_DEFAULT_TEMPLATE})
    for name in others:
        gguf_fields[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] = templates[name]
    if others:
        gguf_fields[Keys.Tokenizer.CHAT_TEMPLATES] = TextList(others)
    return gguf_fields
