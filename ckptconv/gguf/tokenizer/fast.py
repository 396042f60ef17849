"""The vocabulary in a tokenizer.json."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import ijson
import numpy as np
from gguf import TokenType

from ckptconv import limits
from ckptconv.core.arrays import Array
from ckptconv.errors import DamagedError, make_damaged_error
from ckptconv.formats.gguf.fields import TextList
from ckptconv.formats.records import get_nested
from ckptconv.formats.text import open_as_utf8
from ckptconv.gguf.tokenizer.pre_tokenizers import detect_tokenizer_type, flatten_steps
from ckptconv.gguf.tokenizer.token_ids import NO_TOKEN, TokenIds
from ckptconv.gguf.tokenizer.vocabulary import (
    GEMMA4,
    NEVER_MERGED,
    SENTENCEPIECE,
    TokenizerType,
    Vocabulary,
    is_token_id,
    make_tokenizer_error,
)
from ckptconv.storage.sources import Source

_Events = Iterator[tuple[str, Any]]

_VOCABULARY_PATH = ("model", "vocab")
_GEMMA4_MARKUP = {
    *("<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
}
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def read(file: Source, is_gemma4: bool) -> Vocabulary:
    parser = _Parser(file)
    tokenizer = parser.parse()
    if not isinstance(tokenizer, dict) or not isinstance(tokenizer.get("model"), dict):
        raise make_damaged_error(file.label, "it describes no tokenizer")
    vocabulary = Vocabulary(file.label, detect_tokenizer_type(tokenizer, file.label), parser.ids)
    added = tokenizer.get("added_tokens") or []
    if not parser.ids or not isinstance(added, list):
        raise make_damaged_error(file.label, "it lacks its vocabulary")
    if is_gemma4 and vocabulary.tokenizer_type == TokenizerType(SENTENCEPIECE):
        _mark_bytes(vocabulary)
        vocabulary.tokenizer_type = TokenizerType(kind=GEMMA4, pre_tokenizer=GEMMA4)
        vocabulary.merges = parser.merges
        vocabulary.add(added)
        _adapt_to_gemma4(vocabulary)
    elif vocabulary.tokenizer_type.kind == SENTENCEPIECE:
        _mark_bytes(vocabulary)
        merge_counts = _score_by_rank(vocabulary, parser.merges)
        vocabulary.add(added)
        _require_every_merge(vocabulary, merge_counts)
    else:
        vocabulary.merges = parser.merges
        vocabulary.add(added)
        always_merges = vocabulary.tokenizer_type.pre_tokenizer == "gpt-4o"  # in llama.cpp
        if always_merges and tokenizer["model"].get("ignore_merges"):
            _require_merged_tokens(vocabulary)
    vocabulary.added_bos, vocabulary.added_eos = _find_bos_and_eos(tokenizer, file.label)
    return vocabulary


def read_ids(file: Source) -> TokenIds:
    """Read a vocab.json, which holds what a tokenizer.json has under model.vocab."""
    parser = _Parser(file)
    parser.parse(_VOCABULARY_PATH)
    if not parser.ids:
        raise make_damaged_error(file.label, "it should hold a JSON object of tokens")
    return parser.ids


class _Parser:
    """A parser that streams a tokenizer.json, since Gemma's would take 250 MB as a tree."""

    def __init__(self, file: Source) -> None:
        self._label = file.label
        self._events: _Events = ijson.basic_parse(open_as_utf8(file), use_float=True)
        self.ids = TokenIds()
        self.merges = TextList()  # each is two tokens, and a space between them

    def parse(self, path: tuple[str, ...] = ()) -> Any:
        """Fill in `ids` and `merges`, and return the tree of everything else.

        `path` is where the file's value would be in a tokenizer.json.
        """
        try:
            tree = self._parse_value(path)
            next(self._events, None)  # raises if anything follows the value
        except (ijson.JSONError, UnicodeError) as error:
            raise DamagedError(
                f"{self._label} is cut off or is not valid JSON. Correct it, or copy it again."
            ) from error
        return tree

    def _parse_value(self, path: tuple[str, ...], first: tuple[str, Any] | None = None) -> Any:
        limits.check(self._label, "levels of nesting", len(path), limits.NESTING)
        event, value = first or next(self._events)
        if (path, event) == (_VOCABULARY_PATH, "start_map"):
            self.ids.update(self._iter_vocabulary())
            return None
        if (path, event) == (("model", "merges"), "start_array"):
            return self._parse_merges()
        if event == "start_map":
            keys = (sys.intern(key) for _, key in self._until("end_map"))  # they repeat often
            return {key: self._parse_value((*path, key)) for key in keys}
        if event == "start_array":
            return [self._parse_value((*path, ""), item) for item in self._until("end_array")]
        return value

    def _until(self, end: str) -> _Events:
        return iter(self._events.__next__, (end, None))

    def _iter_vocabulary(self) -> Iterator[tuple[str, int]]:
        for _, text in self._until("end_map"):
            _, number = next(self._events)
            if not is_token_id(number):
                cause = "a token's id in it is not a small whole number"
                raise make_damaged_error(self._label, cause)
            yield text, number

    def _parse_merges(self) -> None:
        for event, text in self._until("end_array"):
            is_list = event == "start_array"
            pair = [part for _, part in self._until("end_array")] if is_list else _split_merge(text)
            if list(map(type, pair)) != [str, str]:
                raise make_damaged_error(self._label, "a merge in it is not a pair of tokens")
            merge = " ".join(pair)
            if merge.count(" ") == 1:  # others never apply, since spaces are replaced beforehand
                self.merges.append(merge)


