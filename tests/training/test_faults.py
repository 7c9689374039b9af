"""Runs that diverge, fill the disk, meet each other or are loaded again."""

import errno
import os
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

import numvalue
from numvalue import NumValueError
from numvalue.data import Example
from numvalue.eval import runner

FULL = os.strerror(errno.ENOSPC)


def test_a_last_step_that_spoils_the_outputs_saves_no_model(cli):
    printed = cli(
        "train",
        "tiny.yaml",
        "--out=run",
        "--max-steps=1",
        "--set=training.learning_rate=1e30",
        "--set=training.eval_strategy=no",
        status=2,
    )

    assert "Not finite: the model's outputs" in printed.err
    assert not Path("run/config.json").exists()
    assert "Not finite" in cli("train", "--out=run", "--resume", status=2).err


@pytest.mark.parametrize(
    "use",
    [
        lambda *pair: numvalue.complete(*pair, ["1 + 1 ="], max_new_tokens=2),
        lambda *pair: numvalue.evaluate(*pair, [Example("1 + 1 =", " 2")]),
        lambda *pair: numvalue.score(*pair, ["1 + 1 ="], [" 2"]),
        lambda *pair: numvalue.perplexity(*pair, "1 + 1 = 2"),
    ],
)
def test_a_model_with_nan_logits_is_refused(make_model, tokenizer, use):
    model = make_model()
    model.backbone.model.norm.weight.data[0] = torch.nan

    with pytest.raises(NumValueError, match="not finite"):
        use(model, tokenizer)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("torch.save", RuntimeError("[enforce fail at inline_container.cc:668] . unexpected pos 64 vs 0")),
        ("numvalue.training.logs.write_log", OSError(errno.ENOSPC, FULL)),
        ("numvalue.eval.report.write_json", OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))),
        ((PreTrainedModel, "save_pretrained"), SafetensorError(f"I/O error: {FULL} (os error 28)")),
    ],
)
def test_a_full_disk_is_named_and_the_run_resumes(cli, monkeypatch, target, error):
    def fail(*args, **kwargs):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(*([target] if isinstance(target, str) else target), fail)
        printed = cli("train", "tiny.yaml", "--out=run", "--max-steps=2", status=2)

    assert "The disk that holds run is full" in printed.err and "--out run --resume" in printed.err
    cli("train", "--out=run", "--resume")
    assert Path("run/results.json").exists()


def test_cut_files_of_a_run_are_named_with_the_way_out(cli):
    cli("train", "tiny.yaml", "--out=run", "--max-steps=3")
    for name in ("checkpoint-3/model.safetensors", "generation_config.json"):
        Path("run", name).write_bytes(Path("run", name).read_bytes()[:-20])

    assert "delete run/checkpoint-3 to go on" in cli("train", "--out=run", "--resume", "--max-steps=6", status=2).err
    assert "generation_config.json is damaged" in cli("generate", "run", "1", status=2).err


def test_two_evaluations_at_once_lose_no_result(cli, monkeypatch):
    cli("train", "tiny.yaml", "--out=run", "--max-steps=1")
    answer = runner.answer

    def with_others_meanwhile(*args, **kwargs):
        monkeypatch.setattr(runner, "answer", answer)
        assert "still writing to run/eval" in cli("eval", "run", "--out=run/eval", status=2).err
        cli("eval", "run", "--per-length=1")
        return answer(*args, **kwargs)

    monkeypatch.setattr(runner, "answer", with_others_meanwhile)
    cli("eval", "run")

    first, second = (Path("run", name, "predictions.jsonl").read_text() for name in ("eval", "eval-2"))
    assert first.count("\n") > second.count("\n") > 0


@pytest.mark.parametrize("model_type", ["qwen2", "phi3"])
def test_a_plain_run_reloads_with_its_own_tokenizer(tiny_recipe, tmp_path, model_type):
    tiny_recipe["backbone"]["config"].pop("head_dim")
    changes = {"backbone.model_type": model_type, "method": {"name": "plain"}, "training.max_steps": 1}
    run = numvalue.train(tiny_recipe, out=tmp_path, overrides=changes)
    text = run.results["predictions"][0]["prompt"] + " 123"

    assert numvalue.load(tmp_path)[1].encode(text) == run.tokenizer.encode(text)


def test_the_best_model_is_the_best_checkpoint_in_every_weight(tiny_recipe, tmp_path):
    tiny_recipe["backbone"]["config"].update(num_local_experts=2)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    tiny_recipe["training"].update(best, learning_rate=0.01)
    changes = {"backbone.model_type": "mixtral", "method": {"name": "plain"}}

    run = numvalue.train(tiny_recipe, out=tmp_path, overrides=changes)

    for model in (run.model, numvalue.load(tmp_path)[0]):
        torch.testing.assert_close(model.state_dict(), numvalue.load(tmp_path / "checkpoint-3")[0].state_dict())
