import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from joblib import parallel_config
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from numvalue import NumValueError, NumValueRegressor
from numvalue.tabular import networks

SMALL = {"backbone.config.num_hidden_layers": 1, "backbone.config.hidden_size": 16, "backbone.config.n_inner": 32}
SMALL |= {"training.eval_steps": 1000, "training.learning_rate": 0.02, "training.muon.learning_rate": 0.03}


def small(steps=2, **options):
    return NumValueRegressor(**{"n_models": 1, "max_steps": steps, "overrides": SMALL, **options})


def cars(count, seed):
    """The price depends on a number in a text, on a category and on a word. That of a Diesel is noisy."""
    rng = np.random.default_rng(seed)
    power, diesel, rusty = rng.integers(50, 150, count), rng.random(count) < 0.5, rng.random(count) < 0.5
    names = ("".join(rng.choice(list("abcdefgh"), 2)) for _ in range(count))
    table = {
        "power": [f"{each} bhp" for each in power],
        "fuel": np.where(diesel, "Diesel", "Petrol"),
        "note": [f"{name} is {'rusty' if each else 'fine'}" for name, each in zip(names, rusty, strict=True)],
        "seats": rng.choice([4, 5, np.nan], count),
    }
    return pd.DataFrame(table), 100 + power + 40 * diesel - 40 * rusty + rng.normal(size=count) * (2 + 18 * diesel)


@pytest.fixture(scope="module")
def fitted():
    return small(150, n_models=2).fit(*cars(1000, 0))


def test_it_learns_from_every_kind_of_cell_with_calibrated_intervals(fitted, tmp_path, caplog):
    table, price = cars(1000, 1)
    diesel = (table["fuel"] == "Diesel").to_numpy()

    predicted, (low, high), (least, most) = (
        fitted.predict(table),
        *map(fitted.predict_interval, [table] * 2, (0.9, 0.5)),
    )

    assert np.sqrt(np.mean((predicted - price) ** 2)) < 18  # the noise is 14, and without any one column 24 or more
    for name, own in fitted._ensemble.parts(table).items():
        assert np.sqrt(np.mean((own - price) ** 2)) < 19, name
    assert fitted.importances_.drop("seats").min() > 5 > 1 > abs(fitted.importances_["seats"])
    assert np.mean((low <= price) & (price <= high)) == pytest.approx(0.9, abs=0.06)
    assert np.mean((least <= price) & (price <= most)) == pytest.approx(0.5, abs=0.12)
    assert (high - low)[diesel].mean() > 1.5 * (high - low)[~diesel].mean()

    fitted.save(tmp_path / "saved")
    again = NumValueRegressor.load(tmp_path / "saved")
    assert again.get_params() == fitted.get_params() and again.importances_.equals(fitted.importances_)
    assert (again.predict_interval(table.iloc[:, ::-1].assign(more=1))[0] == low).all()
    assert {path.suffix for path in (tmp_path / "saved").rglob("*.*")} == {".json", ".safetensors", ".py", ".txt"}
    assert np.isfinite(again.predict(table[:3].assign(fuel="Coal", power="900 bhp"))).all()
    assert "3 cell(s) have a category" in caplog.text and "3 value(s) lie outside" in caplog.text

    with pytest.raises(NumValueError, match="is in use"):
        fitted.save(tmp_path / "saved")
    (tmp_path / "saved/trees-1.txt").write_text((tmp_path / "saved/trees-2.txt").read_text()[:999])
    with pytest.raises(NumValueError, match="is damaged"):
        NumValueRegressor.load(tmp_path / "saved")
    (tmp_path / "saved/regressor.json").write_text(json.dumps({"format_version": 9}))
    with pytest.raises(NumValueError, match="format_version is 9"):
        NumValueRegressor.load(tmp_path / "saved")
    for asked, message in (
        (lambda: fitted.predict(table.drop(columns="fuel")), "lacks the column 'fuel'"),
        (lambda: fitted.predict(table[:0]), "X is empty"),
        (lambda: fitted.predict(table[:2].assign(note=["a", "b c " * 900])), "Row 1: the row has .* context"),
        (lambda: fitted.predict_interval(table, 90), "coverage is 90"),
        (lambda: fitted.predict_interval(table, 0.999), "calibrated on 99 rows"),
        (lambda: fitted.predict(table[:2].assign(power="74 kW")), "Row 0: the column 'power' has '74 kW'"),
    ):
        with pytest.raises(NumValueError, match=message):
            asked()


def test_it_stops_early_on_noise_and_keeps_its_best_weights(monkeypatch):
    rng = np.random.default_rng(0)
    errors, error = [], networks._error

    def noted(*arguments):
        errors.append((error(*arguments), arguments))
        return errors[-1][0]

    monkeypatch.setattr(networks, "_error", noted)

    noise = small(400, overrides={**SMALL, "training.eval_steps": 5}).fit(rng.random((60, 3)), rng.normal(size=60))

    seen, now = [found for found, _ in errors], error(*errors[0][1])
    assert noise._ensemble.facts.steps[0] < 200 and now == pytest.approx(min(seen)) and now < seen[-1]


