"""Tiny offline models and tokenizers, and the command in real processes."""

import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import yaml
from hypothesis import settings
from transformers import AutoConfig, AutoModelForCausalLM

import numvalue
from numvalue.cli import main
from numvalue.tokenization.tokenizer import add_number_rule

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are too small to gain from more

CHILD = Path(__file__).with_name("child.py")
TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}


@numvalue.register_head("size")
class Size(torch.nn.Module):
    """A head for tests: the coming number's signed logarithm, with a weight that only its loss uses."""

    def __init__(self, config, width=4):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(config.state_size, width), torch.nn.Linear(width, 1))
        self.noise = torch.nn.Parameter(torch.zeros(()))

    def forward(self, states):
        return self.network(states).view(len(states), -1)

    def loss(self, prediction, numbers):
        return (prediction[:, 0] - numbers.value.asinh()).square() / self.noise.exp() + self.noise


def pytest_collection_finish():
    """The libraries hold millions of objects, which each full garbage collection would visit."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def cheap_runs(request, monkeypatch):
    """A run's plot, the sample for its vocabulary and an untrained model's working each take as long as the rest."""
    if "room_for_working" not in request.fixturenames:
        monkeypatch.setattr("numvalue.eval.runner._WORKING_ROOM", 0)
    monkeypatch.setattr("accelerate.utils.memory.gc", SimpleNamespace(collect=int))  # each run would collect
    if not request.node.get_closest_marker("full_vocabulary"):
        monkeypatch.setattr("numvalue.training.data._VOCABULARY_SAMPLE", 200)
    if not request.node.get_closest_marker("plot"):
        monkeypatch.setattr("numvalue.training.record.write_plot", lambda *_: None)


@pytest.fixture
def room_for_working():
    """For a test in which answers get their usual budget of tokens."""


@pytest.fixture(scope="session")
def base_tokenizer():
    return numvalue.build_tokenizer(["12 + 7 = 19", "it is 3 and 4"] * 10)


@pytest.fixture(autouse=True)
def padding_on_the_right(base_tokenizer):
    """transformers' pipeline turns its tokenizer to the left, and all tests share this one."""
    base_tokenizer.padding_side = "right"


@pytest.fixture
def make_backbone(base_tokenizer):
    def make(model_type="llama", load_options=None, **config):
        torch.manual_seed(0)
        ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "vocab_size": len(base_tokenizer)}
        # Large weights, so that a wrong vector moves the logits well past any tolerance.
        config = AutoConfig.for_model(model_type, **{**TINY, **ids, "initializer_range": 0.2, **config})
        return AutoModelForCausalLM.from_config(config, **(load_options or {})).eval()

    return make


@pytest.fixture
def make_model(make_backbone, base_tokenizer):
    def make(backbone=None, fitted=True, **options):
        backbone = make_backbone() if backbone is None else backbone
        model = numvalue.attach(backbone, base_tokenizer, **{"encoder_size": 16, **options})[0]
        if model.config.encoder == "quantile" and fitted:
            model.fit_numbers([f"{n} and -{n}" for n in range(100)])
        if model.config.place_attention:  # at zero, where it starts, this would hide a wrong state
            torch.nn.init.normal_(model.num_projection.top.linear.weight, std=0.3)
            if model.num_attention.gates is not None:
                torch.nn.init.normal_(model.num_attention.gates, std=0.15)
        return model

    return make


#: Of two heads, "one pass" so has a chain head, and "place attention" a global one.
MODELS = {
    "gru": {},
    "place values": {"encoder": "mlp", "place_values": True},
    "emitted places": {"encoder": "mlp", "place_values": True, "emitted_places": True},
    "place attention": {"encoder": "mlp", "place_attention": True},
    "measurements": {"encoder": "quantile", "given_digits": False, "heads": {"mixture": 1}},
    "one pass": {"encoder": "mlp", "place_attention": {"global_heads": 0, "left_heads": 0}, "projection": False},
}


