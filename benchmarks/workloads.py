"""Models, batches and jobs for comparing a numvalue model with its bare backbone on the same ids."""

from random import Random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import numvalue

SMALL = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
_WORDS = "Directly return the answer. Add two numbers and write the sum as an integer, like so "


def fresh_llama(encoder, sizes=SMALL, dtype=torch.float32, **options):
    """A random model, whose tokenizer has a token for each byte."""
    torch.manual_seed(0)
    tokenizer = numvalue.build_tokenizer([])
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    config = AutoConfig.for_model("llama", **{"vocab_size": len(tokenizer), **ids, **sizes})
    backbone = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    return numvalue.attach(backbone, tokenizer, encoder=encoder, **options)


def sums(lengths, terms=2):
    """A prompt of each of `lengths` in tokens, with `terms` numbers of six digits, and an answer of 8 tokens."""
    rng, pairs = Random(0), []
    for length in lengths:
        numbers = [rng.randrange(100_000, 500_000) for _ in range(terms)]
        words = (_WORDS * length)[: max(length - 9 * terms - 1, 0)]
        pairs.append((f"{words}: {' + '.join(map(str, numbers))} =", f" {sum(numbers[:2])}"))
    return pairs


def training_batch(tokenizer, pairs, device="cpu"):
    rows = [(tokenizer.encode(prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id]) for prompt, answer in pairs]
    batch = tokenizer.pad({"input_ids": [a + b for a, b in rows]}, padding_side="right", return_tensors="pt")
    answer = torch.arange(batch["input_ids"].shape[1]) >= torch.tensor([len(prompt) for prompt, _ in rows])[:, None]
    batch["labels"] = batch["input_ids"].where(answer & (batch["attention_mask"] == 1), -100)
    return batch.to(device)


def training_job(model, batch, **options):
    """Forward and backward. An optimizer's step would cost both models the same, and flatter the ratio."""

    def job():
        model.train().zero_grad()
        output = model(**batch, use_cache=False, **options)
        output.loss.backward()

    return job


def decoding_job(model, tokenizer, pairs, new_tokens):
    """Each row is made to write its answer, with its `<num>`, over and over."""
    prompts = tokenizer([prompt for prompt, _ in pairs], padding=True, padding_side="left", return_tensors="pt")
    prompts = prompts.to(model.device)
    answers = [(tokenizer.encode(answer) * new_tokens)[:new_tokens] for _, answer in pairs]
    answers, width = torch.tensor(answers, device=model.device), prompts["input_ids"].shape[1]

    def force(ids, scores):
        return scores.scatter(1, answers[:, ids.shape[1] - width, None], 1e4)

    options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    model.eval()
    return lambda: model.generate(**prompts, **options, logits_processor=[force])
