"""Registered heads. `size` is in conftest.py."""

import json
from pathlib import Path

import peft
import pytest
import torch
import yaml
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import numvalue
from numvalue import NumValueError

ROWS = [("12.5 + 7 =", " 19.5"), ("it is -3 and 4e2 =", " -7 or 1,300"), ("5 =", " no")]


@pytest.fixture
def model(make_model):
    return make_model(heads={"size": {"weight": 0.5, "width": 3}}, place_values=True, emitted_places=True)


def head(forward=lambda self, states: states[:, 0], loss=lambda self, prediction, numbers: prediction):
    """A class with these methods, registered as `trial`."""
    members = {"__init__": lambda self, config: nn.Module.__init__(self), "forward": forward, "loss": loss}
    return numvalue.register_head("trial")(type("Trial", (nn.Module,), members))


def test_the_term_and_its_gradients_equal_a_plain_computation(make_model, encode):
    model, batch = make_model(heads={"size": 0.5}).train(), encode(("12.5 + 7 =", " -19.5 or 3"))
    ids, size = batch["input_ids"], model.num_size.network
    columns = (ids[0] == model.config.num_token_id).nonzero().flatten()
    embeddings = model.get_input_embeddings()(ids).clone()
    embeddings[0, columns] = model.embed_numbers(["12.5", "7", "-19.5", "3"])
    states = model.backbone(inputs_embeds=embeddings, output_hidden_states=True).hidden_states[-1]
    predicted = size(states[0, columns[2:] - 1])
    errors = predicted[:, 0] - torch.tensor([-19.5, 3]).asinh()
    expected = (errors.square() / size.noise.exp() + size.noise).sum() / (batch["labels"] != -100).sum()

    out = model(**batch)

    terms, weights = out.loss_terms, list(model.parameters())
    assert_close(terms["size"], expected)
    assert_close(out.head_predictions["size"][2:], predicted)
    assert_close(out.loss, terms["emb"] + terms["proj"] + terms["rec"] + 0.5 * expected)
    assert_close(*(torch.autograd.grad(each, weights, materialize_grads=True) for each in (terms["size"], expected)))
    assert_close(model.eval()(**batch).loss, terms["proj"])


@pytest.mark.parametrize("training", [False, True])
def test_an_answer_changes_no_prediction_or_logit_before_it(model, answered, training):
    def run(answer):
        out = model.train(training)(**answered(answer))
        return out.head_predictions["size"], out.logits[:, :-6]

    (before, logits), (after, other_logits) = run(" 19/45"), run(" 85/45")

    assert_close((before[:3], logits), (after[:3], other_logits), rtol=0, atol=0)
    assert not torch.allclose(before[3], after[3])  # the second number's head may see the first


def test_a_prompt_that_ends_in_num_gives_the_prediction_for_the_answer(model, encode, tokenizer):
    ids = tokenizer("12.5 + 7 =<num>", return_tensors="pt")["input_ids"]

    asked = model(ids, given_mask=torch.ones_like(ids, dtype=torch.bool)).head_predictions["size"]

    assert_close(asked, model(**encode(*ROWS, side="right")).head_predictions["size"][:3])


@pytest.mark.parametrize("row", [("no numbers", " here"), ("1 + 1 =", " no"), ("1 + 1 =", " " + "9" * 40)])
def test_with_no_number_to_learn_the_term_is_zero_and_each_weight_has_a_gradient(make_model, encode, row):
    model = make_model(heads={"size": 1}, max_digits=30, overflow="fallback").train()

    out = model(**encode(row))
    out.loss.backward()

    assert out.loss_terms["size"] == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.num_size.parameters())


def test_accumulated_gradients_equal_one_batchs(model, encode):
    whole = encode(*ROWS)
    total, weights = (whole["labels"] != -100).sum(), list(model.train().parameters())

    parts = sum(model(**encode(row), num_items_in_batch=total).loss for row in ROWS)

    assert_close(*(torch.autograd.grad(loss, weights) for loss in (parts, model(**whole).loss)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_head_is_saved_and_loaded(model, encode, tmp_path, dtype):
    model.save_pretrained(tmp_path)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)

    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 3
    assert_close(loaded.num_size.state_dict(), model.num_size.state_dict())
    predictions = [each(**encode(*ROWS)).head_predictions for each in (loaded, model)]
    assert_close(*predictions, atol=1e-6 if dtype is torch.float32 else 0.05, rtol=0)


@numvalue.register_head("with-constants")
class WithConstants(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config.state_size, 1)
        self.register_buffer("years", torch.arange(2015.0, 2025.0))
        self.register_buffer("large", torch.tensor(1e5), persistent=False)
        self.register_buffer("huge", torch.tensor(1e50, dtype=torch.float64), persistent=False)

    def forward(self, states):
        return self.linear(states)

    def loss(self, prediction, numbers):
        return (torch.bucketize(numbers.value, self.years) > 0).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_heads_constants_are_not_rounded_to_the_backbones_dtype(make_backbone, make_model, encode, tmp_path, dtype):
    model = make_model(make_backbone(load_options={"dtype": dtype}), heads={"with-constants": 1}).train()
    model.save_pretrained(tmp_path)
    expected = dict(WithConstants(model.config).named_buffers())

    for each in (AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype), model):
        numvalue.lora_config(each)
        assert_close(dict(each.get_submodule("num_with-constants.network").named_buffers()), expected, rtol=0, atol=0)
    model(**encode(*ROWS)).loss.backward()
    assert model.get_submodule("num_with-constants.network.linear").weight.grad is not None  # or else DDP would wait


