"""The command in real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import runpy
import socket
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

CHILD = Path(__file__).with_name("child.py")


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

    `before` runs first in each, with the names of `child.py`.
    """
    monkeypatch.chdir(tmp_path)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["numvalue.cli", "numvalue.training.run", "transformers.models.llama.modeling_llama"]
    )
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
