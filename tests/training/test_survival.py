"""Runs that are killed, interrupted, damaged or diverge."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import numvalue
from numvalue import NumValueError
from numvalue.folders import reserved
from numvalue.training.logs import Terms
from numvalue.training.recipe_files import load_recipe
from numvalue.training.trainer import RecipeTrainer

KILLED = -signal.SIGKILL
TRAIN = ["train", "tiny.yaml", "--out", "run"]
RESUME = ["train", "--out", "run", "--resume"]


@pytest.fixture
def tiny_recipe(tiny_recipe):
    """With dropout, and epochs of three steps."""
    Path("rows.csv").write_text("prompt,completion\n" + "".join(f"{n} + 1 =, {n + 1}\n" for n in range(11)))
    tiny_recipe["backbone"]["config"]["attention_dropout"] = 0.1
    tiny_recipe["data"] = {"file": "rows.csv"}
    tiny_recipe["training"].update(save_steps=2, save_total_limit=1)
    return tiny_recipe


def assert_as_unbroken(folder="run", whole="whole"):
    assert sorted(os.listdir(folder)) == sorted(os.listdir(whole))
    for name in ("model.safetensors", "config.json", "results.json", "predictions.jsonl", "README.md"):
        assert Path(folder, name).read_bytes() == Path(whole, name).read_bytes(), name
    assert load_recipe(Path(folder, "recipe.yaml")) == load_recipe(Path(whole, "recipe.yaml"))
    assert evaluations(folder) == evaluations(whole)


def evaluations(folder):
    entries = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
    return [(entry["step"], entry["eval_loss"]) for entry in entries if "eval_loss" in entry]


@pytest.mark.parametrize(
    ("accident", "step"),
    [
        ("kill_before('rename.*run.json')", 0),
        ("kill_while_saving('checkpoint-2/optimizer.pt')", 0),
        ("kill_while_saving('checkpoint-4/rng_state.pth')", 2),
        ("kill_before('remove.*checkpoint-4/unfinished')", 2),
        ("kill_before('remove optimizer.pt')", 4),
        ("kill_before('rename.*checkpoint-4')", 6),
        ("kill_before('rename.*/config.json')", 6),
        ("kill_before('rename.*results.json')", 6),
    ],
)
def test_after_a_kill_resuming_gives_the_unbroken_run(launch, tiny_recipe, caplog, accident, step):
    numvalue.train(tiny_recipe, out="whole")
    launch(*TRAIN, before=accident, status=KILLED)
    caplog.set_level("INFO", "numvalue")

    numvalue.train(out="run", resume=True)

    assert f"in run, from step {step}." in caplog.text
    assert_as_unbroken()


@pytest.mark.parametrize("resume", [True, False])
def test_a_run_killed_before_its_recipe_is_written_starts_again(launch, tiny_recipe, resume):
    numvalue.train(tiny_recipe, out="whole")
    launch(*TRAIN, before="kill_before('rename.*recipe.yaml')", status=KILLED)

    numvalue.train(tiny_recipe, out="run", resume=resume)

    assert_as_unbroken()


def test_kills_in_a_row_and_a_stale_newer_checkpoint_lose_nothing(launch, tiny_recipe):
    numvalue.train(tiny_recipe, out="whole")
    launch(*TRAIN, before="kill_while_saving('checkpoint-4/optimizer.pt')", status=KILLED)
    launch(*RESUME, before="kill_before('rename.*recipe.yaml')", status=KILLED)
    launch(*RESUME, "--set", "training.save_steps=3", before="signal_during(4, signal.SIGKILL)", status=KILLED)

    assert [path.name for path in Path("run").glob("*checkpoint*")] == ["checkpoint-3"]
    numvalue.train(out="run", resume=True, overrides={"training.save_steps": 2})
    assert_as_unbroken()


@pytest.mark.parametrize(
    "settings",
    [
        {"save_strategy": "no"},
        {"max_steps": -1, "num_train_epochs": 1.5},
        {"eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
    ],
    ids=["no checkpoints", "half an epoch", "best model"],
)
def test_a_kill_after_the_last_step_adds_no_step_and_keeps_the_best_model(launch, tiny_recipe, settings):
    tiny_recipe["training"].update(settings)
    numvalue.train(tiny_recipe, out="whole")
    launch(*TRAIN, before="kill_before('rename.*predictions.jsonl')", status=KILLED)

    numvalue.train(out="run", resume=True)

    assert_as_unbroken()


@pytest.mark.parametrize(
    ("number", "step", "settings"),
    [
        (signal.SIGINT, 3, {}),
        (signal.SIGTERM, 5, {"dataloader_num_workers": 1}),
        (signal.SIGINT, 2, {"save_only_model": True}),
    ],
)
def test_a_signal_saves_at_the_end_of_the_step(launch, tiny_recipe, number, step, settings):
    tiny_recipe["training"].update(settings)
    launch("train", "tiny.yaml", "--out", "whole")

    (ended,) = launch(*TRAIN, before=f"signal_during({step}, {number})", status=128 + number)

    assert ended.err.endswith(f"step {step}, which is saved. Go on with: numvalue train --out run --resume\n")
    assert [path.name for path in Path("run").glob("checkpoint-*")] == [f"checkpoint-{step}"]
    launch(*RESUME)
    assert_as_unbroken()


def test_a_second_ctrl_c_stops_at_once(launch):
    (ended,) = launch(*TRAIN, before="signal_during(3, signal.SIGINT, signal.SIGINT)", status=130)

    assert "Stopped at once. Go on with" in ended.err and "Traceback" not in ended.err
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-2"]


def test_several_processes_stop_together_and_resume(launch, tiny_recipe):
    tiny_recipe["training"].update(per_device_train_batch_size=2, ddp_find_unused_parameters=False)
    launch("train", "tiny.yaml", "--out", "whole", processes=2)

    first, second = launch(*TRAIN, processes=2, before="rank and signal_during(1, signal.SIGINT)", status=130)
    cut = launch(*RESUME, processes=2, before="kill_while_saving('checkpoint-6/rng_state_1.pth')", status=None)
    with pytest.raises(NumValueError, match=r"started in 2 process.*torchrun --nproc_per_node 2"):
        numvalue.train(out="run", resume=True)
    last, _ = launch(*RESUME, processes=2)

    assert "Stopped at step 1, which is saved. Go on with: torchrun" in first.err and second.err == ""
    assert cut[1].status == KILLED and "from step 4" in last.err
    assert_as_unbroken()


def test_a_folder_in_which_a_run_is_still_training_is_refused(tiny_recipe):
    numvalue.train(tiny_recipe, out="run")
    handler = signal.getsignal(signal.SIGINT)

    with reserved(Path("run")), pytest.raises(NumValueError, match="still writing to run"):
        numvalue.train(out="run", resume=True)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_damaged_checkpoint_is_named_and_can_be_passed_over(tiny_recipe):
    tiny_recipe["training"]["save_total_limit"] = 2
    numvalue.train(tiny_recipe, out="whole")
    optimizer = bytearray(Path("whole/checkpoint-6/optimizer.pt").read_bytes())
    optimizer[len(optimizer) // 2 : len(optimizer) // 2 + 512] = b"\xff" * 512

    for name, content in [
        ("checkpoint-6/optimizer.pt", b"junk"),
        ("checkpoint-6/optimizer.pt", optimizer),
        ("checkpoint-6/rng_state.pth", b""),
        ("run.json", b"[]"),
        ("checkpoint-6/trainer_state.json", b"{}"),
    ]:
        shutil.copytree("whole", "run", dirs_exist_ok=True)
        Path("run", name).write_bytes(content)
        with pytest.raises(NumValueError, match=f"run/{name} is missing or damaged. Restore it"):
            numvalue.train(out="run", resume=True)

    shutil.rmtree("run/checkpoint-6")
    numvalue.train(out="run", resume=True)
    assert_as_unbroken()


def spoil_projection(model):
    model.num_projection.linear.weight.data.fill_(torch.nan)


def spoil_gradient(model):
    model.get_output_embeddings().weight.register_hook(lambda gradient: gradient * torch.inf)


def spoil_head(model):
    model.get_output_embeddings().weight.data.fill_(torch.nan)


def spoil_unused_weight(model):
    model.get_input_embeddings().weight.data[5] = torch.inf


@pytest.mark.parametrize(
    ("spoil", "method", "named"),
    [
        (spoil_projection, "numvalue", "step 3. Not finite: loss_proj, loss_rec"),
        (spoil_gradient, "numvalue", "step 3. Not finite: the gradients"),
        (spoil_head, "plain", "step 3. Not finite: the loss"),
        (spoil_unused_weight, "plain", "step 4. Not finite: the weights"),
    ],
)
def test_what_is_not_finite_stops_the_run_before_it_is_saved(tiny_recipe, monkeypatch, spoil, method, named):
    training_step = RecipeTrainer.training_step

    def spoiled(self, model, *args):
        if self.state.global_step == 2:
            spoil(model)
        return training_step(self, model, *args)

    monkeypatch.setattr(RecipeTrainer, "training_step", spoiled)

    with pytest.raises(NumValueError, match=rf"diverged at {named}\."):
        numvalue.train(tiny_recipe, out="run", overrides={"method.name": method, "training.logging_steps": 100})

    (saved,) = Path("run").rglob("*.safetensors")
    assert saved.parent.name == "checkpoint-2"
    assert all(weight.isfinite().all() for weight in load_file(saved).values())


def test_overflowing_gradients_are_left_to_loss_scaling():
    model, terms = torch.nn.Linear(1, 1), Terms(scaled_gradients=True)
    model.weight.grad = torch.tensor([[torch.inf]])
    terms.add({"loss": torch.tensor(2.0), "loss_emb": torch.tensor(2.0)})

    terms.on_pre_optimizer_step(SimpleNamespace(device="cpu"), None, None, model=model)

    assert terms.take() == {"loss_emb": 2.0}
