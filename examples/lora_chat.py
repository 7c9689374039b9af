"""LoRA with `<num>` on a chat model, through TRL. It needs the `peft` and `trl` extras.

python examples/lora_chat.py --out runs/chat-adapter
"""

import argparse
from random import Random

import torch
from datasets import Dataset
from trl import SFTConfig

import numvalue
from numvalue.integrations.trl import NumValueSFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", required=True)
options = parser.parse_args()


def conversation(pair):
    a, b = divmod(pair, 1000)
    return [{"role": "user", "content": f"What is {a} + {b}?"}, {"role": "assistant", "content": str(a + b)}]


unseen, *seen = map(conversation, Random(0).sample(range(10**6), 8 * options.steps + 1))

model, tokenizer = numvalue.attach(options.model, dtype="float32")
trainer = NumValueSFTTrainer(
    model,
    SFTConfig(
        options.out, max_steps=options.steps, learning_rate=1e-3, bf16=torch.cuda.is_available(), save_strategy="no"
    ),
    train_dataset=Dataset.from_list([{"messages": messages} for messages in seen]),
    processing_class=tokenizer,
    peft_config=numvalue.lora_config(model, r=8),
)
trainer.train()
trainer.model.save_pretrained(options.out)

model, tokenizer = numvalue.load(options.out)
print(unseen[0]["content"], *numvalue.complete(model, tokenizer, [unseen[:1]], max_new_tokens=8))
