"""A fitted table's folder: `regressor.json`, a checkpoint or an adapter for each model, and any trees and ridge."""

import os
from pathlib import Path

from safetensors import SafetensorError

from numvalue import processes
from numvalue.errors import explaining
from numvalue.folders import filling, read_json, unused, write_json
from numvalue.loading import load
from numvalue.pretrained import REGRESSOR_FILE
from numvalue.tabular.ensemble import Ensemble
from numvalue.tabular.facts import FORMAT_VERSION, NETWORKS, Facts
from numvalue.tabular.networks import Networks
from numvalue.training.recipe_files import validated


def save(ensemble: Ensemble, folder: Path) -> None:
    with filling(unused(folder, "Choose another folder."), [REGRESSOR_FILE]) as draft:
        for number, model in enumerate(ensemble.networks.models, 1):
            model.save_pretrained(draft / f"model-{number}")
            ensemble.networks.tokenizer.save_pretrained(draft / f"model-{number}")
        if ensemble.classic is not None and ensemble.facts.weights[NETWORKS] < 1:
            ensemble.classic.save(draft)
        write_json(draft / REGRESSOR_FILE, ensemble.facts.model_dump(mode="json"))
        unused(folder, "Choose another folder.")  # another process may have filled it meanwhile


def open_ensemble(folder: str | os.PathLike[str]) -> Ensemble:
    """Our models go to the accelerator, if there is one."""
    path = Path(folder, REGRESSOR_FILE)
    problem = "is missing or damaged. Name a folder that numvalue fit or NumValueRegressor.save wrote."
    facts = validated(Facts, read_json(path, FORMAT_VERSION, problem), str(path))
    pairs = [load(Path(folder, f"model-{number + 1}")) for number in range(max(len(facts.steps), 1))]
    models = [model.to(processes.accelerator() or "cpu") for model, _ in pairs]
    ensemble = Ensemble(facts, Networks(facts, models, pairs[0][1]))
    if facts.weights[NETWORKS] < 1:
        from numvalue.tabular.classic import Classic

        with explaining(f"{folder} is damaged:", "Restore it, or fit again.", OSError, ValueError, SafetensorError):
            ensemble.classic = Classic.open(Path(folder), len(models))
    return ensemble
