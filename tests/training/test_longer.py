"""How a run ends: longer lengths, and a table and a plot by length."""

import json
import re
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from transformers import Trainer

import numvalue
from numvalue.data.nupa.generator import split_of
from numvalue.data.nupa.tasks import ALIGNED
from numvalue.eval import lengths, plots
from numvalue.training.data import Splits
from numvalue.training.recipe_files import load_recipe, save_recipe

ADD, LENGTH = "add_Integer_Integer_Integer", "length_Integer_none_int"


@pytest.fixture
def tiny_recipe(tiny_recipe):
    tiny_recipe["training"].update(max_steps=1, eval_strategy="no")
    tiny_recipe["eval"].update(per_length=1)
    return tiny_recipe


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.mark.plot
def test_longer_lengths_are_scored_apart_and_those_past_a_limit_are_left_out(cli):
    cli("train", "tiny.yaml", "--out", "run")
    before, answers = json.loads(Path("run/results.json").read_text()), lines("run/predictions.jsonl")

    printed = cli("train", "--out", "run", "--resume", "--set", "eval.longer_lengths=[2, 5, 40, 200]")

    results = json.loads(Path("run/results.json").read_text())
    longer = results.pop("longer")
    hard, hard_before = results.pop("hard"), before.pop("hard")
    assert list(hard["by_kind"]["runs of 0 and 9"]) == ["3", "5"] and "unequal lengths" not in hard_before["by_kind"]
    assert {each["kind"] for each in lines("run/predictions-hard.jsonl")} == hard["by_kind"].keys()
    assert "one late digit differs" in printed.out and "predictions" not in hard
    assert results == before and lines("run/predictions.jsonl") == answers
    assert {length: each["items"] for length, each in longer["by_length"].items()} == {"5": 3}
    assert longer["aligned_by_length"]["5"]["items"] == 1 and "predictions" not in longer
    assert [each["length"] for each in lines("run/predictions-longer.jsonl")] == [5] * 3
    assert "40 integer digits" in longer["left_out"]["40"] and "context holds 256" in longer["left_out"]["200"]
    assert printed.err.count("Not scored") == 1 and "at length 40, 200." in printed.err
    assert re.search(r" 5 .* never", printed.out) and imread("run/by-length.png").std() > 0

    printed = cli("train", "--out", "run", "--resume", "--set", "eval.longer_lengths=[200]")

    assert json.loads(Path("run/results.json").read_text())["longer"]["items"] == 0
    assert "Exact match by length" in printed.out and not Path("run/predictions-longer.jsonl").exists()


@pytest.mark.plot
def test_a_run_on_a_file_is_scored_by_length_and_says_which_it_never_trained_on(cli):
    Path("a.csv").write_text("prompt,completion\nno number,1\n12 =,2\n3 or 1234 =,2\n")
    Path("b.csv").write_text("prompt,completion\n34 =,2\n56 =,2\n5 or 123 =,2\n")
    settings = ["data.file=a.csv", "eval.file=b.csv", "eval.longer_lengths=[10]"]

    trained = cli("train", "tiny.yaml", "--out", "run", *(f"--set={each}" for each in settings))
    scored = cli("eval", "run", "--data", "b.csv", "--out", "again")

    for printed, folder in ((trained, Path("run")), (scored, Path("again"))):
        results = json.loads((folder / "results.json").read_text())
        assert results["trained_lengths"] == [0, 2, 4] and not {"longer", "hard"} & results.keys()
        assert re.findall(r"(\d) +(\d) +[01]\.000 +(yes|never)", printed.out) == [
            ("2", "2", "yes"),
            ("3", "1", "never"),
        ]
        assert imread(folder / "by-length.png").std() > 0


FIRST_IS_BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
FIRST_IS_BEST |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 0.01, "warmup_steps": 0}


