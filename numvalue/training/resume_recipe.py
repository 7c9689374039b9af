"""The recipe that a run goes by. A built-in one may change between releases, but a run that has begun keeps its own."""

import os
from pathlib import Path

from numvalue.errors import NumValueError
from numvalue.training import record
from numvalue.training.recipe_files import DEFAULT_RECIPE, RecipeSource, built_in_name


def source_of(recipe: RecipeSource | None, out: str | os.PathLike[str] | None, resume: bool) -> RecipeSource:
    """What the overrides apply to: the stored recipe, if a resumed run names none or the built-in one it began with."""
    if not resume:
        return DEFAULT_RECIPE if recipe is None else recipe
    if out is None:
        raise NumValueError("--resume needs the run's folder. Name it with --out.")
    folder = Path(out)
    if recipe is None:
        return record.stored_recipe(folder)
    name, stored = built_in_name(recipe), folder / record.RECIPE_FILE
    if name is None or not stored.is_file():
        return recipe
    if (noted := record.built_in(folder, unknown=name)) is None:
        return recipe
    if noted != name:
        raise NumValueError(
            f"{folder} was started with the recipe {noted}, not {name}. "
            "Resume without a recipe, or start anew with another --out."
        )
    return stored
