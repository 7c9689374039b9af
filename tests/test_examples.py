"""The scripts in `examples/`, and the GPU checks, at toy size."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import numvalue

ROOT = Path(__file__).parents[1]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@pytest.mark.parametrize(
    ("script", "printed"),
    [("lora_chat", "What is"), ("digit_loss_trainer", "loss_ntl_was"), ("own_loop", "Exact match")],
)
def test_an_example_trains_and_saves_a_model(script, printed, make_backbone, tmp_path, monkeypatch, capsys):
    tiny, out, backbone = tmp_path / "tiny", tmp_path / "out", make_backbone()
    tokenizer = numvalue.build_tokenizer(["12 + 7 = 19", "it is 3 and 4"] * 10)
    tokenizer.chat_template = TEMPLATE
    backbone.save_pretrained(tiny)
    tokenizer.save_pretrained(tiny)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(sys, "argv", [script, "--model", str(tiny), "--steps", "10", "--out", str(out)])

    runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")

    assert printed in capsys.readouterr().out
    words = torch.tensor([tokenizer.encode("it is so")])
    before, after = (model(words).logits[..., : len(tokenizer)] for model in (backbone, numvalue.load(out)[0]))
    assert not torch.allclose(before, after, atol=1e-3)


def test_the_gpu_checks_pass_at_toy_size(launch):
    before = f"""
import runpy
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
sys.argv[1:] = arguments
runpy.run_module("gpu", run_name="__main__")
"""
    (done,) = launch("checks", "libraries", "speed", "--toy", "--backend=eager", before=before)

    assert "| Toy | gru |" in done.out and "| yes |" in done.out


@pytest.fixture
def regression(monkeypatch):
    def run(train, test="x\n1\n", *options):
        Path("train.csv").write_text(train, encoding="utf-8")
        Path("test.csv").write_text(test, encoding="utf-8")
        files = ["train.csv", "test.csv", "--input", "x", "--target", "y", "--out", "out.csv"]
        monkeypatch.setattr(sys, "argv", ["regression", *files, *options])
        runpy.run_path(str(ROOT / "examples/regression.py"), run_name="__main__")
        return pd.read_csv("out.csv", dtype={"id": str}, keep_default_na=False)

    return run


def test_regression_predicts_and_keeps_the_test_rows(regression):
    rows = "cold,-4.593999999999999\nwarm,21.5\n" * 20

    out = regression(f"x,y\n{rows}", 'id;x\n007;warm\n=1+1;"cold"\n', "--models", "1", "--steps", "40")

    assert list(out) == ["id", "x", "prediction", "low", "high"] and list(out["id"]) == ["007", "'=1+1"]
    assert list(out["prediction"]) == pytest.approx([21.5, -4.594], abs=3)
    assert out["prediction"].between(out["low"], out["high"]).all() and (out["low"] < out["high"]).all()


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("x,z\na,1\n", "x\na\n", "no header names the column 'y'"),
        ("", "x\na\n", "train.csv is empty"),
        ("x,y\n", "x\na\n", "train.csv has no rows"),
        ("x,y\na,1\n", "x,z\na,1\n,2\n", "test.csv, line 3: 'x' is empty"),
        ("x,y\na,1\n\nb,nan\nc,1\nd,2\ne,3\n", "x\na\n", "train.csv, line 4: the target 'nan' is not a finite number"),
        ("x,y\na,1\n", "x,low\na,1\n", "already has a column 'low'"),
        ("x,y\na,1\n", "x\na\n", "has 1 sample"),
    ],
)
def test_regression_names_bad_input(train, test, message, regression, capsys):
    with pytest.raises(SystemExit, match="2"):
        regression(train, test)

    assert message in capsys.readouterr().err and not Path("out.csv").exists()
