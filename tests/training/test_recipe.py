import json
from pathlib import Path

import pytest
import torch

from numvalue import NumValueError
from numvalue.training.data import Splits
from numvalue.training.models import build_model
from numvalue.training.recipe_files import load_recipe, parse_override, save_recipe


@pytest.mark.parametrize("name", ["nupa-quick", "nupa-paper"])
def test_a_built_in_recipe_has_the_papers_method_and_builds(name, tmp_path):
    recipe = load_recipe(
        name, {"backbone.config.num_hidden_layers" if name == "nupa-quick" else "backbone.config.n_layer": 1}
    )
    save_recipe(recipe, tmp_path / "recipe.yaml")

    model, _ = build_model(recipe, lambda: ["1 + 1 = 2"])

    assert min(model.config.emb_weight, model.config.proj_weight, model.config.rec_weight) > 0
    assert (recipe.data.nupa.tasks, recipe.data.nupa.max_length) == ("base", 7)
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


@pytest.mark.parametrize("name", ["quick", "best"])
def test_a_recipe_builds_and_is_the_one_whose_result_is_reported(name):
    recipe = load_recipe(f"nupa-{name}")
    reported = json.loads((Path(__file__).parents[2] / f"results/lengths/{name}-seed42.json").read_text())

    model, _ = build_model(recipe, lambda: ["1 + 1 = 2"])

    assert model.config.place_attention and model.config.projection == (name == "quick")
    assert model.num_parameters() == pytest.approx(reported["parameters"], rel=0.1)  # the vocabulary is smaller here
    assert reported["steps"] == recipe.training.arguments["max_steps"]
    assert (recipe.data.nupa.tasks, recipe.data.nupa.max_length) == ("base", 7)


def test_yaml_is_read_as_people_write_it(tmp_path):
    text = "backbone: {model_type: llama, config: {rms_norm_eps: 1e-5}}\n"
    text += "method:\ntraining:\n  max_steps: 1e3\n  eval_strategy: no\n"
    (tmp_path / "a.yaml").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())

    recipe = load_recipe(tmp_path / "a.yaml", dict([parse_override("training.learning_rate=3e-4")]))

    assert recipe.backbone.config == {"rms_norm_eps": 1e-5}
    assert recipe.training.arguments == {"max_steps": 1000, "eval_strategy": "no", "learning_rate": 3e-4}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("trainig.seed", 1, "no key 'trainig'. Did you mean 'training'"),
        (
            "training.learning_rat",
            1,
            "training: there is no key 'learning_rat'. Did you mean 'learning_rate'",
        ),
        ("training.muon.momentun", 1, "training.muon: there is no key 'momentun'"),
        ("training.learning_rate", "fast", "learning_rate is 'fast'"),
        ("training.per_device_train_batch_size", 0, "greater than 0"),
        ("training.max_steps", -1, "stream has no end"),
        ("training.output_dir", "x", "use --out"),
        ("training.label_smoothing_factor", 0.1, "is for plain models"),
        ("training.optim", "sgd", "Remove one"),
        ("method.rec_weight", -1, "method.rec_weight: .* not -1"),
        ("method.name.x", 1, "method.name"),
        ("data.nupa.tasks", "sum", "data.nupa: There is no NUPA task 'sum'"),
        ("data.length_pool.x", 1, "length_pool is a value"),
        ("backbone.name", "x", "either name"),
        ("format_version", 3, "format_version is 3"),
    ],
)
def test_a_mistake_is_named_with_its_place(tiny_recipe, key, value, message):
    with pytest.raises(NumValueError, match=message):
        load_recipe(tiny_recipe, {key: value})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: [\n", "line 3: not valid YAML"),
        ("a: 1\na: 2", "line 2: .*'a' stands twice"),
        ("", "expected the sections"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(NumValueError, match=f"a.yaml.*{message}"):
        load_recipe(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone.config.hiden_size": 8}, "no key 'hiden_size'. Did you mean 'hidden_size'"),
        ({"backbone.model_type": "lama"}, "Did you mean 'llama'"),
        ({"backbone.config.num_attention_heads": 3}, "no working llama"),
        ({"backbone.config.tie_word_embeddings": True, "backbone.init": "unit"}, "output layer of its own"),
    ],
)
def test_a_backbone_that_cannot_be_built_is_named(tiny_recipe, overrides, message):
    with pytest.raises(NumValueError, match=message):
        build_model(load_recipe(tiny_recipe, overrides), lambda: ["1"])


def test_ordered_digits_start_nearer_to_their_neighbours(tiny_recipe):
    torch.manual_seed(0)
    model, tokenizer = build_model(load_recipe(tiny_recipe, {"backbone.init": "ordered_digits"}), lambda: ["1"])

    plain, spaced = (
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids([f"{space}{n}" for n in range(10)])]
        for space in ("", "Ġ")
    )

    distances = torch.cdist(plain, plain)
    assert distances.diagonal(1).mean() < 0.6 * distances.diagonal(5).mean()
    torch.testing.assert_close(spaced - plain, (spaced - plain)[:1].expand(10, -1))
    assert not model.get_output_embeddings().weight.any()


def test_held_out_prompts_take_all_their_copies_along(tiny_recipe, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "".join(f"n {n % 20},{n}\n" for n in range(60)))

    splits = Splits.of(load_recipe(tiny_recipe, {"data.file": tmp_path / "a.csv"}))

    assert (len(splits.train), len(splits.test)) == (54, 6)
    assert not {each.prompt for each in splits.train} & {each.prompt for each in splits.test}


def test_several_files_are_one_set(tiny_recipe, tmp_path):
    for name, rows in {"a": "1 =,1\n2 =,2", "b": "3 =,3", "c": "3 =,3", "d": "4 =,4"}.items():
        (tmp_path / f"{name}.csv").write_text(f"prompt,completion\n{rows}\n")

    splits = Splits.of(load_recipe(tiny_recipe, {"data.file": ["a.csv", "b.csv"], "eval.file": ["c.csv", "d.csv"]}))

    assert [[each.completion for each in part] for part in (splits.train, splits.test)] == [list("123"), list("34")]
    assert splits.seen == 1 and splits.train[2].origin == f"{tmp_path / 'b.csv'}, line 2"
