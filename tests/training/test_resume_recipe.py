"""A run of a built-in recipe goes on with its stored one, whatever the built-in has become."""

import json
from pathlib import Path

import pytest
import yaml

from numvalue import NumValueError
from numvalue.training import recipe_files, record
from numvalue.training.recipe_files import load_recipe, save_recipe
from numvalue.training.resume_recipe import source_of

RELEASED = Path(__file__).parents[1] / "release/built-in"
NAMES = ["nupa-quick", "nupa-best"]


@pytest.fixture
def change_built_ins(tiny_recipe, tmp_path, monkeypatch):
    def change(**training):
        folder = tmp_path / "built-in"
        folder.mkdir(exist_ok=True)
        changed = {**tiny_recipe, "training": {**tiny_recipe["training"], **training}}
        for name in NAMES:
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(changed))
        monkeypatch.setattr(recipe_files, "_BUILT_IN", folder)

    return change


def resumed(name, folder, overrides):
    recipe = load_recipe(source_of(name, folder, resume=True), overrides)
    record.check_same_run(folder, recipe)
    return recipe


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"training.max_steps": 7, "method.name": "plain", "training.learning_rate": 0.1},
        {"backbone": {"name": "some/model"}, "method": {"encoder": "gru"}, "method.losses.ntl_was": 0.3},
    ],
)
def test_a_run_that_noted_no_name_keeps_its_stored_recipe(change_built_ins, tmp_path, overrides):
    name, stored = "nupa-best", load_recipe(RELEASED / "nupa-best.yaml", overrides)
    save_recipe(stored, tmp_path / "recipe.yaml")
    change_built_ins()

    assert resumed(name, tmp_path, overrides) == stored
    assert resumed(name, tmp_path, {**overrides, "training.max_steps": 9}).training.arguments["max_steps"] == 9
    with pytest.raises(NumValueError, match=r"training.adam_beta2 = 0\.95, not 0\.5"):
        resumed(name, tmp_path, {**overrides, "training.adam_beta2": 0.5})


def test_the_command_of_a_released_run_resumes_it(cli, change_built_ins):
    Path("rows.csv").write_text("prompt,completion\n1 =,1\n")
    small = ["backbone.config.num_hidden_layers=1", "data.file=rows.csv", "eval.holdout=0"]
    small += ["training.eval_strategy=no", "training.per_device_train_batch_size=2"]
    options = ["--out", "run", "--resume", *(f"--set={each}" for each in small)]
    cli("train", str(RELEASED / "nupa-best.yaml"), *options, "--max-steps", "1")
    facts = json.loads(Path("run/run.json").read_text())
    del facts["built_in"]
    Path("run/run.json").write_text(json.dumps(facts))
    change_built_ins()

    printed = cli("train", "nupa-best", *options, "--max-steps", "2")

    assert "recipe stored in run/recipe.yaml" in printed.err and "from step 1" in printed.err
    recipe = load_recipe("run/recipe.yaml")
    assert (recipe.method.name, recipe.training.arguments["max_steps"]) == ("places", 2)
    assert record.built_in(Path("run")) == "nupa-best"  # so that the same command works once more


def test_a_run_notes_its_built_in_recipe_and_keeps_the_note(cli, tiny_recipe, change_built_ins):
    Path("rows.csv").write_text("prompt,completion\n1 =,1\n")
    tiny_recipe.update(data={"file": "rows.csv"}, eval={"holdout": 0})
    change_built_ins(max_steps=1, eval_strategy="no")
    assert "stored in" not in cli("train", "nupa-quick", "--out", "run", "--resume").err
    cli("train", "--out", "run", "--resume")
    change_built_ins(max_steps=5, learning_rate=0.1)

    assert resumed("nupa-quick", Path("run"), {}).training.arguments["max_steps"] == 1
    assert "recipe nupa-quick, not nupa-best" in cli("train", "nupa-best", "--out", "run", "--resume", status=2).err
