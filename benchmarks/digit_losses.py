"""What each loss costs, forward and backward, as a multiple of the cross-entropy alone.

    python benchmarks/digit_losses.py

8 × 128 tokens, 32,000 logits, and a quarter of the labels digits. It needs the `ntloss` package, as the peer.
"""

import argparse
from functools import partial

import ntloss
import torch
from timing import least_seconds, prepare, row, table
from tokenizers import Tokenizer, models
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from numvalue import losses

ROWS, LENGTH, WIDTH = 8, 128, 32_000
ADDED = ["ntl_was", "ntl_dot", "ntl_cdf", "ntl_number", "ntil", "emd", "del", "dist2", "smmd"]
CASES = [*((name, {}) for name in ADDED), ("ntl_was", {"reweigh": True}), ("gce", {}), ("tfidf", {})]


def make_tokenizer():
    words = ("".join(chr(ord("a") + int(digit)) for digit in str(index)) for index in range(WIDTH - 11))
    vocabulary = {token: index for index, token in enumerate([*"0123456789.", *words])}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, [])))


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def added(term):
    return lambda logits, labels: cross_entropy(logits, labels) + 0.3 * term(logits, labels)


def losses_alone(tokenizer, labels, rounds):
    logits = torch.randn(ROWS, LENGTH, WIDTH, requires_grad=True)
    totals = {"plain": cross_entropy}
    for index, (name, options) in enumerate(CASES):
        term = losses.create(name, tokenizer, shift=False, **options)
        mix = {"losses": {name: options}} if name in ADDED else {"cross_entropy": name}
        totals[index, "create"] = added(term) if name in ADDED else term
        totals[index, "combine"] = losses.combine(tokenizer, shift=False, **mix)
        if name == "ntl_was":
            totals[index, "peer"] = added(ntloss.NTLoss(tokenizer, reweigh=bool(options)))

    def step(total):
        torch.autograd.grad(total(logits, labels), logits)

    seconds = least_seconds({key: partial(step, total) for key, total in totals.items()}, rounds)
    print(f"The cross-entropy takes {1000 * seconds['plain']:.0f} ms.")
    table("Loss", "`combine`", "`create`, beside a cross-entropy of your own", "`ntloss`")
    for index, (name, options) in enumerate(CASES):
        ratios = (seconds.get((index, way), 0) / seconds["plain"] or "" for way in ("combine", "create", "peer"))
        row(", ".join([name, *options]), *ratios)


def whole_step(tokenizer, labels, rounds):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WIDTH, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(total):
        total(model(labels.roll(1, 1)).logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    totals = {
        "torch": cross_entropy,
        "ours": losses.combine(tokenizer, shift=False),
        "tfidf": losses.create("tfidf", tokenizer, shift=False),
    }
    seconds = least_seconds({name: partial(step, total) for name, total in totals.items()}, rounds)
    print(
        f"\nA whole step of a 4-layer Llama of width 256 with TF-IDF: {seconds['tfidf'] / seconds['torch']:.3f} of "
        f"one with torch's cross-entropy, and {seconds['tfidf'] / seconds['ours']:.3f} of one with ours, unweighted."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    prepare()
    torch.manual_seed(0)
    in_numbers = torch.arange(LENGTH) % 16 < 4
    labels = torch.randint(10, (ROWS, LENGTH)).where(in_numbers, torch.randint(11, WIDTH, (ROWS, LENGTH)))
    tokenizer = make_tokenizer()
    losses_alone(tokenizer, labels, rounds)
    whole_step(tokenizer, labels, rounds)


if __name__ == "__main__":
    main()
