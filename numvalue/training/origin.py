"""The recipe that a run goes by. A built-in one may change between releases, but a run that has begun keeps its own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numvalue.errors import NumValueError
from numvalue.training import record
from numvalue.training.recipe import Recipe
from numvalue.training.recipe_files import DEFAULT_RECIPE, RecipeSource, built_in_name, load_recipe

# The first release did not note a built-in recipe's name in the run. These settings tell its four apart.
_KEYS = ("backbone.init", "method.name", "method.emitted_places", "data.length_pool", "training.learning_rate")
_FIRST_RELEASE = {
    "nupa-quick": ("ordered_digits", "numvalue", True, 8, 0.006),
    "nupa-best": ("ordered_digits", "places", None, 16, 0.003),
    "nupa-study": ("unit", "numvalue", None, 8, 0.006),
    "nupa-paper": ("default", "numvalue", None, 2, 0.0006),
}


def source_of(
    recipe: RecipeSource | None, out: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None, resume: bool
) -> RecipeSource:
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
    if (noted := record.built_in(folder)) is None:
        return stored if _began_with(name, load_recipe(stored, overrides), overrides or {}) else recipe
    if noted != name:
        raise NumValueError(
            f"{folder} was started with the recipe {noted}, not {name}. "
            "Resume without a recipe, or start anew with another --out."
        )
    return stored


def _began_with(name: str, stored: Recipe, overrides: Mapping[str, Any]) -> bool:
    """Whether the first release's recipe of that name, with these overrides, has the stored one's telling settings."""
    settings = stored.model_dump()
    return name in _FIRST_RELEASE and all(
        settings[section].get(key) == value
        for (section, key), value in zip((each.split(".") for each in _KEYS), _FIRST_RELEASE[name], strict=True)
        if section not in overrides and f"{section}.{key}" not in overrides
    )
