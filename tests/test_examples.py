"""The scripts in `examples/`, and the GPU checks, at toy size."""

import runpy
import subprocess
import sys
from pathlib import Path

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


def test_the_gpu_checks_pass_at_toy_size():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "checks", "speed", "--toy", "--backend", "eager"]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "| Toy | gru |" in done.stdout and "| yes |" in done.stdout
