import re
from pathlib import Path

import pytest
import yaml

from numvalue.training.recipe_files import load_recipe

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize("page", ["README.md", "docs/models.md", "docs/lora.md"])
def test_a_pages_python_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    exec("\n".join(blocks(page, "python")), {"__name__": "page"})

    assert "12.5 + 7 =" in capsys.readouterr().out


def test_the_lora_recipe_is_valid():
    (text,) = blocks("docs/lora.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).lora.r == 16


def test_the_example_recipe_is_valid():
    (text,) = blocks("docs/recipes.md", "yaml")

    assert load_recipe(yaml.safe_load(text)).training.arguments["learning_rate"] == 1e-4
