"""NumValueRegressor's defaults on six tables, beside its peers, and what a fit costs.

python benchmarks/tables.py DATA [PART ...] [--out results/tables]

The parts are defaults, peers, coverage, noise and cost. `peers` needs catboost and skrub. Run cost while nothing else
runs; the others take OMP_NUM_THREADS=1. The page is written from all results that are in --out.
"""

import multiprocessing
import resource
import time
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeCV
from table_data import FILES, SEEDS, command_line, results_of, split, spread
from timing import describe

import numvalue
from numvalue.cli.tuning import tune_process
from numvalue.studies.page import markdown_table
from numvalue.tabular import classic

BLEND, TREES = "numvalue", "scikit-learn's trees"
#: For the coverage on the other tables, which needs many seeds but no strong models: each table and its rows.
COVERAGE = [("California", 1500), ("USDA", 1500), ("ESOL", 902), ("Concrete", 824), ("Concrete", 100)]


def rmse(predicted, true):
    return float(np.sqrt(np.mean((predicted - true) ** 2)))


def ours(data, name, seed, most=8000, options=None):
    table, target, test, true = split(data, name, seed, most)
    start = time.process_time()
    model = numvalue.NumValueRegressor(random_state=seed, **options or {}).fit(table, target)
    seconds, (low, high) = time.process_time() - start, model.predict_interval(test)
    errors = {BLEND: model.predict(test), **model._ensemble.parts(test)}
    found = {"rmse": {part: rmse(each, true) for part, each in errors.items()}, "weights": model.weights_}
    found |= {"covered": float(np.mean((low <= true) & (true <= high))), "core_seconds": {BLEND: seconds}}
    return found | {"rows": len(table), "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}


def coverage(data, name, rows):
    return [ours(data, name, seed, rows, {"n_models": 1, "max_steps": 20})["covered"] for seed in range(1, 11)]


def noise(data, seed):
    """Our models alone on California with 24 columns of noise: with the columns that they keep, and with all."""
    table, target, test, true = split(data, "California", seed, 2000)
    rng, found = np.random.default_rng(seed), {}
    table, test = (each.assign(**{f"noise {at}": rng.random(len(each)) for at in range(24)}) for each in (table, test))
    for label, narrow in (("kept", classic._NARROW), ("all", 99)):
        with patch.object(classic, "_NARROW", narrow):
            start = time.process_time()
            model = numvalue.NumValueRegressor(n_models=1, max_steps=300, blend=False).fit(table, target)
        found[label] = {"core_seconds": time.process_time() - start, "rmse": rmse(model.predict(test), true)}
        found[label]["columns"] = table.shape[1] - len(model._ensemble.facts.unread)
    return found


def peers(data, name, seed):
    """As a careful user would run them: a date is a count of days with its month and weekday, and text is TF-IDF."""
    import catboost
    import skrub

    table, target, test, true = split(data, name, seed)
    raw, count = pd.concat([table, test], ignore_index=True), len(table)
    whole = raw.copy()
    for column in (column for column in raw if column.startswith("date")):
        days = pd.to_datetime(whole.pop(column), errors="coerce")
        parts = {"day": (days - days.min()).dt.days, "month": days.dt.month, "weekday": days.dt.day_of_week}
        whole = whole.assign(**parts)
    numbers, words = whole.select_dtypes("number"), whole.select_dtypes(exclude="number").fillna("")
    texts = [column for column in words if words[column][:count].nunique() > 255]
    categories = [column for column in words if column not in texts]
    options = {"ngram_range": (1, 2), "min_df": 2, "sublinear_tf": True}
    terms = [TfidfVectorizer(**options).fit(words[each][:count]).transform(words[each]) for each in texts]

    def trees():
        common = [each[:, np.argsort(-each[:count].getnnz(0), kind="stable")[:500]].toarray() for each in terms]
        dense = np.hstack([words[categories].apply(lambda cells: cells.factorize()[0].clip(max=254)), numbers, *common])
        chosen = {"max_iter": 500, "learning_rate": 0.06, "early_stopping": True, "random_state": seed}
        model = HistGradientBoostingRegressor(**chosen, categorical_features=list(range(len(categories))))
        return model.fit(dense[:count], target).predict(dense[count:])

    def with_ridge():
        standard = ((numbers - numbers[:count].mean()) / numbers[:count].std()).fillna(0)
        dense = pd.concat([standard, pd.get_dummies(words[categories], dtype=float)], axis=1)
        linear = sparse.hstack([sparse.csr_matrix(dense), *terms], "csr")
        ridge = RidgeCV((0.1, 0.3, 1, 3, 10), cv=3).fit(linear[:count], target)
        return (trees() + ridge.predict(linear[count:])) / 2

    def default_catboost():
        both, kinds = pd.concat([numbers, words], axis=1), {"cat_features": categories, "text_features": texts}
        model = catboost.CatBoostRegressor(verbose=0, thread_count=1, allow_writing_files=False, **kinds)
        return model.fit(both[:count], target).predict(both[count:])

    def default_skrub():
        return skrub.tabular_pipeline("regressor").fit(raw[:count], target.to_numpy()).predict(raw[count:])

    found = {"rmse": {}, "core_seconds": {}}
    jobs = {TREES: trees, "those with ridge": with_ridge, "CatBoost": default_catboost, "skrub": default_skrub}
    if texts and seed != SEEDS[0]:  # on text it takes as long as our whole fit
        del jobs["CatBoost"]
    for label, job in jobs.items():
        start = time.process_time()
        found["rmse"][label], found["core_seconds"][label] = rmse(job(), true), time.process_time() - start
    return found


#: By label: the table, its rows, and the estimator's options.
COSTS = {
    "Numbers": ("California", 8000, {}),
    "A paragraph each": ("Gifts", 4000, {}),
    "One model": ("California", 1600, {"n_models": 1}),
    "One model, ten times the rows": ("California", 16000, {"n_models": 1}),
}


def cost(data, label):
    """In a process of its own, whose peak memory is that of this fit. A paragraph is five descriptions in a row."""
    tune_process()
    name, count, options = COSTS[label]
    table, target, *_ = split(data, name, 1, count)
    if name == "Gifts":
        texts = table["description"].fillna("").to_numpy(object)
        table["description"] = list(map(" ".join, zip(*(np.roll(texts, at) for at in range(5)), strict=True)))
    start = time.perf_counter()
    model = numvalue.NumValueRegressor(**options).fit(table, target)
    middle = time.perf_counter()
    model.predict_interval(table[:2000])
    rate, peak = len(table[:2000]) / (time.perf_counter() - middle), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = {"Rows": len(table), "Seconds to fit": middle - start, "Peak MB": peak / 1024, "Rows a second": rate}
    return {**found, "machine": describe()}


def apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def page(results):
    def runs(*key):
        return [result for found, result in results.items() if found[: len(key)] == key]

    parts = ["# Tables", "Means and standard deviations over seeds. `benchmarks/tables.py` wrote this page."]
    for name in FILES:
        if pairs := list(zip(runs("defaults", name), runs("peers", name), strict=False)):
            rows = []
            for side, method in ((at, method) for at in (0, 1) for method in pairs[0][at]["rmse"]):
                own = [pair for pair in pairs if method in pair[side]["rmse"]]
                errors = np.array([pair[side]["rmse"][method] for pair in own])
                ratios = errors / [theirs["rmse"][TREES] for _, theirs in own]
                weights, seconds = (
                    [pair[side].get(key, {}).get(method) for pair in own] for key in ("weights", "core_seconds")
                )
                more = (
                    "" if None in each else spread(each, form) for each, form in ((weights, ".2f"), (seconds, ".0f"))
                )
                rows.append([method, str(len(own)), spread(errors), spread(ratios, ".3f"), *more])
            header = ["Method", "Seeds", "Test RMSE", "Against scikit-learn's trees", "Weight", "Core-seconds"]
            parts += [f"## {name}: {pairs[0][0]['rows']:,} rows", markdown_table(header, rows)]
    covered = {
        (name, "The defaults", own[0]["rows"]): [run["covered"] for run in own]
        for name in FILES
        if (own := runs("defaults", name))
    }
    covered |= {
        (name, "One model of 20 steps", count): own for name, count in COVERAGE for own in runs("coverage", name, count)
    }
    rows = [
        [name, fit, f"{count:,}", str(len(own)), spread(100 * np.array(own), ".1f")]
        for (name, fit, count), own in covered.items()
    ]
    parts += ["## The 90% interval", markdown_table(["Table", "Fit", "Rows", "Seeds", "Covered, %"], rows)]
    for found in runs("noise"):
        rows = [[*(f"{each[key]:,.0f}" for key in ("columns", "rmse", "core_seconds"))] for each in found.values()]
        header = ["Columns read", "Test RMSE", "Core-seconds"]
        parts += ["## One of our models, on California with 24 columns of noise", markdown_table(header, rows)]
    if costs := {key[1]: result for key, result in results.items() if key[0] == "cost"}:
        keys = [key for key in next(iter(costs.values())) if key != "machine"]
        rows = [[label, *(f"{result[key]:,.0f}" for key in keys)] for label, result in costs.items()]
        parts += ["## Cost", next(iter(costs.values()))["machine"], markdown_table(["Fit", *keys], rows)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    options, jobs = command_line(__doc__), {}
    for seed, name in ((seed, name) for seed in SEEDS for name in FILES):
        jobs["defaults", name, seed] = partial(ours, options.data, name, seed)
        jobs["peers", name, seed] = partial(peers, options.data, name, seed)
    jobs |= {("coverage", *key): partial(coverage, options.data, *key) for key in COVERAGE}
    jobs["noise", 0] = partial(noise, options.data, 0)
    jobs |= {("cost", label): partial(apart, cost, options.data, label) for label in COSTS}
    (options.out / "tables.md").write_text(page(results_of(jobs, options)), encoding="utf-8")
