import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import numvalue
from numvalue import NumValueError
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.numbers.digits import spelling_table
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.place_attention.bias import GAIN
from numvalue.modeling.place_attention.digit_roles import (
    E_MARK,
    EXPONENT,
    FRACTION,
    OPENING,
    ROLES,
    WHOLE,
    WORD,
    DigitRoles,
    RoleReader,
)
from numvalue.modeling.place_attention.length import Lengths

FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


def roles_of(tokens, length):
    """`#` is `<num>`, and `|` any word."""
    spellings = sorted(set(tokens))
    ids = torch.tensor([[spellings.index(token) for token in tokens]])
    reader = RoleReader(spelling_table([each.encode() for each in spellings]))
    return DigitRoles.of(reader.read(BackboneInputs(ids), torch.full_like(ids, length), None)[0])


def seen_by_backbone(model, **inputs):
    """The positions of the last pass, and the mask that its first layer got."""
    seen = {}
    with model.backbone.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True
    ):
        model(**inputs)
    return seen["position_ids"][0].tolist(), seen["attention_mask"][0]


@pytest.mark.parametrize(
    ("tokens", "length", "parts", "places"),
    [
        ("#/ 3/0/./2/|", 2, [OPENING, WHOLE, WHOLE, FRACTION, FRACTION, WORD], [2, 1, 0, 0, -1, 2]),
        ("#/ −/1/,/234/.5", 4, [OPENING, OPENING, WHOLE, WHOLE, WHOLE, FRACTION], [4, 4, 3, 3, 0, -1]),
        (
            "#/1/./5/e/-/3",
            -2,
            [OPENING, WHOLE, FRACTION, FRACTION, E_MARK, E_MARK, EXPONENT],
            [-2, -3, -3, -4, -2, -2, -3],
        ),
        ("#/7/ 8/9", 1, [OPENING, WHOLE, WORD, WORD], [1, 0, 1, 1]),
        ("|/3", 1, [WORD, WORD], [0, 0]),
    ],
)
def test_digits_count_down_from_the_length(tokens, length, parts, places):
    roles = roles_of(tokens.split("/"), length)

    assert (roles.part.tolist(), roles.place.tolist()) == (parts, places)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.from_regex(r"-?([0-9]{1,12}|[1-9],[0-9]{3})(\.[0-9]{1,9})?(e-?[0-9]{1,2})?", fullmatch=True))
def test_the_digits_at_their_places_add_up_to_the_value(make_model, tokenizer, number):
    model = make_model.shared = getattr(make_model, "shared", None) or make_model(place_attention=True)
    ids = torch.tensor([tokenizer.encode(f"it is {number} and")])
    layout = Layout.read(model, ids)

    roles = DigitRoles.of(RoleReader(model.spellings).read(BackboneInputs(ids), layout.spread(layout.lengths), None)[0])

    texts = [tokenizer.decode(token).strip() for token in ids[0]]
    digits = zip(texts, roles.place.tolist(), roles.is_digit, strict=True)
    total = math.fsum(int(text) * 10.0**place for text, place, counts in digits if counts and text.isdigit())
    assert total == pytest.approx(abs(float(number.replace(",", ""))), rel=1e-12, abs=0)
    assert (roles.part != WORD).nonzero()[:, 0].tolist() == list(range(layout.starts, layout.ends))


def test_a_number_takes_one_position(make_model, tokenizer):
    def positions(text, **options):
        ids = torch.tensor([tokenizer.encode(text)])
        return seen_by_backbone(make_model(place_attention=options), input_ids=ids, given_mask=ids > -1)[0]

    assert positions("12.5 + 7 =") == [0, 0, 0, 0, 0, 1, 2, 2, 3]
    assert positions("12.5 + 7 =", shared_position=False) == list(range(9))


def test_the_bias_equals_a_plain_computation(make_backbone, make_model, tokenizer):
    model = make_model(make_backbone(**FOUR_HEADS), place_attention={"below": 2, "above": 1, "chain_heads": 0})
    torch.nn.init.normal_(model.num_attention.tables, std=0.1)
    ids = torch.tensor([tokenizer.encode("1234567 + 1.5e2 =")])
    #          <num> 1  2  3  4  5  6  7  +  <num> 1  .  5  e  2  =
    places = [7, 6, 5, 4, 3, 2, 1, 0, 7, 3, 2, 2, 1, 3, 2, 7]
    indices = [0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 1, 1, 2, 0, 1, 0]
    digits, exponent = [*range(1, 8), 10, 11, 12], [13, 14]

    _, mask = seen_by_backbone(model, input_ids=ids, given_mask=ids > -1)

    learned = model.num_attention.tables[0] * GAIN
    for head, kind in enumerate(["local", "local", "global", "left"]):
        for query in range(len(places)):
            own = [-each for each in indices] if kind == "left" else places
            d = {key: own[key] - own[query] for key in digits if key <= query}
            far = {key: 1 if each < -2 else 2 for key, each in d.items() if not -2 <= each <= 1}
            table, expected = learned[head], torch.zeros(query + 1)
            for key in range(query + 1):
                if key in far:
                    count = list(far.values()).count(far[key])
                    expected[key] = table[far[key]] - math.log(count) if kind == "global" else -math.inf
                elif key in d or key in exponent:
                    expected[key] = table[d[key] + 5 if key in d else 0]
            expected = torch.nn.functional.pad(expected, (0, len(places) - query - 1), value=-math.inf)
            assert_close(mask[head, query].softmax(0), expected.softmax(0))


