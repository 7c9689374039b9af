from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numvalue import NumValueError, memorisation

IDS = st.lists(st.integers(0, 3), max_size=10)


def test_the_worked_example():
    found = memorisation.overlap([1, 2, 3, 4, 5, 6], [1, 9, 3, 4, 5, 7])

    assert found == {"prefix_match": 1, "longest_substring": 3, "rouge_l": pytest.approx(2 / 3)}


@given(IDS, IDS)
def test_the_measures_equal_their_definitions(a, b):
    @cache
    def subsequence(i, j):
        if i == len(a) or j == len(b):
            return 0
        return 1 + subsequence(i + 1, j + 1) if a[i] == b[j] else max(subsequence(i + 1, j), subsequence(i, j + 1))

    def prefix(x, y):
        return max(size for size in range(min(len(x), len(y)) + 1) if x[:size] == y[:size])

    assert memorisation.overlap(a, b) == {
        "prefix_match": prefix(a, b),
        "longest_substring": max(prefix(a[i:], b[j:]) for i in range(11) for j in range(11)),
        "rouge_l": 2 * subsequence(0, 0) / (len(a) + len(b) or 1),
    }


def test_the_interval_is_that_of_the_mean():
    found = memorisation.summarize([0, 2] * 200)

    assert found == pytest.approx({"mean": 1, "max": 2, "low": 1 - 1.96 / 20, "high": 1 + 1.96 / 20}, abs=0.01)
    assert memorisation.summarize([3]) == {"mean": 3, "max": 3, "low": 3, "high": 3}


def test_a_model_recites_its_own_continuation_also_past_an_end_token(make_backbone, base_tokenizer):
    model, ids = make_backbone(), [40, 41, 42]
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    model.generation_config.eos_token_id = ids[4]

    found = memorisation.measure(
        model.train(), base_tokenizer, [ids, [*ids[:5], 0, 0], "some other text"], prompt_tokens=3
    )

    assert [each["prefix_match"] for each in found["passages"]] == [6, 2, 0]
    assert found["prefix_match"]["mean"] == pytest.approx(8 / 3) and model.training
    with pytest.raises(NumValueError, match="Passage 1 has 3 tokens"):
        memorisation.measure(model, base_tokenizer, [ids, ids[:3]], prompt_tokens=3)
