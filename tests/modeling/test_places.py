import pytest
import torch
from torch.testing import assert_close

from numvalue.modeling.places import PLACES, digit_places
from numvalue.numerals import MARKED_NUMBER


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("# 3 0 5 . 2 5 e 1", {1: 2, 2: 1, 3: 0, 5: PLACES, 6: PLACES + 1, 8: 2 * PLACES}),
        ("7 | # -1, 234 .56 | # | # 9", {3: 3, 4: 0, 5: PLACES + 1, 10: 0}),
        ("# 1 " + "0" * 40, {1: PLACES - 1, 2: 0}),
        ("|", {}),
    ],
)
def test_a_token_has_the_place_of_its_last_digit(tokens, expected):
    pieces = tokens.encode().split()
    text = b"".join(pieces)
    token_of_byte = torch.arange(len(pieces)).repeat_interleave(torch.tensor([*map(len, pieces)])).numpy()

    found, _, places = digit_places(text, list(MARKED_NUMBER.finditer(text)), token_of_byte)

    assert list(zip(found, places, strict=True)) == list(expected.items())


def test_only_the_digits_of_given_numbers_get_a_place_vector(make_model, encode):
    model, seen = make_model(place_values=True, second_pass="full"), []
    batch = encode(("a", " 1"), ("a12 35.6 =", " 78"))
    model.backbone.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    model(**batch)

    ids = batch["input_ids"]
    expected = model.get_input_embeddings()(ids).detach()
    expected[1, [4, 5, 7]] += model.encoder.places.weight[[1, 0, PLACES]]
    others = ids != model.config.num_token_id
    assert_close([each[others] for each in seen], [expected[others]] * 2)
