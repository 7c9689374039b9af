import copy
from collections import defaultdict
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import numvalue
from numvalue import NumValueError
from numvalue.inference.distribution import NumberDistribution
from numvalue.inference.search import NumberWriter, thin, written_number

PROMPT = "12.5 + 7 ="
PIECES = ["<num>", " ", " 3", "0", "7", "-", ".", ",", "e", "250", "5k", "x"]
LONGEST = 4


def fenced(model, tokenizer, pieces=PIECES, longest=LONGEST):
    """Make the model write only `pieces`, and end after `longest` of them. Returns their ids and each call's shape."""
    ids = [tokenizer.get_vocab().get(piece.replace(" ", "Ġ")) for piece in pieces]
    ids, start, shapes = [each for each in ids if each is not None], len(tokenizer.encode(PROMPT)), []

    def fence(module, args, kwargs, output):
        shapes.append(tuple(kwargs["input_ids"].shape))
        ended = "position_ids" in kwargs and kwargs["position_ids"].max() + 1 >= start + longest
        bias = torch.full_like(output.logits[0, 0], -torch.inf)
        bias[[tokenizer.eos_token_id] if ended else ids] = 0
        output.logits[:, -1] += bias

    model.register_forward_hook(fence, with_kwargs=True)
    return ids, shapes


@pytest.fixture(params=["plain", "numvalue"])
def pair(request, make_backbone, base_tokenizer):
    tokenizer = copy.deepcopy(base_tokenizer)
    tokenizer.add_tokens(["250", "5k"])
    backbone = make_backbone(vocab_size=len(tokenizer) + 3, initializer_range=0.1)
    return (backbone, tokenizer) if request.param == "plain" else numvalue.attach(backbone, tokenizer, encoder_size=16)


@torch.no_grad()
def listed(model, tokenizer, ids):
    """Every text that the fenced model can write, by whole passes, with the grammar's own finder."""
    prompt, chances = tokenizer.encode(PROMPT), torch.ones(1, dtype=torch.float64)
    for size in range(LONGEST):
        rows = torch.tensor([[*prompt, *each] for each in product(ids, repeat=size)])
        ours = {"given_mask": (torch.arange(rows.shape[1]) < len(prompt)).expand_as(rows)}
        ours = ours if isinstance(model, numvalue.NumValueForCausalLM) else {}
        logits = model(input_ids=rows, logits_to_keep=1, **ours).logits
        chances = (chances[:, None] * logits[:, -1, ids].softmax(1)).flatten()
    found = defaultdict(float)
    for text, chance in zip(tokenizer.batch_decode(list(product(ids, repeat=LONGEST))), chances.tolist(), strict=True):
        numbers = numvalue.find_numbers(text.removeprefix("<num>").removeprefix(" "))
        if numbers and numbers[0].start == 0:
            found[numbers[0].value] += chance
    return found


def test_it_agrees_with_the_exact_distribution(pair):
    exact = listed(*pair, fenced(*pair)[0])
    mass = sum(exact.values())
    values = np.array(sorted(exact))
    below = np.cumsum([exact[value] / mass for value in values])

    (wide,), (narrow,) = (numvalue.predict_numbers(*pair, [PROMPT], samples=count) for count in (20_000, 64))

    assert {Decimal(each) for each in ("3250", "-0.7", "7e7", "75")} < exact.keys() and mass < 0.8
    assert wide.mass == pytest.approx(mass, rel=1e-4)
    assert wide.probabilities == pytest.approx({value: exact[value] / mass for value in values}, abs=2e-6)
    for q in (0.05, 0.5, 0.95):
        assert wide.quantile(q) == float(values[np.searchsorted(below, q)])
    estimated = np.cumsum([narrow.probabilities.get(value, 0) for value in values])
    assert len(narrow.probabilities) < len(values) and np.abs(estimated - below).max() < 0.05


def test_the_mean_is_exact_where_no_value_is_rare_and_the_prompt_is_read_once(model, tokenizer):
    _, shapes = fenced(model, tokenizer, ["7", "0"], longest=2)

    (found,) = numvalue.predict_numbers(model.train(), tokenizer, [PROMPT], samples=4000)

    assert shapes == [(1, len(tokenizer.encode(PROMPT))), (2, 1), (4, 1)] and model.training
    assert list(found.probabilities) == [0, 7, 70, 77] and found.mass == pytest.approx(1)
    assert found.mean == pytest.approx(sum(float(value) * share for value, share in found.probabilities.items()))
    assert np.mean(found.samples) == pytest.approx(found.mean, abs=2) and len(found.samples) == 4000


def test_a_stray_value_does_not_carry_off_the_mean():
    found = NumberDistribution({Decimal(5): 0.5, Decimal(7): 0.5, Decimal("1e99"): 1e-9}, 256, [0], None)

    assert found.mean == pytest.approx(6) and found.quantile(1) == 1e99