@pytest.mark.parametrize(
    ("length", "steps", "count"),
    [
        ({"max_steps": 2}, 2, 4),
        ({"max_steps": -1, "num_train_epochs": 0.3}, 2, 4),
        ({"max_steps": 2, "per_device_train_batch_size": 7, "dataloader_drop_last": True}, 2, 9),
        ({"max_steps": 3, **FIRST_IS_BEST}, 1, 2),
    ],
    ids=["two steps", "part of an epoch", "dropped rows", "an earlier best model"],
)
def test_a_run_counts_only_the_rows_that_its_model_has_trained_on(tiny_recipe, monkeypatch, length, steps, count):
    Path("a.csv").write_text("prompt,completion\n" + "".join(f"{'7' * size} =,1\n" for size in range(1, 13)))
    Path("b.csv").write_text("prompt,completion\n1 =,1\n")
    settings = {"data.file": "a.csv", "eval.file": "b.csv", "training.per_device_train_batch_size": 2}
    batches, step = [], Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *given: batches.append(given[2]) or step(*given))

    run = numvalue.train(tiny_recipe, overrides=settings | {f"training.{key}": each for key, each in length.items()})

    seen = {run.tokenizer.decode(row).count("7") for batch in batches[:steps] for row in batch["input_ids"]}
    assert run.results["trained_lengths"] == sorted(seen) and len(seen) == count


def test_only_aligned_tasks_go_past_their_official_lengths(tiny_recipe):
    changes = {"data.nupa": {"tasks": "add,mod,length", "max_length": 2}, "eval.split": "validation"}

    longer = Splits.of(load_recipe(tiny_recipe, {**changes, "eval.longer_lengths": [20, 21, 101]})).longer()

    sums = {ADD, "add_Float_Float_Float"}
    assert [len(items) for items in longer.values()] == [7, 4, 2] and {each.task for each in longer[101]} == sums
    assert {split_of(each.prompt) for items in longer.values() for each in items} == {"validation"}
    assert len(ALIGNED) == 14


@pytest.mark.parametrize(
    ("given", "trained", "expected"),
    [(None, 7, [10, 15, 20]), (None, 20, [40, 100, 200]), ([40, 10, 40], 10, [40]), ([], 7, [])],
)
def test_the_lengths_lie_beyond_the_trained_ones_and_are_stored(tiny_recipe, tmp_path, given, trained, expected):
    recipe = load_recipe(tiny_recipe, {"eval.longer_lengths": given})
    save_recipe(recipe, tmp_path / "recipe.yaml")

    assert recipe.eval.lengths_beyond(trained) == expected
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


def test_table_and_plot_show_both_means_and_mark_one_over_fewer_tasks(tmp_path, monkeypatch):
    def records(*rows):
        return [dict(zip(("task", "length", "exact_match"), row, strict=True)) for row in rows]

    longer = {"predictions": records((ADD, 40, 1), (ADD, 40, 0), (ADD, 40, 0), (ADD, 40, 0)), "by_length": {"40": {}}}
    results, figures = {"predictions": records((ADD, 3, 1), (LENGTH, 3, 0)), "longer": longer}, []
    results |= {"hard": {"predictions": records((ADD, 40, 0), (ADD, 40, 1))}, "trained_lengths": [1, 2, 3, 7]}
    monkeypatch.setattr(Figure, "savefig", lambda self, path, **_: (figures.append(self), path.touch()))

    columns = {column.header: list(column.cells) for column in lengths.table(results).columns}
    plots.draw_run(results, tmp_path / "plot.png")

    assert columns == {
        "length": ["3", "40"],
        "items": ["2", "4"],
        "all tasks (2)": ["0.500", "0.250 (only 1)"],
        "aligned tasks (1)": ["1.000", "0.250"],
        "hard cases": ["", "0.500"],
        "in training": ["yes", "never"],
    }
    (axes,) = figures[0].axes
    every, hollow, aligned = (line.get_xydata().tolist() for line in axes.lines[:3])
    assert (every, hollow, aligned) == ([[3, 0.5], [40, 0.25]], [[40, 0.25]], [[3, 1], [40, 0.25]])
    assert [x for each in axes.patches for x in each.get_bbox().intervalx] == pytest.approx([0.9, 3.1, 6.9, 7.1])
