"""`<num>` in a training loop of your own, with a short warm-up of the new parts.

python examples/own_loop.py --out runs/loop
"""

import argparse
from itertools import islice

import torch
from transformers import DataCollatorForSeq2Seq

import numvalue

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", required=True)
options = parser.parse_args()

model, tokenizer = numvalue.attach(options.model, encoder="gru", dtype="float32")
model.to("cuda" if torch.cuda.is_available() else "cpu")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
collate = DataCollatorForSeq2Seq(tokenizer)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
task = {"tasks": ["max_Integer_Integer_Integer"], "min_length": 2, "max_length": 4}
examples = numvalue.data.nupa.stream(**task)


def row(example):
    """The prompt has no labels, so its numbers are given. The answer's are for the model to write."""
    prompt, answer = tokenizer.encode(example.prompt), tokenizer.encode(example.completion, add_special_tokens=False)
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def train(steps):
    model.train()
    for _ in range(steps):
        batch = collate([row(example) for example in islice(examples, 8)]).to(model.device)
        output = model(**batch, loss_only=True)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print({name: round(term.item(), 3) for name, term in output.loss_terms.items()})


with numvalue.warm_up(model):
    train(options.steps // 10)
train(options.steps - options.steps // 10)

model.save_pretrained(options.out)
tokenizer.save_pretrained(options.out)
print("Exact match:", numvalue.evaluate(model, tokenizer, numvalue.data.nupa.generate(**task))["exact_match"])
