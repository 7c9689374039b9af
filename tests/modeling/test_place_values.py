import pytest
import torch
from torch.testing import assert_close

from numvalue import NumValueError
from numvalue.modeling.numbers.digits import spelling_table
from numvalue.modeling.numbers.place_values import PLACE_COUNT, PLACES, digit_places, place_history, place_vectors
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
    expected[1, [4, 5, 7]] += model.num_encoder.places.weight[[1, 0, PLACES]]
    others = ids != model.config.num_token_id
    assert_close([each[others] for each in seen], [expected[others]] * 2)


@pytest.mark.parametrize(
    ("tokens", "lengths", "expected"),
    [
        ("# 3 0 5 . 2 5 e 1", {0: 3}, {1: 2, 2: 1, 3: 0, 5: PLACES, 6: PLACES + 1}),
        ("7 # - 1 , 234 . 56 . 7", {1: 4}, {3: 3, 5: 0, 7: PLACES + 1}),
        ("# 1 2 3 | 4 # 5 # 6", {0: 2, 8: 5}, {1: 1, 2: 0, 3: 0, 9: 4}),
        ("# 1 . " + "0" * 40, {0: PLACES}, {1: PLACES - 1, 3: 2 * PLACES - 1}),
    ],
)
def test_emitted_places_count_down_from_the_length(tokens, lengths, expected):
    pieces = tokens.encode().split()
    ids, at = torch.arange(len(pieces))[None], torch.tensor([[lengths.get(n, 0) for n in range(len(pieces))]])

    vectors = place_vectors(place_history(ids, at, spelling_table(pieces)), torch.eye(PLACE_COUNT), len(pieces))

    assert dict(vectors[0].nonzero().tolist()) == expected


def test_the_first_pass_has_the_true_length_and_the_second_the_predicted(make_model, encode):
    model, seen = make_model(place_values=True, emitted_places=True, second_pass="full"), []
    model.num_projection.length.weight.data.zero_()
    model.num_projection.length.bias.data = torch.eye(PLACES)[4]
    batch = encode(("a =", " 78.9"))
    model.backbone.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    out = model.train()(**batch)

    ids = batch["input_ids"][0]
    digits = (ids == model.config.num_token_id).nonzero()[0] + torch.tensor([1, 2, 4])
    added = [each[0, digits] - model.get_input_embeddings()(ids[digits]) for each in seen]
    assert_close(added, [model.num_encoder.places.weight[places] for places in ([1, 0, PLACES], [4, 3, PLACES])])
    missed = torch.nn.functional.cross_entropy(torch.eye(PLACES)[4], torch.tensor(1))
    assert_close(out.loss_terms["length"], missed / (batch["labels"] != -100).sum())
    assert_close(out.loss, sum(out.loss_terms.values()))


def test_emitted_places_need_place_values(make_model):
    with pytest.raises(NumValueError, match="Also set place_values=True"):
        make_model(emitted_places=True)
