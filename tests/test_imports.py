import ast
import re
from pathlib import Path

import numvalue

ROOT = Path(numvalue.__file__).parent
LEAVES = {"errors", "console", "folders"}
MAY_IMPORT = {
    **{leaf: set() for leaf in LEAVES},
    "numerals": set(),
    "losses": set(),
    "memorisation": set(),
    "tokenization": {"numerals"},
    "data": {"numerals"},
    "modeling": {"numerals", "losses"},
    "baselines": {"numerals", "losses", "tokenization", "data", "modeling"},
    "warmup": {"modeling"},
    "pretrained": {"modeling"},
    "adapters": {"modeling", "pretrained"},
    "lora": {"modeling", "adapters"},
    "attach": {"numerals", "losses", "tokenization", "modeling", "pretrained", "adapters", "lora", "baselines"},
    "eval": {"numerals", "losses", "tokenization", "data", "modeling", "baselines", "attach"},
    "training": {
        "numerals",
        "losses",
        "tokenization",
        "data",
        "modeling",
        "pretrained",
        "adapters",
        "lora",
        "warmup",
        "baselines",
        "attach",
        "eval",
    },
    "scoring": {"data", "modeling", "baselines", "eval"},
    "quantities": {"numerals", "tokenization", "data", "modeling", "baselines", "eval"},
    "inspection": {"numerals", "tokenization", "data", "modeling", "baselines", "eval", "scoring"},
    "studies": {"data", "eval", "training"},
    "integrations": {"numerals", "losses", "data", "modeling", "attach", "lora", "eval", "scoring", "training"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]:
                if name.split(".")[0] == "numvalue":
                    yield [*name.split("."), "__init__"][1]


def test_imports_run_one_way():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        if layer not in ("cli", "__init__", "__main__"):
            assert set(imported(path)) <= {layer, *LEAVES, *MAY_IMPORT[layer]}, path


def test_the_reference_page_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", page))))

    for module in (numvalue, numvalue.data, numvalue.data.nupa, numvalue.losses, numvalue.memorisation):
        assert set(module.__all__) <= listed
        assert all(getattr(module, name) is not None for name in module.__all__)
