"""Overrides of the built-in recipes that cannot have place attention go on without it, and say so."""

import pytest

from numvalue import NumValueError
from numvalue.training.models import build_model
from numvalue.training.recipe_files import load_recipe

SIZES = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
UNFIT = {"backbone": {"model_type": "bloom", "config": SIZES}}


def built(overrides, name="nupa-quick"):
    return build_model(load_recipe(name, {"backbone.config.num_hidden_layers": 1, **overrides}), lambda: ["1 + 1 = 2"])


def saved(pair, folder):
    for each in pair:
        each.save_pretrained(folder)
    return {"backbone": {"name": str(folder)}}


@pytest.mark.parametrize("name", ["nupa-quick", "nupa-best"])
@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"method.name": "plain"}, "the method plain has no <num>"),
        ({"method.name": "abacus"}, "the method abacus has no <num>"),
        ({"method.name": "places"}, "the method places has no <num>"),
        ({"method.num_token": False}, "num_token: false has no <num>"),
        ({"method.given_digits": False}, "given_digits: false drops the digits"),
        (UNFIT, "BloomForCausalLM cannot take it"),
    ],
)
def test_an_unfit_override_leaves_it_out(name, overrides, reason, caplog):
    model, _ = built(overrides, name)

    assert not getattr(model.config, "place_attention", False)
    assert "place attention is left out" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("name", ["nupa-quick", "nupa-best"])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "mistral"])
def test_another_new_backbone_keeps_it(name, model_type, caplog):
    model, _ = built({"backbone.model_type": model_type, "backbone.init": "default"}, name)

    assert model.config.place_attention and "left out" not in caplog.text


def test_a_recipe_that_insists_is_refused_on_an_unfit_backbone():
    with pytest.raises(NumValueError, match="place"):
        built({**UNFIT, "method.place_attention": True})


def test_a_pretrained_backbone_gets_it_only_by_insisting(tmp_path, caplog):
    pretrained = saved(built({"method": {"name": "plain"}}), tmp_path)

    assert built({**pretrained, "method.place_attention.optional": False})[0].config.place_attention
    assert "left out" not in caplog.text
    assert not built(pretrained)[0].config.place_attention
    assert "a pretrained backbone keeps" in caplog.text and "constant encoder" not in caplog.text
    assert built(pretrained, "nupa-best") and "constant encoder" in caplog.text


@pytest.mark.parametrize("stored", [False, {"below": 3}])
def test_a_checkpoint_is_trained_further_as_it_is(stored, tmp_path):
    first = built({"method.place_attention": stored})

    assert built(saved(first, tmp_path))[0].config.place_attention == first[0].config.place_attention
