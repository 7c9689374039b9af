import json
import unicodedata
from decimal import Decimal

import pytest

from numvalue import NumValueError, find_numbers
from numvalue.numerals import CURRENCY_SIGNS, parse_numeral


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("$6,000", "6000"),
        ("days 4,5,6", "4 5 6"),
        ("1,2345 0,123 1234,567 1,234,56", "1 2345 0 123 1234 567 1234 56"),
        ("5.80", "5.80"),
        ("18*.5 -.25", "18 0.5 -0.25"),
        ("It is 5. x.5 ..5", "5 5 5"),
        ("3-4", "3 4"),
        ("100 - 50", "100 50"),
        ("is -48", "-48"),
        ("COVID-19 (a)-1 x_-2 {3}-4", "19 1 2 3 4"),
        ("20 − 13, −7", "20 13 -7"),
        ("8 – 3 –4 +5", "8 3 4 5"),
        ("100%-40%", "100 40"),
        ("<<48/2=24>>24", "48 2 24 24"),
        ("10:45", "10 45"),
        ("4th, 8hrs 3e 2e-", "4 8 3 2"),
        ("0900", "900"),
        ("H2O mp3 v1.2 c1ccc(Cl)1", ""),
        ("½ ³ ٣ ３", ""),  # noqa: RUF001
        ("共12个", "12"),
        ("1e-5 2E+3 1.5e−2", "0.00001 2E+3 0.015"),
        ("1.2.3 10.0.0.1 -1.2.3", ""),
        ("1,234.5.6", "1234.5 6"),
        ("2024-03-15", "2024 3 15"),
        ("12345678901234567890123456789012345678", "12345678901234567890123456789012345678"),
        ("10 -7 room--75 20x8 (1/4)24 [100,200]", "10 -7 -75 20 1 4 100200"),
        ("Net change: -$35.10; −€4; -¥300; (-₩1,000) -$.5 $-6", "-35.10 -4 -300 -1000 -0.5 -6"),
        ("$5-$9, a-$1, - $2, -$ 3, -$$4, -$1.2.3", "5 9 1 2 3 4"),
    ],
)
def test_numbers_are_found_by_the_grammar(text, values):
    found = find_numbers(text)

    assert [str(number.value) for number in found] == values.split()
    assert all(text[number.start : number.end] == number.text for number in found)


def test_each_currency_sign_passes_a_minus_on_but_not_in_version_1():
    text = " ".join(f"-{sign}7" for sign in map(chr, range(0x20000)) if unicodedata.category(sign) == "Sc")
    new, old = ([each.value for each in find_numbers(text, grammar_version=version)] for version in (2, 1))

    assert new.count(-7) == len(CURRENCY_SIGNS) >= 63 and set(old) == {7}


def test_huge_values_stay_exact_and_unexpanded():
    long, huge, beyond = find_numbers(f"{'7' * 5000} 1e999999999 1e{'9' * 30}")

    assert long.value == Decimal("7" * 5000)
    assert huge.value.as_tuple() == (0, (1,), 999999999)
    with pytest.raises(NumValueError, match="too large for a Decimal"):
        _ = beyond.value


@pytest.mark.parametrize(
    ("text", "value"), [("007", "7"), ("1,000.50", "1000.50"), ("−.5E+03", "-0.5e3"), ("0e00", "0e0")]
)
def test_a_numeral_keeps_the_value_and_its_decimal_places(text, value):
    assert str(parse_numeral(text)) == value


@pytest.mark.parametrize("text", ["", "abc", "1 2", "1.2.3", "5."])
def test_a_text_that_is_not_one_number_is_refused(text):
    with pytest.raises(NumValueError, match="not one number"):
        parse_numeral(text)


@pytest.mark.reference
def test_the_finder_covers_every_digit_of_gsm8k_answers(reference_data):
    lines = (reference_data / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()
    finals = [json.loads(line)["answer"].rpartition("####")[2].strip() for line in lines]

    assert finals
    assert [[number.text for number in find_numbers(final)] for final in finals] == [[final] for final in finals]
