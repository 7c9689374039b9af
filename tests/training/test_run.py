import json
import shutil
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import TrainingArguments

import numvalue
from numvalue import NumValueError
from numvalue.data import nupa
from numvalue.inference.rows import encode
from numvalue.training.data import Collator, Splits, StreamedRows
from numvalue.training.recipe_files import load_recipe


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "prices.csv"
    path.write_text("prompt,completion\n" + "".join(f"item {n} costs ,00{n % 2}.50\n" for n in range(20)))
    return path


def test_a_run_folder_is_a_checkpoint_with_its_record(tiny_recipe, tmp_path):
    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"training.gradient_accumulation_steps": 2})

    assert {path.name for path in run.folder.iterdir()} >= {
        "README.md",
        "recipe.yaml",
        "run.json",
        "checkpoint-6",
    }
    assert not [path for path in run.folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")]
    steps = [entry for entry in log(run.folder) if "loss" in entry]
    assert [entry["step"] for entry in steps] == [2, 4, 6]
    for entry in steps:
        assert entry["loss"] == pytest.approx(entry["loss_emb"] + entry["loss_proj"] + entry["loss_rec"], rel=1e-4)
    assert [entry["step"] for entry in log(run.folder) if {"eval_loss", "eval_exact_match"} <= set(entry)] == [3, 6]
    again = numvalue.evaluate(*numvalue.load(run.folder), run.folder / "predictions.jsonl")
    assert again["predictions"] == run.results["predictions"]


@pytest.mark.parametrize("source", ["stream", "file"])
def test_resuming_reaches_the_weights_of_an_unbroken_run(tiny_recipe, table, tmp_path, source):
    overrides = {
        "backbone.config.attention_dropout": 0.1,
        **({"data.file": table} if source == "file" else {}),
    }
    whole = numvalue.train(tiny_recipe, out=tmp_path / "whole", overrides=overrides).folder
    broken = shutil.copytree(whole, tmp_path / "broken")
    for name in ("model.safetensors", "config.json", "results.json"):
        (broken / name).unlink()
    (broken / "checkpoint-6/trainer_state.json").write_text('{"global_st')  # as if killed during that save
    with pytest.raises(NumValueError, match="--resume"):
        numvalue.load(broken)

    numvalue.train(out=broken, resume=True)

    assert_close(load_file(broken / "model.safetensors"), load_file(whole / "model.safetensors"), rtol=0, atol=0)
    assert [entry["step"] for entry in log(broken)] == [entry["step"] for entry in log(whole)]


def test_a_used_folder_is_left_alone_unless_the_same_run_goes_on(tiny_recipe, table, tmp_path):
    overrides = {"data.file": table}
    out = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides=overrides).folder
    before = contents(out)

    for options, message in [
        ({"recipe": tiny_recipe}, "is in use.*--resume"),
        ({"resume": True, "overrides": {"training.learning_rate": 1}}, r"learning_rate = 0\.003, not 1"),
        ({"resume": True, "overrides": {"training.max_steps": 2}}, "reached step 6"),
    ]:
        with pytest.raises(NumValueError, match=message):
            numvalue.train(out=out, **options)
    assert contents(out) == before

    numvalue.train(out=out, resume=True)
    assert (out / "model.safetensors").read_bytes() == before[out / "model.safetensors"]
    numvalue.train(out=out, resume=True, overrides={"training.max_steps": 8})
    assert log(out)[-1]["step"] == 8
    table.write_text(table.read_text() + "more,1\n")
    with pytest.raises(NumValueError, match="data file has changed"):
        numvalue.train(out=out, resume=True)


def test_a_model_learns_a_users_file_with_its_spelling(tiny_recipe, table, tmp_path):
    table.write_text("prompt,completion\n" + "".join(f"item {n} costs ,007.50\n" for n in range(20)))
    overrides = {"data.file": table, "training.max_steps": 40, "training.learning_rate": 0.02}
    overrides |= {"training.eval_strategy": "no", "training.save_strategy": "no"}

    results = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides=overrides).results

    assert [each["generated"] for each in results["predictions"]] == [" 007.50"] * 2


