"""Solubility from SMILES: does a digit loss help a language model to regress, and does either beat a linear model?

    python benchmarks/esol.py delaney-processed.csv --out results/esol

After Zausinger et al., arXiv:2411.02083. Each split is 80% training, 10% validation and 10% test. Each method has
four settings, and the validation rows choose one. A result that is in --out is not measured again.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from timing import row, table
from transformers import AutoConfig, AutoModelForSequenceClassification, get_linear_schedule_with_warmup, set_seed

import numvalue

COLUMNS = ["smiles", "measured log solubility in mols per litre"]
STEPS, PENALTIES = (250, 500, 1000, 2000), (0.3, 1, 3, 10)
BATCH = 32
RECIPE = {
    "backbone": {
        "model_type": "qwen3",
        "config": {
            "num_hidden_layers": 3,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 16,
            "max_position_embeddings": 2**20,  # no weights depend on it
        },
        "init": "ordered_digits",
        "max_vocab_size": 300,  # little more than single characters
    },
    "training": {
        "num_train_epochs": 1,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "muon": {"learning_rate": 0.01},
        "learning_rate": 0.005,
        "warmup_steps": 0.05,
        "save_strategy": "no",
        "logging_steps": 0.25,
    },
    "eval": {"holdout": 0},
}


def prompts(texts):
    return [f"{text.strip()} =" for text in texts]


def batches(texts, steps, rng):
    """Random rows, in batches of roughly like length, which need less padding."""
    drawn = rng.integers(len(texts), size=steps * BATCH)
    sizes = [len(text) * rng.uniform(0.5, 1) for text in texts[drawn]]
    return rng.permutation(drawn[np.argsort(sizes)].reshape(steps, BATCH))


def language_model(method, texts, values, steps, seed):
    """It writes the target after the text, and predicts the mean of the middle 80% of its distribution."""
    shown = batches(texts, steps, np.random.default_rng(seed)).flatten()
    completions = [" " + np.format_float_positional(value + 0, trim="-") for value in values[shown].round(13)]  # no -0
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        rows = pd.DataFrame({"prompt": prompts(texts[shown]), "completion": completions})
        rows.to_json(file, orient="records", lines=True)
        overrides = {"method": method, "data.file": str(file), "training.seed": seed}
        run = numvalue.train(RECIPE, out=Path(folder, "run"), overrides=overrides)

    def predict(texts):
        found = numvalue.predict_numbers(run.model, run.tokenizer, prompts(texts), samples=64)
        return [np.mean([each.quantile(q) for q in np.linspace(0.1, 0.9, 17)]) for each in found]

    return predict


def head(texts, values, steps, seed):
    """The same backbone, vocabulary, batches and optimizers, with a linear head and the squared error."""
    set_seed(seed)
    backbone, training = RECIPE["backbone"], RECIPE["training"]
    tokenizer = numvalue.build_tokenizer(prompts(texts), vocab_size=backbone["max_vocab_size"])
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "num_labels": 1}
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model(backbone["model_type"], **backbone["config"], **sizes)
    )
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    torch.nn.init.zeros_(model.score.weight)
    matrices = {weight for weight in model.model.layers.parameters() if weight.ndim == 2}
    optimizers = [
        torch.optim.Muon(list(matrices), lr=training["muon"]["learning_rate"], weight_decay=0.05),
        torch.optim.AdamW([*set(model.parameters()) - matrices], lr=training["learning_rate"], weight_decay=0),
    ]
    schedules = [get_linear_schedule_with_warmup(each, training["warmup_steps"] * steps, steps) for each in optimizers]

    def output(texts):
        return model(**tokenizer(prompts(texts), padding=True, return_tensors="pt")).logits[:, 0]

    scaled = torch.tensor((values - values.mean()) / values.std()).float()
    for batch in batches(texts, steps, np.random.default_rng(seed)):
        torch.nn.functional.mse_loss(output(texts[batch]), scaled[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for each in (*optimizers, *schedules):
            each.step()
        model.zero_grad()
    model.eval()
    return lambda texts: output(texts).detach().numpy() * values.std() + values.mean()


def ridge(texts, values, penalty, seed):
    counts = CountVectorizer(analyzer="char", ngram_range=(1, 3), lowercase=False)
    return make_pipeline(counts, Ridge(penalty)).fit(texts, values).predict


METHODS = {
    "Cross-entropy": (partial(language_model, {"name": "plain"}), STEPS),
    "NTL": (partial(language_model, {"name": "plain", "losses": {"ntl_was": 0.3}}), STEPS),
    "`<num>` and NTL": (partial(language_model, {"encoder": "mlp", "losses": {"ntl_was": 0.3}}), STEPS),
    "Regression head": (head, STEPS),
    "Ridge on 1-3-grams": (ridge, PENALTIES),
}


def split(count, seed):
    """The rows for the test, for validation and for training."""
    return np.split(np.random.default_rng(seed).permutation(count), [round(count / 10), 2 * round(count / 10)])


def result(texts, values, label, seed, out):
    file = out / f"{''.join(filter(str.isalnum, label.lower()))}-seed{seed}.json"
    if not file.exists():
        (test, validation, training), (fit, settings) = split(len(values), seed), METHODS[label]
        start, tried = time.process_time(), []
        for setting in settings:
            predict = fit(texts[training], values[training], setting, seed)
            errors = (predict(texts[rows]) - values[rows] for rows in (validation, test))
            rmse = [float(np.sqrt(np.mean(each**2))) for each in errors]
            tried.append({"setting": setting, "validation": rmse[0], "test": rmse[1]})
        file.write_text(json.dumps({"tried": tried, "core_seconds": round(time.process_time() - start)}) + "\n")
    return min(json.loads(file.read_text())["tried"], key=lambda each: each["validation"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="MoleculeNet's delaney-processed.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = numvalue.data.read_table(options.data, COLUMNS)
    texts, values = rows[COLUMNS[0]].str.strip().to_numpy(), rows[COLUMNS[1]].to_numpy(float)
    found = {label: [result(texts, values, label, seed, options.out) for seed in options.seeds] for label in METHODS}
    table("Method", "Test RMSE", "By split", "Chosen steps or penalty")
    for label, runs in found.items():
        errors, chosen = [run["test"] for run in runs], ", ".join(str(run["setting"]) for run in runs)
        row(label, float(np.mean(errors)), ", ".join(f"{each:.2f}" for each in errors), chosen)


if __name__ == "__main__":
    main()
