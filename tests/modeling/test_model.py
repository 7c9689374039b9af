import copy
import threading

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from numvalue import NumValueError

pytestmark = pytest.mark.filterwarnings("error:In eval mode")

ROWS = [("12.5 + 7 =", " 19.5"), ("it is -3 and 4e2 =", " 7/13"), ("5 =", " no")]


def given(model, **inputs):
    return model(**inputs, output_number_states=True).number_states.given.tolist()


def gradients(model, *batches, **inputs):
    model.train().zero_grad()
    for batch in batches:
        model(**batch, **inputs).loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


def test_the_terms_equal_a_plain_computation(make_model, encode):
    model = make_model(emb_weight=0.5, proj_weight=2.0, rec_weight=3.0).train()
    batch = encode(("12.5 + 7 =", " 19.5 or 3"))
    ids, labels = batch["input_ids"], batch["labels"]
    columns = (ids[0] == model.config.num_token_id).nonzero().flatten()

    def plain(vectors):
        embeddings = model.get_input_embeddings()(ids).clone()
        embeddings[0, columns] = vectors
        return model.backbone(inputs_embeds=embeddings, labels=labels, output_hidden_states=True)

    embedded = model.embed_numbers(["12.5", "7", "19.5", "3"])
    first = plain(embedded)
    projected = model.num_projection(first.hidden_states[-1][0, columns[2:] - 1]).vectors
    second = plain(torch.cat([embedded[:2], projected]))
    rec = (1 - F.cosine_similarity(projected, embedded[2:].detach())).sum() / (labels != -100).sum()
    expected = 0.5 * first.loss + 2 * second.loss + 3 * rec
    out = model(**batch)

    assert_close(out.loss_terms, {"emb": first.loss, "proj": second.loss, "rec": rec})
    assert_close(out.logits, second.logits)
    assert_close(out.loss, expected)
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(out.loss, weights), torch.autograd.grad(expected, weights, materialize_grads=True))


@pytest.mark.parametrize("training", [False, True])
def test_an_answers_digits_change_no_logit_before_them(model, answered, training):
    def logits(answer):
        return model.train(training)(**answered(answer)).logits

    before, after = logits(" 19/45"), logits(" 85/45")
    if not model.config.projection and training and "labels" in answered(" 1"):
        assert before is None  # that pass has the true lengths
        return
    assert_close(before[:, :-6], after[:, :-6], rtol=0, atol=0)
    assert not torch.allclose(before[:, -6:], after[:, -6:])
    assert_close(before[:, :-1], logits(" 19/47")[:, :-1], rtol=0, atol=0)


@pytest.mark.parametrize("projection", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"encoder": "constant", "place_attention": {"shared_position": False, "relative_length": False}},
        {"place_attention": {"bias": False}, "heads": {"size": 1}},
        {"place_values": True, "emitted_places": True, "second_pass": "full"},
        {"encoder": "quantile", "given_digits": False, "heads": {"mixture": 1, "size": 1}},
    ],
)
def test_with_any_option_an_answers_length_changes_no_logit_before_it(make_model, answered, options, projection):
    model = make_model(**options, projection=projection)

    short, long = (model(**answered(answer)).logits for answer in (" 19", " 1985.5"))

    assert_close(short, long[:, : short.shape[1]], rtol=0, atol=1e-5)


def test_a_given_value_reaches_the_logits_at_its_num(model, encode):
    first, second = (model(**encode((f"x {value} =", " 1"))).logits[0, 1] for value in (12, 85))

    assert not torch.allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_text_without_numbers_gives_the_backbones_logits(make_backbone, make_model, tokenizer, attention):
    backbone = make_backbone(load_options={"attn_implementation": attention})
    ids = tokenizer("no numbers in mp3", return_tensors="pt")["input_ids"]
    expected = backbone(ids).logits

    logits = make_model(backbone)(ids).logits

    assert_close(logits[..., :-1], expected)
    assert (logits[..., -1] < expected.max(-1).values).all()
    assert backbone.config._attn_implementation == attention  # None would make attention look ahead


def test_which_numbers_are_given(model, encode):
    batch = encode(("1 + 23 =", " 45"))
    ids, labels = batch["input_ids"], batch["labels"]
    everything = torch.ones_like(ids, dtype=torch.bool)
    only_first = everything & (torch.arange(ids.shape[1]) == 0)
    last_digit = ids.where(torch.arange(ids.shape[1]) == ids.shape[1] - 1, -100)

    assert given(model, input_ids=ids) == [False, False, False]
    assert given(model, input_ids=ids, labels=labels) == [True, True, False]
    assert given(model, input_ids=ids, labels=ids) == [False, False, False]
    assert given(model, input_ids=ids, labels=last_digit) == [True, True, False]
    assert given(model, input_ids=ids, given_mask=everything) == [True, True, True]
    assert given(model, input_ids=ids, given_mask=everything, labels=labels) == [True, True, False]
    assert given(model, input_ids=ids, given_mask=only_first, labels=labels) == [True, False, False]


def test_a_num_in_the_prompt_whose_digits_are_labelled_is_emitted(model, tokenizer):
    ids = tokenizer("5 + 7 = 123", return_tensors="pt")["input_ids"]
    labels = ids.clone()
    labels[:, :-3] = -100

    assert ids[0, -4] == model.config.num_token_id
    assert given(model, input_ids=ids, labels=labels) == [True, True, False]


