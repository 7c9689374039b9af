import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, TextIteratorStreamer, pipeline

from numvalue import NumValueError
from numvalue.modeling.numbers.place_values import PLACES
from numvalue.modeling.workarounds import CACHE

PROMPTS = ["12.5 + 7 =", "3", "it is -345 and 4e2 and", "no numbers", "5 =<num>", "<num>"]
FULL = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(params=["paper", "place values", "emitted places", "measurements"])
def model(request, make_model, tokenizer):
    """A model that writes mostly `<num>` and digits."""
    options = {"place_values": "place" in request.param, "emitted_places": "emitted" in request.param}
    if request.param == "measurements":
        options = {"encoder": "quantile", "given_digits": False, "heads": {"mixture": 1}}
    model = make_model(**options)
    head = model.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    head.bias.data[tokenizer.convert_tokens_to_ids(list("0123456789"))] = 4
    head.bias.data[model.config.num_token_id] = 6.5
    return model


@pytest.fixture
def batch(tokenizer):
    return tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")


@torch.no_grad()
def plain_greedy(model, tokenizer, ids, steps):
    """Decoding written out: one embedding appended at a time, with no cache and no hooks."""
    num = model.config.num_token_id
    embeddings = model.get_input_embeddings()(ids)
    embeddings[ids == num] = model.embed_numbers(["12.5", "7"])
    if model.config.place_values:
        embeddings[0, [1, 2, 4, -1]] += model.num_encoder.places.weight[[1, 0, PLACES, 0]]  # of "12.5 + 7"
    if not model.config.given_digits:
        embeddings = embeddings[:, [0, 5, 6]]
    logits, left = [], None
    for _ in range(steps):
        out = model.backbone(inputs_embeds=embeddings, output_hidden_states=True)
        logits.append(out.logits[:, -1])
        token = logits[-1].argmax(-1)
        emitted = model.num_projection(out.hidden_states[-1][:, -1])
        following = emitted.vectors if token == num else model.get_input_embeddings()(token)
        if token == num and model.config.emitted_places:
            left = int(emitted.digit_logits.argmax()) + 1
        elif left is not None and tokenizer.decode(token).isdigit():
            left = max(left - 1, 0)
            following = following + model.num_encoder.places.weight[left]
        else:
            left = None
        embeddings = torch.cat([embeddings, following[:, None]], 1)
    return tuple(logits)


def test_greedy_decoding_equals_the_plain_loop(model, tokenizer):
    ids = tokenizer("12.5 + 7", return_tensors="pt")["input_ids"]

    out = model.generate(ids, **FULL)

    assert (out.sequences[:, ids.shape[1] : -1] == model.config.num_token_id).sum() >= 2
    assert_close(out.logits, plain_greedy(model, tokenizer, ids, 10), **CLOSE)


def test_forward_agrees_with_generate_until_the_second_emitted_number(model, tokenizer):
    ids = tokenizer("12.5 + 7 =", return_tensors="pt")["input_ids"]
    out, start = model.generate(ids, **FULL), ids.shape[1]
    second = (out.sequences[0, start:] == model.config.num_token_id).nonzero()[1].item()

    logits = model(out.sequences, given_mask=torch.arange(start + 10)[None] < start).logits

    assert_close(logits[0, start - 1 : start + second], torch.cat(out.logits[: second + 1]), **CLOSE)


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
    ],
    ids=["greedy", "sampling", "beams", "beam sampling"],
)
@pytest.mark.parametrize("other", [{"use_cache": False}, {"cache_implementation": "static"}], ids=["none", "static"])
def test_every_cache_gives_the_same_result(model, batch, mode, other):
    def generate(**options):
        torch.manual_seed(1)
        return model.generate(**batch, **FULL, **mode, **options)

    expected, found = generate(), generate(**other)

    assert (expected.sequences[:, -10:-1] == model.config.num_token_id).sum() > len(PROMPTS)
    assert_close(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)


@pytest.mark.parametrize("beams", [1, 3])
def test_left_padded_equals_single(model, tokenizer, batch, beams):
    together = torch.stack(model.generate(**batch, **FULL, num_beams=beams).logits, 1)

    for row, prompt in enumerate(PROMPTS):
        alone = model.generate(**tokenizer(prompt, return_tensors="pt"), **FULL, num_beams=beams)
        assert_close(together[row * beams : (row + 1) * beams], torch.stack(alone.logits, 1), **CLOSE)