@pytest.mark.parametrize("projection", [True, False])
@pytest.mark.parametrize(
    ("shared", "ends"),
    [(" 5", ["", "6", "678901", "e9"]), (" 5.", [" it", "25", "2e9"]), (" 5e", [" it", "3", "-12"])],
)
def test_how_an_emitted_number_goes_on_changes_no_logit(make_model, tokenizer, answered, projection, shared, ends):
    model = make_model(place_attention=True, projection=projection)
    count = answered(shared)["input_ids"].shape[1]

    first, *others = (model(**answered(shared + end)).logits[:, :count] for end in ends)

    for other in others:
        assert_close(other, first, atol=1e-5, rtol=1e-5)


def test_training_feeds_the_true_length_and_returns_only_the_loss(make_model, encode):
    model, batch, fed = make_model(place_attention=True, projection=False), encode(("12 + 7 =", " 1.9e40")), []
    model.num_attention.register_forward_hook(
        lambda _, args, placed: fed.append(int(DigitRoles.of(placed[1][ROLES]).recent[0, -1, 0]))
    )

    output = model.train()(**batch, output_hidden_states=True, use_cache=True)
    assert (fed, list(output), list(output.loss_terms)) == ([41], ["loss", "loss_terms"], ["proj", "length"])

    assert model.eval()(**batch).logits is not None
    assert fed[1] == 41 and fed[2] != 41


def test_a_length_has_the_summed_probability_of_its_candidates():
    lengths = Lengths(torch.tensor([[3, 5, 5]] * 2), torch.tensor([[0.4, 0.35, 0.25]] * 2).log())

    assert lengths.likeliest().tolist() == [5, 5]
    assert_close(lengths.loss(torch.tensor([5, 9])), torch.tensor([-math.log(0.6), 0]))


@pytest.mark.parametrize("relative", [True, False])
def test_only_a_relative_length_reaches_past_the_trained_ones(make_model, encode, relative):
    model = make_model(place_attention={"relative_length": relative})

    term = model(**encode((f"{'9' * 100} + 7 =", " 1" + "0" * 100))).loss_terms["length"]

    assert (term > 0) == relative


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_sliding_cache_equals_no_cache(make_backbone, make_model, tokenizer, cache, attention):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    model = make_model(make_backbone("gemma3_text", {"attn_implementation": attention}, **layers), place_attention=True)
    prompt, answer = torch.tensor([tokenizer.encode("12 +")]), tokenizer.encode(" 1234.5 or 67")

    def logits(**options):
        options.update(max_new_tokens=len(answer), output_logits=True, return_dict_in_generate=True)
        return model.generate(prompt, prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - 4]], **options).logits

    assert_close(logits(cache_implementation=cache), logits(use_cache=False), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"bias": False}, {"below": 0}, {"global_heads": 9}, {"global_heads": 0}])
def test_each_option_changes_the_loss_and_leaves_no_weight_without_a_gradient(make_model, encode, options):
    usual, model = (make_model(place_attention=each).train() for each in (True, options))
    batch = encode(("123456789 + 7 =", " 123456796"))

    loss = model(**batch).loss
    loss.backward()

    assert loss != usual(**batch).loss
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"place_attention": {"global_head": 2}}, "no option 'global_head'.*global_heads"),
        ({"place_attention": {"below": -1}}, "below is -1"),
        ({"place_attention": "yes"}, "True, False or a dict"),
        ({"place_attention": True, "num_token": False}, "needs the state before a <num>"),
    ],
)
def test_a_bad_option_is_refused(make_model, options, message):
    with pytest.raises(NumValueError, match=message):
        make_model(**options)


def test_an_attention_function_without_a_bias_is_refused(make_backbone, make_model, encode):
    model, backbone = make_model(place_attention=True), make_backbone()
    for each in (model.backbone, backbone):
        each.config._attn_implementation = "flash_attention_2"

    with pytest.raises(NumValueError, match=r"flash_attention_2 takes no bias.*sdpa"):
        model(**encode(("1 +", " 2")))
    with pytest.raises(NumValueError, match="cannot take place_attention: flash_attention_2 takes no bias"):
        make_model(backbone, place_attention=True)


def test_without_the_projection_training_takes_one_pass(make_model, encode):
    model, passes = make_model(projection=False).train(), []
    model.backbone.register_forward_hook(lambda *_: passes.append(1))

    output = model(**encode(("12 + 7 =", " 19 or 3")), output_number_states=True)
    output.loss.backward()

    assert (len(passes), list(output.loss_terms), model.last_second_pass.kind) == (1, ["proj"], "none")
    assert_close(output.number_states.projected[2], output.number_states.projected[3])
    assert model.num_encoder.network.output.weight.grad.any() and model.num_projection.vector.grad.any()
    assert_close(output.logits[:, :8], model(**encode(("12 + 7 =", " 85 or 3"))).logits[:, :8])


def test_without_the_projection_fully_labelled_text_warns(make_model, encode, recwarn):
    model, batch = make_model(projection=False).train(), encode(("12 + 7 =", " 19"))

    model(**batch)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"f\(x\), so it may stay untrained"):
        model(batch["input_ids"], labels=batch["input_ids"])


def test_emitted_places_work_without_the_projection(make_model, tokenizer):
    model = make_model(projection=False, place_values=True, emitted_places=True, gentle_start=True)

    forward = numvalue.score(model, tokenizer, ["12 + 7 ="], [" 19"])[0]
    prompt, answer = torch.tensor([tokenizer.encode("12 + 7 =")]), tokenizer.encode(" 19")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    steps = model.generate(prompt, prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - 7]], **options).logits

    assert forward == pytest.approx(
        sum(float(each.log_softmax(1)[0, at]) for each, at in zip(steps, answer, strict=True)), abs=1e-4
    )
