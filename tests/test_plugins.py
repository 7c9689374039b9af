"""What tells that the code of a registered part has changed."""

import importlib
import sys
from pathlib import Path

import pytest

from numvalue import NumValueError
from numvalue.modeling.card import usage
from numvalue.studies import results
from numvalue.studies.study import Study
from numvalue.training import record

PLUGIN = """
import numvalue, torch
from own_constants import SCALE

@numvalue.losses.register("own_loss")
class Loss(numvalue.losses.Term): ...

@numvalue.register_encoder("own_encoder")
@numvalue.register_head("own_head")
class Part(torch.nn.Linear):
    def __init__(self, config): ...
    def loss(self, prediction, numbers): ...
"""
METHODS = {
    "loss own_loss": {"losses": {"own_loss": 1}},
    "encoder own_encoder": {"encoder": "own_encoder"},
    "head own_head": {"heads": {"own_head": 1}},
}
SCORES = {"items": 1, "digest": "", "metrics": {}, "right": "1", "by_length": {}, "by_task": {}, "by_bucket": {}}


@pytest.fixture
def plug(tmp_path, monkeypatch):
    """Write the plugin's two files, and import them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)

    def run(code=PLUGIN, constants="SCALE = 1"):
        Path("own_parts.py").write_text(code)
        Path("own_constants.py").write_text(constants)
        importlib.invalidate_caches()
        importlib.import_module("own_parts")
        del sys.modules["own_parts"], sys.modules["own_constants"]

    run()
    return run


def finished(recipe, **changes):
    (trial,) = Study(recipe=recipe | changes, methods={"a": None}, seeds=[1]).trials({})
    facts = {"versions": {}, "steps": 1, "seconds": 1, "core_seconds": 1, "curve": {}, "test": SCORES, "longer": None}
    result = results.Result(settings=results.settings_of(trial), sources=results.sources_of(trial), **facts)
    results.save(Path(), trial, result)
    return trial, result


@pytest.mark.parametrize("change", [{"code": PLUGIN + "\nLoss.default_weight = 2"}, {"constants": "SCALE = 20"}])
@pytest.mark.parametrize("part", METHODS)
def test_a_result_or_a_run_from_other_code_is_refused(plug, tiny_recipe, part, change):
    trial, result = finished(tiny_recipe, method=METHODS[part])
    record.start(Path(), trial.recipe, 1, None)
    plug()
    assert results.load(Path(), trial) == result
    record.check_same_run(Path(), trial.recipe)

    plug(**change)

    with pytest.raises(NumValueError, match=f"was made before the code of the {part} changed"):
        results.load(Path(), trial)
    with pytest.raises(NumValueError, match=f"The code of the {part} has changed"):
        record.check_same_run(Path(), trial.recipe)


def test_a_result_that_records_no_code_opens_with_a_warning(plug, tiny_recipe, caplog):
    trial, result = finished(tiny_recipe, method=METHODS["loss own_loss"])
    results.save(Path(), trial, result.model_copy(update={"sources": {}}))

    assert results.load(Path(), trial).test == result.test and "does not record the code of the loss" in caplog.text


def test_a_result_from_another_backbone_in_the_same_folder_is_refused(plug, tiny_recipe):
    Path("base").mkdir()
    Path("base/model.safetensors").write_text("these weights")
    trial, result = finished(tiny_recipe, backbone={"name": "base"})
    Path("base/README.md").write_text("A note.")
    assert results.load(Path(), trial) == result

    Path("base/model.safetensors").write_text("others")

    with pytest.raises(NumValueError, match=r"before the folder in backbone\.name changed"):
        results.load(Path(), trial)


def test_a_card_names_the_plugin_that_loading_needs(plug):
    assert "--plugin own_parts" in usage(adapter=False, options=METHODS["head own_head"])
    assert "--plugin own_parts" in usage(adapter=False, options=METHODS["encoder own_encoder"])
    assert "plugin" not in usage(adapter=False, options={"encoder": "mlp", "heads": {"mixture": 1}})


def test_a_plain_model_answers_without_the_plugin_of_its_loss(cli):
    cli("train", "tiny.yaml", "--out", "run", "--max-steps=1", "--set", "method={name: plain, losses: {ntl_was: 1}}")
    stored, before = Path("run/recipe.yaml"), cli("generate", "run", "1 + 1 =", "--max-new-tokens=2").out
    stored.write_text(stored.read_text().replace("ntl_was", "never_registered"))

    assert "never_registered" in stored.read_text()
    assert cli("generate", "run", "1 + 1 =", "--max-new-tokens=2").out == before
    assert "exact_match" in cli("eval", "run", "--data", "run/predictions.jsonl", "--limit=1").out
