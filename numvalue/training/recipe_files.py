"""Recipes from YAML files, built-in names and `key=value` overrides."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from numvalue.data.files import read_text
from numvalue.errors import NumValueError, check_version, suggest
from numvalue.modeling.configuration import without_unused
from numvalue.training.recipe import FORMAT_VERSION, LONGER_KEYS, Recipe

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_RECIPE = "nupa-quick"
_BUILT_IN = Path(__file__).parents[1] / "recipes"
_Model = TypeVar("_Model", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does, and refuses a key that stands twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def _parse(text: str, place: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise NumValueError(f"{place}{line}: not valid YAML ({problem}). Mend it there.") from None


def parse_override(text: str) -> tuple[str, Any]:
    """`training.seed=3` as a dotted key and a value, which is read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise NumValueError(f"--set {text}: write it as key=value, such as training.learning_rate=1e-3.")
    return key.strip(), _parse(value, f"--set {text}")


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
        if isinstance(section, dict) and isinstance(section.get("file"), str | os.PathLike):
            section["file"] = str(Path(section["file"]).expanduser().absolute())
    return validated(Recipe, content, place)


def built_in_name(source: RecipeSource) -> str | None:
    return next((path.stem for path in _BUILT_IN.glob("*.yaml") if path.stem == str(source)), None)


def read_yaml(kind: str, source: str | os.PathLike[str], built_in: Path) -> Any:
    """The content of a file, or of the one of that name in the folder `built_in`."""
    paths = {path.stem: path for path in built_in.glob("*.yaml")}
    if not (path := paths.get(str(source), Path(source))).is_file():
        raise NumValueError(f"There is no {kind} file or built-in {kind} {source}. {suggest(str(source), paths)}")
    return _parse(read_text(path), f"{kind.capitalize()} {source}")


def validated(cls: type[_Model], content: dict[str, Any], place: str) -> _Model:
    try:
        return cls.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        found = "" if problem["type"] in ("value_error", "missing") else f", not {problem['input']!r}"
        end = "" if message.endswith("?") else "."
        raise NumValueError(f"{place}{key and f', {key}'}: {message}{found}{end}") from None


def save_recipe(recipe: Recipe, path: Path) -> None:
    content = recipe.model_dump(mode="json")
    content["method"] = without_unused(content["method"])
    content["eval"] = {key: each for key, each in content["eval"].items() if key not in LONGER_KEYS or each is not None}
    path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")


def _set(content: dict[str, Any], dotted: str, value: Any) -> None:
    *sections, last = dotted.split(".")
    for section in sections:
        if content.get(section) is None:
            content[section] = {}
        content = content[section]
        if not isinstance(content, dict):
            raise NumValueError(f"Cannot set {dotted}: {section} is a value, not a section. Set it directly.")
    content[last] = value
