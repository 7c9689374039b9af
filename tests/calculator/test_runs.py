"""The recipe, the commands, and the model that ships."""

import json
import re
import shlex
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import numvalue
from numvalue import NumValueError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def overrides(make_backbone, base_tokenizer, monkeypatch):
    monkeypatch.setattr("numvalue.eval.runner._WORKING_ROOM", 4)
    monkeypatch.setattr("numvalue.training.calculator_job._PASSAGE", 4)
    make_backbone(max_position_embeddings=2048).save_pretrained("base")
    base_tokenizer.save_pretrained("base")
    settings = {
        "max_steps": 7,
        "per_device_train_batch_size": 2,
        "save_steps": 3,
        "save_total_limit": 0,
        "eval_steps": 7,
    }
    return {
        "backbone.name": "base",
        "method.options": {"width": 16, "kept_texts": 3, "test_items": 2},
        **{f"training.{key}": value for key, value in settings.items()},
    }


def test_a_run_saves_head_and_adapter_resumes_and_exports(overrides, cli):
    Path("own.csv").write_text("prompt,completion\n" + "".join(f"Twice {n}?,{n} + {n} = {2 * n}\n" for n in range(10)))
    run = numvalue.train("chat-calculator", out="run", overrides={**overrides, "data.file": "own.csv"})
    shutil.copytree("run/checkpoint-3", "cut/checkpoint-3")
    for name in ("recipe.yaml", "run.json", "log.jsonl"):
        shutil.copy(f"run/{name}", "cut")

    numvalue.train(out="cut", resume=True)
    cli("export", "run", "--out", "whole")

    weights, ids = load_file("run/model.safetensors"), torch.tensor([run.tokenizer.encode("12 + 7 = 19")])
    assert_close(load_file("cut/model.safetensors"), weights, rtol=0, atol=0)
    assert all(".lora_" in name for name in weights if name.startswith("backbone."))
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name)
    assert run.results["items"] == run.results["before"]["items"] == 1
    numvalue.load("run")[0].save_pretrained("again")
    assert_close(load_file("again/model.safetensors"), weights, rtol=0, atol=0)
    shutil.move("base", "moved")
    for model, _ in (numvalue.load("whole"), numvalue.load("run", backbone="moved")):
        assert_close(model(ids).logits, run.model(ids).logits, atol=1e-4, rtol=0)
    assert "cannot run a calculator" in cli("export", "whole", "--out", "other", "--for", "vllm", status=2).err
    assert "needs its backbone" in cli("generate", "run", "1 + 1", status=2).err


def test_a_head_alone_trains_on_raw_text_and_forgets_nothing(overrides, cli):
    Path("own.txt").write_text("".join(f"Crate {n} holds {n} * 12 = {12 * n} eggs.\n" for n in range(40)))
    overrides |= {"data.file": "own.txt", "lora": None, "method.options.made_up": False, "training.max_steps": 2}

    printed = cli(
        "train", "chat-calculator", "--out", "run", *(f"--set={k}={json.dumps(v)}" for k, v in overrides.items())
    )

    assert "Before and after tuning, on the same test: exact_match 0 -> 0" in printed.out and "(+0.0%)" in printed.out
    assert not any(name.startswith("backbone.") for name in load_file("run/model.safetensors"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method.options.treshold": 1}, "Did you mean 'threshold'"),
        ({"method.options.made_up": False}, "nothing to learn"),
        ({"method.losses": {"ntl_was": 1}}, "a loss of its own"),
        ({"backbone.fresh": True}, "a pretrained model as it is"),
        ({"training.metric_for_best_model": "loss"}, "has no eval_loss"),
        ({"training.metric_for_best_model": "bits_per_byte"}, "Only raw text"),
        ({"lora.use_dora": True}, "use_dora"),
        ({"backbone.name": "smollm2-calculator", "method": None}, "cannot be a backbone"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(overrides, changes, message):
    with pytest.raises(NumValueError, match=message):
        numvalue.train("chat-calculator", out="run", overrides=overrides | changes)

    assert not Path("run").exists()


def test_without_its_backbone_or_a_network_the_shipped_model_says_what_to_download(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    printed = cli("generate", "smollm2-calculator", "1 + 1", status=2)

    assert "hf download HuggingFaceTB/SmolLM2-135M-Instruct --revision 12fd25f" in printed.err
    assert sum(path.stat().st_size for path in Path(numvalue.__file__).parent.glob("models/*/*")) < 8e6


@pytest.mark.hub
def test_the_readmes_replies_are_those_of_the_shipped_model(cli):
    (shown,) = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    command, _, reply = shown.removeprefix("$ numvalue ").partition("\n")

    assert cli(*shlex.split(command)).out == reply
    assert f"= {Decimal('48213.75') * 9177:,}\n" in reply


@pytest.mark.hub
def test_the_pages_own_loop_teaches_distilgpt2_a_long_product(capsys):
    torch.manual_seed(0)
    _, loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs/calculator.md").read_text(encoding="utf-8"), re.DOTALL)

    exec(loop, {"numvalue": numvalue})

    assert capsys.readouterr().out.startswith(f" {987654321 * 123456789}")
    assert Path("my-head/model.safetensors").stat().st_size < 4e6
