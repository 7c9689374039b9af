"""Programs and files from a release keep working."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import numvalue
from numvalue.cli import app
from numvalue.training.recipe_files import load_recipe

HERE = Path(__file__).parent
stored = runpy.run_path(str(HERE / "stored.py"))
VERSIONS = sorted(path.name for path in HERE.glob("version-*"))
OUTPUTS = {version: json.loads((HERE / version / "outputs.json").read_text()) for version in VERSIONS}


@pytest.fixture(params=VERSIONS)
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.param, tmp_path / "files"))
    return request.param


def test_the_public_surface_is_the_recorded_one():
    module = runpy.run_path(str(HERE / "surface.py"))
    now, recorded = set(module["surface"]()), set(module["RECORD"].read_text(encoding="utf-8").splitlines())

    assert not recorded - now, "Programs that use these would break."
    assert not now - recorded, "If these are meant to last, document them and run tests/release/surface.py."


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in VERSIONS for name in OUTPUTS[version]], indirect=["version"]
)
def test_a_stored_model_or_unfinished_run_gives_its_recorded_outputs(version, name):
    recorded, now = OUTPUTS[version][name], stored["outputs"](name)

    assert now == {**recorded, "figures": pytest.approx(recorded["figures"], abs=1e-3)}


@pytest.mark.parametrize(
    ("version", "name", "least"),
    [("version-1", "run", 0), ("version-1b", "run", 0.5), ("version-1b", "places", 0.5)],
    indirect=["version"],
)
def test_a_stored_runs_results_are_those_of_its_predictions(version, name, least):
    results = numvalue.evaluate(*numvalue.load(name), f"{name}/predictions.jsonl")

    assert results["exact_match"] >= least
    assert results["predictions"] == list(map(json.loads, Path(name, "predictions.jsonl").read_text().splitlines()))
    recorded = json.loads(Path(name, "results.json").read_text())
    assert recorded.keys() - results.keys() == {"seen_in_training"}
    assert all(results[key] == recorded[key] for key in ("exact_match", "digit_match", "dlength", "by_task"))


@pytest.mark.parametrize("version", ["version-2d"], indirect=True)
def test_a_stored_run_on_text_gets_its_recorded_score(version, capsys):
    app(["eval", "text", "--json"], standalone_mode=False)

    recorded = json.loads(Path("text/results.json").read_text())
    assert json.loads(capsys.readouterr().out) | {"seen_in_training": 0} == pytest.approx(recorded, rel=1e-4)


@pytest.mark.full_vocabulary
@pytest.mark.parametrize("version", [each for each in VERSIONS if "run" in OUTPUTS[each]], indirect=True)
def test_a_stored_recipe_trains(version):
    run = numvalue.train("run/recipe.yaml", out="again", overrides={"training.max_steps": 1, "eval.longer_lengths": []})

    assert run.model.config.place_values and run.tokenizer.get_vocab() == numvalue.load("run")[1].get_vocab()


@pytest.mark.parametrize("version", ["version-1"], indirect=True)
def test_a_stored_study_gives_its_page_without_training(version):
    recorded = Path("study.md").read_text(encoding="utf-8")
    recorded = recorded.replace("(+0.000 to +0.000)", "(no interval)")  # one of no width was a wrong result

    app(["compare", "study.yaml", "--out", "."], standalone_mode=False)

    rows = [line for line in recorded.splitlines() if line.startswith("|")]
    assert rows and set(rows) <= set(Path("study.md").read_text(encoding="utf-8").splitlines())
    assert not Path("runs").exists()


@pytest.mark.parametrize("version", ["version-1b"], indirect=True)
def test_an_old_places_folder_loads_as_the_main_class_and_is_saved_as_one(version):
    old = AutoModelForCausalLM.from_pretrained("places")
    model, tokenizer = numvalue.load("places", losses={"ntl_was": 0.3}, trust_remote_code=True)
    prompt, answer = map(tokenizer.encode, stored["RIVAL_TEXTS"]["places"])
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    model.save_pretrained("again")

    assert (type(old).__name__, type(model)) == ("RivalForCausalLM", numvalue.NumValueForCausalLM)
    assert load_file("again/model.safetensors").keys() == model.state_dict().keys()
    for each in (model, AutoModelForCausalLM.from_pretrained("again")):
        output = each(ids, labels=labels)
        torch.testing.assert_close(output.loss, old(ids, torch.ones_like(ids), labels=labels)["loss"])
        assert list(output.loss_terms) == ["proj", "ntl_was"]


@pytest.mark.parametrize("version", ["version-1b"], indirect=True)
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_an_old_places_folder_can_be_trained_further(version, lora):
    changes = {"backbone": {"name": "places"}, "lora": lora, "training.max_steps": 1, "training.learning_rate": 1e-6}
    changes.update({"training.muon": None, "eval.per_length": 10, "eval.longer_lengths": []})

    run = numvalue.train("places/recipe.yaml", out="further", overrides=changes)

    again = numvalue.evaluate(*numvalue.load("further"), "places/predictions.jsonl")
    assert again["exact_match"] == run.results["exact_match"] >= 0.5


@pytest.mark.parametrize("version", ["version-1b"], indirect=True)
@pytest.mark.parametrize("name", ["run", "places"])
def test_a_released_recipe_is_written_in_the_newest_format_with_all_that_it_said(version, name):
    numvalue.train(f"{name}/recipe.yaml", out="again", overrides={"training.max_steps": 1})

    def read(folder):
        weights = load_file(f"{folder}/model.safetensors")
        return json.loads(Path(folder, "config.json").read_text()), list(weights)

    (config, keys), (old_config, old_keys) = read("again"), read(name)
    assert load_recipe("again/recipe.yaml") == load_recipe(f"{name}/recipe.yaml", {"training.max_steps": 1})
    assert list(json.loads(Path("again/results.json").read_text())["longer"]["by_length"]) == ["10", "15", "20"]
    assert (keys == old_keys and config.keys() >= old_config.keys()) == (name == "run")
    assert config["format_version"] == 3 and "format_version: 2" in Path("again/recipe.yaml").read_text()


@pytest.mark.parametrize("version", ["version-2b"], indirect=True)
def test_an_adapter_on_an_earlier_model_with_place_attention_opens(version):
    changes = {"backbone": {"name": "run"}, "lora": {"r": 2}, "training.max_steps": 1, "eval.longer_lengths": []}
    run = numvalue.train("run/recipe.yaml", out="adapter", overrides=changes)
    record = json.loads((path := Path("adapter/numvalue_adapter.json")).read_text())
    stored_config = json.loads(Path("run/config.json").read_text())
    record["settings"] |= {key: stored_config[key] for key in ("format_version", "place_attention")}  # as then
    path.write_text(json.dumps(record))

    again = numvalue.evaluate(*numvalue.load("adapter"), "adapter/predictions.jsonl")

    assert again["predictions"] == run.results["predictions"]
