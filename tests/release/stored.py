"""Tiny files of each stored format, and what they give. Once released, a folder of them is never written again.

For a new format, add a function to `WRITERS`, and run: python tests/release/stored.py tests/release/FOLDER
"""

import json
import os
import shutil
import signal
import sys
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoModelForCausalLM

import numvalue
from numvalue.inference.rows import encode
from numvalue.integrations.vllm import PromptEmbedder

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
#: Grammar version 1 reads these amounts without their signs.
AMOUNTS = ["a net -$35.10 and −€4 make", "from $5-$9, or -¥300 less -7, is"]
AMOUNT_EXAMPLES = [numvalue.data.Example(each, " -$39.10") for each in AMOUNTS]
RIVAL_TEXTS = {
    "places": ("mp3 is -1,250.00 or 6e23, so", " 19.5"),
    "abacus": ("21.5 + 7 =", " 91.5"),
    **dict.fromkeys(("xval", "bittokens"), ["so [NUM]<x4><x0><x2><x9>" + "<x0>" * 12] * 2),
}


@numvalue.register_head("sign")
class Sign(torch.nn.Linear):
    def __init__(self, config, bias):
        super().__init__(config.state_size, 2, bias)

    def loss(self, logits, numbers):
        return torch.nn.functional.cross_entropy(logits, numbers.negative.long(), reduction="none")


def outputs(name):
    """Of the folder `name` in the current one. An unfinished run is resumed first."""
    if name.startswith("unfinished"):
        numvalue.train(out=name, resume=True)
        log = map(json.loads, Path(name, "log.jsonl").read_text(encoding="utf-8").splitlines())
        losses = [entry[key] for entry in log for key in ("loss", "eval_loss") if key in entry]
        return {"figures": losses + [weight.std().item() for weight in numvalue.load(name)[0].parameters()]}
    if name.startswith("amounts"):
        return amounts_outputs(name)
    if name in ("table", "blend"):
        model, table = numvalue.NumValueRegressor.load(name), pd.read_csv("cars.csv")[::7]
        return {"figures": np.concatenate([model.predict(table), *model.predict_interval(table, 0.8)]).tolist()}
    if name == "vllm":
        embedded = PromptEmbedder(name).for_llm(PROMPTS)[1]["prompt_embeds"]
        return {
            "figures": AutoModelForCausalLM.from_pretrained(name)(inputs_embeds=embedded[None])
            .logits[0, -1, :8]
            .tolist()
        }
    model, tokenizer = numvalue.load(name)
    found = {
        "ids": tokenizer(PROMPTS)["input_ids"],
        "text": numvalue.complete(model, tokenizer, PROMPTS, max_new_tokens=8),
    }
    with torch.no_grad():
        if name == "fone":
            ids = torch.tensor([tokenizer.encode("so [NUM]<x5><x2><x1><x0><x0>") * 2])
            return {**found, "figures": [model(ids, torch.ones_like(ids), labels=ids)["loss"].item()]}
        if name in RIVAL_TEXTS:
            prompt, answer = map(tokenizer.encode, RIVAL_TEXTS[name])
            ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
            return {**found, "figures": [model(ids, torch.ones_like(ids), labels=labels)["loss"].item()]}
        output = model(input_ids=torch.tensor(found["ids"][:1]))
        figures = output.logits[0, -1, :4].tolist()
        figures += [
            value for each in output.get("head_predictions", {}).values() for value in each[-1].flatten().tolist()
        ]
    return {
        **found,
        "figures": figures + ([] if name == "reversed" else numvalue.score(model, tokenizer, PROMPTS, ANSWERS)),
    }


