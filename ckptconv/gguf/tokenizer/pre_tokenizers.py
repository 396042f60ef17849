"""Matching of a tokenizer.json's normalizer and pre-tokenizer to those that llama.cpp has.

Only the steps count, not the vocabulary, so a tokenizer that was extended is recognised.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptconv.errors import make_damaged_error
from ckptconv.formats.records import get_nested
from ckptconv.gguf.tokenizer.vocabulary import (
    BYTE_LEVEL,
    SENTENCEPIECE,
    SPACE,
    TokenizerType,
    make_tokenizer_error,
)

Step = Mapping[str, Any]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NO_LETTER = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _CONTRACTIONS + "|" + _NO_LETTER + r"\p{L}+"
_WORDS_BY_CASE = f"{_NO_LETTER}{_UPPER}*{_LOWER}+|{_NO_LETTER}{_UPPER}+{_LOWER}*"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_WORDS, _THREE_DIGITS, _PUNCTUATION + r"[\r\n]*", _SPACES])
_QWEN2 = "|".join([_WORDS, _DIGIT, _PUNCTUATION + r"[\r\n]*", _SPACES])
_TEKKEN = "|".join([_WORDS_BY_CASE, _DIGIT, _PUNCTUATION + r"[\r\n/]*", _SPACES])
_QWEN35 = "|".join(
    [
        _CONTRACTIONS,
        _NO_LETTER + r"[\p{L}\p{M}]+",
        _DIGIT,
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
        _SPACES,
    ]
)
_CONTRACTED_WORDS = [f"{word}{_CONTRACTIONS}?" for word in _WORDS_BY_CASE.split("|")]
_O200K = "|".join([*_CONTRACTED_WORDS, _THREE_DIGITS, _PUNCTUATION + r"[\r\n/]*", _SPACES])
_CHINESE_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK = "|".join(
    [
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        "[^\r\n" + r"\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",  # its file has the line breaks themselves
        r" ?[\p{P}\p{S}]+" + "[\r\n]*",
        _SPACES.replace(r"\r\n", "\r\n"),
    ]
)

# Keyed by the patterns that split the text in turn, and by ignore_merges.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
    ((_QWEN35,), False): "qwen35",
    ((_O200K,), False): "gpt-4o",
    ((_O200K,), True): "gpt-4o",  # which always merges, so the merges must reach every token
    ((_THREE_DIGITS, _CHINESE_AND_KANA, _DEEPSEEK), False): "deepseek-v3",
}
_UNSUPPORTED_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")

_COMPOSE = {"type": "NFC"}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# Metaspace adds no space before one, and with this it does, as SentencePiece would.
_DOUBLE_FIRST_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}


def detect_tokenizer_type(tokenizer: Mapping[str, Any], label: str) -> TokenizerType:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise make_tokenizer_error(label, f"a tokenizer of the kind {str(model['type'])[:40]}")
    for option in _UNSUPPORTED_BPE_OPTIONS:
        if model.get(option):
            raise make_tokenizer_error(label, f"its {option}")
    normalizers = flatten_steps(tokenizer.get("normalizer"), "normalizers", label)
    pre_tokenizers = flatten_steps(tokenizer.get("pre_tokenizer"), "pretokenizers", label)
    ignore_merges = bool(model.get("ignore_merges"))
    if pre_tokenizers and pre_tokenizers[-1].get("type") == "ByteLevel":
        return _detect_byte_level(normalizers, pre_tokenizers, ignore_merges, label)
    if ignore_merges or not model.get("byte_fallback"):
        what = "a tokenizer that is neither byte-level nor SentencePiece's"
        raise make_tokenizer_error(label, what)
    return _detect_sentencepiece(normalizers, pre_tokenizers, label)


def flatten_steps(step: Any, key: str, label: str) -> list[Step]:
    """Return a step as a list, flattening each Sequence, which lists its steps under `key`."""
    steps: list[Step] = []
    pending = [] if step is None else [step]
    while pending:
        step = pending.pop()
        if not isinstance(step, dict) or not isinstance(step.get(key, []), list):
            raise make_damaged_error(label, "one of its steps is malformed")
        if step.get("type") == "Sequence":
            pending += reversed(step.get(key, []))
        else:
            steps.append(step)
    return steps


def _detect_byte_level(
    normalizers: list[Step], pre_tokenizers: list[Step], ignore_merges: bool, label: str
) -> TokenizerType:
    if normalizers not in ([], [_COMPOSE]):
        raise make_tokenizer_error(label, f"its normalizer ({_format_step_types(normalizers)})")
    *earlier, byte_level = pre_tokenizers
    if byte_level.get("add_prefix_space"):
        raise make_tokenizer_error(label, "its add_prefix_space")
    patterns = [_get_split_pattern(step) for step in earlier]
    if byte_level.get("use_regex", True):
        patterns.append(_GPT2)
    name = _PRE_TOKENIZERS.get((tuple(patterns), ignore_merges))
    if name is None:
        merging = " with ignore_merges" if ignore_merges else ""
        steps = _format_step_types(pre_tokenizers)
        raise make_tokenizer_error(label, f"its pre-tokenizer ({steps}{merging})")
    return TokenizerType(BYTE_LEVEL, name, uses_nfc=bool(normalizers))


def _get_split_pattern(step: Step) -> str:
    """Return the pattern whose matches a step splits off as words, or "" for any other step."""
    if step.get("type") == "Digits" and step.get("individual_digits"):
        return _DIGIT
    pattern = get_nested(step, "pattern", "Regex")
    if step.get("type") != "Split" or not isinstance(pattern, str):
        return ""
    isolates = step.get("behavior") == "Isolated" and not step.get("invert")
    # Keeping only the matches is the same where they leave nothing out.
    keeps_matches = step.get("behavior") == "Removed" and step.get("invert") and pattern != _DIGIT
    return pattern if isolates or keeps_matches else ""


def _detect_sentencepiece(
    normalizers: list[Step], pre_tokenizers: list[Step], label: str
) -> TokenizerType:
    has_metaspace = len(pre_tokenizers) == 1 and _only_marks_spaces(pre_tokenizers[0])
    if has_metaspace:
        (step,) = pre_tokenizers
        adds = step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
        keeps_first_space = adds and normalizers == [_REPLACE_SPACES, _DOUBLE_FIRST_SPACE]
        if keeps_first_space or normalizers in ([], [_REPLACE_SPACES]):
            return TokenizerType(SENTENCEPIECE, adds_prefix_space=adds)
    if normalizers not in ([_REPLACE_SPACES], [_PREPEND_SPACE, _REPLACE_SPACES]):
        steps = _format_step_types(normalizers + pre_tokenizers)
        raise make_tokenizer_error(label, f"its way of preparing text ({steps})")
    # The normalizer has left no space to split at, or to mark.
    if not has_metaspace and not all(map(_splits_at_spaces, pre_tokenizers)):
        steps = _format_step_types(pre_tokenizers)
        raise make_tokenizer_error(label, f"its pre-tokenizer ({steps})")
    prepends = _PREPEND_SPACE in normalizers
    return TokenizerType(SENTENCEPIECE, adds_prefix_space=prepends, prefixes_added_tokens=prepends)


def _only_marks_spaces(step: Step) -> bool:
    is_metaspace = step.get("type") == "Metaspace" and step.get("replacement") == SPACE
    return is_metaspace and step.get("split") is False


def _splits_at_spaces(step: Step) -> bool:
    is_split = step.get("type") == "Split" and not step.get("invert")
    return is_split and step.get("pattern") == {"String": " "}


def _format_step_types(steps: list[Step]) -> str:
    return ", ".join(str(step.get("type"))[:40] for step in steps[:6]) or "none"