def test_it_works_in_a_pipeline_on_threads_and_leaves_global_state_alone():
    table = np.random.default_rng(0).random((90, 2))
    draws = (random.random, np.random.rand, lambda: torch.rand(()).item())
    pipeline = make_pipeline(StandardScaler(), clone(small(30, blend=False)))

    def seed():
        return random.seed(1), np.random.seed(1), torch.manual_seed(1)

    expected = seed() and [draw() for draw in draws]
    seed()
    AcceleratorState._reset_state(True)
    try:
        own = Accelerator(mixed_precision="bf16", cpu=True)
        scores = cross_val_score(pipeline, table, table[:, 0], cv=2)
        assert own.mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(True)

    assert scores.min() > 0.5 and [draw() for draw in draws] == expected
    with parallel_config(backend="threading"):
        assert cross_val_score(pipeline, table, table[:, 0], cv=2, n_jobs=2).tolist() == scores.tolist()


def test_columns_are_matched_by_labels_of_any_type_and_numpys_values_are_settings(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((60, 2)), columns=[2019, 2020])
    target = (100 * table[2019]).map("{:.1f}%".format)
    model = small(overrides={**SMALL, "backbone.config.num_hidden_layers": np.int64(1)}, n_models=np.int64(1))

    expected = model.fit(table, target).predict(table).tolist()
    model.save(tmp_path / "saved")

    swapped = table[[2020, 2019]]
    for same in (swapped, pa.table({str(name): cells for name, cells in swapped.items()}), table.to_numpy()):
        assert model.predict(same).tolist() == expected
    with_total = pd.concat([table, table.sum().to_frame().T]), [*target, f"{100 * table[2019].sum():.1f}%"]
    assert model.score(*with_total) == model.score(table, target) > 0.9
    with pytest.raises(NumValueError, match="lacks the column '2019'"):
        model.predict(table.set_axis([2020, 2021], axis=1))
    table.columns = pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])
    assert model.fit(table, target).predict(table.iloc[:, ::-1]).tolist() == expected


def test_intervals_hold_with_copies_of_rows_and_stay_above_a_floor_of_zero():
    def rows(count, seed):
        table = np.random.default_rng(seed).normal(size=(count, 4))
        return table[:, 1:], np.maximum(table[:, 0] + table[:, 1], 0)

    model, (table, true) = small(20).fit(*(np.repeat(each, 4, 0) for each in rows(300, 0))), rows(1000, 1)
    low, high = model.predict_interval(table)

    assert np.mean((low <= true) & (true <= high)) > 0.8 and low.min() == 0 <= model.predict(table).min()


def test_weekends_are_learned_from_dates_and_our_models_skip_a_wide_tables_noise():
    days = pd.date_range("2021-01-01", periods=600).to_series(index=range(600)).sample(frac=1, random_state=0)
    table = pd.DataFrame(np.random.default_rng(0).random((600, 14))).assign(day=days.dt.strftime("%Y-%m-%d").array)
    target = 40.0 * (days.dt.day_of_week >= 5).array

    model = small().fit(table[:500], target[:500])

    assert model.score(table[500:], target[500:]) > 0.98 and model.importances_.idxmax() == "day"
    assert len(unread := model._ensemble.facts.unread) >= 4 and 14 not in unread


def test_a_pretrained_backbone_is_tuned_with_lora(make_backbone, base_tokenizer, tmp_path):
    for each in (make_backbone(), base_tokenizer):
        each.save_pretrained(tmp_path / "base")
    table = pd.DataFrame({"x": np.random.default_rng(0).random(100)})
    changes = {"training.learning_rate": 0.01, "training.eval_steps": 1000}

    model = NumValueRegressor(backbone=tmp_path / "base", overrides=changes, blend=False).fit(table, table["x"])
    model.save(tmp_path / "saved")

    assert model.score(table, table["x"]) > 0.7 and (tmp_path / "saved/model-1/adapter_model.safetensors").exists()
    assert NumValueRegressor.load(tmp_path / "saved").predict(table) == pytest.approx(model.predict(table))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([1, 2, None, 4, None, 6], {}, "Row c: the target is missing.*1 more"),
        ([1, 2, 3, "high", 5, 6], {}, "Row d: the target 'high' is not a finite number"),
        ([3] * 6, {}, "The target is 3 in every row"),
        (range(6), {"n_models": 0}, "n_models: Input should be greater than 0"),
        (range(6), {"overrides": {"method.heads": None}}, "mixture head"),
        (range(6), {"overrides": {"data.file": "x"}}, "cannot take data.file"),
    ],
)
def test_bad_input_is_named(target, options, message):
    with pytest.raises(NumValueError, match=message):
        small(**options).fit(pd.DataFrame({"x": range(6)}, index=list("abcdef")), pd.Series(list(target)))


@parametrize_with_checks([small(1)])
def test_scikit_learns_checks(estimator, check, monkeypatch):
    monkeypatch.setattr("numvalue.tabular.classic._MOST_ROUNDS", 3)
    monkeypatch.setattr("numvalue.tabular.classic._PENALTIES", [0.1])

    check(estimator)
