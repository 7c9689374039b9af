"""Recipes from YAML files, built-in names and `key=value` overrides."""

import copy
import os
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from numvalue.data.text import read_text
from numvalue.errors import NumValueError, check_version, suggest
from numvalue.training.recipe import FORMAT_VERSION, Recipe
from numvalue.training.yaml_text import parse_yaml

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_RECIPE = "nupa-quick"
_BUILT_IN = Path(__file__).parents[1] / "recipes"
_Model = TypeVar("_Model", bound=BaseModel)


def parse_override(text: str) -> tuple[str, Any]:
    """`training.seed=3` as a dotted key and a value, which is read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise NumValueError(f"--set {text}: write it as key=value, such as training.learning_rate=1e-3.")
    return key.strip(), parse_yaml(value, f"--set {text[:200]}", key.strip())


def load_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A checked recipe, with the paths of its data files made absolute."""
    if overrides is not None and not (isinstance(overrides, Mapping) and all(isinstance(k, str) for k in overrides)):
        raise NumValueError("overrides must be a dict with dotted keys, such as {'training.max_steps': 100}.")
    if isinstance(source, Mapping):
        place, content = "The recipe", copy.deepcopy(dict(source))
    else:
        place, content = f"Recipe {source}", read_yaml("recipe", source, _BUILT_IN)
    if not isinstance(content, dict):
        raise NumValueError(f"{place}: expected the sections {', '.join(Recipe.model_fields)}.")
    for key, value in (overrides or {}).items():
        _set(content, key, copy.deepcopy(value))
    check_version(f"{place}: format_version", content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    for section in (content.get("data"), content.get("eval")):
        if isinstance(section, dict) and "file" in section:
            section["file"] = _absolute(section["file"])
    return validated(Recipe, content, place)


def _absolute(named: Any) -> Any:
    if isinstance(named, list | tuple):
        return list(map(_absolute, named))
    return str(Path(named).expanduser().absolute()) if isinstance(named, str | os.PathLike) else named


def built_in_name(source: RecipeSource) -> str | None:
    return next((path.stem for path in _BUILT_IN.glob("*.yaml") if path.stem == str(source)), None)


def read_yaml(kind: str, source: str | os.PathLike[str], built_in: Path) -> Any:
    """The content of a file, or of the one of that name in the folder `built_in`."""
    paths = {path.stem: path for path in built_in.glob("*.yaml")}
    if not (path := paths.get(str(source), Path(source))).is_file():
        raise NumValueError(f"There is no {kind} file or built-in {kind} {source}. {suggest(str(source), paths)}")
    return parse_yaml(read_text(path), f"{kind.capitalize()} {source}")


def validated(cls: type[_Model], content: dict[str, Any], place: str) -> _Model:
    try:
        checked = cls.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        found = "" if problem["type"] in ("value_error", "missing") else f", not {reprlib.repr(problem['input'])}"
        end = "" if message.endswith("?") else "."
        raise NumValueError(f"{place}{key and f', {key}'}: {message[:1000]}{found}{end}") from None
    for key in _taken_for_numbers(content, checked):
        raise NumValueError(f"{place}, {key}: expected a number, not a yes or no. Write one.")
    return checked


def _taken_for_numbers(given: Any, checked: Any, *keys: object) -> Iterator[str]:
    """The keys at which pydantic has read True as 1, or False as 0."""
    checked = dict(checked) if isinstance(checked, BaseModel) else checked
    if isinstance(given, bool) and type(checked) in (int, float):
        yield ".".join(map(str, keys))
    elif isinstance(given, dict) and isinstance(checked, dict):
        for key in given.keys() & checked.keys():
            yield from _taken_for_numbers(given[key], checked[key], *keys, key)
    elif isinstance(given, list) and isinstance(checked, list):
        for pair in zip(given, checked, strict=False):
            yield from _taken_for_numbers(*pair, *keys)


def save_recipe(recipe: Recipe, path: Path) -> None:
    path.write_text(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False), encoding="utf-8")


def _set(content: dict[str, Any], dotted: str, value: Any) -> None:
    *sections, last = dotted.split(".")
    for section in sections:
        if content.get(section) is None:
            content[section] = {}
        content = content[section]
        if not isinstance(content, dict):
            raise NumValueError(f"Cannot set {dotted}: {section} is a value, not a section. Set it directly.")
    content[last] = value
