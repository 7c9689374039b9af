"""A fitted table's folder: `regressor.json`, and a checkpoint or an adapter for each model."""

import os
from pathlib import Path

from numvalue import processes
from numvalue.folders import filling, read_json, unused, write_json
from numvalue.loading import load
from numvalue.pretrained import REGRESSOR_FILE
from numvalue.tabular.ensemble import FORMAT_VERSION, Ensemble, Facts
from numvalue.training.recipe_files import validated


def save(ensemble: Ensemble, folder: Path) -> None:
    with filling(unused(folder, "Choose another folder."), [REGRESSOR_FILE]) as draft:
        for number, model in enumerate(ensemble.models, 1):
            model.save_pretrained(draft / f"model-{number}")
            ensemble.tokenizer.save_pretrained(draft / f"model-{number}")
        write_json(draft / REGRESSOR_FILE, ensemble.facts.model_dump(mode="json") | {"format_version": FORMAT_VERSION})
        unused(folder, "Choose another folder.")  # another process may have filled it meanwhile


def open_ensemble(folder: str | os.PathLike[str]) -> Ensemble:
    """On the accelerator, if there is one."""
    path = Path(folder, REGRESSOR_FILE)
    problem = "is missing or damaged. Name a folder that numvalue fit or NumValueRegressor.save wrote."
    facts = validated(Facts, read_json(path, FORMAT_VERSION, problem), str(path))
    pairs = [load(Path(folder, f"model-{number + 1}")) for number in range(max(len(facts.steps), 1))]
    return Ensemble(facts, [model.to(processes.accelerator() or "cpu") for model, _ in pairs], pairs[0][1])
