import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import numvalue
from numvalue.cli import main

PLUGIN = """
import numvalue, torch

@numvalue.register_encoder("first-digit")
class FirstDigit(torch.nn.Embedding):
    def __init__(self, config):
        super().__init__(10, config.embedding_size)

    def forward(self, numbers):
        return super().forward(numbers.whole[:, 0])
"""


def test_data_train_eval_and_generate(cli, tmp_path):
    cli("data", "nupa", "--out", "items.json", "--tasks", "length", "--min-length", "6", "--per-length", "2")
    trained = cli("train", "tiny.yaml", "--max-steps", "2", "--set", "training.seed=3")
    own = json.loads(cli("eval", "runs/tiny", "--json").out)
    scored = cli("eval", "runs/tiny", "--data", "items.json")

    assert trained.out.lstrip().startswith("Exact match by task and length") and "step" not in trained.out
    assert "loss_rec" in trained.err and "eval_exact_match" in trained.err
    assert json.loads((tmp_path / "runs/tiny/run.json").read_text())["seed"] == 3
    assert own.items() <= json.loads((tmp_path / "runs/tiny/results.json").read_text()).items()
    assert {"exact_match", "digit_match", "dlength"} <= set(own)
    assert "length Float" in scored.out and "over 8 items" in scored.out
    lines = (tmp_path / "runs/tiny/eval-2/predictions.jsonl").read_text().splitlines()
    first = json.loads(lines[0])
    assert len(lines) == 8
    assert (
        cli("generate", "runs/tiny", first["prompt"], "--max-new-tokens", "14").out == first["generated"].strip() + "\n"
    )


def test_eval_reads_a_file_with_the_runs_column_names_or_the_usual_ones(cli, tmp_path):
    (tmp_path / "own.csv").write_text("q,a\n1 + 1 =,2\n1 + 2 =,3\n")
    (tmp_path / "usual.csv").write_text("prompt,completion\n1 + 1 =,2\n")
    (tmp_path / "other.csv").write_text("x,a\n1 + 1 =,2\n")
    data = "data={file: own.csv, prompt_column: q, completion_column: a}"
    cli("train", "tiny.yaml", "--out", "run", "--max-steps", "1", "--set", data)

    assert "over 2 items" in cli("eval", "run", "--data", "own.csv").out
    assert "over 1 items" in cli("eval", "run", "--data", "usual.csv").out
    assert "over 1 items" in cli("eval", "run", "--data", "other.csv", "--prompt-column", "x").out
    assert "no header names the column 'q'" in cli("eval", "run", "--data", "other.csv", status=2).err


def test_a_plugin_brings_its_encoder_to_each_command(cli, tmp_path, launch):
    (tmp_path / "first_digit.py").write_text(PLUGIN)
    cli("train", "tiny.yaml", "--out", "run", "--set", "method.encoder=first-digit", "--plugin", "first_digit")

    (without,) = launch("generate", "run", "1 + 1 =", status=2)
    launch("generate", "run", "1 + 1 =", "--plugin", "first_digit.py")

    assert "There is no encoder 'first-digit'" in without.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nupa-quik"], "Did you mean 'nupa-quick'"),
        (
            ["train", "--set", "method.encodr=gru"],
            "method: there is no key 'encodr'. Did you mean 'encoder'?",
        ),
        (["train", "--set", "seed"], "key=value"),
        (["train", "tiny.yaml", "--set", "training.lr_scheduler_type=wavy"], "wavy"),
        (["train", "tiny.yaml", "--set", "training.lr_scheduler_type=warmup_stable_decay"], "num_decay_steps"),
        (["train", "tiny.yaml", "--set", "training.learning_rate=-1"], "learning rate: -1"),
        (["train", "tiny.yaml", "--set", "training.seed=-1"], "Seed must be"),
        (["train", "tiny.yaml", "--set", "backbone.config.vocab_size=10"], "vocab_size is 10"),
        (["train", "tiny.yaml", "--set", "data.file=bad.jsonl"], "bad.jsonl, line 2"),
        (["train", "tiny.yaml", "--set", "training.metric_for_best_model=exact"], "Did you mean 'exact_match'"),
        (["train", "tiny.yaml", "--set", "training.dataloader_prefetch_factor=2"], "prefetch_factor"),
        (["train", "tiny.yaml", "--set", "training.deepspeed=zero.json"], "does not support deepspeed"),
        (["train", "tiny.yaml", "--out", ".", "--resume"], "holds no run to resume"),
        (["generate", "run", "-5 + 3 ="], "numvalue generate RUN -- '-5 + 3 ='"),
        (["generate", "./runs/a/gone", "--", "-5 + 3 ="], "no such folder"),
        (["train", "tiny.yaml", "--out", "."], "is in use"),
        (["train", "tiny.yaml", "--out", "bad.jsonl/run"], "Not a directory"),
        (["train", "--out", "gone", "--resume"], "gone holds no run to resume"),
        (["train", "--plugin", "no_such_plugin"], "Cannot import the plugin no_such_plugin"),
        (["eval", "./runs/a/gone"], "no such folder"),
        (["eval", ".", "--data", "gone.csv"], "Cannot read gone.csv"),
        (["generate", "./runs/a/gone", "1"], "no such folder"),
        (["data", "nupa", "--out", "bad.jsonl"], "exists already"),
        (["data", "nupa", "--out", "items.txt"], ".jsonl"),
    ],
)
def test_a_mistake_ends_in_one_message_and_changes_nothing(cli, tmp_path, arguments, message):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "1"}\n{oops}\n')

    printed = cli(*arguments, status=2)

    assert printed.out == "" and printed.err.count("\n") == 1
    assert printed.err.startswith("Error: ") and message in printed.err
    assert {path.name for path in tmp_path.iterdir()} == {"tiny.yaml", "bad.jsonl"}


