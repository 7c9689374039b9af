"""Tiny files of each stored format, and what they give. Once released, a folder of them is never written again.

For a new format version: python tests/release/stored.py tests/release/version-N
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import numvalue

PROMPTS, ANSWERS = ["12.5 + 7 =", "mp3 costs -1,250.00 or 6e23, so"], [" 19.5", " 7/13"]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
RECIPE = {
    "backbone": {"model_type": "llama", "config": SIZES, "max_vocab_size": 280},
    "method": {
        "encoder": "mlp",
        "encoder_size": 4,
        "place_values": True,
        "emitted_places": True,
        "losses": {"ntl_was": 0.3},
    },
    "data": {"nupa": {"tasks": ["max_Integer_Integer_Integer"], "min_length": 2, "max_length": 3}},
    "training": {"max_steps": 30, "learning_rate": 0.03, "logging_steps": 15, "eval_steps": 30, "save_strategy": "no"},
    "eval": {"per_length": 2, "periodic_items": 2},
}
STUDY = """\
format_version: 1
recipe: run/recipe.yaml
methods:
  Plain: {method: {name: plain}}
  Reversed: {method: {name: reversed}}
  FoNE: {method: {name: fone, options: {integer_digits: 3, fraction_digits: 1}}}
seeds: [1]
longer: {lengths: [4], per_length: 2}
"""
MODELS = ("run", "plain", "reversed", "fone", "adapter")


def outputs(name):
    """Of the folder `name` in the current one."""
    model, tokenizer = numvalue.load(name)
    found = {
        "ids": tokenizer(PROMPTS)["input_ids"],
        "text": numvalue.complete(model, tokenizer, PROMPTS, max_new_tokens=8),
    }
    with torch.no_grad():
        if name == "fone":
            ids = torch.tensor([tokenizer.encode("so [NUM]<x5><x2><x1><x0><x0>") * 2])
            return {**found, "figures": [model(ids, torch.ones_like(ids), labels=ids)["loss"].item()]}
        figures = model(input_ids=torch.tensor(found["ids"][:1])).logits[0, -1, :4].tolist()
    return {
        **found,
        "figures": figures + ([] if name == "reversed" else numvalue.score(model, tokenizer, PROMPTS, ANSWERS)),
    }


def write(folder):
    from numvalue.cli import app

    folder.mkdir()
    os.chdir(folder)
    numvalue.train(RECIPE, out="run")
    Path("study.yaml").write_text(STUDY, encoding="utf-8")
    app(["compare", "study.yaml", "--out", "."], standalone_mode=False)
    for name in MODELS[1:4]:
        os.rename(f"runs/{name}-seed1", name)
    shutil.rmtree("runs")
    for picture in Path().glob("*.png"):
        picture.unlink()
    adapted = {"backbone": {"name": "plain"}, "method": {"encoder": "gru", "encoder_size": 4}, "lora": {"r": 2}}
    numvalue.train({**RECIPE, **adapted}, out="adapter")
    for file in Path("adapter").glob("*adapter*.json"):  # an adapter names a local backbone by its full path
        file.write_text(file.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""), encoding="utf-8")
    lines = (f"{json.dumps(name)}: {json.dumps(outputs(name))}" for name in MODELS)
    Path("outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
