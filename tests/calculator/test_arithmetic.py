"""Programs, expressions and spellings, against `Fraction`."""

import operator
import re
from decimal import Decimal
from fractions import Fraction
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from numvalue import find_numbers
from numvalue.calculator.expressions import Unreadable, last_expression
from numvalue.calculator.made_up import Maker, lines
from numvalue.calculator.programs import FIXED, PROGRAMS, Program, giving, run
from numvalue.calculator.values import Operand, spelled

PLAIN = {"+": operator.add, "-": operator.sub, "×": operator.mul, "÷": operator.truediv}
SPELLINGS = ["{:f}", "{:,f}", "{:e}", "${:,.2f}"]
decimals = st.builds(
    lambda digits, places: Decimal(f"{digits}e{-places}"), st.integers(-(10**40), 10**40), st.integers(0, 9)
)
programs = st.sampled_from([*(Program(sign, ranks) for sign in PLAIN for ranks in ((1, 0), (0, 0))), *FIXED[1:]])


def operands(*texts):
    return [Operand.of(text.removeprefix("$"), 1024, money=text.startswith("$")) for text in texts]


@given(programs, st.lists(decimals, min_size=6, max_size=6), st.sampled_from(SPELLINGS))
def test_a_programs_text_is_fractions_result_correctly_rounded(program, values, spelling):
    texts = list(map(spelling.format, values))
    exact = [Fraction(texts[rank].strip("$").replace(",", "")) for rank in program.ranks]

    result = run(program, operands(*texts), None, 1024)

    if program.operation == "÷" and not exact[1]:
        assert result is None
        return
    text, rounded = spelled(result.value, result.operands, 1024)
    (written,), true = find_numbers(text), reduce(PLAIN[program.operation], exact)
    _, digits, last_place = written.value.as_tuple()
    assert written.text == text and rounded == (Fraction(written.value) != true)
    assert abs(Fraction(written.value) - true) <= Fraction(10) ** last_place / 2
    assert not rounded or (len(digits) >= 6 and (last_place <= -4 or "e" in text))
    assert ("e" in text) == ("e" in spelling and bool(true))


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("48,213.75 × 9,177", "442,457,583.75"),
        ("So she pays 3 hours * ($4 + $5)", "27"),
        ("2 + 3 * 4", "14"),
        ("12x5", "60"),
        ("On day 2 he ate 3 x 4 eggs", "12"),
        ("In week 2, 10 - 3 - 2", "5"),
        ("5 -3", "2"),
        ("8 - -3", "11"),
        ("-(2 + 3) * 2(1 + 1)", "-20"),
        ("(so 3 + 4", "7"),
        ("$1.25/hour * 2 hours", "2.50"),
        ("$5 / 2", "2.50"),
        ("12.50 + 1.50", "14.00"),
        ("15% of 200", "30"),
        ("20% + 5%", "25"),
        ("1 / 3", "0.333333"),
        ("1,000,000 ÷ 3", "333,333.3333"),
        ("2 / 3000", "0.000666667"),
        ("6e23 * 2", "1.2e24"),
        (r"\(7 \times 6", "42"),
        ("- 3 * 4", "12"),
        ("Total: **3 * 4", "12"),
        ("9" * 500 + " + 1", "1" + "0" * 500),
    ],
)
def test_an_expression_has_its_value_in_its_operands_style(line, result):
    found = last_expression(line, 1024)

    assert spelled(found.value, found.operands, 1024)[0] == result


@pytest.mark.parametrize(
    "line",
    [
        *("1 / 0", "1 / (2 - 2)", "2^3 + 1", "2**3 + 1", "2x + 3 * 4", "a + 3 * 4", "3 + 4x", "sqrt(16) + 2"),
        *("100 + 10%", "7 mod 4 + 1", "3 + 4!", "1 + 2) * 3", "9" * 1025 + " + 1", "1e99999999999999999999999 + 1"),
        *("2 3/4 + 1", "1 000 + 5", "1,5 + 2", "10:30 + 5"),
        *("(" * 500 + "1 + 1" + ")" * 500, " + ".join("1" * 1000)),
    ],
    ids=lambda line: line[:20],
)
def test_an_expression_without_a_sure_value_is_unreadable(line):
    with pytest.raises(Unreadable):
        last_expression(line, 1024)


def test_one_number_is_no_expression_and_a_long_result_has_no_spelling():
    assert last_expression("The total for 3 days", 1024) is last_expression("x", 1024) is None
    assert spelled(Fraction(10**6), [], 7) and not spelled(Fraction(10**7), [], 7)


@pytest.mark.parametrize(
    ("written", "found"),
    [("23", {"+"}), ("3.0", {"copy"}), ("6.67", {"÷"}), ("6.7", set()), ("6.66", set()), ("-17", {"-"}), ("5", set())],
)
def test_a_written_number_teaches_the_programs_that_give_it(written, found):
    indices = giving(*operands(written), operands("3", "20"), None, 1024)

    assert {PROGRAMS[at].operation for at in indices} == found


@pytest.mark.parametrize("name", ["wordings", "stories", "statements", "follow-ups"])
@pytest.mark.parametrize("held_out", [False, True])
def test_each_made_up_pattern_is_filled_with_its_operands_and_its_result(name, held_out):
    maker = Maker("test", held_out=held_out)

    for _ in lines(name, held_out=held_out):
        text, formula, result = maker.fill(name, "7")

        source = re.sub(r"([\d.]+)%", r"(\1 / 100)", formula.replace(",", "")).translate(str.maketrans("×÷", "*/"))
        assert float(result.replace(",", "")) == pytest.approx(eval(source), rel=1e-5, abs=1e-4) or len(formula) > 30
        assert "{" not in text.replace("{r}", ""), text
    assert not set(lines(name)) & set(lines(name, held_out=True))


def test_a_made_up_expression_is_restated_as_it_was_asked():
    maker, plain = Maker("test"), str.maketrans({"×": "*", "x": "*", "÷": "/", " ": ""})
    asked = [maker.fill("expression") for _ in range(200)]

    in_signs = [each for each in asked if not re.search("plus|minus|times|by|over", each.text)]

    assert all(each.formula.translate(plain) in each.text.translate(plain) for each in in_signs)
    assert len(in_signs) > 100 and sum(each.formula.startswith("(") for each in asked) > 50