def amounts_outputs(name):
    if name.endswith("table"):
        model, table = numvalue.NumValueRegressor.load(name), pd.read_csv("amounts.csv")[::7]
        return {"figures": np.concatenate([model.predict(table), *model.predict_interval(table, 0.8)]).tolist()}
    if name.endswith("vllm"):
        embedded = [each["prompt_embeds"].sum(1) for each in PromptEmbedder(name).for_llm(AMOUNTS)]
        return {"figures": torch.cat(embedded).tolist()}
    model, tokenizer = numvalue.load(name)
    found = {"ids": tokenizer(AMOUNTS)["input_ids"]}
    found["text"] = numvalue.complete(model, tokenizer, AMOUNTS, max_new_tokens=8)
    if hasattr(model.config, "numvalue_rival"):  # it has no likelihoods
        return {
            **found,
            "figures": [],
            "rows": [[*row[:2]] for row in encode(AMOUNT_EXAMPLES, tokenizer, model.config)],
        }
    whole = numvalue.perplexity(model, tokenizer, " ".join(AMOUNTS))["bits_per_byte"]
    return {**found, "figures": [*numvalue.score(model, tokenizer, AMOUNTS, [" -$39.10", " 7"]), whole]}


def write_first():
    from numvalue.cli import app

    numvalue.train(RECIPE, out="run")
    Path("study.yaml").write_text(STUDY, encoding="utf-8")
    app(["compare", "study.yaml", "--out", "."], standalone_mode=False)
    for name in ("plain", "reversed", "fone"):
        os.rename(f"runs/{name}-seed1", name)
    shutil.rmtree("runs")
    for picture in Path().glob("*.png"):
        picture.unlink()
    adapted = {"backbone": {"name": "plain"}, "method": {"encoder": "gru", "encoder_size": 4}, "lora": {"r": 2}}
    numvalue.train({**RECIPE, **adapted}, out="adapter")


def write_rivals_and_unfinished_runs():
    skilled = {"backbone.config.hidden_size": 16, "backbone.init": "ordered_digits", "eval.per_length": 10}
    skilled["training"] = {"max_steps": 400, "per_device_train_batch_size": 32, "learning_rate": 0.01, "muon": {}}
    skilled["training"].update(logging_steps=200, eval_steps=400, save_strategy="no")
    numvalue.train(RECIPE, out="run", overrides=skilled)
    numvalue.train(RECIPE, out="places", overrides={**skilled, "method": {"name": "places"}})
    for name in ("abacus", "xval", "bittokens"):
        numvalue.train(RECIPE, out=name, overrides={"method": {"name": name}})

    short = {"max_steps": 8, "learning_rate": 0.03, "logging_steps": 1, "eval_steps": 4, "save_steps": 4}
    interrupt("unfinished", {"training": {**short, "muon": {}}})
    # The worst checkpoint counts as the best, so that the resumed run ends by loading the stored one.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    ignored = {"method.losses": None, "method.warmup_steps": 6}  # with the other options of attach
    interrupt("unfinished-places", {"training": {**short, **best}, "method.name": "places", **ignored})


def interrupt(name, overrides):
    """A run that a signal stops after its fourth step."""

    def count(optimizer, *_):
        if any(state["step"] == 4 for state in optimizer.state.values()):
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count), suppress(KeyboardInterrupt):
        numvalue.train(RECIPE, out=name, overrides=overrides)


def write_heads_and_no_num():
    heads = {"method.heads": {"sign": {"weight": 0.5, "bias": False}}}
    numvalue.train(RECIPE, out="run", overrides=heads)
    numvalue.train(RECIPE, out="no-num", overrides={"method": {"num_token": False}})
    numvalue.train(RECIPE, out="plain", overrides={"method": {"name": "plain"}})
    adapted = {**RECIPE, "backbone": {"name": "plain"}, "lora": {"r": 2}}
    numvalue.train(adapted, out="adapter", overrides=heads)
    numvalue.train(adapted, out="no-num-adapter", overrides={"method": {"name": "places"}})


def write_place_attention():
    method = {"method.place_attention": {"below": 3}, "method.value_dropout": 0.25, "eval.longer_lengths": [5]}
    numvalue.train(RECIPE, out="run", overrides={**method, "backbone.config.num_attention_heads": 4})
    one_pass = {"encoder": "constant", "projection": False, "place_attention": {"optional": True}}
    numvalue.train(RECIPE, out="one-pass", overrides={"method": one_pass, "eval.longer_lengths": []})
    for picture in Path().glob("*/*.png"):
        picture.unlink()


