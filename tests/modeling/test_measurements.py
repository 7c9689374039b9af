"""The quantile encoder, `given_digits=False` and the mixture head."""

import copy

import numpy as np
import peft
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import numvalue
from numvalue import NumValueError
from numvalue.modeling.numbers.digits import NumberDigits
from numvalue.modeling.workarounds import CACHE
from numvalue.numerals import parse_numeral
from numvalue.training.models import build_model
from numvalue.training.recipe_files import load_recipe

ROWS = [("12.5 + 7 + 100 =", " 19.5 or 3"), ("it is -3", " 7/13"), ("no numbers", " 5")]
TEXTS = [f"it is {n} and 0" for n in range(0, 400, 3)]
ALL = {"encoder": "quantile", "given_digits": False, "heads": {"mixture": 1}}
FULL = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def digits(*texts):
    return NumberDigits.of([parse_numeral(text) for text in texts], torch.device("cpu"))


@pytest.fixture
def fitted(make_model):
    model = make_model(**ALL)
    model.fit_numbers(TEXTS, answers=[f" {n}" for n in range(1000, 1100)])
    return model


def features(model, *texts):
    seen, network = [], model.num_encoder.network
    with network.hidden.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network(digits(*texts))
    return seen[0]


def test_the_rank_is_that_among_the_training_numbers_and_ties_share_their_middle(fitted):
    ranks = (features(fitted, "0", "200", "399")[:, 0] + 2) / 4

    assert ranks.tolist() == pytest.approx([0.25, 0.75, 1], abs=0.01)


def test_near_values_get_near_vectors_and_those_past_the_knots_still_differ(fitted):
    low, near, far, *beyond = fitted.embed_numbers(["199.9", "200", "290", "1e4", "1e9", "1e999", "-1e999"])

    assert (low - near).norm() < (far - near).norm() / 5
    assert torch.stack(beyond).isfinite().all() and torch.pdist(torch.stack(beyond)).min() > 1e-3


def test_an_unfitted_encoder_and_bad_input_are_refused(make_model, encode):
    model = make_model(fitted=False, encoder="quantile", gentle_start=True)

    with pytest.raises(NumValueError, match=r"model\.fit_numbers"):
        model(**encode(ROWS[0]))
    with pytest.raises(NumValueError, match="found no number"):
        model.fit_numbers(["none"])
    with pytest.raises(NumValueError, match="list of strings"):
        model.fit_numbers("12")
    with pytest.raises(NumValueError, match="components is 0"):
        make_model(heads={"mixture": {"components": 0}})
    with pytest.raises(NumValueError, match="place_attention needs the digits"):
        make_model(given_digits=False, place_attention=True)


@pytest.mark.parametrize("adapter", [False, True])
def test_what_was_fitted_survives_casting_and_reloading(make_backbone, base_tokenizer, adapter, tmp_path):
    for each in (make_backbone(), base_tokenizer):
        each.save_pretrained(tmp_path / "base")
    model, tokenizer = numvalue.attach(tmp_path / "base", encoder_size=16, **ALL)
    model = peft.get_peft_model(model, numvalue.lora_config(model)) if adapter else model
    model.fit_numbers(["1000.001 1000.002 1000.003"], answers=["1234567.125", "1234567.25"])
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "out")

    def medians(model):
        found = numvalue.predict_numbers(model, tokenizer, ["1000.001 =", "1000.003 ="], head="mixture")
        return [each.median for each in found]

    again = numvalue.load(tmp_path / "out")[0]
    assert medians(again) == medians(model) and medians(model)[0] != medians(model)[1]
    assert medians(again.to(torch.bfloat16)) == pytest.approx([1234567.19] * 2, abs=0.1)
    assert again.config.format_version == 3


def test_the_backbone_gets_each_given_num_alone(make_model, encode):
    model, batch = make_model(given_digits=False, projection=False).train(), encode(("12.5 + -70 =", " 19"))
    ids, labels = batch["input_ids"], batch["labels"]
    kept = [0, 5, 6, 11, 12, 13, 14]
    embeddings = model.get_input_embeddings()(ids).clone()
    constant = model.num_projection(torch.zeros(1, 32)).vectors
    embeddings[0, [0, 6, 12]] = torch.cat([model.embed_numbers(["12.5", "-70"]), constant])
    plain = model.backbone(inputs_embeds=embeddings[:, kept], labels=labels[:, kept])

    out, lean = model(**batch, output_hidden_states=True), model(**batch, loss_only=True)

    assert out.logits.shape[:2] == out.hidden_states[0].shape[:2] == ids.shape
    assert_close(out.logits[:, kept], plain.logits)
    assert_close(out.logits[:, 4], out.logits[:, 0])
    weights = list(model.parameters())
    expected = plain.loss, torch.autograd.grad(plain.loss, weights, materialize_grads=True)
    for each in (out, lean):
        assert_close((each.loss, torch.autograd.grad(each.loss, weights, retain_graph=True)), expected, **CLOSE)