def test_a_checkpoint_needs_its_head_as_it_was(model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(NumValueError, match="load cannot change heads"):
        numvalue.load(tmp_path, heads={})

    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"size"', '"gone"'))
    with pytest.raises(NumValueError, match=r"no head 'gone'.*--plugin"):
        numvalue.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_trains_saves_and_merges_a_head(make_backbone, base_tokenizer, encode, tmp_path, dtype):
    make_backbone().save_pretrained(tmp_path / "base")
    model = numvalue.attach(tmp_path / "base", base_tokenizer, encoder_size=16, heads={"size": 1}, dtype=dtype)[0]
    model, batch = peft.get_peft_model(model, numvalue.lora_config(model)).train(), encode(*ROWS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(**batch).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path / "adapter")

    loaded, trained = numvalue.load(tmp_path / "adapter")[0], model.eval()(**batch)

    assert loaded.num_size.network.noise != 0 and loaded.num_size.network.noise.dtype == torch.float32
    assert_close(loaded(**batch).loss_terms, trained.loss_terms)
    merged = loaded.merge_and_unload()(**batch).head_predictions
    assert_close(merged, trained.head_predictions, atol=1e-5 if dtype is torch.float32 else 0.1, rtol=0)


def test_an_adapter_that_leaves_a_head_out_is_refused(model, encode):
    config = numvalue.lora_config(model)
    config.modules_to_save.remove("num_size")

    with pytest.raises(NumValueError, match="size frozen"):
        peft.get_peft_model(model, config).train()(**encode(*ROWS))


def test_the_stock_trainer_predicts_logits_alone(model, encode, tmp_path):
    rows = [{name: each[0] for name, each in encode(ROWS[0]).items()}] * 2

    predicted = Trainer(model, TrainingArguments(tmp_path, use_cpu=True)).predict(rows).predictions

    assert predicted.shape[:2] == (2, len(rows[0]["input_ids"]))


def test_a_study_trains_and_logs_a_head(cli):
    methods = {"Without": {}, "With": {"method.heads": {"size": 0.1}}}
    Path("study.yaml").write_text(yaml.safe_dump({"recipe": "tiny.yaml", "methods": methods, "seeds": [1]}))

    assert "| With |" in cli("compare", "study.yaml", "--out", "out").out

    for name in ("without", "with"):
        run = Path(f"out/runs/{name}-seed1")
        assert ("loss_size" in (run / "log.jsonl").read_text()) == (name == "with")
    assert "Run 1" not in cli("compare", "study.yaml", "--out", "out").err
    assert "no head 'sise'" in cli("train", "tiny.yaml", "--set", "method.heads.sise=1", status=2).err


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ("size", "Give each head's name a weight"),
        (["size"], "Give each head's name a weight"),
        ({"sise": 1}, "Did you mean 'size'"),
        ({"size": -1}, "The weight of size is -1"),
        ({"size": {"weight": float("nan")}}, "The weight of size is nan"),
        ({"size": {"wide": 2}}, "do not fit the size head.*wide"),
        ({"ntl_was": 1}, "names a loss"),
    ],
)
def test_bad_heads_are_refused_before_the_backbone_changes(make_backbone, base_tokenizer, heads, message):
    backbone = make_backbone()

    with pytest.raises(NumValueError, match=message):
        numvalue.attach(backbone, base_tokenizer, heads=heads)

    assert backbone.config.vocab_size == len(base_tokenizer)


@pytest.mark.parametrize("name", ["projection", "encoder", "rec", "length", "parameters", "a.b", "", nn.Linear])
def test_a_name_that_would_clash_is_refused(name):
    with pytest.raises(NumValueError, match=r"cannot name a head|takes a name"):
        numvalue.register_head(name)


def test_a_class_without_a_loss_is_refused():
    with pytest.raises(NumValueError, match="with a loss method"):
        numvalue.register_head("lossless")(nn.Linear)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"forward": lambda self, states: states.sum()}, r"forward of the head 'trial' returned .* shape \(\)"),
        ({"forward": lambda self, states: (states, states)}, "forward of the head 'trial' returned .*tuple"),
        ({"forward": lambda self, states: states.argmax(1)}, "returned torch.int64"),
        (
            {"loss": lambda self, prediction, numbers: prediction.mean()},
            "loss of the head .* N = 3 .* not a mean",
        ),
    ],
)
def test_a_head_that_returns_the_wrong_thing_is_named(make_model, encode, methods, message):
    head(**methods)

    with pytest.raises(NumValueError, match=message):
        make_model(heads={"trial": 1})(**encode(*ROWS))


def test_a_heads_loss_gets_each_value_as_the_nearest_float64(make_model, encode):
    seen, texts = [], ["-0.0", "0.1", "1,234.50", "−6.02e23", "1e-400", "1e400", "9007199254740993", ".5", "007"]
    head(loss=lambda self, prediction, numbers: seen.append(numbers.value) or prediction)

    make_model(heads={"trial": 1})(**encode(("1 + 2 =", " " + " or ".join(texts))))

    assert seen[0].dtype == torch.float64
    assert list(map(repr, seen[0].tolist())) == [repr(float(each.replace(",", "").replace("−", "-"))) for each in texts]
