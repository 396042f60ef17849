"""The tokenizer's fields. tests/gguf/test_in_llama_cpp.py runs them."""

import json
from pathlib import Path

import gguf
import pytest
import sentencepiece

import ckptconv
from tests.support import language_models as lm
from tests.support.editors import edit_json
from tests.support.gguf_files import fields_of

TOKENIZER = Path("model/tokenizer.json")


def converted(noting=""):
    report = ckptconv.convert("model", "out.gguf", force=True, strict=True)
    assert noting in "\n".join(report.notes)
    fields = fields_of("out.gguf")
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): fields[key] for key in fields}


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2"])
def test_a_byte_level_tokenizer_is_known_by_its_steps(kind):
    _, live = lm.saved("llama", kind=kind, vocab_size=lm.WORDS + 3)
    fields = converted()
    assert fields["pre"] == kind
    assert fields["tokens"][: len(live)] == live.convert_ids_to_tokens(range(len(live)))
    assert fields["token_type"][-5:] == [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.UNUSED] * 3
    assert fields["add_bos_token"] == (live.encode("") == [live.bos_token_id])
    assert fields["merges"] == list(
        map(" ".join, json.loads(TOKENIZER.read_text())["model"]["merges"])
    )


def test_pieces_rank_as_in_their_sentencepiece_model_whichever_file_is_read():
    lm.saved("mistral")
    live = sentencepiece.SentencePieceProcessor(model_proto=lm.sentencepiece_model())
    pieces = live.id_to_piece(list(range(lm.WORDS)))
    merged = [n for n, piece in enumerate(pieces) if len(piece) > 1 and not piece.startswith("<")]
    from_json = converted()
    TOKENIZER.unlink()
    Path("model/tokenizer.model").write_bytes(lm.sentencepiece_model())
    for fields in (from_json, converted()):
        assert fields["tokens"] == pieces
        assert sorted(merged, key=fields["scores"].__getitem__) == sorted(
            merged, key=live.get_score
        )
        assert fields["add_space_prefix"] and fields["add_bos_token"]
        assert fields["token_type"][:4] == [2, 3, 3, 6]  # unknown, control twice, and a byte


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_be_saved_with_a_mark_sorted_keys_and_old_merges(encoding):
    lm.saved("qwen2")
    wanted = converted()
    saved = json.loads(TOKENIZER.read_text())
    saved["model"]["merges"] = list(map(" ".join, saved["model"]["merges"]))
    TOKENIZER.write_text(json.dumps(saved, sort_keys=True, ensure_ascii=False), encoding=encoding)
    assert converted() == wanted


def test_a_damaged_tokenizer_json_is_named_with_the_cause(cli):
    lm.saved("qwen2")
    whole = TOKENIZER.read_bytes()
    for data, cause in [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (whole[:-20], "cut off"),
        (whole + whole, "not valid JSON"),
        (whole.replace("Ġ".encode(), b"\xc4 "), "not valid JSON"),
    ]:
        TOKENIZER.write_bytes(data)
        error = cli("convert", "model", "out.gguf", exits=4).err
        assert "model/tokenizer.json" in error and cause in error


