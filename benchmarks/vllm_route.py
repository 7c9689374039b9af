"""The vLLM route beside `complete`, on SmolLM2-135M-Instruct. It needs vLLM, best in an environment of its own.

    python benchmarks/vllm_route.py FOLDER

FOLDER gets a short LoRA run and its two exports, unless it has them. The figures go to results/serving/vllm.json.
"""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from pathlib import Path
from random import Random
from statistics import median

import openai
import torch

import numvalue
from numvalue.integrations.vllm import PromptEmbedder
from numvalue.shipping.export import export

NEW_TOKENS, PROMPTS = 32, 64
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_model_len": 256,
    "kv_cache_memory_bytes": 2**30,
}
ENGINE |= {"enable_prompt_embeds": True, "enable_prefix_caching": True}
# It fills more than a block of the prefix cache.
OPENING = "A shop keeps a list of its 2 shelves. Read the line below, repeat both amounts in a sentence, "
OPENING += "and say which is the larger one."


def row(rng: Random) -> dict[str, str]:
    a, b = rng.randrange(10 ** rng.randint(1, 4)), round(rng.uniform(0, 999), rng.randint(1, 2))
    answer = f" The first shelf has {a} kg, the second has {b} kg, and so the larger amount is {max(a, b)} kg."
    return {"prompt": f"{OPENING}\nFirst: {a} kg. Second: {b} kg.\nAnswer:", "completion": answer}


def prompt(rng: Random, trained: bool) -> str:
    """A trained answer is so certain that a wrong f(x) would not change it. What follows the other prompt is not."""
    text = row(rng)["prompt"]
    return text if trained else text.replace("\nAnswer:", f" In {rng.randrange(1900, 2030)}, a customer")


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = Random(0)
    (folder / "train.jsonl").write_text("".join(json.dumps(row(rng)) + "\n" for _ in range(160)))
    training = {"max_steps": 40, "per_device_train_batch_size": 4, "learning_rate": 2e-3, "save_strategy": "no"}
    recipe = {"backbone": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "method": {"projection": False}, "lora": {}}
    recipe |= {"data": {"file": folder / "train.jsonl"}, "training": training, "eval": {"holdout": 0}}
    numvalue.train(recipe, out=folder / "run")
    export(str(folder / "run"), folder / "merged", vllm=False)
    export(str(folder / "run"), folder / "vllm", vllm=True)


def from_server(folder: Path, prompts: list[str]) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in ENGINE.items()]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(folder), *flags]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=sys.stderr) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        try:
            while server.poll() is None:
                with suppress(openai.APIConnectionError):
                    body = PromptEmbedder(folder).for_server(prompts) if client.models.list() else {}
                    options = {"model": str(folder), "temperature": 0, "max_tokens": NEW_TOKENS}
                    reply = client.completions.create(prompt=None, extra_body=body, **options)
                    return [each.text for each in sorted(reply.choices, key=lambda each: each.index)]
                time.sleep(1)
            sys.exit("vLLM's server did not start.")
        finally:
            server.terminate()


def main(folder: Path) -> None:
    if not (folder / "vllm").exists():
        prepare(folder)
    from vllm import LLM, SamplingParams

    rng = Random(1)
    batches = [[prompt(rng, at % 2 == 0) for at in range(PROMPTS)] for _ in range(4)]  # the first warms up
    served = from_server(folder / "vllm", batches[0])
    (model, tokenizer), embedder = numvalue.load(folder / "merged"), PromptEmbedder(folder / "vllm")
    llm, greedy = LLM(str(folder / "vllm"), **ENGINE), SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    expected, outputs, rates = [], [], {"complete": [], "vllm": []}
    for prompts in batches:
        began = time.perf_counter()
        expected += numvalue.complete(model, tokenizer, prompts, max_new_tokens=NEW_TOKENS)
        between = time.perf_counter()
        outputs += (own := llm.generate(embedder.for_llm(prompts), greedy, use_tqdm=False))
        tokens = sum(len(each.outputs[0].token_ids) for each in own)
        rates["vllm"].append(round(tokens / (time.perf_counter() - between), 1))
        rates["complete"].append(round(tokens / (between - began), 1))

    def equal(texts: list[str]) -> str:
        return f"{sum(map(str.__eq__, texts, expected))} of {len(texts)}"

    found = {
        "versions": {name: version(name) for name in (*packages_distributions()["vllm"], "torch", "transformers")},
        "threads": torch.get_num_threads(),
        "equal, LLM": equal([each.outputs[0].text for each in outputs]),
        "equal, server": equal(served),
        "equal, sent as text": equal(
            [each.outputs[0].text for each in llm.generate(batches[0], greedy, use_tqdm=False)]
        ),
        "answers with <num>": sum(model.config.num_token_id in each.outputs[0].token_ids for each in outputs),
        "prompt tokens from the cache": sum(each.num_cached_tokens or 0 for each in outputs),
        "new tokens a second": {name: {"median": median(each[1:]), "rounds": each[1:]} for name, each in rates.items()},
    }
    (path := Path("results/serving/vllm.json")).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(found, indent=1) + "\n")
    print(found, expected[:2])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