def test_a_token_that_holds_more_than_the_number_stays(make_backbone, base_tokenizer):
    tokenizer = copy.deepcopy(base_tokenizer)
    tokenizer.add_tokens(["5k", "5m"])
    model, tokenizer = numvalue.attach(make_backbone(vocab_size=len(tokenizer)), tokenizer, given_digits=False)

    kilo, mega = (numvalue.score(model, tokenizer, [text], [" 1"]) for text in ("12.5k =", "12.5m ="))

    assert kilo != mega


def test_a_cache_from_any_call_equals_the_whole_text(fitted, tokenizer):
    ids = tokenizer("12.5 + 700 and 31", return_tensors="pt")["input_ids"]
    whole = fitted.generate(ids, **FULL)
    part = fitted.generate(ids, **{**FULL, "max_new_tokens": 2})
    with torch.no_grad():
        prefix = fitted(ids[:, :6], given_mask=torch.ones(1, 6, dtype=torch.bool), use_cache=True)[CACHE]

    assert_close(whole.sequences[:, : ids.shape[1]], ids)
    assert prefix.get_seq_length() == 2
    assert_close(fitted.generate(ids, **FULL, **{CACHE: prefix}).logits, whole.logits, **CLOSE)
    rest = fitted.generate(part.sequences, **{**FULL, "max_new_tokens": 4, CACHE: part[CACHE]})
    assert_close(rest.logits, whole.logits[2:], **CLOSE)


def test_the_context_counts_the_tokens_that_are_kept(make_backbone, make_model, tokenizer):
    short = make_model(make_backbone("gpt2", max_position_embeddings=12), given_digits=False)
    short.generation_config.eos_token_id = tokenizer.eos_token = None

    (text,) = numvalue.complete(short, tokenizer, ["1234567890123 456789012345 ="], max_new_tokens=5)

    assert len(text) >= 3
    with pytest.raises(NumValueError, match="the row has 13 tokens"):
        numvalue.complete(short, tokenizer, [" 123" * 13])


def test_the_heads_loss_and_quantiles_are_those_of_its_mixture(fitted, tokenizer, encode):
    torch.nn.init.normal_(fitted.num_mixture.network.linear.weight, std=0.2)
    batch = encode(("12.5 + 7 =", " 1060.5"))
    out = fitted(**batch)
    weights, means, scales = out.head_predictions["mixture"][-1].detach().double().numpy()
    parts, weights = stats.logistic(means, scales), np.exp(weights)

    def z(value):
        return 2 * np.arcsinh((value - 1049.5) / (2 * 89.1 / 3.3))

    loss = -np.log(weights @ parts.pdf(z(1060.5))) + 2 * (weights @ means - z(1060.5)) ** 2
    (found,) = numvalue.predict_numbers(fitted, tokenizer, ["12.5 + 7 ="], head="mixture", samples=2000)

    assert out.loss_terms["mixture"].item() * (batch["labels"] != -100).sum() == pytest.approx(loss, rel=1e-4)
    for q in (1e-6, 0.05, 0.5, 0.99):
        assert weights @ parts.cdf(z(found.quantile(q))) == pytest.approx(q, rel=1e-3)
    assert np.median(found.samples) == pytest.approx(found.median, abs=5) and sum(found.probabilities.values()) > 0.999


def test_the_head_takes_one_pass_for_all_prompts_and_padding_changes_nothing(fitted, tokenizer, make_model):
    prompts, calls = [prompt for prompt, _ in ROWS], []
    alone = [numvalue.predict_numbers(fitted, tokenizer, [each], head="mixture")[0].mean for each in prompts]
    fitted.backbone.register_forward_hook(lambda *_: calls.append(1))

    together = [each.mean for each in numvalue.predict_numbers(fitted, tokenizer, prompts, head="mixture")]

    assert together == pytest.approx(alone, abs=1e-3) and len(set(alone)) == 3 and len(calls) == 1
    with pytest.raises(NumValueError, match="no mixture head named 'size'"):
        numvalue.predict_numbers(make_model(heads={"size": 1}), tokenizer, prompts, head="size")


def test_a_recipe_fits_both_parts_to_its_training_rows_and_never_again(tiny_recipe, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "".join(f"{n} =, {5000 + n}\n" for n in range(40)))
    changes = {"method": ALL, "data.file": str(tmp_path / "a.csv"), "training.max_steps": 1}
    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides=changes)
    further = load_recipe(tiny_recipe, {**changes, "backbone": {"name": str(tmp_path / "run")}})

    for model in (run.model, build_model(further, lambda: ["900 =", " 1"])[0]):
        assert features(model, "20")[0, 0].item() == pytest.approx(0, abs=0.3)
        (found,) = numvalue.predict_numbers(model, run.tokenizer, ["3 ="], head="mixture")
        assert found.median == pytest.approx(5020, abs=15)
