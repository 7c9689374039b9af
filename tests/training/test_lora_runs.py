"""Recipes with `lora`, and with `method.warmup_steps`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import numvalue
from numvalue import NumValueError
from numvalue.cli import main
from numvalue.training.logs import logged


@pytest.fixture
def recipe(tiny_recipe, make_backbone, base_tokenizer, tmp_path):
    make_backbone(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    base_tokenizer.save_pretrained(tmp_path / "base")
    tiny_recipe.update(backbone={"name": str(tmp_path / "base")}, lora={"r": 2, "lora_dropout": 0.1})
    tiny_recipe["training"].update(save_steps=1, save_total_limit=0, eval_steps=6)
    tiny_recipe["eval"].update(per_length=1)
    return tiny_recipe


def weights(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def cut_back(run, copy, step):
    """A copy of a run, as if it had been killed after that step."""
    shutil.copytree(run / f"checkpoint-{step}", copy / f"checkpoint-{step}")
    for name in ("recipe.yaml", "run.json", "log.jsonl"):
        shutil.copy(run / name, copy)
    return copy


def lora_has_moved(folder):
    return any(weight.any() for name, weight in weights(folder).items() if "lora_B" in name)


@pytest.mark.parametrize("method", ["numvalue", "plain"])
def test_a_lora_run_is_an_adapter_that_resumes_scores_and_generates(method, recipe, tmp_path, capsys):
    recipe["method"]["name"] = method
    recipe["backbone"]["config"] = {"rms_norm_eps": 0.01}
    run = numvalue.train(recipe, out=tmp_path / "run")

    assert lora_has_moved(run.folder) and sum("lora_B" in name for name in weights(run.folder)) == 14
    assert not (run.folder / "config.json").exists() and not list(run.folder.glob("*.bin"))
    assert "[peft]" in (run.folder / "README.md").read_text()
    model, tokenizer = numvalue.load(run.folder)
    ids = tokenizer("12 + 7 = 19", return_tensors="pt").input_ids
    assert torch.equal(model(input_ids=ids).logits, run.model(input_ids=ids).logits)

    resumed = numvalue.train(out=cut_back(run.folder, tmp_path / "cut", 3), resume=True)
    torch.testing.assert_close(weights(resumed.folder), weights(run.folder), rtol=0, atol=0)
    assert numvalue.train(out=run.folder, resume=True).results == run.results
    with pytest.raises(NumValueError, match=r"lora\.r = 2, not None"):
        numvalue.train(out=run.folder, resume=True, overrides={"lora": None})
    with pytest.raises(NumValueError, match="is an adapter"):
        numvalue.train(recipe, out=tmp_path / "next", overrides={"backbone.name": str(run.folder)})

    capsys.readouterr()
    for command in (["eval", str(run.folder), "--json"], ["generate", str(run.folder), "12 + 7 ="]):
        with pytest.raises(SystemExit, match="0"):
            main(command)
    scores, end = json.JSONDecoder().raw_decode(out := capsys.readouterr().out)
    assert scores["dlength"] == run.results["dlength"]
    assert out[end:].strip() == numvalue.complete(run.model, tokenizer, ["12 + 7 ="], max_new_tokens=64)[0].strip()


@pytest.mark.parametrize("method", [{"name": "plain"}, {"encoder_size": 4}, {"name": "fone"}, {"name": "numerologic"}])
def test_a_run_from_a_pretrained_model_ends_beside_the_untouched_one(method, recipe, tmp_path):
    changes = {"method": method, "lora": None, "training.max_steps": 2, "training.save_strategy": "no"}

    run = numvalue.train(recipe, out=tmp_path / "run", overrides=changes)

    untouched = numvalue.evaluate(*numvalue.load(tmp_path / "base"), run.folder / "predictions.jsonl")
    saved = json.loads((run.folder / "results.json").read_text())
    assert saved["before"]["by_task"] == untouched["by_task"]
    assert 0 < saved["forgetting"]["bits_per_byte_before"] != saved["forgetting"]["bits_per_byte_after"]
    assert "Before and after tuning" in (run.folder / "README.md").read_text()


def test_the_best_adapter_is_kept(recipe, tmp_path):
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    recipe["training"].update(worst, eval_steps=2, save_steps=2)

    folder = numvalue.train(recipe, out=tmp_path / "run").folder

    torch.testing.assert_close(weights(folder), weights(folder / "checkpoint-2"), rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, {}])
def test_the_warm_up_holds_the_backbone_and_resumes_exactly(lora, recipe, tmp_path):
    recipe["lora"], recipe["method"]["warmup_steps"], recipe["training"]["weight_decay"] = lora, 3, 0.1
    folder = numvalue.train(recipe, out=tmp_path / "run").folder

    first, last, after = (weights(folder / f"checkpoint-{step}") for step in (1, 3, 4))
    for name in first:
        if "layers" in name:
            assert torch.equal(first[name], last[name]) and not torch.equal(last[name], after[name]), name
        elif "projection" in name or "trainable_tokens" in name:
            assert not torch.equal(first[name], last[name]), name
    for step in (2, 3, 4):
        resumed = numvalue.train(out=cut_back(folder, tmp_path / f"cut-{step}", step), resume=True)
        torch.testing.assert_close(weights(resumed.folder), weights(folder), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lora.rank": 2}, "no key 'rank'"),
        ({"lora.target_modules": ["nothing"]}, "must name linear layers"),
        ({"lora.target_modules": "("}, "must name linear layers"),
        ({"backbone.fresh": True}, "lora adapts pretrained"),
        ({"training.fsdp": True}, "cannot join FSDP"),
        ({"method.warmup_steps": -1}, "warmup_steps"),
    ],
)
def test_a_bad_section_is_refused_before_anything_is_written(overrides, message, recipe, tmp_path):
    with pytest.raises(NumValueError, match=message):
        numvalue.train(recipe, out=tmp_path / "run", overrides=overrides)

    assert not (tmp_path / "run").exists()


def test_lora_bf16_gradient_checkpointing_and_two_processes_agree_with_one(recipe, launch, tmp_path):
    recipe["backbone"]["dtype"], recipe["lora"]["lora_dropout"], recipe["method"]["warmup_steps"] = "bfloat16", 0, 2
    recipe["training"].update(bf16=True, gradient_checkpointing=True, muon=None, learning_rate=0.01, eval_strategy="no")

    ended = launch("train", "tiny.yaml", "--out", "two", processes=2)
    launch("train", "--out", cut_back(tmp_path / "two", tmp_path / "cut", 1), "--resume", processes=2)
    single = ("training.per_device_train_batch_size=8", "training.gradient_checkpointing=false")
    launch("train", "tiny.yaml", "--out", "one", *(f"--set={each}" for each in single))

    assert "gradient checkpointing keeps no cache" in ended[0].err
    assert lora_has_moved("two") and not lora_has_moved("two/checkpoint-2")
    torch.testing.assert_close(weights("cut"), weights("two"), rtol=0, atol=0)
    two, one = ([entry["loss"] for entry in logged(tmp_path / name) if "loss" in entry] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=0.02) and two[-1] < 0.9 * two[0]
    assert numvalue.load("two")[0].backbone.dtype == torch.bfloat16