def test_continuing_from_a_returned_cache_equals_one_call(model, tokenizer):
    ids = tokenizer("12.5 + 7 =", return_tensors="pt")["input_ids"]
    whole = model.generate(ids, **FULL)
    assert model.config.num_token_id in whole.sequences[0, -10:-1]  # so some part ends in an emitted <num>

    for steps in range(1, 10):
        part = model.generate(ids, **{**FULL, "max_new_tokens": steps})
        rest = model.generate(part.sequences, **{**FULL, "max_new_tokens": 10 - steps, CACHE: part[CACHE]})
        assert_close(rest.logits, whole.logits[steps:], **CLOSE)


def filled(model, ids, **inputs):
    with torch.no_grad():
        return model(ids, use_cache=True, **{CACHE: DynamicCache()}, **inputs)[CACHE]


def test_a_cached_prefix_equals_the_whole_prompt(model, tokenizer):
    ids = tokenizer("12.5 + 7 =", return_tensors="pt")["input_ids"]
    prefix = ids[:, :6]
    cache = filled(model, prefix, given_mask=torch.ones_like(prefix, dtype=torch.bool))

    found = model.generate(ids, **FULL, **{CACHE: copy.deepcopy(cache)})

    assert_close(found.logits, model.generate(ids, **FULL).logits, **CLOSE)


def test_a_hand_written_cached_loop_equals_generate(model, tokenizer):
    ids = tokenizer("12.5 + 7 =", return_tensors="pt")["input_ids"]
    out = model(ids, given_mask=torch.ones_like(ids, dtype=torch.bool), use_cache=True)

    for expected in model.generate(ids, **FULL).logits:
        assert_close(out.logits[:, -1], expected, **CLOSE)
        out = model(out.logits[:, -1:].argmax(-1), use_cache=True, **{CACHE: out[CACHE]})


def test_a_cache_that_would_be_wrong_is_refused(model, tokenizer):
    ids = tokenizer("12.5 + 7 =", return_tensors="pt")["input_ids"]
    marks = torch.ones_like(ids, dtype=torch.bool)
    cropped = filled(model, ids, given_mask=marks)
    cropped.crop(-2)

    for cache, message in (
        (filled(model, ids[:, :6]), "without given_mask"),
        (filled(model, ids[:, :3], given_mask=marks[:, :3]), "ends inside a number"),
        (filled(model.backbone, ids[:, :6]), "filled by another model"),
        (cropped, "cropped"),
    ):
        with pytest.raises(NumValueError, match=message):
            model.generate(ids, **FULL, **{CACHE: cache})
    with pytest.raises(NumValueError, match="only the first new token"):
        model(ids[:, 5:], **{CACHE: filled(model, ids[:, :5])})


def test_given_mask_can_withhold_the_prompts_values(model, tokenizer):
    ids = tokenizer("it is 12 =", return_tensors="pt")["input_ids"]

    out = model.generate(ids, given_mask=torch.zeros_like(ids, dtype=torch.bool), **FULL)

    assert_close(out.logits[0], model(ids).logits[:, -1], **CLOSE)
    assert not torch.allclose(out.logits[0], model.generate(ids, **FULL).logits[0], atol=1e-2)


@pytest.mark.parametrize("use_cache", [True, False])
def test_an_emitted_number_may_pass_the_limits(model, tokenizer, use_cache):
    model.config.max_digits = 2
    forced = tokenizer.encode(" 12345 6")
    ids = tokenizer("1 =", return_tensors="pt")["input_ids"]

    out = model.generate(
        ids,
        max_new_tokens=len(forced),
        use_cache=use_cache,
        prefix_allowed_tokens_fn=lambda _, written: [forced[len(written) - ids.shape[1]]],
    )

    assert tokenizer.decode(out[0], skip_special_tokens=True) == "1 = 12345 6"


