"""Every case that the methods' official code scored."""

import json
import os
from pathlib import Path

import pytest
import torch

from numvalue import losses

pytestmark = pytest.mark.reference
FILE = "losses/reference_values.json"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def case_ids():
    path = Path(os.environ.get("NUMVALUE_TEST_DATA", ""), FILE)
    return [case["id"] for case in json.loads(path.read_bytes())["cases"]] if path.is_file() else ["all"]


@pytest.fixture(scope="module")
def reference(reference_data):
    return json.loads((reference_data / FILE).read_bytes())


def compute(name, options, tokenizer, logits, labels):
    weights = torch.tensor(options.pop("weights")) if "weights" in options else None
    mixes = {
        "ce": dict,
        "ntil_total": lambda: {"losses": {"ntil": {"weight": options.pop("ntil_lambda"), **options}}},
        "gce_ntl": lambda: {"losses": {"ntl_cdf": options.pop("lambda")}, "cross_entropy": {"gce": options}},
    }
    if name in mixes:
        return losses.combine(tokenizer, shift=False, **mixes[name]())(logits, labels, weights=weights)
    coefficient = options.pop("coefficient", 1)
    return coefficient * losses.create(name, tokenizer, shift=False, **options)(logits, labels, weights=weights)


@pytest.mark.parametrize("case_id", case_ids())
def test_value_and_gradient_equal_the_official_ones(reference, word_tokenizer, case_id):
    (case,) = [case for case in reference["cases"] if case["id"] == case_id]
    given = reference["inputs"][case["input"]]
    tokenizer = word_tokenizer(reference["vocabs"][given["vocab"]])
    logits, labels = torch.tensor(given["logits"], requires_grad=True), torch.tensor(given["labels"])
    labels = labels.masked_fill(labels == reference["ignore_index"], -100)

    def check(found, expected):
        torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float32), **TOLERANCE)

    if case["loss"] == "expected_value":
        value, mass = losses.ExpectedValueProcessor(tokenizer, **case["params"]).expected_value(logits)
        check(value, case["expected"]["value"])
        check(mass, case["expected"]["mass"])
        return
    found = compute(case["loss"], dict(case["params"]), tokenizer, logits, labels)
    check(found, case["expected"])
    if "grad_norm" in case:
        found.backward()
        check(logits.grad.norm(), case["grad_norm"])
    if "grad" in case:
        check(logits.grad, case["grad"])
