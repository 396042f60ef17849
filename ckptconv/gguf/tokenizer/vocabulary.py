"""A tokenizer in llama.cpp's terms, whichever files it came from."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from gguf import Keys, TokenType

from ckptconv.errors import UnsupportedError, format_names, make_damaged_error
from ckptconv.formats.gguf.fields import FieldValue, TextList
from ckptconv.gguf.errors import make_gguf_error
from ckptconv.gguf.tokenizer.token_ids import TokenIds

SPACE = "\u2581"  # as SentencePiece writes it
BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"  # llama.cpp's names for its two kinds of BPE
GEMMA4 = "gemma4"  # SentencePiece's tokens, which are joined by a list of merges
NEVER_MERGED = -1e9  # the score of a token that no merge produces
MAX_TOKENS = 4_000_000

_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}
_NFC_KEY = "tokenizer.ggml.normalizer.nfc"  # newer than the gguf package


@dataclass(frozen=True)
class TokenizerType:
    """How text is prepared before it is merged."""

    kind: str  # BYTE_LEVEL, SENTENCEPIECE or GEMMA4
    pre_tokenizer: str = "default"  # llama.cpp's name for how text is split into words
    adds_prefix_space: bool = False
    uses_nfc: bool = False
    prefixes_added_tokens: bool = False  # its normalizer puts that space before added tokens too

    @property
    def remarks(self) -> list[str]:
        """Notes on where llama.cpp differs, for every model with such a tokenizer."""
        if self.pre_tokenizer in ("tekken", "gpt-4o"):
            return [
                "older builds of llama.cpp tokenize vowel marks, as in Hindi and Thai, otherwise"
            ]
        if self.uses_nfc:
            return ["the tokenizer composes accents (NFC), which older builds of llama.cpp skip"]
        if self.adds_prefix_space:
            return ["llama.cpp puts a space before any text, as SentencePiece does"]
        return []


@dataclass
class Vocabulary:
    """The tokens, and how text becomes them. `label` names the file that they came from."""

    label: str
    tokenizer_type: TokenizerType
    ids: TokenIds
    merges: TextList = field(default_factory=TextList)  # unless it is SENTENCEPIECE
    scores: MutableSequence[float] = field(default_factory=list)  # for SENTENCEPIECE, by id
    types: dict[int, TokenType] = field(default_factory=dict)  # of the tokens that aren't normal
    added: set[int] = field(default_factory=set)
    # For each added token that has any, its options for how it is matched in a text.
    matching: dict[str, list[str]] = field(default_factory=dict)
    added_bos: int | None = None  # the id that is put before every text
    added_eos: int | None = None  # and the one after it
    notes: list[str] = field(default_factory=list)  # where GGUF cannot match transformers

    def add(self, entries: Iterable[Any]) -> None:
        """Add tokens, given as transformers records them. Each replaces any token with its id."""
        entries = list(entries)
        if not all(map(_is_valid_entry, entries)):
            raise make_damaged_error(self.label, "an added token in it lacks its text or its id")
        texts = {entry["id"]: self._take(entry) for entry in entries}
        self.ids = self.ids.without(texts)
        self.ids.update((text, number) for number, text in texts.items())
        matching_options = ["lstrip", "rstrip", "single_word"]
        if self.tokenizer_type.prefixes_added_tokens:
            matching_options.append("normalized")
        for entry in entries:
            if given := list(filter(entry.get, matching_options)):
                self.matching[entry["content"]] = given

    def _make_matching_fields(self) -> dict[str, FieldValue]:
        """Return the name by which llama.cpp strips spaces as Phi-3 does, or else add a note."""
        whole = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        special = set(self.ids.select([n for n, kind in self.types.items() if kind in whole]))
        as_phi3 = {text: ["rstrip"] for text in special - _UNSTRIPPED_IN_PHI3}
        if special >= {"</s>", *_UNSTRIPPED_IN_PHI3} and self.matching == as_phi3:
            return {Keys.General.NAME: "phi3"}
        if self.matching:
            self.notes.append(
                f"llama.cpp won't strip the spaces beside {format_names(self.matching, 3)}, or "
                "match them only as whole words"
            )
        return {}

    def _take(self, entry: Mapping[str, Any]) -> str:
        """Give an added token its type, and return its text as llama.cpp should have it."""
        number, text = entry["id"], str(entry["content"])
        self.added.add(number)
        if entry.get("special"):
            self.types[number] = TokenType.CONTROL
            return text
        has_spaces = self.tokenizer_type.kind == SENTENCEPIECE and SPACE in text
        if has_spaces and self._is_made_by_merging(number):  # as Gemma's runs of spaces are
            return text
        self.types[number] = TokenType.USER_DEFINED  # which llama.cpp matches in the raw text
        return text.replace(SPACE, " ") if has_spaces else text

    def _is_made_by_merging(self, number: int) -> bool:
        is_normal = number < len(self.scores) and number not in self.types
        return is_normal and self.scores[number] > NEVER_MERGED

    def fields(self, rows: int) -> dict[str, FieldValue]:
        """Return the fields for an embedding of `rows` rows. Each row needs a token."""
        tokenizer_type = self.tokenizer_type
        texts, types = TextList(), array("B")
        for number, text in enumerate(self._iter_texts(rows)):
            texts.append(self._make_padding(number) if text is None else text)
            kind = TokenType.UNUSED if text is None else self.types.get(number, TokenType.NORMAL)
            types.append(kind)
        fields: dict[str, FieldValue] = {
            Keys.Tokenizer.MODEL: tokenizer_type.kind,
            Keys.Tokenizer.PRE: tokenizer_type.pre_tokenizer,
            Keys.Tokenizer.LIST: texts,
            Keys.Tokenizer.TOKEN_TYPE: types,
            **self._make_matching_fields(),
        }
        if tokenizer_type.uses_nfc:
            fields[_NFC_KEY] = True
        if tokenizer_type.kind != SENTENCEPIECE:
            return fields | {Keys.Tokenizer.MERGES: self.merges}
        scores = self.scores[:rows]
        scores.extend([NEVER_MERGED] * (rows - len(scores)))
        return fields | {
            Keys.Tokenizer.SCORES: scores,
            Keys.Tokenizer.ADD_PREFIX: tokenizer_type.adds_prefix_space,
        }

    def _iter_texts(self, rows: int) -> Iterator[str | None]:
        """Yield each row's token, or None if it has none."""
        out_of_range = {}
        row = 0
        for number, text in self.ids.iter_by_id():
            if number >= rows:
                out_of_range[text] = number
            elif number < row:
                raise make_damaged_error(self.label, f"two of its tokens have the id {number}")
            else:
                yield from [None] * (number - row)
                yield text
                row = number + 1
        if not self.added.issuperset(out_of_range.values()):
            raise make_gguf_error(
                self.label,
                f"it has {len(self.ids):,} tokens, and the model's embedding only {rows:,} rows",
                "Pass the --base that has this model's tokenizer.",
            )
        if out_of_range:
            self.notes.append(
                f"left out {format_names(out_of_range, 3)}, added tokens that the embedding has no "
                "rows for"
            )
        yield from [None] * (rows - row)

    def _make_padding(self, number: int) -> str:
        """Return a token for a row that has none. llama.cpp needs each to be unique."""
        text = f"[PAD{number}]"
        while text in self.ids:
            text += "_"
        return text


def _is_valid_entry(entry: Any) -> bool:
    has_text = isinstance(entry, dict) and isinstance(entry.get("content"), str)
    return has_text and is_token_id(entry.get("id"))


def is_token_id(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < MAX_TOKENS


def make_tokenizer_error(label: str, what: str) -> UnsupportedError:
    return make_gguf_error(
        label,
        f"llama.cpp cannot reproduce {what}, and would give the model other tokens",
        "Convert the model to a folder, and run it in transformers.",
    )