def write_measurements():

    method = {"encoder": "quantile", "encoder_size": 4, "given_digits": False, "heads": {"mixture": 1}}
    shared = {"eval.longer_lengths": [], "method": {**RECIPE["method"], **method}}
    numvalue.train(RECIPE, out="run", overrides=shared)
    rows = [
        f"{50 + 3 * at} bhp,{('Diesel', 'Petrol', '')[at % 3]},"
        f"{'big ' * (at % 4)}car of {at} colours {chr(97 + at % 26) * 2}{chr(97 + at % 7)},"
        f"{'' if at % 7 == 0 else at / 8},{1.1**at:.2f}\n"
        for at in range(60)
    ]
    Path("cars.csv").write_text("power,fuel,name,age,price\n" + "".join(rows), encoding="utf-8")
    fit_table("cars.csv", "table", 2)


def write_text_runs_and_an_export():
    from numvalue.cli import app

    Path("corpus.txt").write_text("".join(f"Line {n} weighs {n * n / 8} kg.\n" for n in range(400)), encoding="utf-8")
    text = {"data": {"file": "corpus.txt", "block_size": 32}, "method": {"encoder_size": 4}}
    numvalue.train(RECIPE, out="text", overrides=text)
    short = {"max_steps": 8, "learning_rate": 0.03, "logging_steps": 1, "eval_strategy": "no", "save_steps": 4}
    interrupt("unfinished-text", {**text, "training": short})
    numvalue.train(
        RECIPE, out="run", overrides={"method": {"projection": False, "encoder_size": 4, "place_values": True}}
    )
    app(["export", "run", "--for", "vllm", "--out", "vllm"], standalone_mode=False)
    for picture in Path().glob("*/*.png"):
        picture.unlink()


def write_amounts():
    """Each kind of folder that reads numbers, by the last release with grammar version 1."""
    from numvalue.cli import app

    lines = [(f"{'-' * (n % 2)}${n * 7 / 4:.2f} and {'-' * (n % 3 == 0)}${n} make", f" -${n * 3}") for n in range(60)]
    pd.DataFrame(lines, columns=["prompt", "completion"]).to_csv("prompts.csv", index=False)
    Path("corpus.txt").write_text("".join(f"{a}{b}.\n" for a, b in lines * 6))
    quick = {"eval.longer_lengths": [], "backbone.config.num_attention_heads": 4}
    placed = {**quick, "method.place_attention": True}
    numvalue.train(RECIPE, out="run", overrides=placed)
    numvalue.train(RECIPE, out="amounts-place-attention", overrides=placed)
    text = {**placed, "data": {"file": "corpus.txt", "block_size": 48}}
    numvalue.train(RECIPE, out="amounts-text", overrides=text)
    short = {"max_steps": 8, "learning_rate": 0.03, "logging_steps": 1, "eval_steps": 4, "save_steps": 4}
    interrupt("unfinished-text", {**text, "training": short})
    interrupt("unfinished", {**placed, "data": {"file": "prompts.csv"}, "training": {**short, "muon": {}}})
    for name, method in {
        "plain": {"name": "plain"},
        "no-num": {"num_token": False},
        "fone": {"name": "fone"},
        "no-digits": {"encoder_size": 4, "projection": False, "given_digits": False},
    }.items():
        numvalue.train(RECIPE, out=f"amounts-{name}", overrides={**quick, "method": method})
    adapted = {**RECIPE, "backbone": {"name": "amounts-plain"}, "lora": {"r": 2}}
    numvalue.train(adapted, out="amounts-adapter", overrides={"eval.longer_lengths": []})
    app(["export", "amounts-adapter", "--out", "amounts-export"], standalone_mode=False)
    app(["export", "amounts-no-digits", "--for", "vllm", "--out", "amounts-vllm"], standalone_mode=False)

    rows = [
        f"{at / 8},{50 + 3 * at} kg,{'-' * (at % 2)}${at + 0.5:.2f},{('Bern', 'Zug', '')[at % 3]},"
        f"{'big ' * (at % 4)}loss of -${at % 9} in {chr(97 + at % 26) * 2}{chr(97 + at % 7)} shops,{1.1**at:.2f}\n"
        for at in range(60)
    ]
    Path("amounts.csv").write_text("age,weight,change,town,note,price\n" + "".join(rows), encoding="utf-8")
    fit_table("amounts.csv", "amounts-table", 2)