def test_a_vocabulary_and_merges_give_what_their_tokenizer_json_does(cli):
    _, live = lm.saved("qwen2")
    edit_json("model/tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    wanted = converted()
    TOKENIZER.unlink()
    ids, merges = map(Path, live.backend_tokenizer.model.save("model"))
    ids.write_text(json.dumps(live.get_vocab()), encoding="utf-8-sig")
    merges.write_bytes(merges.read_bytes().replace(b"\n", b"\r\n"))
    fields = converted()
    assert (fields["tokens"], fields["merges"]) == (wanted["tokens"], wanted["merges"])

    merges.write_text("#version: 0.2\na b c\n")
    assert "merges.txt" in cli("convert", "model", "bad.gguf", exits=4).err
    for text in ("[]", "{}", '{"a": "1"}'):
        ids.write_text(text)
        assert "vocab.json" in cli("convert", "model", "bad.gguf", exits=4).err


def test_end_tokens_and_templates_go_in():
    _, live = lm.saved("llama")
    live.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    live.save_pretrained("model")
    edit_json("model/generation_config.json", eos_token_id=[7, live.eos_token_id, 8])
    fields = converted()
    assert [fields[f"{end}_token_id"] for end in ("eos", "eot", "eom")] == [live.eos_token_id, 7, 8]
    assert fields["chat_template"] == "{{ messages }}"
    assert fields["chat_template.tool_use"] == "{{ tools }}"

    edit_json("model/generation_config.json", eos_token_id=[7, 8, 9])
    assert converted("may not stop at the ids 9")["eos_token_ids"] == [live.eos_token_id, 7, 8, 9]


def test_tokens_without_a_row(cli):
    _, live = lm.saved("llama")
    live.add_tokens(["<late>"])
    live.save_pretrained("model")
    assert "<late>" not in converted("has no rows for")["tokens"]
    lm.saved("llama", vocab_size=300, bos_token_id=1, eos_token_id=2)
    assert "only 300 rows" in cli("convert", "model", "other.gguf", exits=3).err


def test_settings_that_change_what_the_tokenizers_file_says(cli):
    lm.saved("llama", kind="smollm")
    edit_json("model/tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "transformers 5 has GPT2Tokenizer's own steps" in cli("convert", "model", "a.gguf").out
    edit_json("model/generation_config.json", eos_token_id=999)
    assert "end ids 999" in cli("convert", "model", "b.gguf").out
    edit_json("model/tokenizer_config.json", add_prefix_space=True)
    assert "add_prefix_space" in cli("convert", "model", "c.gguf", exits=3).err


def test_a_word_that_was_added_to_a_legacy_llama_tokenizer_is_noted():
    _, live = lm.saved("mistral", vocab_size=lm.WORDS + 1)
    live.add_tokens(["foobar"])
    live.save_pretrained("model")
    converted()
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    edit_json(TOKENIZER, pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps})
    assert converted("space before any text")["add_space_prefix"]


def with_model(**changes):
    return lambda saved: {"model": saved["model"] | changes}


NOT_REPRODUCIBLE = {
    "gpt-2": [
        (lambda _: {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        (
            lambda _: {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
            "add_prefix",
        ),
        (lambda _: {"pre_tokenizer": {"type": "ByteLevel", "use_regex": False}}, "pre-tokenizer"),
        (lambda _: {"pre_tokenizer": {"type": "Whitespace"}}, "neither"),
        (lambda _: {"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        (with_model(type="WordPiece"), "WordPiece"),
        (with_model(ignore_merges=True), "ignore_merges"),
        (with_model(end_of_word_suffix="</w>"), "end_of_word_suffix"),
    ],
    "llama": [
        (lambda saved: {"pre_tokenizer": saved["pre_tokenizer"] | {"split": True}}, "Metaspace"),
        (lambda saved: with_model(merges=saved["model"]["merges"][1:])(saved), "merges"),
    ],
}


@pytest.mark.parametrize("kind", NOT_REPRODUCIBLE)
def test_what_llama_cpp_cannot_reproduce_is_refused(cli, kind):
    lm.saved("llama", kind=kind)
    saved = json.loads(TOKENIZER.read_text())
    for change, words in NOT_REPRODUCIBLE[kind]:
        TOKENIZER.write_text(json.dumps(saved | change(saved)))
        error = cli("convert", "model", "out.gguf", exits=3).err
        assert "model/tokenizer.json" in error and words in error


def test_other_sentencepiece_models_and_no_tokenizer_at_all(cli):
    lm.saved("mistral")
    TOKENIZER.unlink()
    assert "--base" in cli("convert", "model", "out.gguf", exits=2).err
    pieces = Path("model/tokenizer.model")
    pieces.write_bytes(lm.sentencepiece_model(remove_extra_whitespaces=True))
    assert "remove_extra_whitespaces" in cli("convert", "model", "out.gguf", exits=3).err
    pieces.write_bytes(lm.sentencepiece_model()[:1001])
    assert "tokenizer.model" in cli("convert", "model", "out.gguf", exits=4).err
