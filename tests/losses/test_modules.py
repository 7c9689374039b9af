"""Stand-alone losses and their mixes, on hard input and on bad input."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from numvalue import NumValueError, losses

ADDED = ["ntl_was", "ntl_dot", "ntl_cdf", "ntl_number", "ntil", "emd", "del", "dist2", "smmd"]
ALL = [*ADDED, "gce", "tfidf"]
ROWS = ("a 1 2 . 5 b Ġ7 0", "_ _ 9 9 a Ġ3 _ _", "b a b a b a _ _")


def plain(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_gradient(loss, logits):
    return loss, torch.autograd.grad(loss, logits)[0]


def exact(name):
    return {"noise_scale": 0} if name == "ntil" else {}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("row", ["a b . -", "_ _ _", "9 " * 100, "0 " * 99 + "1", "7 " * 1500])
@pytest.mark.parametrize("predicts_zeros", [False, True])
def test_values_and_gradients_stay_finite(words, scored, name, dtype, row, predicts_zeros):
    logits, labels = scored(row, dtype=dtype)
    if predicts_zeros:  # narrowly, which makes the whole-number errors as steep as they get
        logits.data[..., words.convert_tokens_to_ids(["0", "9"])] = torch.tensor([20.1, 20], dtype=dtype)
    either = {"losses": {name: 1}} if name in ADDED else {"cross_entropy": name}

    for loss in (losses.create(name, words, shift=False), losses.combine(words, shift=False, **either)):
        value, gradient = with_gradient(loss(logits, labels), logits)

        assert value.dtype == torch.promote_types(dtype, torch.float32)
        assert value.isfinite() and gradient.isfinite().all()


@pytest.mark.parametrize("name", ADDED)
def test_without_digits_a_term_is_zero_and_can_go_backward_alone(words, scored, name):
    logits, labels = scored("a b _ .")

    value, gradient = with_gradient(losses.create(name, words, shift=False)(logits, labels), logits)

    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("name", ALL)
def test_shift_drops_the_last_logit_and_the_first_label_with_its_weight(words, scored, name):
    logits, labels = scored(*ROWS)
    weights = torch.arange(labels.numel()).view_as(labels) % 3

    shifted = losses.create(name, words, shift=True, **exact(name))(logits, labels, weights=weights)
    aligned = losses.create(name, words, shift=False, **exact(name))(
        logits[:, :-1], labels[:, 1:], weights=weights[:, 1:]
    )

    assert shifted > 0
    assert_close(with_gradient(shifted, logits), with_gradient(aligned, logits))


@pytest.mark.parametrize("name", ALL)
def test_half_precision_and_autocast_change_only_the_logits(words, scored, name):
    logits, labels = scored(*ROWS, dtype=torch.bfloat16)
    expected = losses.create(name, words, shift=False, **exact(name))(logits.float(), labels)

    with torch.autocast("cpu", torch.bfloat16):
        found = losses.create(name, words, shift=False, **exact(name)).bfloat16()(logits, labels)

    assert_close(found, expected)


def test_unreduced_losses_stand_at_their_labels(words, scored):
    logits, labels = scored("a 0 b")

    found = losses.create("ntl_was", words, shift=True, reduction="none")(0 * logits, labels)

    assert found.tolist() == [[0, pytest.approx(4.5), 0]]


def test_a_hundred_digits_with_only_the_last_one_wrong_are_not_taken_for_right(words, scored):
    _, labels = scored("1 " * 100)
    logits = 30 * F.one_hot(scored("1 " * 99 + "2")[1], len(words)).double()

    found = losses.create("ntil", words, shift=False, digit_alpha=0, abs_alpha=1, mag_alpha=0)(logits, labels)

    assert found.item() == pytest.approx(1 / int("1" * 100), rel=1e-9, abs=0)


def test_the_noise_of_ntil_follows_the_seed(words, scored):
    loss, batch = losses.create("ntil", words, shift=False, noise_scale=5), scored(*ROWS)

    found = [torch.manual_seed(seed) and loss(*batch) for seed in (0, 0, 1)]

    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("digit_level", [True, False])
def test_smoothing_of_width_zero_is_cross_entropy(words, scored, digit_level):
    logits, labels = scored("7 Ġ7 007 12 Ġ12 a _")

    found = losses.create("gce", words, shift=False, sigma=0, digit_level=digit_level)(logits, labels)

    assert_close(with_gradient(found, logits), with_gradient(plain(logits, labels), logits))


@pytest.mark.parametrize("rows", [ROWS, ("_ _ _ _ _ 4 2 a",)], ids=["most labelled", "few labelled"])
def test_a_mix_is_the_weighted_sum_of_its_parts(words, scored, rows):
    logits, labels = scored(*rows)
    parts = {"ntl_was": {"reweigh": True, "digit_level": False}, "del": {}, "dist2": {"softmax": "full"}, "emd": {}}
    terms = {name: losses.create(name, words, shift=False, **own)(logits, labels) for name, own in parts.items()}
    base = plain(logits, labels)
    expected = base + 0.7 * (terms["ntl_was"] + terms["del"] + terms["dist2"])
    expected = expected + 0.7 * (base / terms["emd"]).detach() * terms["emd"]

    mix = losses.combine(words, shift=False, losses={name: {"weight": 0.7, **own} for name, own in parts.items()})

    assert_close(with_gradient(mix(logits, labels), logits), with_gradient(expected, logits))
    assert_close(mix.loss_terms, {"cross_entropy": base, **terms})
    assert_close(mix.eval()(logits, labels), base)


@pytest.mark.parametrize(
    "mix", [*({"losses": {name: {"weight": 2, **exact(name)}}} for name in ADDED), {"cross_entropy": "gce"}]
)
def test_four_copies_of_a_micro_batch_add_up_to_one(words, scored, mix):
    logits, labels = scored(*ROWS)
    loss = losses.combine(words, shift=False, **mix)

    parts = [loss(logits, labels, num_items_in_batch=4 * (labels >= 0).sum()) for _ in range(4)]

    assert_close(with_gradient(sum(parts), logits), with_gradient(loss(logits, labels), logits))


def tfidf_weights(loss, labels, width):
    logits = torch.zeros(*labels.shape, width, dtype=torch.float64, requires_grad=True)
    slopes = with_gradient(loss(logits, labels), logits)[1].amin(-1)[labels >= 0]
    return (slopes / slopes.mean()).tolist()


def test_tfidf_gives_the_worked_example_and_forgets_old_batches(words, scored):
    example, other = scored("a a b", "a 1 _")[1], scored("b b 1", "b _ _")[1]
    loss = losses.create("tfidf", words, shift=False, buffer_size=2)
    expected = pytest.approx([1.28026, 1.28026, 0.89968, 0.64013, 0.89968], abs=1e-5)

    assert tfidf_weights(loss, example, len(words)) == expected
    tfidf_weights(loss, other, len(words))
    after_other = tfidf_weights(loss, example, len(words))
    tfidf_weights(loss, torch.full((1, 2), -100), len(words))

    assert after_other[0] / after_other[2] == pytest.approx(2 * 1.510826 / 1.223144)  # a is in 2 rows of 4, b in 3
    assert tfidf_weights(loss, example, len(words)) == expected


def test_the_buffer_of_tfidf_is_in_its_state_and_rests_in_eval_mode(words, scored):
    first, second, fresh = (losses.create("tfidf", words, shift=False) for _ in range(3))
    first(*scored("a a b", "1 2 3"))
    first.eval()(*scored("a b 9"))
    second.load_state_dict(first.state_dict())
    fresh(*scored("a a b", "1 2 3"))

    assert_close(second.state_dict(), fresh.state_dict())
    assert second(*scored(*ROWS)) != losses.create("tfidf", words, shift=False)(*scored(*ROWS))


def test_a_loss_first_used_in_inference_mode_still_trains(words, scored):
    logits, labels = scored(*ROWS)
    with torch.inference_mode():
        loss = losses.create("ntil", words, shift=False)
        loss(logits.detach(), labels)

    assert with_gradient(loss(logits, labels), logits)[1].any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ntl", {}, "no loss 'ntl'.*Choose from: del, dist2"),
        ("ntl_was", {"rewiegh": True}, "Did you mean 'reweigh'.*cost, digit_level"),
        ("del", {"coefficient": 0.1}, "takes none.*weigh it with"),
        ("ntl_dot", {"penalty": "l3"}, "'mse', 'mae' or 'huber'"),
        ("ntl_was", {"cost": torch.zeros(9, 10)}, r"9 rows of 10.*\(10, 10\)"),
        ("ntl_was", {"cost": torch.zeros(10, 10), "digit_level": False}, r"\(12, 12\)"),
        ("dist2", {"cost": torch.ones(10, 10)}, r"cost\[0\]\[0\].*must cost 0"),
        ("ntl_was", {"cost": -torch.eye(10)}, r"cost\[0\]\[0\] is -1"),
        ("ntl_was", {"cost": torch.zeros(10, 10), "modulus": 5}, "not both"),
        ("ntl_was", {"squash_factor": 0.5}, "greater than or equal to 1"),
        ("gce", {"sigma": float("nan")}, "finite"),
        ("gce", {"shift": None}, "Give True"),
    ],
)
def test_a_bad_option_is_refused_when_the_loss_is_built(words, name, options, message):
    with pytest.raises(NumValueError, match=message):
        losses.create(name, words, **{"shift": True, **options})


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"losses": ["ntl_was"]}, "Give each name a weight"),
        ({"losses": {"gce": 1}}, "cross_entropy='gce'"),
        ({"losses": {"del": -1}}, "weight of del"),
        ({"losses": {"ntl_was": {"reduction": "sum"}}}, "Remove its reduction"),
        ({"cross_entropy": "ntl_was"}, "Choose from: gce, tfidf"),
        ({"cross_entropy": {"gce": {}, "tfidf": {}}}, "Give one name"),
    ],
)
def test_a_bad_mix_is_refused(words, mix, message):
    with pytest.raises(NumValueError, match=message):
        losses.combine(words, shift=True, **mix)


def test_shift_has_no_default_and_only_tfidf_does_without_digits(words, word_tokenizer):
    letters = word_tokenizer(["a", "b", "٣", "²", "1e5"])
    with pytest.raises(TypeError, match="shift"):
        losses.create("ntl_was", words)
    with pytest.raises(NumValueError, match="no tokens for the digits"):
        losses.create("ntl_was", letters, shift=True, digit_level=False)

    assert losses.create("tfidf", letters, shift=False)(torch.zeros(1, 1, 5), torch.tensor([[1]])) > 0


def test_bad_tensors_are_refused(words, scored):
    loss, (logits, labels) = losses.create("ntl_was", words, shift=True), scored("a 1 2")
    for arguments, weights, message in [
        ((logits[0], labels[0]), None, "two dimensions"),
        ((logits[:, :-1], labels), None, "neither flattened nor cut"),
        ((logits, -labels), None, "outside the"),
        ((logits[..., :12], labels), None, "beyond the 12 logits"),
        ((logits, labels), torch.ones(1, 2), "one for each label"),
        ((logits, labels), -torch.ones(1, 3), "negative"),
    ]:
        with pytest.raises(NumValueError, match=message):
            loss(*arguments, weights=weights)
