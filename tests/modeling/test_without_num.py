"""`num_token=False`: place values alone."""

import peft
import pytest
import torch
from torch.testing import assert_close

import numvalue
from numvalue import NumValueError
from numvalue.modeling.numbers.place_values import PLACES
from numvalue.training.batch_loss import build_batch_loss
from numvalue.training.recipe import Method
from numvalue.training.recipe_files import load_recipe

PROMPTS = ["12.5 + 7 =", "mp3 is -345 and", "no numbers", "3"]
FULL = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


@pytest.fixture
def tokenizer(make_backbone, base_tokenizer):
    return numvalue.attach(make_backbone(), base_tokenizer, num_token=False)[1]


@pytest.fixture
def model(make_model, tokenizer):
    """A model that writes mostly digits."""
    model = make_model(num_token=False)
    head = model.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    head.bias.data[tokenizer.convert_tokens_to_ids(list("0123456789"))] = 6
    return model


def embedded(model, ids):
    """For ids that begin with `a3 12.5`."""
    embeddings = model.get_input_embeddings()(ids).clone()
    embeddings[0, [1, 2, 3, 5]] += model.num_encoder.places.weight[[0, 1, 0, PLACES]]
    return embeddings


def test_it_adds_one_table_and_no_token(make_model, tokenizer, base_tokenizer):
    model = make_model(num_token=False)

    assert [name for name, _ in model.named_parameters() if "backbone" not in name] == ["num_encoder.places.weight"]
    assert tokenizer.encode("12 + 7") == base_tokenizer.encode("12 + 7")
    assert model.config.vocab_size == len(base_tokenizer) and model.config.place_values


def test_one_pass_equals_a_plain_computation(model, encode):
    batch, weights = encode(("a3 12.5 =", " 19.5")), list(model.train().parameters())
    plain = model.backbone(inputs_embeds=embedded(model, batch["input_ids"]), labels=batch["labels"])

    out = model(**batch)

    assert_close((out.logits, out.loss, out.loss_terms), (plain.logits, plain.loss, {"proj": plain.loss}))
    assert_close(torch.autograd.grad(out.loss, weights), torch.autograd.grad(plain.loss, weights))
    assert model.last_second_pass.kind == "none"


def test_which_numbers_are_given(model, encode):
    batch = encode(("1 + 23 =", " 45"))
    ids, labels, columns = batch["input_ids"], batch["labels"], torch.arange(batch["input_ids"].shape[1])[None]

    def given(**inputs):
        return model(ids, **inputs, output_number_states=True).number_states.given.tolist()

    assert given() == given(labels=ids) == [False, False, False]
    assert given(labels=labels) == given(labels=ids.where(columns == columns.max(), -100)) == [True, True, False]
    assert given(labels=labels, given_mask=columns >= 0) == [True, True, False]
    assert given(given_mask=columns == columns.max() - 1) == [False, False, True]  # by its first token


@pytest.mark.parametrize("training", [False, True])
def test_an_answers_length_changes_no_logit_before_its_end(model, answered, training):
    def logits(answer):
        return model.train(training)(**answered(answer)).logits

    short, long = logits(" 19.5"), logits(" 1935")

    assert_close(short[:, :-2], long[:, :-2], rtol=0, atol=0)
    assert not torch.allclose(short[:, -2], long[:, -2])


@pytest.mark.parametrize("use_cache", [True, False])
def test_written_digits_get_no_place_and_leave_the_prompts_alone(model, tokenizer, use_cache):
    prompt = tokenizer("a3 12.5", return_tensors="pt")

    out = model.generate(**prompt, **FULL, use_cache=use_cache)

    assert tokenizer.decode(out.sequences[0, 6]).isdigit()
    assert_close(
        torch.stack(out.logits, 1), model.backbone(inputs_embeds=embedded(model, out.sequences)).logits[:, 5:-1]
    )


def test_padded_beams_equal_single_uncached_ones(model, tokenizer):
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 5, "num_beams": 3, "eos_token_id": None}

    together = model.generate(**batch, **options)[:, -5:]

    for prompt, row in zip(PROMPTS, together, strict=True):
        alone = model.generate(**tokenizer(prompt, return_tensors="pt"), **options, use_cache=False)
        assert row.tolist() == alone[0, -5:].tolist()