def _split_merge(merge: Any) -> list[str]:
    return merge.split(" ") if isinstance(merge, str) else []


def _mark_bytes(vocabulary: Vocabulary) -> None:
    ids = vocabulary.ids
    for byte, token in enumerate(_BYTE_TOKENS):
        if token in ids:
            vocabulary.types[ids[token]] = TokenType.BYTE
        elif byte >= 0x80 or chr(byte) not in ids:  # Gemma has a tab in the place of <0x09>
            what = f"a vocabulary that lacks the byte {token}"
            raise make_tokenizer_error(vocabulary.label, what)


def _find_merged_ids(ids: TokenIds, merges: TextList) -> Array:
    """Return the id of the token that each merge makes, or NO_TOKEN."""
    return ids.find_all(merge.replace(" ", "") for merge in merges)


def _score_by_rank(vocabulary: Vocabulary, merges: TextList) -> Array:
    """Score each token by the first merge that makes it. Return how many merges make each."""
    merged = _find_merged_ids(vocabulary.ids, merges)
    if NO_TOKEN in merged:
        raise make_damaged_error(vocabulary.label, "a merge in it makes no token")
    scores = np.full(vocabulary.ids.list_ids().max() + 1, NEVER_MERGED, np.float32)
    np.maximum.at(scores, merged, np.arange(0, -len(merged), -1, dtype=np.float32))
    vocabulary.scores = array("f", scores.tobytes())
    return np.bincount(merged, minlength=len(scores))


def _require_every_merge(vocabulary: Vocabulary, merge_counts: Array) -> None:
    """Raise if a possible merge is missing.

    llama.cpp, like SentencePiece, joins any two neighbours that make a token.
    """
    normal = vocabulary.ids.without(vocabulary.types.keys() | vocabulary.added)
    ids = normal.list_ids()
    lacking = normal.select(ids[normal.count_splits() > merge_counts[ids]])
    if lacking:
        what = f"merges that were not made by SentencePiece (see {next(iter(lacking))[:40]})"
        raise make_tokenizer_error(vocabulary.label, what)


def _require_merged_tokens(vocabulary: Vocabulary) -> None:
    """Raise if a token can be reached only as a whole word, and by no merge."""
    merged = _find_merged_ids(vocabulary.ids, vocabulary.merges)
    for text in vocabulary.ids.without(merged).without(vocabulary.added):
        if len(text) > 1:
            raise make_tokenizer_error(vocabulary.label, f"ignore_merges (see {text[:40]})")


def _adapt_to_gemma4(vocabulary: Vocabulary) -> None:
    """Have llama.cpp print the chat markup, for its parser. Note the tokens that it never makes."""
    for text in filter(vocabulary.ids.__contains__, _GEMMA4_MARKUP):
        vocabulary.types[vocabulary.ids[text]] = TokenType.USER_DEFINED
    mixed = [text for text in vocabulary.ids if "\n" in text and text.strip("\n")]
    if mixed:
        vocabulary.notes.append(
            f"llama.cpp cuts text at newlines, so {len(mixed):,} tokens go unused"
        )


def _find_bos_and_eos(tokenizer: Mapping[str, Any], label: str) -> tuple[int | None, int | None]:
    """Return the ids that the post-processor puts before and after a text."""
    before: list[Any] = []
    after: list[Any] = []
    for step in flatten_steps(tokenizer.get("post_processor"), "processors", label):
        if step.get("type") == "ByteLevel":  # which only trims offsets
            continue
        template = step.get("single")
        if step.get("type") != "TemplateProcessing" or not isinstance(template, list):
            raise make_tokenizer_error(label, f"its post-processor ({str(step.get('type'))[:40]})")
        side = before
        for item in template:
            if get_nested(item, "Sequence"):
                side = after
                continue
            token = str(get_nested(item, "SpecialToken", "id"))
            ids = get_nested(step, "special_tokens", token, "ids")
            side += ids if isinstance(ids, list) else [None]
    if max(len(before), len(after)) > 1 or not all(map(is_token_id, before + after)):
        raise make_tokenizer_error(label, "the tokens that its post-processor adds")
    return next(iter(before), None), next(iter(after), None)
