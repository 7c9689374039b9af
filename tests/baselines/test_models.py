"""Each rival in our trainer and our scoring."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import numvalue
from numvalue import NumValueError
from numvalue.baselines.base import Text
from numvalue.baselines.table import RIVALS
from numvalue.data import Example
from numvalue.inference.rows import encode
from numvalue.training.data import Collator
from numvalue.training.models import build_model
from numvalue.training.recipe import Method
from numvalue.training.recipe_files import load_recipe

METHODS = {name: {"name": name} for name in RIVALS} | {
    "xval log": {"name": "xval", "options": {"scaling": "log"}},
    "fone": {"name": "fone", "options": {"integer_digits": 3, "fraction_digits": 1}},
}
WITH_WEIGHTS = [label for label, method in METHODS.items() if Method(**method).has_own_weights]
SUMS = {"2 + 7 =": " 9", "double 2 is": " 4", "1.5 - 4 =": " -2.5", "half of 3 is": " 3/2"}


@pytest.fixture
def untrained(tiny_recipe):
    def make(label):
        torch.manual_seed(0)
        tiny_recipe["method"], tiny_recipe["backbone"]["config"]["initializer_range"] = METHODS[label], 0.2
        model, tokenizer = build_model(load_recipe(tiny_recipe), lambda: [*SUMS, *SUMS.values()])
        return model.eval(), tokenizer

    return make


def batch_of(model, tokenizer, *pairs):
    return Collator(tokenizer.pad_token_id)(encode([Example(*pair) for pair in pairs], tokenizer, model.config))


@pytest.mark.parametrize("label", METHODS)
def test_a_rival_learns_four_rows_and_answers_alike_after_reload(label, tiny_recipe, tmp_path):
    file = tmp_path / "sums.jsonl"
    file.write_text("\n".join(json.dumps({"prompt": key, "completion": value}) for key, value in SUMS.items()))
    steps = 250 if "xval" in label else 100
    tiny_recipe.update(method=METHODS[label], data={"file": str(file)}, eval={"file": str(file)})
    tiny_recipe["training"] = {"max_steps": steps, "learning_rate": 0.01, "eval_steps": steps, "save_strategy": "no"}

    run = numvalue.train(tiny_recipe, out=tmp_path / "run")

    assert [each["generated"] for each in run.results["predictions"]] == list(SUMS.values())
    model, tokenizer = numvalue.load(run.folder)
    assert numvalue.evaluate(model, tokenizer, file, batch_size=1)["predictions"] == run.results["predictions"]
    assert type(AutoModelForCausalLM.from_pretrained(run.folder)) is type(run.model)
    assert not list(run.folder.glob("*.bin"))


@pytest.mark.parametrize("label", WITH_WEIGHTS)
def test_cached_and_padded_decoding_equal_plain_decoding(label, untrained):
    model, tokenizer = untrained(label)
    if (num := model.config.num_token_id) >= 0:  # so that it writes numbers
        model.get_output_embeddings().weight.data[num] *= 8
    prompts = [row.prompt for row in encode([Example(text, "") for text in SUMS], tokenizer, model.config)]
    options = {"max_new_tokens": 12, "pad_token_id": 0}

    def words(row):
        """Without padding and codes, whose last places differ by rounding."""
        return [token for token in row.tolist() if token and (num < 0 or token <= num)]

    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    together = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]

    assert num < 0 or (together == num).any()
    for prompt, row in zip(prompts, together, strict=True):
        assert words(row) == words(model.generate(torch.tensor([prompt]), use_cache=False, **options)[0, len(prompt) :])


@pytest.mark.parametrize("label", WITH_WEIGHTS)
def test_no_state_sees_a_later_part_of_the_answer(label, untrained):
    model, tokenizer = untrained(label)
    seen = []
    model.backbone.model.norm.register_forward_hook(lambda module, args, output: seen.append(output))

    for answer in (" 1/1", " 1/111"):
        model(**batch_of(model, tokenizer, ("12 + 7 =", answer)))

    short, long = seen
    same = short.shape[1] - (2 if model.part.code_width else 1)
    torch.testing.assert_close(short[:, :same], long[:, :same])
    assert not torch.allclose(short[:, same], long[:, same])


@pytest.mark.parametrize("label", WITH_WEIGHTS)
def test_padding_leaves_the_loss_alone_and_each_weight_gets_a_gradient(label, untrained):
    model, tokenizer = untrained(label)
    rows = [("12 + 7 =", " 19"), ("so 1.5 - 4 - 100 =", " 25")]

    loss = model(**batch_of(model, tokenizer, *rows))["loss"]

    torch.testing.assert_close(loss, sum(model(**batch_of(model, tokenizer, row))["loss"] for row in rows) / 2)
    loss.backward()
    assert all(weight.grad.any() for weight in model.part.parameters())


def test_abacus_counts_along_each_run_and_shifts_only_in_training(untrained):
    model, tokenizer = untrained("abacus")
    ids = tokenizer("21+543=753 12", return_tensors="pt").input_ids
    text = Text(ids, ids > 0, ids[..., None])

    assert model.part.indices(ids).tolist() == [[1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 1, 2]]
    fixed = model.part(text, None)
    assert torch.equal(fixed, model.part.table(model.part.indices(ids)))
    shifted = model.part.train()(text, None)
    assert torch.equal(shifted[0, 2], fixed[0, 2]) and not torch.equal(shifted[0, 0], fixed[0, 0])


def test_a_rival_starts_from_a_pretrained_backbone(tiny_recipe, make_backbone, base_tokenizer, tmp_path):
    make_backbone(max_position_embeddings=512).save_pretrained(tmp_path / "base")
    base_tokenizer.save_pretrained(tmp_path / "base")
    tiny_recipe.update(backbone={"name": str(tmp_path / "base")}, method={"name": "bittokens"})

    run = numvalue.train(tiny_recipe, out=tmp_path / "run")

    assert len(run.model.get_input_embeddings().weight) == len(run.tokenizer) == len(base_tokenizer) + 17


@pytest.mark.parametrize("label", ["numerologic", "xval"])
def test_what_would_misread_a_rivals_model_refuses_it(label, untrained):
    model, tokenizer = untrained(label)

    for call in (
        lambda: numvalue.score(model, tokenizer, ["1 + 1 ="], [" 2"]),
        lambda: numvalue.perplexity(model, tokenizer, "1 + 1 = 2"),
        lambda: numvalue.attach(model, tokenizer),
    ):
        with pytest.raises(NumValueError, match=f"rival method {label}"):
            call()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method.name": "xvall"}, "Did you mean 'xval'"),
        ({"method.options": {"mode": "int"}}, "options are a rival method's"),
        ({"method.name": "fone", "method.losses": {"ntl_was": 1}}, "loss of its own"),
        ({"method.name": "fone", "method.options.linear": False}, "needs a width of 66"),
    ],
)
def test_a_bad_method_is_refused_before_anything_is_written(overrides, message, tiny_recipe, tmp_path):
    with pytest.raises(NumValueError, match=message):
        numvalue.train(tiny_recipe, out=tmp_path / "run", overrides=overrides)

    assert not (tmp_path / "run").exists()