def test_a_result_depends_on_its_prompt_and_seed_alone(model, tokenizer):
    def run(prompts, seed=0):
        return numvalue.predict_numbers(model, tokenizer, prompts, samples=8, seed=seed, min_mass=0)[-1].probabilities

    assert run([PROMPT]) == run(["it is", PROMPT]) != run([PROMPT], seed=1)


def test_prompts_may_come_from_an_iterator_and_their_draws_are_independent(model, tokenizer):
    fenced(model, tokenizer, ["7", "0"], longest=2)

    a, b = numvalue.predict_numbers(model, tokenizer, iter([PROMPT, "12.5 + 8 ="]), samples=2000, seed=np.int64(1))

    assert abs(np.corrcoef(a.samples, b.samples)[0, 1]) < 0.1
    assert len(numvalue.complete(model, tokenizer, iter([PROMPT]), max_new_tokens=1)) == 1
    with pytest.raises(NumValueError, match="Give one share"):
        a.quantile([0.05, 0.95])


@pytest.mark.parametrize("prompt", ["it is ", "it is 1"])
def test_a_number_needs_its_space_after_a_space_or_a_digit(make_backbone, base_tokenizer, prompt):
    model = make_backbone()
    fenced(model, base_tokenizer, ["7", " 3"], longest=2)

    (found,) = numvalue.predict_numbers(model, base_tokenizer, [prompt])

    assert {str(value)[0] for value in found.probabilities} == {"3"}


def test_a_model_that_writes_no_number_is_reported_and_the_other_results_are_kept(model, tokenizer, caplog):
    prompts = ["it is", PROMPT]
    masses = [each.mass for each in numvalue.predict_numbers(model, tokenizer, prompts, samples=8, min_mass=0)]
    worse = masses.index(min(masses))

    found = numvalue.predict_numbers(model, tokenizer, prompts, samples=8, min_mass=sum(masses) / 2)

    assert f"1 prompt(s) have no prediction. prompts[{worse}]" in caplog.text
    assert found[worse].mass == masses[worse] and np.isfinite(found[1 - worse].median)
    for figure in ("mean", "median", "samples", "probabilities"):
        with pytest.raises(NumValueError, match="writes a number with probability"):
            getattr(found[worse], figure)


def test_numbers_past_the_budget_are_reported_and_not_cut(model, tokenizer, caplog):
    fenced(model, tokenizer, ["7"], longest=5)

    short, long = (numvalue.predict_numbers(model, tokenizer, [PROMPT], max_new_tokens=size)[0] for size in (5, 6))

    assert (short.mass, long.median) == (0, 77777) and caplog.text.count("Raise max_new_tokens") == 1


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (PROMPT, {}, "list of prompts"),
        (pd.DataFrame({"prompt": [PROMPT]}), {}, "not a table"),
        ([PROMPT], {"min_mass": None}, "min_mass is None"),
        ([""], {}, r"prompts\[0\]: the prompt is empty"),
        ([PROMPT], {"samples": 0}, "samples is 0"),
        ([PROMPT], {"min_mass": 5}, "min_mass is 5"),
    ],
)
def test_bad_input_is_named(make_model, tokenizer, prompts, options, message):
    with pytest.raises(NumValueError, match=message):
        numvalue.predict_numbers(make_model(), tokenizer, prompts, **options)


def test_thinning_keeps_each_weight_in_expectation():
    weights, rng, total = np.array([0.5, 0.01, 0.2, 0.0, 0.1, 0.04, 0.15]), np.random.default_rng(0), np.zeros(7)

    for _ in range(2000):
        kept, new = thin(weights, 3, 0, rng)
        total[kept] += new
        assert len(kept) == 3 and new[0] == 0.5

    assert total / 2000 == pytest.approx(weights, abs=0.01)


@pytest.fixture(scope="module")
def writer(base_tokenizer):
    return NumberWriter(base_tokenizer.backend_tokenizer, len(base_tokenizer))


@given(st.lists(st.sampled_from([*"019-−.,eE+ x", "000", ",250"]), max_size=7).map("".join))
def test_the_writer_ends_a_number_where_the_grammar_does(writer, base_tokenizer, text):
    so_far, written = b"", None
    for token in [*base_tokenizer.encode(text), base_tokenizer.eos_token_id]:
        options = writer.after(so_far, spaced=False)
        if token not in options.going_on:
            written = next((written_number(so_far, *key) for key, ids in options.ending.items() if token in ids), None)
            break
        so_far += writer.spellings[token]

    # To the grammar 1.2.3 is no number, but a writer has ended at the second dot.
    numbers = numvalue.find_numbers((written + "." if text.count(".") > 1 and written else text).removeprefix(" "))
    assert written == (numbers[0].text if numbers and numbers[0].start == 0 else None)
