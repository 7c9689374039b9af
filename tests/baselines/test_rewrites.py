"""The rivals' rewrites and features, against the values that their papers give."""

import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numvalue import NumValueError
from numvalue.baselines import bittokens, fone
from numvalue.baselines.one_token import NUM, to_codes, to_floats
from numvalue.baselines.table import RIVALS, build_rival
from numvalue.data import Example, nupa

ANSWERS = [each.completion for each in nupa.generate(per_length=2)]
VARIANTS = [(name, {}) for name in RIVALS] + [("reversed", {"mode": mode}) for mode in ("dec", "each", "total")]


def codes(rival, number):
    return torch.tensor([[int(place, 16) for place in rival.code(number)]])


@pytest.mark.parametrize(
    ("text", "rewritten"),
    [
        ("507", "<sn>3<mn>507<en>"),
        ("x is -12.625.", "x is -<sn>2.3<mn>12.625<en>."),
        ("1,000 and .5", "<sn>4<mn>1,000<en> and <sn>0.1<mn>.5<en>"),
        ("1.5e10", "<sn>1.1<mn>1.5<en>e<sn>2<mn>10<en>"),
    ],
)
def test_numerologic_puts_the_length_first(text, rewritten):
    assert build_rival("numerologic", {}).prompt(text) == rewritten


def test_numerologic_passes_over_a_wrong_length():
    assert build_rival("numerologic", {}).restore(" <sn>9<mn>12<en>", "") == " 12"


@pytest.mark.parametrize(
    ("mode", "rewritten"),
    [
        ("int", "321.45 047 -21e10 21/43"),
        ("dec", "123.54 740 -12e10 12/34"),
        ("each", "321.54 047 -21e10 21/43"),
        ("total", "54.321 047 -21e10 43/21"),
    ],
)
def test_reversal_flips_answers_and_leaves_prompts(mode, rewritten):
    rival, text = build_rival("reversed", {"mode": mode}), "123.45 740 -12e10 12/34"

    assert rival.answer(text) == rewritten
    assert rival.prompt(text) == text
    assert build_rival("abacus", {"mode": mode}).prompt(text) == rewritten


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_a_right_answer_is_restored_as_right(name, options):
    rival = build_rival(name, options)

    most = 15 if name in ("xval", "bittokens") else 99  # the digits of a float64
    answers = [text for text in ANSWERS if sum(map(str.isdigit, text)) <= most]

    assert [rival.restore(rival.answer(text), text) for text in answers] == answers


@pytest.mark.parametrize(("name", "restored"), [("xval", " 2.50"), ("bittokens", " 2.50"), ("fone", " 2.4999")])
def test_only_a_float_is_rounded_to_the_references_decimals(name, restored):
    rival = build_rival(name, {})

    assert rival.restore(rival.answer(" 2.4999"), " 7.25") == restored
    assert rival.restore(rival.answer(" 2.4999"), "") == " 2.4999"


def test_a_number_that_a_code_cannot_hold_keeps_its_digits():
    rival = build_rival("fone", {"integer_digits": 2, "fraction_digits": 1})

    assert rival.prompt("123 0.25").split() == ["123", "0.25"]
    assert rival.prompt("12.5").startswith(NUM)


def test_fones_features_are_its_papers():
    rival = build_rival("fone", {"integer_digits": 1, "fraction_digits": 1})

    torch.testing.assert_close(fone.features(codes(rival, "2.5"))[0], torch.tensor([-1.0, 0, 0, 1, 1, 0]))
    assert fone.features(codes(rival, "-2.5"))[0, -2] == -1


@given(st.floats(allow_nan=False))
def test_a_floats_code_holds_its_bits(value):
    code = to_codes(torch.tensor([value], dtype=torch.float64))

    assert to_floats(code).item() == value
    assert "".join(map(str, bittokens.bits(code)[0].tolist())) == f"{int.from_bytes(struct.pack('>d', value)):064b}"


def test_xvals_range_comes_from_the_training_texts():
    assert build_rival("xval", {}).fitted(lambda: ["3 and -250", "7"]).largest == 250


def test_a_text_that_holds_a_marker_is_refused():
    with pytest.raises(NumValueError, match="row 3: the text holds <mn>"):
        build_rival("numerologic", {}).rewritten(Example("a <mn> b", " 1", origin="row 3"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("xval", {"scale": "log"}, "Did you mean 'scaling'"),
        ("xval", {"scaling": "log", "largest": 3}, "largest is for scaling: linear"),
        ("reversed", {"mode": "all"}, "mode is 'all'"),
        ("bittokens", {"width": 3}, "It takes none"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(NumValueError, match=message):
        build_rival(name, options)
