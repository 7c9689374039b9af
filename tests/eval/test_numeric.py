"""RMSE, MAE, R² and rank correlation."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.stats import spearmanr
from sklearn import metrics

import numvalue
from numvalue.data import Example
from numvalue.eval import report, runner
from numvalue.eval.quantities import numeric_metrics, paired_values
from numvalue.inference.complete import Completion
from numvalue.studies.results import Scores


@pytest.mark.parametrize("unit", [1, 1e300, 1e-300])
def test_the_metrics_are_the_usual_ones_in_any_unit(unit):
    true, predicted = np.random.default_rng(0).integers(9, size=(2, 50)).astype(float)

    assert numeric_metrics(true * unit, predicted * unit) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(true, predicted) * unit,
            "mae": metrics.mean_absolute_error(true, predicted) * unit,
            "r2": metrics.r2_score(true, predicted),
            "spearman": spearmanr(true, predicted).statistic,
        },
        rel=1e-9,
        abs=0,
    )


def test_an_answer_that_is_no_number_counts_as_the_mean():
    pairs = [(" 1,000", "$900."), ("so #### 3/4", "1/2"), (" -0.75 kg", "maybe"), (" 0", "1e999")]
    items = [{"completion": true, "prediction": written} for true, written in pairs]

    true, written, lacking = paired_values(items)

    assert (true.tolist(), written.tolist(), lacking) == ([1000, 0.75, -0.75, 0], [900, 0.5, 250, 250], 2)
    assert paired_values([*items, {"completion": "1 or 2", "prediction": "1"}]) is None


@pytest.fixture
def scored(make_model, tokenizer, monkeypatch, room_for_working):
    """The results for a model that writes `written`, as far as its budget goes."""

    def run(references, written):
        def write(model, tokenizer, questions, budgets, *_):
            rows = zip(map(tokenizer.encode, written), budgets, strict=True)
            cut = [(ids[:budget], len(ids) < budget) for ids, budget in rows]
            return [Completion(tokenizer.decode(ids, skip_special_tokens=True), ended, ids) for ids, ended in cut]

        monkeypatch.setattr(runner, "generate_all", write)
        return numvalue.evaluate(make_model(), tokenizer, [Example("How much?", each) for each in references])

    return run


@pytest.mark.parametrize("reference", ["{}", "The answer is {}.", "It makes {}."])
@pytest.mark.parametrize("sentence", ["So the answer is {}.", "Step 1 gives it. The answer is {}."])
def test_a_right_number_inside_a_sentence_has_its_value_and_is_reported(scored, reference, sentence):
    values = ["19", "-4.5", "1,200", "2.5 million"]

    results = scored(list(map(reference.format, values)), list(map(sentence.format, values)))

    assert [results[key] for key in ("exact_match", "value_match", "r2", "rmse", "unfinished")] == [0, 1, 1, 0, 0]
    assert "4 more have the right value in other words" in report.headline(results)
    metrics = Scores.of(results["predictions"]).metrics
    assert (metrics["mape"], metrics["value_match"]) == (0, 1)


def test_a_wrong_number_inside_a_sentence_is_wrong_by_value_too(scored):
    before = scored(["19", "7", "yes", "3"], ["19 or rather 20", "It is 7.0", "yes", "No idea"])
    after = scored(["19", "7", "yes", "3"], ["19", "7", "yes", "4"])

    assert (before["exact_match"], before["value_match"]) == (0.25, 0.5) and "other words" not in report.headline(after)
    assert "value_match 0.5 -> 0.75" in report.against_untouched(after | {"before": before})[0]


@pytest.fixture
def recipe(tiny_recipe, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "".join(f"{n} =, {n % 7}\n" for n in range(80)))
    tiny_recipe["data"] = {"file": str(tmp_path / "a.csv")}
    tiny_recipe["training"] |= {"learning_rate": 0.03, "max_steps": 12, "eval_steps": 4, "save_steps": 4}
    return tiny_recipe


def test_the_least_rmse_chooses_the_checkpoint(recipe, tmp_path):
    best = {"training.metric_for_best_model": "rmse", "training.load_best_model_at_end": True, "eval.periodic_items": 8}

    run = numvalue.train(recipe, out=tmp_path / "run", overrides=best)

    log = map(json.loads, (run.folder / "log.jsonl").read_text().splitlines())
    errors = [entry["eval_rmse"] for entry in log if "eval_rmse" in entry]
    assert run.results["rmse"] == pytest.approx(min(errors)) and min(errors) < max(errors)
    (tmp_path / "a.csv").write_text("prompt,completion\na,yes\nb,no\n")
    with pytest.raises(numvalue.NumValueError, match=r"line \d: the completion .* is not one number"):
        numvalue.train(recipe, out=tmp_path / "other", overrides=best)


def test_eval_and_compare_show_them(recipe, cli, monkeypatch):
    monkeypatch.setattr("numvalue.studies.page.draw", lambda *_: {})
    study = {"recipe": recipe, "methods": {"Plain": {"method.name": "plain"}, "Ours": None}, "seeds": [1]}
    Path("s.yaml").write_text(yaml.safe_dump(study, sort_keys=False))

    page = cli("compare", "s.yaml", "--out", ".", "--set", "training.eval_strategy=no").out

    header, _, _, ours = (line.split(" | ") for line in page.splitlines() if line.startswith("|"))
    plain, own = (json.loads(Path(f"runs/{name}-seed1/results.json").read_text()) for name in ("plain", "ours"))
    assert ours[header.index("RMSE against Plain")].startswith(f"{own['rmse'] - plain['rmse']:+z.3g} (")
    assert ours[-1] == f"{numvalue.load('runs/ours-seed1')[0].num_parameters():,} |"
    assert f"rmse {own['rmse']:.4g}, mae" in cli("eval", "runs/ours-seed1").out