def test_the_eval_loss_is_the_cross_entropy_of_the_returned_logits(model, encode):
    batch = encode(*ROWS)

    out = model(**batch)

    assert_close(out.loss, F.cross_entropy(out.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()))
    trained = model.train()(**batch)
    assert out.loss_terms.get("emb", trained.loss_terms["proj"]) != out.loss_terms["proj"]
    assert_close(trained.loss, sum((out if model.config.projection else trained).loss_terms.values()))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_equals_single(model, encode, side):
    rows = [*ROWS, ("", "7 is first")]
    batch = encode(*rows, side=side)
    mask = batch["attention_mask"]

    logits = model(**batch, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits

    for index, row in enumerate(rows):
        assert_close(logits[index][mask[index] == 1], model(**encode(row)).logits[0], atol=1e-4, rtol=1e-4)


def test_micro_batches_add_up_to_the_whole_batch(model, encode):
    whole = encode(*ROWS)
    total = (whole["labels"][:, 1:] != -100).sum()

    parts = gradients(model, *(encode(row) for row in ROWS), num_items_in_batch=total)

    assert_close(parts, gradients(model, whole), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_keeps_the_gradients(model, encode, reentrant):
    expected = gradients(model, encode(*ROWS))
    calls = []
    model.backbone.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))

    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    assert_close(gradients(model, encode(*ROWS)), expected, atol=1e-5, rtol=1e-4)
    assert len(calls) == (4 if model.config.projection else 2)  # each pass ran again
    assert expected["num_encoder.network.output.weight"].abs().sum() > 0


@pytest.mark.parametrize(
    "row",
    [
        ("no numbers", " at all"),
        ("", "12 is first"),
        ("12 is", " first"),
        ("1 + 1 =", ""),
        ("a", " <num> b<num>"),
    ],
)
def test_odd_batches_give_every_weight_a_finite_gradient(model, encode, row):
    assert model.train()(**encode(row)).loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients(model, encode(row)).values())


def test_sixty_digits_train_the_gru(make_model, encode):
    found = gradients(make_model(encoder="gru"), encode(("1234567890" * 6 + " =", " 0." + "9" * 60)))

    assert all(gradient.isfinite().all() for gradient in found.values())
    assert found["num_encoder.network.whole.weight_hh_l0"].abs().sum() > 0
    assert found["num_encoder.fallback"].abs().sum() == 0


def test_number_states_show_f_and_proj(model, encode):
    batch = encode(*ROWS[:2])

    states = model(**batch, output_number_states=True).number_states

    assert_close(states.embedded, model.embed_numbers(["12.5", "7", "19.5", "-3", "4e2", "7", "13"]))
    assert_close(states.positions, (batch["input_ids"] == model.config.num_token_id).nonzero())
    for vectors in (states.embedded, states.projected):
        assert_close(vectors.square().mean(1).sqrt(), torch.full((7,), model.config.embedding_rms))
    assert model(**batch).number_states is None


def test_logits_to_keep_and_tuples_work_as_in_transformers(model, encode):
    ids = encode(ROWS[0])["input_ids"]
    logits = model(ids).logits

    assert_close(model(ids, logits_to_keep=2).logits, logits[:, -2:])
    assert_close(model(ids, logits_to_keep=torch.tensor([0, 3])).logits, logits[:, [0, 3]])
    assert_close(model(ids, return_dict=False)[0], logits)


def test_a_loss_made_from_the_logits_alone_is_refused(model, encode):
    logits = model.train()(encode(ROWS[0])["input_ids"]).logits

    with pytest.raises(NumValueError, match="L_emb and L_rec would be lost"):
        logits.sum().backward()


def test_training_in_eval_mode_warns(model, encode):
    with pytest.warns(UserWarning, match=r"model\.train\(\)"):
        model(**encode(ROWS[0])).loss.backward()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"inputs_embeds": torch.zeros(1, 4, 32)}, "not inputs_embeds"),
        ({"given_mask": torch.ones(1, 3, dtype=torch.bool)}, "given_mask has shape"),
        ({"labels": torch.ones(1, 3, dtype=torch.long)}, "labels has shape"),
        ({"shift_labels": torch.ones(1, 4, dtype=torch.long)}, "unshifted labels"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": True}, "packed rows"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "two dimensions"),
        ({"labels": torch.ones(1, 4, dtype=torch.long), "logits_to_keep": 1}, "not both"),
    ],
)
def test_inputs_that_would_be_misread_are_refused(make_model, inputs, message):
    with pytest.raises(NumValueError, match=message):
        make_model()(torch.tensor([[5, 6, 7, 8]]), **inputs)


def test_another_threads_call_does_not_get_our_vectors(make_model, encode):
    model = make_model()
    ours, theirs = encode(("12 + 7 =", " 19")), encode(("99 + 1 =", " 50"))
    expected = [copy.deepcopy(model)(**batch).logits for batch in (ours, theirs)]
    results = []

    def interrupt(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: results.append(model(**theirs).logits))
        thread.start()
        thread.join()

    handle = model.backbone.register_forward_pre_hook(interrupt)

    assert_close([model(**ours).logits, *results], expected)
