"""Several processes on the CPU, over gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import numvalue
from numvalue.training.arguments import RunArguments

HALF = ["--set", "training.per_device_train_batch_size=2"]
HEAD = """
import numvalue, torch

@numvalue.register_head("log_size")
class LogSize(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(config.state_size, 1)

    def loss(self, prediction, numbers):
        return (prediction[:, 0] - numbers.value.asinh()).square()
"""


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_run(one, two):
    """Equal weights, logs and answers, but for the order of floating-point sums."""
    assert_close(load_file(f"{two}/model.safetensors"), load_file(f"{one}/model.safetensors"), rtol=0, atol=5e-5)
    for ours, theirs in zip(lines(f"{two}/log.jsonl"), lines(f"{one}/log.jsonl"), strict=True):
        timeless = {key for key in {*ours, *theirs} if not key.endswith(("_runtime", "_second", "_flos"))}
        assert {key: ours[key] for key in timeless} == pytest.approx({key: theirs[key] for key in timeless}, rel=1e-3)
    assert lines(f"{two}/predictions.jsonl") == lines(f"{one}/predictions.jsonl")


@pytest.fixture
def tiny_recipe(tiny_recipe):
    del tiny_recipe["training"]["use_cpu"]
    # Adam with a tiny epsilon would blow the rounding of near-zero gradients up to whole steps.
    tiny_recipe["training"].update(per_device_eval_batch_size=3, adam_epsilon=1e-4)
    tiny_recipe["training"]["ddp_find_unused_parameters"] = False  # or else torch warns in each process
    return tiny_recipe


@pytest.fixture
def words(tmp_path, tiny_recipe):
    """Nine rows, so that an epoch's last batch leaves a process without any. Only two have numbers."""
    rows = [f"say {'la ' * n},{'ok ' * (n % 3)}done" for n in range(7)] + ["1 + 2 =, 3", "big, 12345"]
    (tmp_path / "train.csv").write_text("\n".join(["prompt,completion", *rows]))
    (tmp_path / "test.csv").write_text("prompt,completion\n4 + 4 =, 8\n")
    (tmp_path / "head.py").write_text(HEAD)
    tiny_recipe["data"] = {"file": "train.csv"}
    tiny_recipe["eval"] = {"file": "test.csv"}
    tiny_recipe["method"].update(overflow="fallback", max_digits=3)


@pytest.mark.full_vocabulary
def test_a_launcher_trains_the_stream_as_one_process_does(tiny_recipe, loopback, tmp_path):
    """With --multi_gpu, accelerate adds its own settings and then runs torchrun, so one start tries both."""
    del tiny_recipe["training"]["ddp_find_unused_parameters"]
    tiny_recipe["eval"].update(longer_lengths=[4, 200], longer_per_length=2)  # 200 is past the context
    Path("tiny.yaml").write_text(yaml.safe_dump(tiny_recipe))
    host, port = loopback["MASTER_ADDR"], loopback["MASTER_PORT"]
    start = "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1 "
    start += f"--main_process_ip {host} --main_process_port {port}"
    environment = {**os.environ, **loopback, "CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(tmp_path / "home")}
    command = [sys.executable, "-m", *start.split(), "-m", "numvalue", "train", "tiny.yaml", "--json", *HALF]

    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert os.listdir("runs") == ["tiny"]
    assert json.loads(done.stdout) == json.loads(Path("runs/tiny/results.json").read_text())
    assert done.stderr.count("Saved in") == done.stderr.count("Training ") == 1
    assert_same_run(numvalue.train(tiny_recipe, out="one", overrides={"training.use_cpu": True}).folder, "runs/tiny")
    assert lines("runs/tiny/predictions-longer.jsonl") == lines("one/predictions-longer.jsonl")
    assert done.stderr.count("Not scored at length 200") == 1 and Path("runs/tiny/by-length.png").exists()


@pytest.mark.usefixtures("words")
@pytest.mark.parametrize(
    "setting",
    [
        "method={encoder: gru, heads: {log_size: 0.1}, overflow: fallback, max_digits: 3}",
        "method.name=plain",
        "method.name=places",
        "training.gradient_accumulation_steps=2",
    ],
)
def test_two_processes_equal_one_on_a_file_with_uneven_shares_and_few_numbers(launch, setting):
    train = ["train", "tiny.yaml", "--set", setting, "--plugin", "head.py"]
    launch(*train, "--out", "one")
    _, second = launch(*train, "--out", "two", *HALF, processes=2)

    assert_same_run("one", "two")
    assert any("fallback_count" in entry for entry in lines("two/log.jsonl")) == ("method.name" not in setting)
    assert second.out == second.err == ""


def test_processes_take_turns_to_draw_the_stream(launch):
    before = """
from numvalue.training.data import StreamedRows
draw = StreamedRows._draw
StreamedRows._draw = lambda self, number: print("block", number) or draw(self, number)
"""
    ended = launch("train", "tiny.yaml", processes=2, before=before)

    blocks = [[line for line in each.out.splitlines() if line.startswith("block")] for each in ended]
    assert blocks == [["block 0", "block 2"], ["block 1"]]


@pytest.mark.parametrize(
    "options", [["--batch-size", "2"], ["--tasks", "max", "--min-length", "3", "--per-length", "1"]]
)
def test_sharded_scoring_equals_one_process_also_with_fewer_items(launch, tiny_recipe, options):
    numvalue.train(tiny_recipe, out="run", overrides={"training.max_steps": 2})
    before = """
import numvalue
generate = numvalue.NumValueForCausalLM.generate
def counted(self, **inputs):
    os.write(2, b"<row>" * len(inputs["input_ids"]))
    return generate(self, **inputs)
numvalue.NumValueForCausalLM.generate = counted
"""
    (one,) = launch("eval", "run", "--json", *options)
    three = launch("eval", "run", "--json", *options, processes=3, before=before)

    assert [each.out for each in three] == [one.out, "", ""]
    assert lines("run/eval-2/predictions.jsonl") == lines("run/eval/predictions.jsonl")
    shares, items = [each.err.count("<row>") for each in three], json.loads(one.out)["items"]
    assert sum(shares) == items and all(shares) == (items > 1)


ONLY_THE_SECOND_FAILS = """
from numvalue import NumValueError
from numvalue.training.data import StreamedRows
def refuse(self, number):
    raise NumValueError("a row of this block is too long")
if rank == 1:
    StreamedRows._draw = refuse
"""


@pytest.mark.parametrize(
    ("arguments", "before", "message"),
    [
        (["train", "tiny.yaml", "--set", "method.encodr=gru"], "", "no key 'encodr'"),
        (["train", "tiny.yaml", "--out", "."], "", "is in use"),
        (["train", "tiny.yaml", "--set", "training.fsdp=true"], "", "FSDP needs GPUs"),
        (["train", "tiny.yaml"], ONLY_THE_SECOND_FAILS, "a row of this block"),
        (["train", "tiny.yaml"], "rank and spoil(2, 'num_projection.linear.weight')", "step 2. Not finite: loss_proj"),
        (["eval", "./runs/a/gone"], "", "no such folder"),
        (["data", "nupa", "--out", "items.json"], "", "runs in one process"),
    ],
    ids=["recipe", "folder", "fsdp", "one stream", "one loss", "eval", "data"],
)
def test_a_mistake_ends_every_process_with_one_message(launch, arguments, before, message):
    first, second = launch(*arguments, processes=2, before=before, status=2)

    assert first.err.count("Error: ") == 1 and message in first.err and "Traceback" not in first.err
    assert second.err == ""


@pytest.mark.usefixtures("words")
@pytest.mark.parametrize(
    "settings", ["method.name=plain", "method.name=places", "method.encoder=gru --set method.heads.log_size=0.1"]
)
def test_fsdp_with_muon_equals_one_process_and_resumes(launch, settings):
    whole = ["tiny.yaml", "--plugin", "head.py", "--set", *settings.split()]
    sharded = [*whole, *HALF, "--set", "training.fsdp=true"]
    launch("train", *whole, "--out", "one")

    stop = "shard_on_the_cpu(); signal_during(4, signal.SIGTERM)"
    launch("train", *sharded, "--out", "two", processes=2, before=stop, status=143)
    launch("train", "--out", "two", "--resume", "--plugin", "head.py", processes=2, before="shard_on_the_cpu()")

    assert Path("two/checkpoint-6/pytorch_model_fsdp.bin").exists()
    assert_close(load_file("two/model.safetensors"), load_file("one/model.safetensors"), rtol=0, atol=5e-5)
    ours, theirs = (
        [each["eval_loss"] for each in lines(f"{run}/log.jsonl") if "eval_loss" in each] for run in ("two", "one")
    )
    assert ours == pytest.approx(theirs, rel=1e-4) and len(ours) == 2


def test_several_gpus_without_a_launcher_do_not_change_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    arguments = RunArguments(output_dir=str(tmp_path), per_device_train_batch_size=8)

    assert (arguments._n_gpu, arguments.n_gpu, arguments.train_batch_size) == (4, 1, 8)
