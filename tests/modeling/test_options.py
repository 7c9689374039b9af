import inspect
from pathlib import Path

import numpy as np
import pytest

import numvalue
from numvalue.modeling.options import OPTIONS
from numvalue.modeling.wrapper import WrapperConfig
from numvalue.training.recipe import Method


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_attach_the_config_recipes_and_the_reference_have_the_tables_options():
    not_options = {*inspect.signature(WrapperConfig).parameters, "format_version", "grammar_version"}
    in_config = {name: value for name, value in defaults(numvalue.NumValueConfig).items() if name not in not_options}
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")

    assert defaults(numvalue.attach) == {name: option.default for name, option in OPTIONS.items()}
    assert in_config == {name: option.default for name, option in OPTIONS.items() if option.saved}
    assert list(Method.model_fields) == ["name", "options", "warmup_steps", *OPTIONS]
    assert [name for name in OPTIONS if f"`{name}`" not in reference] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("encoder_size", 0),
        ("encoder_size", 16.0),
        ("encoder_size", "16"),
        ("max_digits", None),
        ("encoder_scale", 0),
        ("rec_weight", float("inf")),
        ("emb_weight", "1"),
        ("num_token", "no"),
        ("gentle_start", 1),
        ("overflow", "cut"),
    ],
)
def test_a_bad_value_is_named(make_model, name, value):
    with pytest.raises(numvalue.NumValueError, match=f"{name} is {value!r}. (Give|Choose)"):
        make_model(**{name: value})


def test_a_weight_may_be_any_real_number(make_model):
    config = make_model(emb_weight=False, proj_weight=2, rec_weight=np.float64(0.5)).config

    assert (config.emb_weight, config.proj_weight, config.rec_weight) == (0, 2, 0.5)