def test_scores_and_distributions_read_the_prompts_places(model, tokenizer, encode):
    batch = encode(("a3 12.5 =", " 19"))
    logits = model.backbone(inputs_embeds=embedded(model, batch["input_ids"])).logits[0, -3:-1]
    expected = logits.log_softmax(1)[[0, 1], batch["input_ids"][0, -2:]].sum()

    assert numvalue.score(model, tokenizer, ["a3 12.5 ="], [" 19"]) == pytest.approx([expected.item()], abs=1e-4)
    assert numvalue.perplexity(model, tokenizer, "12 + 7 = 19")["tokens"] == len(tokenizer.encode("12 + 7 = 19"))
    before = numvalue.predict_numbers(model, tokenizer, ["12.5 ="], samples=8, min_mass=0)[0].mass
    model.num_encoder.places.weight.data.zero_()
    assert numvalue.predict_numbers(model, tokenizer, ["12.5 ="], samples=8, min_mass=0)[0].mass != before > 0


def test_digits_right_after_a_prompt_leave_its_last_number_alone_in_scoring_and_training(model, tokenizer, encode):
    batch = encode(("a3 12.5", "7"))
    ids = batch["input_ids"]
    expected = model.generate(ids[:, :-1], **FULL).logits[0].log_softmax(1)[0, ids[0, -1]].item()

    trained = build_batch_loss(tokenizer, Method(name="places"), 0)(model, model, batch, None)["loss"].item()

    assert [*numvalue.score(model, tokenizer, ["a3 12.5"], ["7"]), -trained] == pytest.approx([expected] * 2, abs=1e-4)


def test_the_short_name_refuses_a_head(tiny_recipe):
    with pytest.raises(NumValueError, match="heads needs the state"):
        load_recipe(tiny_recipe, {"method.name": "places", "method.heads": {"size": 1}})


def test_an_adapter_and_a_warm_up_train_the_places(make_backbone, base_tokenizer, encode, tmp_path):
    make_backbone("phi").save_pretrained(tmp_path / "base")
    model = numvalue.attach(tmp_path / "base", base_tokenizer, num_token=False)[0]
    model, batch = peft.get_peft_model(model, numvalue.lora_config(model)).train(), encode(("12 + 7 =", " 19"))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    with numvalue.warm_up(model):
        model(**batch).loss.backward()
        torch.optim.AdamW(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "adapter")

    loaded, tokenizer = numvalue.load(tmp_path / "adapter")

    moved = [name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])]
    assert moved == ["base_model.model.num_encoder.modules_to_save.default.places.weight"]
    assert len(tokenizer) == loaded.config.vocab_size == len(base_tokenizer)
    assert_close(loaded(**batch).logits, model.eval()(**batch).logits)


def test_the_recipes_two_spellings_train_the_same_model(tiny_recipe, tmp_path):
    runs = [
        numvalue.train(tiny_recipe, out=tmp_path / key, overrides={f"method.{key}": value})
        for key, value in (("name", "places"), ("num_token", False))
    ]

    assert_close(*(numvalue.load(run.folder)[0].state_dict() for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"emitted_places": True}, {"heads": {"size": 1}}])
def test_what_needs_num_is_refused(make_model, model, options):
    with pytest.raises(NumValueError, match=f"{next(iter(options))} needs the state before a <num>"):
        make_model(num_token=False, **options)
    with pytest.raises(NumValueError, match=r"has no f\(x\)"):
        model.embed_numbers(["1"])


def test_a_tokenizer_that_writes_num_does_not_pass_in_silence(make_backbone, base_tokenizer):
    grown, marking = numvalue.attach(make_backbone(), base_tokenizer)

    with pytest.raises(NumValueError, match="Pass the backbone's own tokenizer"):
        numvalue.attach(make_backbone(), marking, num_token=False)
    with pytest.warns(UserWarning, match="gives no value"):
        numvalue.attach(grown.backbone, marking, num_token=False)
