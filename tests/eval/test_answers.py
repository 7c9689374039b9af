import json
from decimal import Decimal

import pytest

import numvalue
from numvalue.data import Example, read
from numvalue.eval import runner
from numvalue.eval.metrics import free_form, score
from numvalue.inference.complete import Completion


def scored(text, answer, **options):
    return score(Example("How much?", f"2 * 500 = <<2*500=1000>>1000\n#### {answer}"), text, **options)


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("She has $1,000.00.", "1000", True),
        ("#### 1000", "1,000", True),
        ("2 * 500\n#### 1e3\nShe then buys 5 more.\n#### 1005", "1000", True),
        ("So it is 1000.\n\nQuestion: 3 + 4?\n#### 7", "1000", True),
        ("So it is 7.\n\nQ: 500 + 500?\n#### 1000", "1000", False),
        ("The answer is **$1,000** for 2 days.", "1000", True),
        (r"#### Step 1: $\boxed{\$1{,}000}$ in 2 days", "1000", True),
        ("#### 1. Find the eggs\n#### 2. Sell them\nSo it is \\boxed{18}.", "18", True),
        ("Answer:\n1. She has 9 left.\n2. So $18.", "18", True),
        ("#### 1. That is all.", "1", True),
        ("Answer: 16 - 3 - 4 = 9 eggs, so she makes $18.", "18", True),
        (r"\boxed{\text{18}} in 2 days", "18", True),
        (r"\boxed{x = -18} after 2 steps", "-18", True),
        ("The answer is 18\n\nQuestion 2. x\n#### 7", "18", True),
        ("She makes 18.\nUser: what is 3?", "18", True),
        ("1000 at first, but then 999", "1000", False),
        ("#### 10000", "1000", False),
        ("#### -$5", "-5", True),
        ("#### −5", "5", False),
        ("#### 3/4", "3", False),
        (r"\boxed{\frac{3}{4}}", ".75", True),
        ("#### 0.3333333333333333333333333333333333", "1/3", False),
        ("#### 0/0", "5", False),
        ("#### 9007199254740993", "9007199254740992", False),
        (f"#### 1.{'0' * 60}1", "1", False),
        ("#### 1e99999999999999999999", "1", False),
    ],
)
def test_final_answers_are_compared_by_exact_value(text, answer, right):
    assert scored(text, answer)[1].exact_match == right


def test_the_digit_metrics_ignore_spelling():
    assert scored("$1,000.00", "1000") == ("1,000.00", (1, 1.0, 0))
    assert scored("$1,200.00", "1000") == ("1,200.00", (0, 0.75, 0))
    assert scored("I cannot tell.", "1000") == ("", (0, 0.0, 4))


@pytest.mark.parametrize(("text", "prediction"), [("#### 18", ""), ("#### 18,0", ""), ("#### 18\nAnd 1", "18")])
def test_a_number_that_the_budget_may_have_cut_is_no_answer(text, prediction):
    assert scored(text, "18", finished=False)[0] == prediction


@pytest.mark.parametrize("completion", ["1000", "#### yes", "#### Step 1", "#### 1\nmore text", "#### 3 or 4"])
def test_other_completions_are_compared_as_text(completion):
    assert free_form(Example("?", completion)) is None


def test_evaluate_reads_questions_and_counts_misses(make_model, tokenizer, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text('Question;Answer\nhow much?;"2 * 500\n#### 1000"\nand now?;#### 0\n')
    written = [Completion("It is $1,000.00!", True, []), Completion("No idea.", True, [])]
    monkeypatch.setattr(runner, "generate_all", lambda *_: written)

    results = numvalue.evaluate(make_model(), tokenizer, tmp_path / "a.csv")

    assert (results["exact_match"], results["no_answer"], results["items"]) == (0.5, 1, 2)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["train", "test"])
def test_every_gsm8k_solution_is_right_and_a_changed_one_wrong(reference_data, name):
    path = reference_data / f"gsm8k/{name}.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines()
    for example, line in zip(read(path), lines, strict=True):
        working, result = json.loads(line)["answer"].split("#### ")
        value = Decimal(result.replace(",", ""))
        texts = [f"{example.completion}\n\nSo 3 + 4 = 7", f"It is ${value:,.2f}.", f"{working}#### {value + 1}"]

        assert [score(example, text)[1].exact_match for text in texts] == [1, 1, 0], line


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{3\frac{1}{4}}", "3.25"),
        ("#### 3 1/4", "3.25"),
        ("#### -3¼", "-3.25"),
        (r"\boxed{-\dfrac12}", "-0.5"),
        ("#### 12,50,000", "1250000"),
        ("#### \u20135", "-5"),
        (r"\boxed{7\,200}", "7200"),
        ("#### 7\u202f200", "7200"),
        ("It is 2.5 million.", "2500000"),
        (r"\boxed{2} no, \boxed{3}", "3"),
        ("The answer is 2. No, the answer is 3.", "3"),
        ("<think>answer is 2</think> 3", "3"),
        (r"so \boxed{2}</think> It is 3", "3"),
        ("#### 2 + 3 = 5", "5"),
        (r"\boxed{3^4 = 81}", "81"),
        (r"\boxed{45^\circ}", "45"),
        (r"\boxed{12 \text{ cm}^2}", "12"),
        (r"\boxed{\$5.50 \text{ a day}}", "5.5"),
        ("The area is 12 m^2", "12"),
        ("#### 60 km/h", "60"),
        ("#### 20°C", "20"),
        ("#### 3-4 days", "3"),
        ("It takes 3\u20134 days", "4"),
        ("So the total is **18**.", "18"),
        ("She makes 9 * 2 = $<<9*2=18>>18", "18"),
    ],
)
def test_a_quantity_is_read_whole_in_any_notation(text, answer):
    assert scored(text, answer)[1].exact_match


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{3\sqrt{2}}",
        r"\boxed{\sqrt{3}}",
        r"\boxed{3^{4}}",
        r"\boxed{3\pi}",
        r"\boxed{\frac{\pi}{3}}",
        r"\boxed{3 + x}",
        r"\boxed{3!}",
        r"\boxed{(3, 4)}",
        r"\boxed{3 \times 10^5}",
        r"3, so \boxed{yes}",
        r"\boxed{3",
        "#### 3²",
        "#### 3 * 4",
        "#### 3,14",
        "#### 3:30",
        "It is 2^3",
        "It is 2 + 3",
        "<think>the answer is 3",
    ],
)
def test_a_piece_of_an_expression_is_no_answer(text):
    assert scored(text, "3")[0] == ""
