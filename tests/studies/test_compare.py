"""`numvalue compare`, from a study's file to its page."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from matplotlib.image import imread

import numvalue
from numvalue.cli import main
from numvalue.studies.study import load_study

BUILT_IN = sorted(path.stem for path in Path(numvalue.__file__).parent.glob("studies/built_in/*.yaml"))


@pytest.fixture
def study(tiny_recipe):
    tiny_recipe["eval"]["longer_lengths"] = [4]  # a study passes over it
    return {
        "recipe": tiny_recipe,
        "methods": {"Plain": {"method.name": "plain"}, "_a|<b> $x^$": None},
        "seeds": [1, 2],
        "longer": {"lengths": [5, 12], "per_length": 1},
    }


@pytest.fixture
def compare(study, capsys):
    def run(*arguments, status=0):
        Path("mine.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["compare", "mine.yaml", "--out", "out", *arguments])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return run


def stored():
    return {path.stem: json.loads(path.read_text()) for path in Path("out/results").iterdir()}


def test_a_study_goes_on_piece_by_piece_from_its_results_alone(compare):
    first = compare("--only", "Plain")

    assert set(stored()) == {"plain-seed1", "plain-seed2"} and "Not yet run" in first.out
    result, scored = stored()["plain-seed1"], json.loads(Path("out/runs/plain-seed1/results.json").read_text())
    assert result["test"]["metrics"]["dlength"] == scored["dlength"]
    assert "longer" not in scored and "eval.longer_lengths" not in result["settings"]
    assert (result["steps"], list(result["curve"]), list(result["longer"]["by_bucket"])) == (6, ["3", "6"], ["S", "M"])
    assert json.loads(Path("out/runs/plain-seed2/run.json").read_text())["seed"] == 2

    shutil.rmtree("out/runs")
    second = compare()

    assert len(stored()) == 4 and stored()["plain-seed1"] == result and not Path("out/runs/plain-seed1").exists()
    assert "Not yet run" not in second.out and r"| \_a\|\<b\> \$x^\$ | 2 |" in second.out
    assert Path("out/mine.md").read_text().startswith(second.out.strip())
    for what in ("by-length", "by-task", "over-training"):
        assert f"(mine-{what}.png)" in Path("out/mine.md").read_text() and imread(f"out/mine-{what}.png").std() > 0
    assert compare("--no-train").out == second.out


def test_a_result_from_other_settings_or_other_data_is_refused(compare, study):
    Path("rows.csv").write_text("prompt,completion\n1 =,1\n2 =,2\n3 =,3\n")
    study.update(longer=None, seeds=[1], set={"data.file": "rows.csv", "method.losses": {"edited": 1}})
    plugin = "from numvalue.losses.base import *\n@register('edited')\nclass Own(TERMS['ntl_was']): ...\n"
    Path("edited.py").write_text(plugin)
    compare("--only", "Plain", "--plugin", "edited.py")
    before = stored()

    assert "training.max_steps = 6, not 7" in compare("--max-steps", "7", status=2).err
    Path("edited.py").write_text(f"{plugin}Own.rescaled = True\n")
    del sys.modules["edited"]
    assert "before the code of the loss edited changed" in compare("--plugin", "edited.py", status=2).err
    Path("rows.csv").write_text("prompt,completion\n1 =,1\n2 =,2\n4 =,4\n")
    assert "a data.file whose content differs" in compare(status=2).err
    assert stored() == before


def test_a_killed_run_is_resumed_and_left_untimed(compare):
    compare("--only", "Plain", "--seed", "1")
    whole = stored()["plain-seed1"]
    for path in ("results/plain-seed1.json", "runs/plain-seed1/config.json"):
        Path("out", path).unlink()
    shutil.rmtree("out/runs/plain-seed1/checkpoint-6")

    assert "from step 3" in compare("--only", "Plain", "--seed", "1").err

    assert whole["seconds"] > 0 and stored()["plain-seed1"] == {**whole, "seconds": None, "core_seconds": None}


def test_a_seed_chooses_what_is_trained_and_not_what_is_shown(compare):
    compare("--only", "Plain", "--seed", "1")

    printed = compare("--only", "Plain", "--seed", "7")

    assert set(stored()) == {"plain-seed1", "plain-seed7"}
    assert "| Plain | 2 |" in printed.out and "Plain (seed 2)" in printed.out


def test_a_run_of_another_length_is_not_taken_up(compare):
    compare("--only", "Plain", "--seed", "1")
    Path("out/results/plain-seed1.json").unlink()

    printed = compare("--only", "Plain", "--seed", "1", "--max-steps", "9", status=2)

    assert "started with other settings" in printed.err and not stored()


def test_a_run_that_another_process_holds_or_that_fails_does_not_stop_the_others(compare, study):
    study.update(seeds=[1], methods={"held": {}, "bad": {"backbone.config.width": 3}, "good": {}})
    Path("out/runs").mkdir(parents=True)

    with FileLock("out/runs/held-seed1.lock"):
        printed = compare(status=2)

    assert set(stored()) == {"good-seed1"} and "| good | 1 |" in printed.out
    assert "1 run(s) failed: bad-seed1" in printed.err


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"seed": [1]}, (), "Did you mean 'seeds'"),
        ({"seeds": [1, 1]}, (), "a seed stands twice"),
        ({"baseline": "plain"}, (), "Did you mean 'Plain'"),
        ({"methods": {"a b": {}, "A-B": {}}}, (), "would share a file's name"),
        ({"methods": {"a": {}, "b": {"method.encodr": "gru"}}}, (), "Method 'b': The recipe, method: there is no key"),
        ({"methods": {False: {}}}, (), "Put it in quotes"),
        ({"methods": {"a": {"method.name": "plain", "method.place_values": True}}}, (), "set method.name to places"),
        ({"methods": {"a": {"method": {"name": "fone", "encoder": "gru"}}}}, (), "encoder has no effect on fone"),
        ({"longer": {"lengths": [3]}}, (), "trains on lengths up to 3"),
        ({"longer": {"lengths": [150]}}, (), "past NUPA's buckets"),
        ({"format_version": 2}, (), "reads versions up to 1"),
        ({}, ("--set", "training.seed=3"), "with --seed"),
        ({}, ("--set", "eval.longer_lengths=[9]"), "Name them in longer.lengths"),
        ({}, ("--only", "plan"), "no method 'plan'"),
        ({}, ("--no-train",), "holds no result"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(change, arguments, message, compare, study):
    study.update(change)

    assert message in compare(*arguments, status=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ("[]", "is damaged"), ('{"format_version": 2}', "versions up to 1"), ("", "seed1.json")],
)
def test_an_unreadable_result_is_named_and_kept(content, message, compare):
    Path("out/results").mkdir(parents=True)
    Path("out/results/plain-seed1.json").write_text(content)

    assert message in compare(status=2).err
    assert Path("out/results/plain-seed1.json").read_text() == content


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_study_gives_its_methods_the_same_data_and_budget(name):
    study = load_study(name)

    recipes = [trial.recipe for trial in study.trials({}) if trial.seed == 1]

    assert len({recipe.method.model_dump_json() for recipe in recipes}) == len(study.methods) > 1
    assert len({recipe.model_dump_json(exclude={"method"}) for recipe in recipes}) == 1
