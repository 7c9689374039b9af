import re
from pathlib import Path

import pytest
import yaml

import numvalue
from numvalue.studies.study import Study
from numvalue.training.recipe_files import load_recipe

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize("page", ["README.md", "docs/models.md", "docs/losses.md", "docs/lora.md"])
def test_a_pages_python_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    exec("\n".join(blocks(page, "python")), {"__name__": "page"})

    assert "12.5 + 7 =" in capsys.readouterr().out


@pytest.mark.hub
def test_the_scoring_pages_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}

    exec("\n".join(blocks("docs/scoring.md", "python")), names)

    assert names["result"]["bits_per_byte"] > 0 > max(names["scores"])


@pytest.mark.hub
def test_the_chat_pages_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    names = {"__name__": "page"}

    exec("\n".join(blocks("docs/chat.md", "python")), names)

    assert names["trainer"].state.global_step == 1
    assert numvalue.load("my-chat-model")[1].chat_template == names["tokenizer"].chat_template


def test_the_chat_recipe_is_valid():
    (text,) = blocks("docs/chat.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).data.file.endswith("chats.jsonl")


def test_the_lora_recipe_is_valid():
    (text,) = blocks("docs/lora.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).lora.r == 16


def test_the_example_study_is_valid():
    (text,) = blocks("docs/studies.md", "yaml")

    assert len(Study(**yaml.safe_load(text)).trials({})) == 9


def test_the_example_recipe_is_valid():
    (text,) = blocks("docs/recipes.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).training.arguments["learning_rate"] == 1e-4
