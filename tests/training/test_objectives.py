"""Digit losses in recipes, and logits only where a label needs them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import LlamaForCausalLM

import numvalue
from numvalue.training.batch_loss import build_batch_loss
from numvalue.training.recipe import Method

METHODS = pytest.mark.parametrize("method", ["plain", "numvalue"])
MIX = {"losses": {"ntl_was": 0.3, "del": {"weight": 0.1}}, "cross_entropy": {"tfidf": {"buffer_size": 4}}}
PLUGIN = """
import numvalue

@numvalue.losses.register("overshoot")
class Overshoot(numvalue.losses.Term):
    def forward(self, batch):
        digits = batch.digits()
        return digits.mean((digits.probabilities * digits.offsets.clamp(min=0)).sum(1))
"""


def training_log(folder):
    entries = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
    return [entry for entry in entries if "loss" in entry]


@METHODS
def test_a_recipes_losses_train_and_are_logged(tiny_recipe, tmp_path, method):
    tiny_recipe["method"]["name"] = method
    bare = numvalue.train(tiny_recipe, out=tmp_path / "bare")
    tiny_recipe["method"]["losses"] = {"ntl_was": 0.5}

    run = numvalue.train(tiny_recipe, out=tmp_path / "run")

    main = ["cross_entropy"] if method == "plain" else ["emb", "proj", "rec"]
    for entry in training_log(run.folder):
        expected = sum(entry[f"loss_{name}"] for name in main) + 0.5 * entry["loss_ntl_was"]
        assert entry["loss"] == pytest.approx(expected, rel=1e-3) and entry["loss_ntl_was"] > 0
    assert not torch.equal(run.model.get_output_embeddings().weight, bare.model.get_output_embeddings().weight)


@pytest.mark.parametrize(("method", "processes"), [("plain", 1), ("plain", 2), ("numvalue", 2)])
def test_tfidfs_buffer_resumes(launch, tiny_recipe, method, processes):
    tiny_recipe["method"].update(name=method, **MIX)
    launch("train", "tiny.yaml", "--out", "whole", processes=processes)

    stop = "signal_during(2, signal.SIGTERM)"
    launch("train", "tiny.yaml", "--out", "run", processes=processes, before=stop, status=143)
    launch("train", "--out", "run", "--resume", processes=processes)

    assert_close(load_file("run/model.safetensors"), load_file("whole/model.safetensors"), rtol=0, atol=0)


@METHODS
def test_a_plugins_loss_works_in_a_recipe(launch, tiny_recipe, method):
    Path("mine.py").write_text(PLUGIN)
    tiny_recipe["method"].update(name=method, losses={"overshoot": 1})

    (refused,) = launch("train", "tiny.yaml", status=2)
    launch("train", "tiny.yaml", "--plugin", "mine.py", "--out", "run")

    assert "--plugin" in refused.err
    assert all(entry["loss_overshoot"] > 0 for entry in training_log("run"))


@METHODS
def test_a_run_builds_logits_only_for_labels(tiny_recipe, tmp_path, monkeypatch, method):
    forward, seen = LlamaForCausalLM.forward, []

    def watched(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        seen.extend([output.logits.shape[:2].numel()] if self.training else [])
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", watched)
    (tmp_path / "rows.csv").write_text("prompt,completion\na long prompt with 1 and 2 in it, 3\n")
    settings = {"method.name": method, "data": {"file": str(tmp_path / "rows.csv")}, "eval.holdout": 0}

    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides=settings)

    assert set(seen[-6:]) == {len(run.tokenizer.encode(" 3")) + 1}


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_plain_objective_is_the_backbones_own(make_backbone, base_tokenizer, smoothing):
    model = make_backbone().train()
    batch = dict(base_tokenizer(["12 + 7 = 19", "it is 3"], padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].cumsum(1) * batch["attention_mask"] > 2, -100)
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    plain = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=smoothing)

    ours = build_batch_loss(base_tokenizer, Method(name="plain"), smoothing)(model, model, batch, None)["loss"]

    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, plain)))


@pytest.mark.parametrize(
    ("checkpointing", "message"), [(False, "shares the first one's prefix"), (True, "in full: gradient checkpointing")]
)
def test_a_run_says_once_which_second_pass_it_makes(tiny_recipe, tmp_path, caplog, checkpointing, message):
    caplog.set_level("INFO", "numvalue")

    numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"training.gradient_checkpointing": checkpointing})

    assert caplog.text.count("The second pass") == caplog.text.count(message) == 1


STOCK_TRAINER = """
import json, numvalue, transformers
from numvalue.training.arguments import connect
from numvalue.training.recipe_files import load_recipe
connect(load_recipe("tiny.yaml"))
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
def train(folder, checkpoint=None):
    model, tokenizer = numvalue.load("plain")
    loss = numvalue.losses.compute_loss_func(tokenizer, shift=True, cross_entropy="tfidf")
    rows = [dict.fromkeys(["input_ids", "labels"], tokenizer.encode(f"it is {7**n}")) for n in range(8)]
    settings = dict(max_steps=4, save_steps=2, logging_steps=1, per_device_train_batch_size=1, use_cpu=True)
    arguments = transformers.TrainingArguments(folder, **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, compute_loss_func=loss)
    trainer.add_callback(loss.callback)
    trainer.train(checkpoint)
    torch.distributed.barrier()
train("whole")
train("resumed", "whole/checkpoint-2")
sys.exit()
"""


def test_the_stock_trainer_in_two_processes_logs_all_and_resumes(launch, make_backbone, base_tokenizer):
    make_backbone().save_pretrained("plain")
    base_tokenizer.save_pretrained("plain")

    launch(processes=2, before=STOCK_TRAINER)

    assert_close(*(load_file(f"{run}/checkpoint-4/model.safetensors") for run in ("whole", "resumed")), rtol=0, atol=0)
    log = json.loads(Path("whole/checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [entry["loss_cross_entropy"] for entry in log] == pytest.approx([entry["loss"] for entry in log], rel=1e-4)
