"""What a table's fit was asked, and all that it learned but the weights of its parts."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt, field_validator, model_validator

from numvalue.tabular.columns import AnyColumn, upgraded
from numvalue.tabular.marks import Mark
from numvalue.tabular.target import Transform

FORMAT_VERSION = 3
NETWORKS, TREES, RIDGE = "our models", "boosted trees", "ridge"  #: the parts of a blend


class Settings(BaseModel):
    backbone: str | None = None
    n_models: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    random_state: NonNegativeInt = 0
    overrides: dict[str, Any] | None = None
    blend: bool = True

    @field_validator("*", mode="before")
    @classmethod
    def _without_numpy(cls, value: Any) -> Any:
        """A parameter search draws numpy's values."""
        if isinstance(value, dict):
            return {key: cls._without_numpy(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cls._without_numpy, value))
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


class Facts(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: Settings
    columns: list[AnyColumn]
    named: bool = True  #: False if the columns came without names
    decimal: Mark | None = None
    target: str
    transform: Transform
    unread: list[int] = []  #: the places of the columns that our models do without
    steps: list[int] = []  #: that each of our models took
    weights: dict[str, float] = {NETWORKS: 1.0}  #: of the parts
    scores: list[float] = []  #: of the calibration rows, in rising order
    score_kind: Literal["stretch", "log_odds"] = "stretch"  #: see `Ensemble.predict`
    importances: list[float] | None = None  #: by column

    @property
    def amounts(self) -> list[str]:
        """The names of the columns that tell a table's decimal mark."""
        return [each.name for each in self.columns if each.type == "number"]

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        if stored.get("format_version", FORMAT_VERSION) > 2 or not {"settings", "columns"} <= stored.keys():
            return stored
        changed = {"settings": {**stored["settings"], "blend": False}, "columns": [*map(upgraded, stored["columns"])]}
        return {**stored, **changed, "score_kind": "log_odds", "format_version": FORMAT_VERSION}
