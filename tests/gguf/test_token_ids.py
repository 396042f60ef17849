"""The compact table of tokens answers as a dict does."""

from hypothesis import example, given
from hypothesis import strategies as st

from ckptconv.gguf.tokenizer.token_ids import NO_TOKEN, TokenIds

# Few letters, so that texts repeat and join. They take 1 to 4 bytes, and NumPy strips zeros.
TEXTS = st.lists(st.sampled_from([*"ab\0 \xff\u2581\U0001f600", "\ud800"]), max_size=4).map("".join)
IDS = st.integers(0, 30)
PAIRS = st.lists(st.tuples(TEXTS, IDS), max_size=40)


@given(PAIRS, PAIRS, st.lists(TEXTS))
@example([("a", 1), ("a\0", 2), ("", 3), ("a", 4)], [("a\0", 5)], ["a\0\0", "a", ""])
def test_a_text_has_the_id_that_it_was_given_last(first, later, asked):
    table = TokenIds(first)
    table.update(later)
    expected = dict(first + later)

    assert dict(table) == expected
    assert len(table) == len(expected)
    assert [table.get(text) for text in asked] == [expected.get(text) for text in asked]
    assert table.find_all(asked).tolist() == [expected.get(text, NO_TOKEN) for text in asked]


@given(PAIRS, st.sets(IDS))
def test_tokens_are_picked_by_id_and_come_in_its_order(pairs, ids):
    table, expected = TokenIds(pairs), dict(pairs)

    assert dict(table.select(ids)) == {text: n for text, n in expected.items() if n in ids}
    assert dict(table.without(ids)) == {text: n for text, n in expected.items() if n not in ids}
    assert [number for number, _ in table.iter_by_id()] == sorted(expected.values())


@given(st.lists(TEXTS, unique=True, max_size=60))
@example(["a", "aa", "aaa", "\0", "a\0", "\u2581", "\u2581a", ""])
def test_each_way_to_cut_a_token_into_two_others_is_counted(texts):
    table = TokenIds((text, number) for number, text in enumerate(texts))

    assert dict(zip(table.list_ids().tolist(), table.count_splits().tolist(), strict=True)) == {
        number: sum(text[:cut] in texts and text[cut:] in texts for cut in range(1, len(text)))
        for number, text in enumerate(texts)
    }
