"""A fitted table's folder: `regressor.json`, and a checkpoint or an adapter for each model."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from numvalue import processes
from numvalue.folders import PARTIAL, read_json, unused, write_json
from numvalue.loading import load
from numvalue.pretrained import REGRESSOR_FILE
from numvalue.tabular.ensemble import FORMAT_VERSION, Ensemble, Facts
from numvalue.training.recipe_files import validated


@contextmanager
def filling(folder: Path, remedy: str) -> Iterator[Path]:
    """A draft, whose files move into the unused `folder` at the end. It counts as fitted only once all have."""
    unused(folder, remedy).mkdir(parents=True, exist_ok=True)
    draft = Path(mkdtemp(prefix=PARTIAL, dir=folder))
    try:
        yield draft
        unused(folder, remedy)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == REGRESSOR_FILE):
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(draft)


def save(ensemble: Ensemble, folder: Path) -> None:
    with filling(folder, "Choose another folder.") as draft:
        for number, model in enumerate(ensemble.models, 1):
            model.save_pretrained(draft / f"model-{number}")
            ensemble.tokenizer.save_pretrained(draft / f"model-{number}")
        write_json(draft / REGRESSOR_FILE, ensemble.facts.model_dump(mode="json") | {"format_version": FORMAT_VERSION})


def open_ensemble(folder: str | os.PathLike[str]) -> Ensemble:
    """On the accelerator, if there is one."""
    path = Path(folder, REGRESSOR_FILE)
    problem = "is missing or damaged. Name a folder that numvalue fit or NumValueRegressor.save wrote."
    facts = validated(Facts, read_json(path, FORMAT_VERSION, problem), str(path))
    pairs = [load(Path(folder, f"model-{number + 1}")) for number in range(max(len(facts.steps), 1))]
    return Ensemble(facts, [model.to(processes.accelerator() or "cpu") for model, _ in pairs], pairs[0][1])
