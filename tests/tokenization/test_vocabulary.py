from hypothesis import given
from hypothesis import strategies as st

from numvalue import build_tokenizer


def test_a_recurring_phrase_is_one_token_and_so_is_each_digit():
    tokenizer = build_tokenizer(f"Add two numbers: {n} and also -{n}" for n in range(100, 200))

    pieces = [tokenizer.decode([token]) for token in tokenizer.encode("Add two numbers: 123 and also -45")]

    assert pieces[:4] == ["Add two numbers:", " 1", "2", "3"]
    assert pieces[-2:] == ["4", "5"]


def test_text_that_does_not_recur_gets_merges_within_the_size():
    texts = [f"the {'x' * n} weather is fine" for n in range(50)]

    tokenizer = build_tokenizer(texts, vocab_size=300)

    assert len(tokenizer) <= 300
    assert len(tokenizer.encode("weather is fine")) < 8
    assert tokenizer.get_vocab() == build_tokenizer(texts, vocab_size=300).get_vocab()


@given(text=st.text())
def test_any_text_comes_back_unchanged(base_tokenizer, text):
    assert base_tokenizer.decode(base_tokenizer.encode(text)) == text
