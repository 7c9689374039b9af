"""Place attention's chain heads."""

import math

import pytest
import torch
from torch.testing import assert_close

from numvalue import NumValueConfig
from numvalue.modeling.place_attention import chains

FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@pytest.fixture
def searched(make_backbone, make_model, tokenizer):
    """For a text's last token, the chain head's bias by key, over that of a digit at which it is sure to stop."""
    model = make_model(make_backbone(**FOUR_HEADS), encoder="constant", place_attention=True)

    def bias(text, shares):
        model.num_attention.gates.data[0, :, 0] = shares.log() / chains._GAIN
        ids, seen = torch.tensor([tokenizer.encode(text)]), {}
        layer = model.backbone.model.layers[0].self_attn
        with layer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True):
            model(ids, given_mask=ids > -1)
        texts = [tokenizer.decode(token).strip() for token in ids[0]]
        row = seen["attention_mask"][0, -1, -1].tolist()
        return [(text, each - 3) for text, each in zip(texts, row, strict=True) if text.isdigit() and -5e3 < each != 0]

    return bias


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("7 and 1234 + 56 =", [(1, None), (2, None), (3, 5), (4, 6)]),
        ("56 + 1,234 =", [(None, 1), (None, 2), (5, 3), (6, 4)]),
        ("1.25 + 3.4 =", [(1, 3), (2, 4)]),
        ("1.5e2 + 20.5 =", [(1, None), (5, 2), (None, 0), (None, 5)]),
        ("1234 + 56 = 0.01", []),
        ("1.25 + 3.467 = 4", [(5, 6), (None, 7)]),  # the tenths come next, so the search begins at the hundredths
    ],
)
def test_the_bias_is_the_chance_that_the_search_stops_at_a_column(searched, text, columns):
    shares = torch.arange(chains.GATES).sin().mul(3).softmax(0)

    found, expected, left = searched(text, shares), [], 1.0
    for a, b in ((a or 0, b or 0) for a, b in columns):
        passes = float(shares[a + b] + shares[19:][a - b + 9])
        expected.append(math.log(left * (1 - passes)))
        left *= passes

    assert [digit for digit, _ in found] == [str(a if b is None else b) for a, b in columns]
    assert_close([bias for _, bias in found], expected, atol=1e-4, rtol=0)


def test_gates_can_find_the_deciding_place_at_any_distance(searched):
    sum_of_nine = torch.full([chains.GATES], 1e-6).index_fill(0, torch.tensor(9), 1)

    found = searched(f"{'9' * 20}{'4' * 30}71 + {'5' * 30}62 =", sum_of_nine)

    digit, bias = max(found, key=lambda each: each[1])
    assert (len(found), digit) == (52, "6") and math.exp(bias) > 0.99


def test_an_earlier_config_has_no_chain_heads():
    def heads(**stored):
        return NumValueConfig(text_config={"model_type": "llama"}, **stored).place_attention["chain_heads"]

    assert (heads(place_attention={"below": 5}, format_version=2), heads(place_attention={"below": 5})) == (0, 1)