def test_streamers_and_pipelines_give_the_text_without_markers(model, tokenizer):
    inputs = tokenizer(PROMPTS[0], return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
    options = {"max_new_tokens": 10, "do_sample": False, "no_repeat_ngram_size": 2}

    expected = tokenizer.decode(model.generate(**inputs, **options, streamer=streamer)[0], skip_special_tokens=True)
    piped = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")(
        PROMPTS[:3], batch_size=3, **options
    )

    assert "".join(streamer) == piped[0][0]["generated_text"] == expected
    assert expected.startswith(PROMPTS[0]) and len(expected) > len(PROMPTS[0]) and "<num>" not in expected


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"prompt_lookup_num_tokens": 3}, "assisted_generation"),
        ({"assistant_model": "itself"}, "assisted_generation"),
        ({"prefill_chunk_size": 2}, "prefill_chunk_size"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"token_healing": True}, "token_healing"),
        ({"inputs_embeds": torch.zeros(1, 2, 32)}, "inputs_embeds"),
        ({"custom_generate": print}, "custom_generate"),
        ({"cache_implementation": "paged"}, "continuous batching"),
    ],
)
def test_a_mode_that_would_be_silently_wrong_is_refused(model, tokenizer, options, name):
    options = {key: model if key == "assistant_model" else value for key, value in options.items()}

    with pytest.raises(NumValueError, match=f"cannot generate with {name}"):
        model.generate(**tokenizer("1 + 1 =", return_tensors="pt"), max_new_tokens=2, **options)


def test_a_refused_mode_is_also_found_in_the_models_own_settings(model, tokenizer):
    with pytest.raises(NumValueError, match="continuous batching"):
        model.generate_batch([tokenizer.encode("1 + 1 =")])
    model.generation_config.prefill_chunk_size = 2
    with pytest.raises(NumValueError, match="prefill_chunk_size"):
        model.generate(**tokenizer("1 + 1 =", return_tensors="pt"), max_new_tokens=2)


def writing(tokens, width):
    """A logits processor that makes the model write these."""
    return lambda ids, scores: scores.index_fill(1, torch.tensor(tokens[ids.shape[1] - width]), 1e4)


@pytest.mark.parametrize(
    ("stop", "expected"), [("Step 2", " 1 Step 2"), ("1 Step 2 m", " 1 Step 2 m"), ("7", " 1 Step 2 more")]
)
def test_a_stop_string_matches_across_num(make_model, tokenizer, stop, expected):
    ids, tokens = tokenizer("7", return_tensors="pt")["input_ids"], tokenizer.encode(" 1 Step 2 more")
    options = {"max_new_tokens": len(tokens), "logits_processor": [writing(tokens, ids.shape[1])]}

    written = make_model().generate(ids, stop_strings=[stop], tokenizer=tokenizer, **options)

    assert tokenizer.decode(written[0], skip_special_tokens=True) == "7" + expected


def test_a_cache_goes_on_after_generate_has_cropped_its_last_step(model, tokenizer):
    ids = tokenizer("12 + 7 =", return_tensors="pt")["input_ids"]
    exact, further = (model.generate(ids, **{**FULL, "max_new_tokens": count}) for count in (4, 5))
    further[CACHE].crop(-1)  # as on MPS and compiled CUDA, where generate() learns of the end one step late
    more = torch.cat([exact.sequences, ids], 1)

    assert_close(*(model.generate(more, **FULL, **{CACHE: each[CACHE]}).logits for each in (further, exact)))


def test_phi3_generates_across_the_length_at_which_its_rope_changes(make_model, make_backbone, tokenizer):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    model = make_model(make_backbone("phi3", rope_parameters=factors, original_max_position_embeddings=12))
    ids, tokens = tokenizer("12 + 7 =", return_tensors="pt")["input_ids"], tokenizer.encode(" 1 2 3 4 5")
    options = {**FULL, "logits_processor": [writing(tokens, ids.shape[1])]}

    assert_close(*(model.generate(ids, use_cache=each, **options).logits for each in (True, False)), **CLOSE)


def test_a_bare_forward_says_that_it_differs_from_generate(make_model, tokenizer, recwarn):
    model, ids = make_model(), tokenizer("Half of 90 is", return_tensors="pt")["input_ids"]
    first = model.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]
    given, emitted = (model(ids, given_mask=torch.full_like(ids, each).bool()).logits for each in (1, 0))
    model(ids[:, :3])  # no number
    assert not [each for each in recwarn if "given_mask" in str(each.message)]

    with pytest.warns(UserWarning, match="pass given_mask"):
        bare = model(ids).logits

    torch.testing.assert_close(given[:, -1], first)
    assert torch.equal(bare, emitted) and not torch.allclose(bare[:, -1], first, atol=0.01)
