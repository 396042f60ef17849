"""The vocabulary of a tokenizer that was saved without a tokenizer.json."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import TokenType

from ckptconv import extras, limits
from ckptconv.errors import make_damaged_error
from ckptconv.formats.gguf.fields import TextList
from ckptconv.formats.text import read_text
from ckptconv.gguf.tokenizer.fast import read_ids
from ckptconv.gguf.tokenizer.token_ids import TokenIds
from ckptconv.gguf.tokenizer.vocabulary import (
    BYTE_LEVEL,
    SENTENCEPIECE,
    SPACE,
    TokenizerType,
    Vocabulary,
    make_tokenizer_error,
)
from ckptconv.storage.sources import Source

# Such files don't say how text is split into words. That is in the code of the tokenizer's class.
TYPE_BY_CLASS = {
    "GPT2Tokenizer": TokenizerType(BYTE_LEVEL, "gpt-2"),
    "GPTNeoXTokenizer": TokenizerType(BYTE_LEVEL, "gpt-2", uses_nfc=True),
    "Qwen2Tokenizer": TokenizerType(BYTE_LEVEL, "qwen2", uses_nfc=True),
}
_CLASS_BY_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}


def read_sentencepiece(file: Source, settings: Mapping[str, Any]) -> Vocabulary:
    """Read a tokenizer.model. `settings` are those in tokenizer_config.json."""
    model = _parse_file(file)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    requirements = {
        "a SentencePiece model that is not BPE": trainer.model_type == trainer.BPE,
        "a SentencePiece model without byte_fallback": trainer.byte_fallback,
        "its normalization of Unicode": not normalizer.precompiled_charsmap,
        "its remove_extra_whitespaces": not normalizer.remove_extra_whitespaces,
        "its treat_whitespace_as_suffix": not trainer.treat_whitespace_as_suffix,
    }
    for what, holds in requirements.items():
        if not holds:
            raise make_tokenizer_error(file.label, what)

    adds_space = normalizer.add_dummy_prefix and settings.get("add_prefix_space") is not False
    tokenizer_type = TokenizerType(SENTENCEPIECE, adds_prefix_space=adds_space)
    ids = TokenIds(_iter_pieces(model, file.label))
    vocabulary = Vocabulary(file.label, tokenizer_type, ids, scores=array("f"))
    for number, piece in enumerate(model.pieces):
        vocabulary.scores.append(piece.score)
        if piece.type != TokenType.NORMAL:  # GGUF has SentencePiece's numbers
            vocabulary.types[number] = TokenType(piece.type)
    return vocabulary


def _iter_pieces(model: Any, label: str) -> Iterator[tuple[str, int]]:
    """Yield each token as llama.cpp should have it, with its id."""
    for number, piece in enumerate(model.pieces):
        text = piece.piece
        if not isinstance(text, str):
            raise make_damaged_error(label, "a token in it is not UTF-8")
        yield text.replace(SPACE, " ") if piece.type == TokenType.USER_DEFINED else text, number


def _parse_file(file: Source) -> Any:
    purpose = "a tokenizer.model"
    schema = extras.require("sentencepiece.sentencepiece_model_pb2", "gguf", purpose)
    messages = extras.require("google.protobuf.message", "gguf", purpose)
    limits.check(file.label, "bytes of text", file.size, limits.TEXT_BYTES)
    try:
        return schema.ModelProto.FromString(file.read())
    except messages.DecodeError as error:
        cause = "it is no SentencePiece model, or is cut off"
        raise make_damaged_error(file.label, cause) from error


def read_vocabulary_and_merges(
    ids_file: Source, merges_file: Source, settings: Mapping[str, Any], model_type: str
) -> Vocabulary:
    """Read a vocab.json and a merges.txt."""
    label = ids_file.label
    class_name = str(settings.get("tokenizer_class") or _CLASS_BY_MODEL_TYPE.get(model_type))
    tokenizer_type = TYPE_BY_CLASS.get(class_name.removesuffix("Fast"))
    if tokenizer_type is None:
        raise make_tokenizer_error(label, f"the class {class_name[:40]} without its tokenizer.json")
    ids, merges = read_ids(ids_file), TextList(_iter_merges(merges_file))
    return Vocabulary(label, tokenizer_type, ids, merges)


def _iter_merges(file: Source) -> Iterator[str]:
    for line in re.finditer("(?m)^(?!#version).+", read_text(file).replace("\r\n", "\n")):
        if line[0].count(" ") != 1:
            raise make_damaged_error(file.label, "a line in it is not a pair of tokens")
        yield line[0]
