"""What a study may say, and the runs that it stands for. `docs/studies.md` explains each key."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from numvalue.data import Example
from numvalue.errors import NumValueError, check_version, suggest
from numvalue.eval.lengths import items_at
from numvalue.training.recipe import FOR_ALL_METHODS, LONGER_KEYS, Length, Recipe, Section
from numvalue.training.recipe_files import load_recipe, read_yaml, validated

FORMAT_VERSION = 1
_BUILT_IN = Path(__file__).with_name("built_in")
_NO_LONGER = {f"eval.{key}": None for key in LONGER_KEYS}  # a study has its own `longer`

Metric = Literal["exact_match", "digit_match", "dlength", "value_match", "mape", "rmse", "mae", "r2", "spearman"]


class Longer(Section):
    lengths: Annotated[list[Length], Field(min_length=1)]
    per_length: PositiveInt = 10

    def examples(self, recipe: Recipe) -> list[Example]:
        """The recipe's tasks at these lengths, each as far as its official buckets go."""
        options = recipe.data.nupa.model_dump(include={"tasks", "sig"})
        options.update(per_length=self.per_length, split=recipe.eval.split)
        return [each for length in sorted(set(self.lengths)) for each in items_at(length, **options)]


class Trial(NamedTuple):
    """One method with one seed."""

    label: str
    seed: int
    recipe: Recipe
    longer: Longer | None

    @property
    def name(self) -> str:
        return f"{file_name(self.label)}-seed{self.seed}"


class Study(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    format_version: int = FORMAT_VERSION
    title: str | None = None
    recipe: str | dict[str, Any]
    set: dict[str, Any] = {}
    methods: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    baseline: str | None = None
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [1, 2, 3]
    metrics: Annotated[list[Metric], Field(min_length=1)] = ["exact_match", "digit_match", "dlength"]
    longer: Longer | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.baseline = next(iter(self.methods)) if self.baseline is None else self.baseline
        if self.baseline not in self.methods:
            raise ValueError(f"the baseline {self.baseline!r} is no method. {suggest(self.baseline, self.methods)}")
        if len({*self.seeds}) < len(self.seeds):
            raise ValueError("a seed stands twice, and would count as two runs. Remove one")
        owners: dict[str, str] = {}
        for label in self.methods:
            if (other := owners.setdefault(file_name(label), label)) != label:
                raise ValueError(f"the methods {other!r} and {label!r} would share a file's name. Rename one")
        return self

    def trials(self, overrides: Mapping[str, Any]) -> list[Trial]:
        """Seed by seed, so that a part of a study is still a comparison. Each recipe is checked."""
        return [self._trial(label, seed, overrides) for seed in self.seeds for label in self.methods]

    def _trial(self, label: str, seed: int, overrides: Mapping[str, Any]) -> Trial:
        changes: dict[str, Any] = {}
        for layer in (self.set, self.methods[label] or {}, overrides):
            if "training.seed" in layer:
                raise NumValueError("A study sets training.seed itself. Name its seeds in seeds, or with --seed.")
            if layer.get("eval.longer_lengths"):
                raise NumValueError("A study scores longer lengths itself. Name them in longer.lengths.")
            changes = {key: value for key, value in changes.items() if key not in layer} | dict(layer)
        try:
            recipe = load_recipe(self.recipe, {**changes, "training.seed": seed, **_NO_LONGER})
            _check_options(recipe.method.name, self.methods[label] or {})
            self._check_tests(recipe)
        except NumValueError as error:
            raise NumValueError(f"Method {label!r}: {error}") from None
        return Trial(label, seed, recipe, self.longer)

    def _check_tests(self, recipe: Recipe) -> None:
        if recipe.data.file and not (recipe.eval.file or recipe.eval.holdout):
            raise NumValueError("there is nothing to score. Name an eval.file, or raise eval.holdout.")
        if self.longer and (recipe.data.file or recipe.data.chat):
            raise NumValueError("longer draws plain NUPA items. Remove it, or data.file and data.chat.")
        if self.longer and min(self.longer.lengths) <= (most := recipe.data.nupa.max_length):
            raise NumValueError(f"it trains on lengths up to {most}. Name only greater ones in longer.lengths.")
        if self.longer and not self.longer.model_copy(update={"per_length": 1}).examples(recipe):
            raise NumValueError("longer.lengths all lie past NUPA's buckets for these tasks. Name one of 20 or less.")


def _check_options(name: str, changes: Mapping[str, Any]) -> None:
    """Other methods ignore the options of `attach`, so a label's own would give a copy of another row."""
    own = {key.split(".")[1]: value for key, value in changes.items() if key.startswith("method.")}
    for key, value in {**(changes.get("method") or {}), **own}.items():
        if name != "numvalue" and value and key not in FOR_ALL_METHODS:
            hint = " For place values without <num>, set method.name to places." * (key == "place_values")
            raise NumValueError(f"method.{key} has no effect on {name}. Remove it.{hint}")


def load_study(source: str, more_seeds: Iterable[int] = ()) -> Study:
    content, place = read_yaml("study", source, _BUILT_IN), f"Study {source}"
    if not isinstance(content, dict):
        raise NumValueError(f"{place}: expected the keys {', '.join(Study.model_fields)}.")
    check_version(f"{place}: format_version", content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if isinstance(methods := content.get("methods"), dict) and any(isinstance(key, bool | None) for key in methods):
        raise NumValueError(f"{place}: YAML does not read a label such as no, on or null as text. Put it in quotes.")
    seeds = dict.fromkeys([*validated(Study, content, place).seeds, *more_seeds])
    return validated(Study, {**content, "seeds": list(seeds)}, place)


def file_name(label: str) -> str:
    return re.sub(r"[^\w.+]+", "-", label.lower()).strip("-.")[:80] or "method"
