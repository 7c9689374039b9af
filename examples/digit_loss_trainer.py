"""A digit loss in the stock `Trainer`, without `<num>`. What it saves is a plain model, which runs anywhere.

python examples/digit_loss_trainer.py --out runs/ntl
"""

import argparse
from random import Random

from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import numvalue

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", required=True)
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
tokenizer = numvalue.split_digits(AutoTokenizer.from_pretrained(options.model))  # so that every digit gets a loss
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def row(number):
    prompt, answer = (
        tokenizer.encode(f"Half of {2 * number} is"),
        tokenizer.encode(f" {number}", add_special_tokens=False),
    )
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


unseen, *seen = Random(0).sample(range(50_000), 8 * options.steps + 1)

loss = numvalue.losses.compute_loss_func(tokenizer, shift=True, losses={"ntl_was": 0.3})
trainer = Trainer(
    model,
    TrainingArguments(options.out, max_steps=options.steps, learning_rate=3e-4, logging_steps=0.5, save_strategy="no"),
    data_collator=DataCollatorForSeq2Seq(tokenizer),  # it pads the labels, and keeps their -100
    train_dataset=[row(number) for number in seen],
    compute_loss_func=loss,
    callbacks=[loss.callback],  # logs loss_ntl_was
)
trainer.train()
model.save_pretrained(options.out)
tokenizer.save_pretrained(options.out)

prompt = f"Half of {2 * unseen} is"
print(prompt, *numvalue.complete(model, tokenizer, [prompt], max_new_tokens=8), sep="")