@pytest.fixture(params=MODELS)
def model(request, make_model):
    return make_model(**MODELS[request.param])


@pytest.fixture
def tokenizer(base_tokenizer):
    return add_number_rule(base_tokenizer)[0]


@pytest.fixture
def encode(tokenizer):
    """`encode(("1 + 1 =", " 2"), ...)`: a padded batch whose answers are labelled."""

    def run(*pairs, side="right"):
        rows = [[tokenizer.encode(text) for text in pair] for pair in pairs]
        ids = {"input_ids": [prompt + answer for prompt, answer in rows]}
        batch = dict(tokenizer.pad(ids, padding_side=side, return_tensors="pt"))
        prompt_lengths = torch.tensor([len(prompt) for prompt, _ in rows])[:, None]
        answer = (batch["attention_mask"].cumsum(1) > prompt_lengths) & (batch["attention_mask"] == 1)
        return {**batch, "labels": batch["input_ids"].where(answer, -100)}

    return run


@pytest.fixture(params=["labels", "mask", "bare"])
def answered(request, encode):
    """`answered(" 19")`: the inputs for `12 + 7 = 19`, in each way of saying what is given."""

    def run(answer):
        batch = encode(("12 + 7 =", answer))
        labels = batch.pop("labels")
        return batch | {"labels": {"labels": labels}, "mask": {"given_mask": labels == -100}, "bare": {}}[request.param]

    return run


@pytest.fixture
def tiny_recipe():
    return {
        "backbone": {"model_type": "llama", "config": dict(TINY)},
        "method": {"encoder": "mlp", "encoder_size": 16},
        "data": {
            "nupa": {"tasks": ["max_Integer_Integer_Integer", "length"], "max_length": 3},
            "length_pool": 2,
        },
        "training": {
            "max_steps": 6,
            "per_device_train_batch_size": 4,
            "learning_rate": 0.003,
            "logging_steps": 2,
            "eval_steps": 3,
            "save_steps": 3,
            "use_cpu": True,
            "muon": {},
        },
        "eval": {"per_length": 2, "periodic_items": 4, "longer_lengths": []},
    }


@pytest.fixture
def cli(tmp_path, tiny_recipe, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(tiny_recipe))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("NUMVALUE_TEST_DATA")
    if not folder:
        pytest.skip("NUMVALUE_TEST_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture
def run_python(tmp_path):
    """Run code in a new process, and return what it printed."""

    def run(code, *arguments):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def loopback():
    """The environment of processes that meet on a free port of this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


@pytest.fixture
def launch(tmp_path, tiny_recipe, loopback, monkeypatch):
    """`launch("train", "tiny.yaml", processes=2, before="code")`: how each process ended.

    Each is forked from one that has done the slow imports. `before` runs first in each, with the names of `child.py`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    monkeypatch.setenv("PYTHONPATH", str(CHILD.parent), prepend=os.pathsep)
    numbers = count()

    def run(*arguments, processes=1, before="", status=0):
        (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(tiny_recipe))
        logs = [tmp_path / f"process-{next(numbers)}" for _ in range(processes)]
        children = []
        for rank, log in enumerate(logs):
            environment = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
            if processes > 1:
                size = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
                environment |= {**loopback, **size, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            job = (os.getcwd(), environment, log, before, list(map(str, arguments)))
            children.append(context.Process(target=runpy.run_path, args=(str(CHILD), {"JOB": job}, "child")))
            children[-1].start()
        for child in children:
            child.join(180)  # only a hang gets there
        for child in children:
            child.kill()
            child.join()
        ended = [
            Ended(child.exitcode, log.with_suffix(".out").read_text(), log.with_suffix(".err").read_text())
            for child, log in zip(children, logs, strict=True)
        ]
        assert status is None or [each.status for each in ended] == [status] * processes, "".join(e.err for e in ended)
        return ended

    return run
