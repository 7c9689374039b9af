"""The checks that need a GPU. Without one, or with --toy, they run at toy size. Nothing is downloaded.

    python benchmarks/gpu.py checks libraries processes speed
    python benchmarks/gpu.py paper --out runs/paper    # again and again, until it prints all scores

checks     the fast paths against the plain ones, in bf16, with SDPA and with torch.compile
libraries  what cuDNN, flash attention and compiled decoding do otherwise, the waits for the device, and a table
processes  a short run with DDP and with FSDP against one process
speed      step time, peak memory and decoding against the bare backbone, at 0.1 and 1.1 billion parameters
paper      nupa-paper against plain tokens and against place attention, for at most --minutes at a time

The exit status is 1 if a check fails.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gpu_libraries
import torch
from safetensors.torch import load_file
from speed import COLUMNS, ENCODERS, compare
from timing import prepare, row, table
from torch.nn import functional as F
from workloads import SMALL, fresh_llama, sums, training_batch

import numvalue

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOY = {**SMALL, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES = {
    "GPT-2 small's size": (768, 2048, 12, 12, 50_304),
    "1B": (2048, 5632, 18, 32, 32_000),
}
SHORT_RUN = [
    "backbone.config.num_hidden_layers=1",
    "data.nupa.max_length=2",
    "eval={per_length: 1, periodic_items: 2, longer_lengths: []}",
]
TOY_PAPER = [
    "backbone.config={n_layer: 1, n_embd: 32, n_head: 2}",
    "training={max_steps: 4, per_device_train_batch_size: 4, save_steps: 2, eval_strategy: 'no'}",
    *SHORT_RUN[1:],
]
LOSSES = dict.fromkeys(["ntl_was", "ntl_cdf", "ntl_number", "del", "dist2", "smmd", "emd"], 0.1)
METHODS = {
    "GRU, place values": {"encoder": "gru", "place_values": True, "emitted_places": True},
    "MLP, place attention": {"encoder": "mlp", "place_attention": True},
}


def distance(ours, exact):
    return float((ours.float() - exact).norm() / exact.norm())


def step(model, batch, second_pass="auto", call=None, **options):
    """The loss, and all gradients as one vector."""
    model.config.second_pass = second_pass
    model.train().zero_grad()
    loss = (model if call is None else call)(**batch, **options).loss
    loss.backward()
    return loss.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


def decoded(model, tokenizer, pairs, use_cache):
    """The logits of each step, with the rows made to write their answers."""
    prompts = tokenizer([prompt for prompt, _ in pairs], padding=True, padding_side="left", return_tensors="pt")
    answers = torch.tensor([tokenizer.encode(answer)[:6] * 2 for _, answer in pairs], device=DEVICE)
    width = prompts["input_ids"].shape[1]
    output = model.eval().generate(
        **prompts.to(DEVICE),
        max_new_tokens=answers.shape[1],
        use_cache=use_cache,
        logits_processor=[lambda ids, scores: scores.scatter(1, answers[:, ids.shape[1] - width, None], 1e4)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return (torch.stack(output.logits),)


def cross_entropy(loss, logits, labels):
    logits = logits.detach().requires_grad_()
    value = loss(logits, labels)
    return value.detach(), torch.autograd.grad(value, logits)[0]


def checks(options):
    """bf16 is coarse, so a fast path passes if it is about as near to float32 as the plain path is."""
    table("Fast path", "Method", "Its error", "The plain path's", "Passes")
    passed = []

    def judge(name, fast, plain, exact, *, method):
        ours, theirs = (max(map(distance, each, exact)) for each in (fast, plain))
        passed.append(ours <= 2 * theirs + 2e-3)
        row(name, method, f"{ours:.1e}", f"{theirs:.1e}", "yes" if passed[-1] else "NO")

    for method, attached in METHODS.items():
        check = partial(judge, method=method)
        sizes = {**(TOY if options.toy else SMALL), "initializer_range": 0.1}
        model, tokenizer = fresh_llama(sizes=sizes, dtype=torch.bfloat16, losses=LOSSES, **attached)
        exact, pairs = copy.deepcopy(model.to(DEVICE)).float(), sums(range(25, 86, 20))
        batch = training_batch(tokenizer, pairs, DEVICE)
        references = step(model, batch, "full"), step(exact, batch, "full")
        check("Shared prefix", step(model, batch), *references)
        check("`loss_only`", step(model, batch, loss_only=True), *references)
        with torch.autocast(DEVICE, torch.bfloat16):
            check("Shared prefix under autocast", step(exact, batch), step(exact, batch, "full"), references[1])
        compiled = torch.compile(model, backend=options.backend)
        check("`torch.compile`", step(model, batch, call=compiled), *references)
        runs = ((model, True), (model, False), (exact, False))
        check("Cached decoding", *(decoded(each, tokenizer, pairs, cache) for each, cache in runs))

        def plain(logits, labels):
            return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

        logits, labels = model(batch["input_ids"]).logits, batch["labels"]
        runs = ((numvalue.losses.combine(tokenizer, shift=False), logits), (plain, logits), (plain, logits.float()))
        check("Cross-entropy", *(cross_entropy(loss, each, labels) for loss, each in runs))
    return all(passed)


def libraries(options):
    return gpu_libraries.run(TOY if options.toy else SMALL, DEVICE)


def train_command(recipe, out, settings, launcher=()):
    sets = [word for setting in settings for word in ("--set", setting)]
    return [sys.executable, *launcher, "-m", "numvalue", "train", recipe, "--out", str(out), "--resume", *sets]


def processes(options):
    gpus = torch.cuda.device_count()
    if gpus == 1:
        print("\nDDP and FSDP are not checked: they need two GPUs.")
        return True
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]
    ways = {"one": (16, [], ()), "DDP": (8, [], launcher), "FSDP": (8, ["training.fsdp=true"], launcher)}
    if not gpus:
        print("\nFSDP is not checked: it needs GPUs.")
        del ways["FSDP"]
    weights = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (size, extra, start) in ways.items():
            settings = [*SHORT_RUN, "training.max_steps=6", "training.adam_epsilon=1e-4", *extra]
            settings.append(f"training.per_device_train_batch_size={size}")
            done = subprocess.run(train_command("nupa-quick", Path(scratch, name), settings, start), **_CAPTURED)
            if done.returncode:
                print(f"The run with {name} failed:\n{done.stdout}")
                return False
            weights[name] = load_file(Path(scratch, name, "model.safetensors"))
    table("Two processes", "Greatest difference from one process's weights", "Passes")
    one, passed = weights.pop("one"), []
    for name, each in weights.items():
        greatest = max(float((each[key].float() - one[key].float()).abs().max()) for key in one)
        passed.append(greatest < 1e-3)
        row(name, f"{greatest:.1e}", "yes" if passed[-1] else "NO")
    return all(passed)


_CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def speed(options):
    table("Model", "Encoder", *COLUMNS)
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    named = {name: dict(zip(keys, values, strict=True)) for name, values in SIZES.items()}
    for name, sizes in ({"Toy": TOY} if options.toy else named).items():
        for encoder in ENCODERS:
            with torch.device(DEVICE):
                model, tokenizer = fresh_llama(encoder, sizes, torch.bfloat16)
            rows, new_tokens, rounds = (4, 8, 2) if options.toy else (128, 32, 10)
            compare(name, model.to(DEVICE), tokenizer, sums([55] * rows), new_tokens, rounds)
    return True


def paper(options):
    """SIGTERM makes a run save and stop."""
    deadline = time.monotonic() + 60 * options.minutes
    table("`nupa-paper`", "Exact match")
    changes = {"numvalue": "name=numvalue", "plain": "name=plain", "place-attention": "place_attention=true"}
    for method, change in changes.items():
        folder = options.out / f"{method}{'-toy' if options.toy else ''}"
        settings = [*(TOY_PAPER if options.toy else []), f"method.{change}"]
        if not (folder / "results.json").exists() and time.monotonic() < deadline:
            with subprocess.Popen(train_command("nupa-paper", folder, settings), stdout=subprocess.DEVNULL) as run:
                try:
                    if run.wait(deadline - time.monotonic()):
                        return False
                except subprocess.TimeoutExpired:
                    run.terminate()
        results = folder / "results.json"
        row(method, f"{json.loads(results.read_text())['exact_match']:.3f}" if results.exists() else "run this again")
    return True


def main():
    parts = {part.__name__: part for part in (checks, libraries, processes, speed, paper)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--toy", action="store_true", default=DEVICE == "cpu")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--minutes", type=float, default=9)
    options = parser.parse_args()
    prepare()
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU: these figures say nothing about one.")
    passed = [parts[name](options) for name in options.parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
