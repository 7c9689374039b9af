import pytest
import torch
from torch import nn
from torch.testing import assert_close

import numvalue
from numvalue import NumValueError

VALUES = [
    "0",
    "1",
    "-1",
    "10",
    "1.0",
    "1.00",
    "0.1",
    "12",
    "21",
    "1e2",
    "1e-2",
    "1e20",
    "1" * 30,
    "1" * 29 + "2",
]


@numvalue.register_encoder("test-length")
class LengthEncoder(nn.Module):
    def __init__(self, config, width=None):
        super().__init__()
        self.linear = nn.Linear(3, width or config.embedding_size)
        self.register_buffer("scales", torch.tensor([1.0, 0.5, 0.25]), persistent=False)

    def forward(self, numbers):
        return self.linear((numbers.whole >= 0).sum(1, keepdim=True) * self.scales)


def test_different_values_get_different_vectors(model):
    values = ["0", "7", "-7", "12.5", "1e3"] if model.config.encoder == "quantile" else VALUES  # it reads no spelling
    assert torch.pdist(model.embed_numbers(values)).min() > 1e-3


def test_spellings_of_one_value_get_one_vector(model):
    assert_close(
        model.embed_numbers(["1,000", "007", ".5", "−2E+03"]),
        model.embed_numbers(["1000", "7", "0.5", "-2e3"]),
    )


def test_a_vector_does_not_depend_on_the_batch(model):
    assert_close(model.embed_numbers(VALUES), torch.cat([model.embed_numbers([value]) for value in VALUES]))
    assert model.embed_numbers([]).shape == (0, 32)


def test_the_constant_encoder_carries_no_value(make_model):
    assert torch.pdist(make_model(encoder="constant").embed_numbers(VALUES)).max() == 0


def test_encoder_scale_sizes_both_vectors_and_is_saved(make_model, encode, tmp_path):
    make_model(encoder_scale=3).save_pretrained(tmp_path)
    models = make_model(), numvalue.NumValueForCausalLM.from_pretrained(tmp_path)

    usual, scaled = (each(**encode(("12 =", " 3")), output_number_states=True).number_states for each in models)

    assert_close(scaled.embedded, 3 * usual.embedded)
    assert_close(scaled.projected.norm(dim=1), 3 * usual.projected.norm(dim=1))


def test_a_long_number_does_not_lengthen_the_short_ones_gru_runs(make_model, monkeypatch):
    model, steps, cell = make_model(encoder="gru"), [], torch.gru_cell
    monkeypatch.setattr(torch, "gru_cell", lambda inputs, *rest: steps.append(len(inputs)) or cell(inputs, *rest))

    model.embed_numbers([*map(str, range(100)), "9" * 1000])

    assert sum(steps) == 190 + 1000


@pytest.mark.parametrize("numbers", ["12", [1.5], ["1 2"]])
def test_embed_numbers_takes_only_number_strings(make_model, numbers):
    with pytest.raises(NumValueError):
        make_model().embed_numbers(numbers)


@pytest.mark.parametrize(
    ("options", "number", "message"),
    [
        (
            {"encoder": "mlp"},
            "1" * 33,
            "33 integer digits, but the mlp encoder holds 32.*max_integer_digits >= 33",
        ),
        ({"encoder": "mlp"}, "0." + "1" * 33, "max_fraction_digits >= 33"),
        ({"encoder": "mlp", "max_integer_digits": 2}, "1e100", "3 exponent digits"),
        ({"encoder": "gru"}, "1" * 1025, "max_digits >= 1025"),
    ],
)
def test_a_number_past_the_limits_is_refused_by_name(make_model, encode, options, number, message):
    model = make_model(**options)
    in_prompt, in_answer = encode(("1", ""), (f"x {number}", " 1")), encode(("1", ""), ("x", f" {number}"))

    for call in (
        lambda: model(**in_prompt),
        lambda: model(**in_answer),
        lambda: model(in_prompt["input_ids"]),
        lambda: model.generate(in_prompt["input_ids"], max_new_tokens=1),
    ):
        with pytest.raises(NumValueError, match=f"Row 1 .*{message}.*fallback"):
            call()
    with pytest.raises(NumValueError, match=message):
        model.embed_numbers([number])
    assert model.embed_numbers([number[:-1]]).isfinite().all()


def test_the_fallback_is_one_learned_vector_and_is_counted(make_model, encode, caplog):
    model = make_model(encoder="mlp", overflow="fallback").train()

    out = model(**encode((f"{'1' * 40} + {'2' * 50} + 3 =", " 1")), output_number_states=True)
    out.loss.backward()

    assert_close(out.number_states.embedded[0], out.number_states.embedded[1])
    assert out.fallback_count == 2
    assert "2 number(s) past" in caplog.text
    assert model.num_encoder.fallback.grad.abs().sum() > 0


def test_value_dropout_gives_its_share_of_given_numbers_the_fallback_in_training_only(make_model, encode):
    model, batch = make_model(encoder="mlp", value_dropout=0.25), encode(*[("1 + 2 + 3 + 4 =", " 10")] * 50)
    whole, trained = (model.train(mode)(**batch, output_number_states=True) for mode in (False, True))
    trained.loss.backward()

    dropped = (whole.number_states.embedded != trained.number_states.embedded).any(1)
    assert len(whole.number_states.embedded.unique(dim=0)) == 5
    assert len(trained.number_states.embedded[dropped].unique(dim=0)) == 1
    assert 30 < dropped.sum() < 70 and trained.number_states.given[dropped].all()
    assert model.num_encoder.fallback.grad.any() and trained.fallback_count is None


def test_the_models_own_long_number_never_crashes_a_batch(make_model, encode):
    model = make_model(encoder="mlp")
    batch = encode(("1 =", " " + "9" * 40))
    labels = batch.pop("labels")

    assert model(**batch, given_mask=labels == -100).fallback_count == 1


def test_a_registered_encoder_trains_and_reloads_with_its_buffers(make_model, encode, tmp_path):
    model = make_model(encoder="test-length").train()
    model(**encode(("12 + 7 =", " 19"))).loss.backward()
    model.save_pretrained(tmp_path)

    reloaded = numvalue.NumValueForCausalLM.from_pretrained(tmp_path)

    assert model.num_encoder.network.linear.weight.grad.abs().sum() > 0
    assert_close(reloaded.embed_numbers(["12", "5"]), model.embed_numbers(["99", "7"]))


def test_encoder_mistakes_are_named(make_model):
    with pytest.raises(NumValueError, match=r"Did you mean 'gru'.*--plugin"):
        make_model(encoder="gruu")
    with pytest.raises(NumValueError, match="unexpected keyword argument 'depth'"):
        make_model(encoder_options={"depth": 2})
    with pytest.raises(NumValueError, match=r"returned shape \(1, 5\)"):
        make_model(encoder="test-length", encoder_options={"width": 5}).embed_numbers(["1"])
    with pytest.raises(NumValueError, match="is taken"):
        numvalue.register_encoder("gru")(LengthEncoder)