def test_a_recipe_can_start_from_a_saved_model(tiny_recipe, tmp_path):
    short = {"training.max_steps": 1, "training.muon": None, "training.learning_rate": 1e-6}
    plain = numvalue.train(tiny_recipe, out=tmp_path / "plain", overrides={**short, "method.name": "plain"})

    def start(folder, **backbone):
        return numvalue.train(tiny_recipe, out=tmp_path / folder, overrides={**short, "backbone": backbone}).model

    tuned = start("tuned", name=str(plain.folder))
    further = start("further", name=str(tmp_path / "tuned"))
    fresh = start("fresh", name=str(plain.folder), fresh=True, config={"intermediate_size": 8})

    assert type(plain.model).__name__ == "LlamaForCausalLM"
    assert_close(tuned.backbone.model.layers.state_dict(), plain.model.model.layers.state_dict())
    assert_close(further.state_dict(), tuned.state_dict())
    assert fresh.backbone.model.layers[0].mlp.up_proj.weight.shape == (8, 32)


@pytest.mark.parametrize(
    ("row", "message"), [(f"big,{'9' * 40}", "40 integer digits"), (f"{'1 ' * 200},1", "context holds 256")]
)
def test_a_row_past_a_limit_is_named_before_anything_is_written(tiny_recipe, table, tmp_path, row, message):
    table.write_text(table.read_text() + row)

    with pytest.raises(NumValueError, match=f"prices.csv, line 22: .*{message}"):
        numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"data.file": table, "eval.holdout": 0})
    assert not (tmp_path / "run").exists()


def test_fallbacks_and_seen_prompts_are_counted(tiny_recipe, table, tmp_path):
    overrides = {
        "data.file": table,
        "eval.file": table,
        "method.overflow": "fallback",
        "method.max_digits": 2,
    }

    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides=overrides)

    assert log(run.folder)[0]["fallback_count"] == 8  # two steps of four answers
    assert run.results["seen_in_training"] == 20


def test_the_stream_leaves_out_an_evaluation_file_and_can_be_entered_anywhere(tiny_recipe, tmp_path):
    outside = nupa.generate(tasks=tiny_recipe["data"]["nupa"]["tasks"], split="train", max_length=1, per_length=5)
    nupa.write(outside, tmp_path / "outside.json")
    splits = Splits.of(load_recipe(tiny_recipe, {"eval.file": tmp_path / "outside.json"}))

    def rows():
        return StreamedRows(splits, list, TrainingArguments(tmp_path, per_device_train_batch_size=4, max_steps=100))

    streamed, banned = list(rows()), {example.prompt for example in outside}

    assert len(streamed) == 400 and rows()[333] == streamed[333]
    assert not banned & {example.prompt for example in streamed}
    assert banned & {example.prompt for example in islice(splits.stream("0", frozenset()), 400)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": 1e30}, "diverged.*loss_proj"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 64}, "drop all 18 rows"),
        ({"train_sampling_strategy": "group_by_length"}, "training section"),
    ],
)
def test_a_run_that_cannot_learn_saves_no_model(tiny_recipe, table, tmp_path, settings, message):
    tiny_recipe["training"].update(settings)

    with pytest.raises(NumValueError, match=message):
        numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"data.file": table})
    assert not (tmp_path / "run/model.safetensors").exists()


def test_overrides_are_a_dict(tiny_recipe):
    with pytest.raises(NumValueError, match="overrides must be a dict"):
        numvalue.train(tiny_recipe, overrides=["training.max_steps=2"])


def test_eval_loss_is_the_mean_over_all_tokens(tiny_recipe, tmp_path):
    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"training.per_device_eval_batch_size": 3})

    rows = encode(Splits.of(load_recipe(tiny_recipe)).periodic, run.tokenizer, run.model.config)
    logged = [entry["eval_loss"] for entry in log(run.folder) if "eval_loss" in entry]
    assert logged[-1] == pytest.approx(run.model(**Collator(0)(rows)).loss.item(), rel=1e-5)


def test_a_run_without_its_optimizer_is_not_resumed(tiny_recipe, tmp_path):
    numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"training.save_only_model": True})

    with pytest.raises(NumValueError, match="save_only_model"):
        numvalue.train(out=tmp_path / "run", resume=True, overrides={"training.max_steps": 8})


def test_a_run_can_be_scored_on_the_validation_split(tiny_recipe, tmp_path):
    run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"eval.split": "validation"})

    assert {nupa.generator.split_of(each["prompt"]) for each in run.results["predictions"]} == {"validation"}


def test_bf16_needs_no_other_setting_on_a_cpu(tiny_recipe, tmp_path):
    del tiny_recipe["training"]["use_cpu"]
    dtypes = set()

    def note(module, args, output):
        if isinstance(module, torch.nn.Linear) and module.training and output.requires_grad:
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run = numvalue.train(tiny_recipe, out=tmp_path / "run", overrides={"training.bf16": True})

    assert dtypes == {torch.bfloat16}
    assert log(run.folder)[-1]["step"] == 6
