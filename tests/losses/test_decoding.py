import pytest
import torch

from numvalue.losses import ExpectedValueProcessor


@pytest.mark.parametrize(
    ("probabilities", "left"),
    [
        ({"2": 0.4, "8": 0.35, "5": 0.01, "a": 0.24}, ["5"]),
        ({"Ġ2": 0.4, "8": 0.35, "5": 0.02, "Ġ5": 0.01}, ["Ġ5"]),
        ({"2": 0.4, "8": 0.35, "6": 0.01}, ["6"]),  # 5 and 4 were ruled out
        ({"a": 0.5, "2": 0.3, "8": 0.2}, ["a", "2", "8"]),
    ],
)
def test_a_top_digit_gives_way_to_the_one_nearest_the_expected_value(words, probabilities, left):
    scores = torch.zeros(1, len(words) + 3)
    scores[0, words.convert_tokens_to_ids(list(probabilities))] = torch.tensor(list(probabilities.values()))

    found = ExpectedValueProcessor(words)(None, scores.log())

    assert words.convert_ids_to_tokens(found[0].isfinite().nonzero()[:, 0]) == left
    assert found.max() == scores.log().max()


def test_it_decodes_in_generate(make_model, tokenizer):
    model, ids = make_model(), tokenizer.convert_tokens_to_ids(["0", "8"])
    options = {"max_new_tokens": 3, "sequence_bias": [[ids[:1], 50.1], [ids[1:], 50.0]]}
    model.get_output_embeddings().weight.data.zero_()
    prompt = tokenizer("1 + 1 =", return_tensors="pt")

    written = [
        model.generate(**prompt, **options, logits_processor=each) for each in ([], [ExpectedValueProcessor(tokenizer)])
    ]

    assert [tokenizer.decode(each[0, -3:]) for each in written] == ["000", "444"]
