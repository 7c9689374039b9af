"""Markers, longer tokens, and the switch that splits digits."""

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

import numvalue
from numvalue import NumValueError, losses

TEXT = "It is 1480.5, or 7 (0) and x=-12 of 30%"


def scored_digits(tokenizer, **options):
    labels = torch.tensor([tokenizer.encode(TEXT)])
    loss = losses.create("ntl_was", tokenizer, shift=False, reduction="none", **options)
    return int((loss(torch.zeros(*labels.shape, len(tokenizer) + 28), labels) > 0).sum())


def test_digits_that_get_no_loss_are_reported_once_with_their_share(words, scored, caplog):
    loss = losses.create("ntl_was", words, shift=False)
    caplog.clear()
    loss(*scored("a 1 Ġ7"))
    assert not caplog.text

    for _ in range(2):
        loss(*scored("1 250 a"))

    assert caplog.text.count("75% of the digits") == 1
    assert "'250'" in caplog.text and "split_digits" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "joined", "apart"),
    [
        ([*"0123456789", "▁2"], ["1", "2"], ["1", "▁2"]),
        ([*"0123456789", *(f"##{digit}" for digit in range(10))], ["1", "##2"], ["1", "2"]),
        ([*"013456789", "<0x32>", "Ġ2"], ["1", "<0x32>"], ["1", "Ġ2"]),
    ],
)
def test_a_digit_that_begins_a_word_begins_a_number(word_tokenizer, tokens, joined, apart):
    tokenizer = word_tokenizer(tokens)
    loss, logits = losses.create("emd", tokenizer, shift=False, digit_exp=10), torch.full((1, 2, len(tokens)), -99.0)
    logits[..., 0] = 0

    found = [loss(logits, torch.tensor([tokenizer.convert_tokens_to_ids(each)])).item() for each in (joined, apart)]

    assert found == pytest.approx([(10 + 2) / 2, (1 + 2) / 2])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "splits_already"),
    [("distilbert/distilgpt2", False), ("google-t5/t5-small", False), ("HuggingFaceTB/SmolLM2-135M-Instruct", True)],
)
def test_after_the_split_every_digit_gets_a_loss_also_when_reloaded(name, splits_already, tmp_path, caplog):
    try:
        base = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} does not download")
    before, digits = (base.get_vocab(), base.encode(TEXT)), sum(map(str.isdigit, TEXT))

    assert (scored_digits(base) == digits) == splits_already
    assert ("in a sample of numbers get no digit loss" in caplog.text) != splits_already
    assert scored_digits(base, digit_level=False) >= scored_digits(base) + (not splits_already)

    caplog.clear()
    numvalue.split_digits(base).save_pretrained(tmp_path)
    AutoConfig.from_pretrained(name).save_pretrained(tmp_path)
    split = AutoTokenizer.from_pretrained(tmp_path)

    assert scored_digits(split) == digits and "digit loss" not in caplog.text
    assert split.decode(split.encode(TEXT)) == base.decode(before[1])
    assert split.encode("Plain words, as ever.") == base.encode("Plain words, as ever.")
    assert (base.get_vocab(), base.encode(TEXT)) == before


def test_a_split_that_would_change_the_text_is_refused(word_tokenizer):
    with pytest.raises(NumValueError, match="digit_level=False"):
        numvalue.split_digits(word_tokenizer(["?", *"0123456789", "7."]))


@pytest.mark.hub
def test_attach_splits_digits_and_still_reads_the_values():
    model, tokenizer = numvalue.attach("distilbert/distilgpt2", losses={"ntl_was": 0.3}, split_digits=True)
    ids = tokenizer("is 480", return_tensors="pt")["input_ids"]

    out = model(ids, labels=ids, output_number_states=True)

    assert tokenizer.convert_ids_to_tokens(ids[0]) == ["is", "<num>", "Ġ4", "8", "0"]
    torch.testing.assert_close(out.number_states.embedded, model.embed_numbers(["480"]))
    torch.testing.assert_close(
        out.loss_terms["ntl_was"], losses.create("ntl_was", tokenizer, shift=True)(out.logits, ids)
    )


@pytest.mark.parametrize("max_value", [None, 999])
def test_a_token_of_great_value_is_reported(word_tokenizer, caplog, max_value):
    tokenizer = word_tokenizer([*"0123456789", "66666666"])

    losses.create("ntl_was", tokenizer, shift=False, digit_level=False, max_value=max_value)

    assert ("worth 66666666" in caplog.text) == (max_value is None)
