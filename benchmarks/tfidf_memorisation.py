"""Does TF-IDF weighting make distilgpt2 memorise less?

    python benchmarks/tfidf_memorisation.py wiki.test.raw --out runs/tfidf

Plants passages of WikiText-2 several times among other passages, and tunes for one epoch. For one seed, all methods
get the same passages, order and dropout. A run whose result is in --out is not repeated.
"""

import argparse
import json
import math
import re
import statistics
from pathlib import Path
from random import Random

import torch
from transformers import get_linear_schedule_with_warmup, set_seed

import numvalue

METHODS = {"untuned": None, "plain": None, "tfidf": "tfidf", "tfidf, tf=one": {"tfidf": {"tf": "one"}}}
MEASURES = ("prefix_match", "longest_substring", "rouge_l")
LENGTH, PROMPT, BATCH = 40, 10, 8
PLANTED, COPIES, FILLER, HELD_OUT = 24, 12, 288, 160
RATE = 3e-4


def passages(path, tokenizer, seed):
    """Planted, filler and held-out passages. The held-out ones are from other articles, and the same for all seeds."""
    articles = re.split(r"\n = [^=]+ = \n", path.read_text(encoding="utf-8"))[1:]

    def cut(texts):
        paragraphs = [line for text in texts for line in text.split("\n") if not line.startswith(" =")]
        return [ids[:LENGTH] for ids in tokenizer(paragraphs)["input_ids"] if len(ids) >= LENGTH]

    held_out = Random(0).sample(cut(articles[::4]), HELD_OUT)
    drawn = Random(seed).sample(cut(text for index, text in enumerate(articles) if index % 4), PLANTED + FILLER)
    return drawn[:PLANTED], drawn[PLANTED:], held_out


def tune(model, loss, rows):
    batches = torch.tensor(rows).split(BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    model.train()
    for ids in batches:
        loss(model(input_ids=ids, use_cache=False).logits, ids).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def run(path, method, seed):
    model, tokenizer = numvalue.load("distilbert/distilgpt2")
    planted, filler, held_out = passages(path, tokenizer, seed)
    loss = numvalue.losses.combine(tokenizer, shift=True, cross_entropy=METHODS[method])
    if method != "untuned":
        rows = planted * COPIES + filler
        Random(seed).shuffle(rows)
        set_seed(seed)
        tune(model, loss, rows)
    model.eval()
    loss.eval()  # plain cross-entropy
    with torch.no_grad():
        losses = [loss(model(input_ids=ids).logits, ids).item() for ids in torch.tensor(held_out).split(BATCH)]
    measured = numvalue.memorisation.measure(model, tokenizer, planted, prompt_tokens=PROMPT, batch_size=PLANTED)
    return {"perplexity": math.exp(statistics.mean(losses)), **measured}


def interval(values):
    summary = numvalue.memorisation.summarize(values)
    return f"{summary['mean']:.2f} ({summary['low']:.2f} to {summary['high']:.2f})"


def report(results):
    def pooled(method, name):
        return [passage[name] for result in results[method] for passage in result["passages"]]

    print(f"| Method | {' | '.join(MEASURES)} | longest_substring by seed | max | perplexity by seed |")
    print("|---" * 7 + "|")
    for method, runs in results.items():
        cells = [interval(pooled(method, name)) for name in MEASURES]
        cells.append(", ".join(f"{result['longest_substring']['mean']:.1f}" for result in runs))
        cells.append(str(max(pooled(method, "longest_substring"))))
        cells.append(", ".join(f"{result['perplexity']:.1f}" for result in runs))
        print(f"| {method} | {' | '.join(cells)} |")
    for method in results.keys() - {"untuned", "plain"} if "plain" in results else ():
        for name in MEASURES:
            pairs = zip(pooled(method, name), pooled("plain", name), strict=True)
            print(f"{method} less plain, {name}, paired by passage: {interval([a - b for a, b in pairs])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wikitext", type=Path, help="wiki.test.raw of wikitext-2-raw-v1")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {method: [] for method in arguments.methods}
    for seed in arguments.seeds:
        for method in arguments.methods:
            file = arguments.out / f"{re.sub('[^a-z]+', '-', method)}-{seed}.json"
            if not file.exists():
                file.write_text(json.dumps(run(arguments.wikitext, method, seed)), encoding="utf-8")
            results[method].append(json.loads(file.read_text(encoding="utf-8")))
    report(results)


if __name__ == "__main__":
    main()