def test_only_the_command_itself_tunes_its_process(cli, monkeypatch):
    tuned = []
    monkeypatch.setattr("numvalue.cli.tuning.tune_process", lambda: tuned.append(True))
    monkeypatch.setattr("sys.argv", ["numvalue", "data", "nupa", "--out", "items.txt"])

    cli(*sys.argv[1:], status=2)
    assert not tuned
    with pytest.raises(SystemExit):
        main()
    assert tuned


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["-m", "numvalue", "--version"], f"numvalue {numvalue.__version__}\n"),
        ([Path(sys.executable).with_name("numvalue"), "train", "--plugin", "torch", "--help"], "--max-steps"),
    ],
)
def test_help_and_version_import_no_torch(command, shown):
    environment = {**os.environ, "NO_COLOR": "1", "TERM": "dumb"}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *command], env=environment, capture_output=True, text=True, check=True
    )

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert shown in done.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pandas"}


def test_a_choice_or_none_can_be_an_option_in_the_lowest_declared_typer(cli):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    (typer,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "typer")

    assert "0.19.0" not in typer.specifier  # it fails on `Literal[...] | None`, and those before it on any Literal
    assert "bfloat16" in cli("export", "run", "--out", "out", "--dtype", "int8", status=2).err


def test_word_problems_get_a_table_of_their_own_a_limit_and_a_budget(cli):
    rows = [
        {"question": f"Ann has {n} pens and gets 1. How many?", "answer": f"She adds.\n#### {n + 1}"} for n in range(9)
    ]
    Path("words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("train", "tiny.yaml", "--out", "run", "--max-steps", "1")

    printed = cli("eval", "run", "--data", "words.jsonl", "--limit", "4", "--max-new-tokens", "3", "--out", "out")

    assert "unfinished" in printed.out and not any(word in printed.out for word in ("length", "digit_match"))
    assert "Scored 4 of 9" in printed.err
    model, tokenizer = numvalue.load("run")
    for record in map(json.loads, Path("out/predictions.jsonl").read_text().splitlines()):
        assert [record["generated"]] == numvalue.complete(model, tokenizer, [record["prompt"]], max_new_tokens=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "a.txt"], "--perplexity FILE"),
        (["--perplexity", "a.txt", "--tasks", "add"], "scored without prompts"),
        (["--perplexity", "b.txt"], "Cannot read b.txt"),
        (["--window", "8"], "are for raw text"),
    ],
)
def test_raw_text_and_prompts_are_not_mixed_up(cli, arguments, message):
    Path("a.txt").write_text("It is 7.")

    assert message in cli("eval", "run", *arguments, status=2).err


def test_raw_text_gets_the_warning_about_commas(cli):
    Path("a.txt").write_text("The mean of [640,128,512] is high.")

    assert "Warning: a.txt: '640,128,512' is read as" in cli("eval", ".", "--perplexity", "a.txt", status=2).err
