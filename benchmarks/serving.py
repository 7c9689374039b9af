"""`numvalue serve` under sixteen clients: right answers, throughput beside `complete`, hang-ups and memory.

python benchmarks/serving.py --out results/serving/endpoint.json   # a random 4-layer Llama of width 256
python benchmarks/serving.py --run RUN

It needs the `serve` extra, and starts the server itself, on a free port of this machine.
"""

import argparse
import json
import logging
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random

import openai
import psutil
from timing import describe, least_seconds
from workloads import fresh_llama

import numvalue

CLIENTS, NEW_TOKENS, REQUESTS = 16, 8, 1000


@contextmanager
def serving(run, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, log = [sys.executable, "-m", "numvalue", "serve", run, "--port", str(port)], Path(folder, "server.log")
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
        try:
            while "Uvicorn running on" not in log.read_text():
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
            yield partial(client.completions.create, model=run, max_tokens=NEW_TOKENS), psutil.Process(server.pid)
        finally:
            server.terminate()


def answer(create, prompt, stream=False):
    reply = create(prompt=prompt, stream=stream)
    return "".join(each.choices[0].text for each in (reply if stream else [reply]))


def hang_up(create, prompt, endless):
    with create(prompt=prompt, stream=True, **endless) as chunks:
        next(chunks)


def is_refused(create, prompt):
    try:
        create(prompt=prompt, temperature=-1)
    except openai.BadRequestError as error:
        return error.param == "temperature"
    return False


def throughput(create, clients, model, tokenizer, prompts):
    """Prompts a second."""
    local = partial(numvalue.complete, model, tokenizer, prompts, max_new_tokens=NEW_TOKENS)
    jobs = {
        "complete, batches of 64": local,
        "complete, batches of 16": partial(local, batch_size=CLIENTS),
        "endpoint, 16 clients": lambda: list(clients.map(partial(answer, create), prompts)),
        "endpoint, 16 streams": lambda: list(clients.map(partial(answer, create, stream=True), prompts)),
        "endpoint, one list": lambda: create(prompt=prompts),
    }
    return {name: round(len(prompts) / seconds, 1) for name, seconds in least_seconds(jobs, 1).items()}


def mixed_load(create, clients, server, expected, endless):
    """Of each ten requests, one hangs up, one is bad, and the others must get the text of `complete`."""
    prompts = list(expected)

    def act(at):
        prompt = prompts[at % len(prompts)]
        if at % 10 == 3:
            return "hung up", hang_up(create, prompt, endless)
        if at % 10 == 7:
            return "refused", is_refused(create, prompt)
        return "right", answer(create, prompt, stream=at % 2 == 0) == expected[prompt]

    outcomes, megabytes = [], []
    for start in range(0, REQUESTS, 200):
        outcomes += clients.map(act, range(start, start + 200))
        megabytes.append(round(server.memory_info().rss / 2**20, 1))
    kinds = [kind for kind, _ in outcomes]
    counts = {kind: f"{outcomes.count((kind, True))} of {kinds.count(kind)}" for kind in ("right", "refused")}
    return {**counts, "hung up": kinds.count("hung up"), "server's MiB after each 200 requests": megabytes}


def work_after_hanging_up(create, clients, server, prompts, endless):
    """The server's CPU seconds in the second after sixteen clients have left their long answers."""
    list(clients.map(lambda prompt: hang_up(create, prompt, endless), prompts[:CLIENTS]))
    before = sum(server.cpu_times()[:2])
    time.sleep(1)
    return round(sum(server.cpu_times()[:2]) - before, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", help="the model to serve")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # the client's word on /v1/completions
    logging.getLogger("numvalue").setLevel(logging.ERROR)  # a random model uses up each budget
    rng = Random(0)
    prompts = [f"{rng.randrange(10**6)} + {rng.randrange(10**6)} =" for _ in range(128)]

    with tempfile.TemporaryDirectory() as folder:
        for part in () if arguments.run else fresh_llama("mlp"):
            part.save_pretrained(folder)
        model, tokenizer = numvalue.load(run := arguments.run or folder)
        texts = numvalue.complete(model, tokenizer, prompts, max_new_tokens=NEW_TOKENS)
        endless = {"max_tokens": 1000, "logit_bias": {tokenizer.encode("x")[-1]: 100}}
        with serving(run, folder) as (create, server), ThreadPoolExecutor(CLIENTS) as clients:
            figures = {
                "machine": describe(),
                "model": arguments.run or "a random 4-layer Llama of width 256",
                "new tokens": NEW_TOKENS,
                "distinct answers": f"{len(set(texts))} to {len(prompts)} prompts",
                "prompts a second": throughput(create, clients, model, tokenizer, prompts),
                "mixed load": mixed_load(create, clients, server, dict(zip(prompts, texts, strict=True)), endless),
                "CPU seconds after all hang up": work_after_hanging_up(create, clients, server, prompts, endless),
            }
    print(shown := json.dumps(figures, indent=2))
    if arguments.out:
        arguments.out.write_text(shown + "\n")


if __name__ == "__main__":
    main()