def write_calculator():
    """A run with an adapter, whose head is set to complete each expression, and its export."""
    from numvalue.cli import app

    torch.manual_seed(0)
    tokenizer = numvalue.build_tokenizer(["12 + 7 = 19"] * 10)
    config = AutoConfig.for_model("llama", **SIZES, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    for each in (AutoModelForCausalLM.from_config(config), tokenizer):
        each.save_pretrained("base")
    training = {"max_steps": 4, "learning_rate": 0.05, "save_strategy": "no", "eval_strategy": "no"}
    options = {"width": 4, "kept_texts": 3, "test_items": 1}
    changes = {"backbone.name": "base", "lora.r": 2, "training": training, "method.options": options}
    numvalue.train("chat-calculator", out="calculator", overrides=changes)
    model, _ = numvalue.load("calculator")
    model.calculator_head.gate.bias.data += 20
    model.calculator_head.operations.bias.data[5] += 20
    model.save_pretrained("calculator")
    app(["export", "calculator", "--out", "calculator-export"], standalone_mode=False)
    Path("calculator/by-length.png").unlink()


def fit_table(file, out, models):
    from numvalue.cli import app

    small = {"num_hidden_layers": 1, "hidden_size": 8, "n_inner": 8, "max_position_embeddings": 64}
    changes = [f"--set=backbone.config.{key}={value}" for key, value in small.items()] + ["--set=method.encoder_size=4"]
    app(["fit", file, "--target=price", f"--out={out}", f"--models={models}", *changes], standalone_mode=False)
    for picture in Path().glob("*/*.png"):
        picture.unlink()


def write_blend():
    """With each type of column, and a target that needs the trees and ridge."""

    n = np.arange(90)
    days = (pd.Timestamp("2022-01-01") + pd.to_timedelta(31 * n, "h")).strftime("%d/%m/%Y %H:%M+09:00")
    notes = [f"{'abcdefghi'[at % 9]} car with {at % 4} {'jklmnopqrs'[at // 9]} dents" for at in n]
    table = {"power": [f"{at * 7 % 50} bhp" for at in n], "sold": days, "new": n % 3 == 0, "note": notes}
    table |= {"town": ["Bern", "Zug"] * 45, "price": n * 7 % 50 + 30 * (n % 6 == 0)}
    pd.DataFrame(table).to_csv("cars.csv", index=False)
    fit_table("cars.csv", "blend", 1)


def write_chain_heads():
    changes = {"method.place_attention": True, "backbone.config.num_attention_heads": 4, "data.nupa.hard_share": 0.4}
    numvalue.train(RECIPE, out="chains", overrides={**changes, "eval.longer_lengths": []})
    Path("chains/by-length.png").unlink()


WRITERS = {
    "version-1": write_first,
    "version-1b": write_rivals_and_unfinished_runs,
    "version-2": write_heads_and_no_num,
    "version-2b": write_place_attention,
    "version-2c": write_measurements,
    "version-2d": write_text_runs_and_an_export,
    "version-2e": write_amounts,
    "version-2f": write_calculator,
    "version-3": write_blend,
    "version-3b": write_chain_heads,
}


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    WRITERS[folder.name]()
    for file in (
        *Path().glob("*/*adapter*.json"),
        *Path().glob("*/recipe.yaml"),
        *Path().glob("*/config.json"),
    ):  # they name files by their full paths
        file.write_text(file.read_text(encoding="utf-8").replace(f"{folder}/", ""), encoding="utf-8")
    with TemporaryDirectory() as scratch, chdir(shutil.copytree(folder, f"{scratch}/copy")):
        marks = ("recipe.yaml", "regressor.json", "config.json")
        names = sorted({path.parent.name for file in marks for path in Path().glob(f"*/{file}")})
        lines = [f"{json.dumps(name)}: {json.dumps(outputs(name))}" for name in names]
    Path("outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
