"""`<nonum>` marks digits that are a label."""

import pytest
import torch

import numvalue
from numvalue.data import Example
from numvalue.eval import runner
from numvalue.inference.complete import Completion


@pytest.mark.parametrize("text", ["Option <nonum>3 costs 12", "Option<nonum> 3 costs 12"])
def test_a_label_gets_no_num_and_the_mark_no_token(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == "Option 3 costs<num> 12"


def test_a_label_gets_no_digit_loss(make_model, encode):
    model = make_model(losses={"ntl_was": 0.3}).train()
    batch = encode(("Which?", " Option <nonum>3 costs 12"))
    without_label = torch.ones_like(batch["labels"])
    without_label[:, :-2] = 0

    found, expected = (model(**batch, digit_weights=each).loss_terms["ntl_was"] for each in (None, without_label))

    assert found == expected > 0
    assert model(**encode(("Which?", " Option <nonum>3"))).loss_terms["ntl_was"] == 0


def test_an_answer_is_scored_without_the_mark(make_model, tokenizer, monkeypatch):
    monkeypatch.setattr(runner, "generate_all", lambda *_: [Completion(" Option 3", True, [])])

    assert numvalue.evaluate(make_model(), tokenizer, [Example("Which?", " Option <nonum>3")])["exact_match"] == 1


def test_a_plain_model_gets_the_bare_text_and_a_warning(make_backbone, base_tokenizer, caplog):
    marked, bare = numvalue.score(make_backbone(), base_tokenizer, ["Option <nonum>3:", "Option 3:"], [" 1"] * 2)

    assert marked == pytest.approx(bare) and "<nonum> is left out" in caplog.text


def test_a_tokenizer_whose_rule_lacks_the_mark_is_refused(request):
    model, tokenizer = numvalue.load(request.path.parent / "release/version-1/run")

    with pytest.raises(numvalue.NumValueError, match="attach to the backbone anew"):
        numvalue.complete(model, tokenizer, ["Option <nonum>3"])


def test_a_mark_that_no_number_follows_is_refused(make_model, tokenizer):
    with pytest.raises(numvalue.NumValueError, match="no number follows <nonum>"):
        numvalue.complete(make_model(), tokenizer, ["<nonum>Option 3"])


@pytest.mark.parametrize("mark", ["<nonum>", "<nonum> "])
def test_a_label_is_past_no_limit_and_has_no_length(make_model, tokenizer, mark):
    prompt = f"id {mark}{'7' * 40} is 12"

    results = numvalue.evaluate(make_model(encoder="mlp"), tokenizer, [Example(prompt, " 1")])

    assert [number.text for number in numvalue.find_numbers(prompt)] == ["12"]
    assert (list(results["by_length"]), results["fallback_count"]) == (["2"], 0)


def test_saved_predictions_ask_with_the_same_marks(make_model, tokenizer):
    numvalue.evaluate(make_model(), tokenizer, [Example("Option <nonum>3 costs", " 12")], out="scored")

    assert [each.prompt for each in numvalue.data.read("scored/predictions.jsonl")] == ["Option <nonum>3 costs"]
