import ast
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import numvalue

ROOT = Path(numvalue.__file__).parent
#: A file imports only from its own room and from those before it.
ROOMS = """
    errors console devices folders numerals plugins memorisation processes losses tokenization data modeling baselines
    migrations pretrained attach lora calculator loading inference eval training tabular inspection studies shipping
    integrations __init__ cli __main__
""".split()  # noqa: SIM905
MODELING = """
    __init__ workarounds options wrapper outputs configuration card guards numbers backbone place_attention parts
    build_inputs generation loss_terms model prepare_backbone new_parts_only
""".split()  # noqa: SIM905


@cache
def import_graph(root):
    """For each file, the package's files that it imports anywhere: in functions and under TYPE_CHECKING too."""
    files = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}

    def names(node, importer):
        if isinstance(node, ast.Import):
            return [each.name for each in node.names]
        package = importer.split(".")[: -node.level] if node.level else []
        return [".".join([*package, *filter(None, [node.module]), each.name]) for each in node.names]

    def file_of(name):
        """`from a import b` takes the file `b` if there is one, and else a name in `a`."""
        places = (f"{each}{end}" for each in (name, name.rpartition(".")[0]) for end in ("", ".__init__"))
        return next((place for place in places if place in files), None)

    graph = {}
    for importer, path in files.items():
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
        graph[importer] = {file_of(name) for node in imports for name in names(node, importer)} - {None}
    return graph


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph(ROOT)

    assert "numvalue.modeling.numbers.layout" in graph["numvalue.modeling.model"]
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.parametrize(
    "back",
    [
        "import pack.a",
        "from pack import a",
        "from . import a",
        "if TYPE_CHECKING:\n    from pack.a import A",
        "def later():\n    from .a import A",
    ],
)
def test_the_check_sees_each_kind_of_circle(tmp_path, back):
    (tmp_path / "pack").mkdir()
    for name, code in {"__init__": "", "a": "from pack.b import B", "b": "from pack import c", "c": back}.items():
        (tmp_path / f"pack/{name}.py").write_text(code)

    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(tmp_path / "pack")).prepare()


def test_imports_follow_the_order_of_the_rooms():
    def place(file):
        _, room, *inside = file.split(".")
        return ROOMS.index(room), MODELING.index(inside[0]) if room == "modeling" else 0

    for file, imported in import_graph(ROOT).items():
        assert not [other for other in imported if place(other) > place(file)], file


def test_place_attention_is_known_only_where_it_is_built_called_or_tried():
    graph, folder = import_graph(ROOT), "numvalue.modeling.place_attention."

    outside = {file for file in graph if not file.startswith(folder) and any(folder in each for each in graph[file])}
    assert {file.rpartition(".")[2] for file in outside} == {"model", "projection", "attach", "models"}


def test_the_losses_need_nothing_else_of_ours():
    graph = import_graph(ROOT)

    rooms = {other.split(".")[1] for file in graph if file.startswith("numvalue.losses.") for other in graph[file]}
    assert rooms == {"losses", "errors", "devices", "plugins"}


def test_the_reference_page_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", page))))

    for module in (numvalue, numvalue.data, numvalue.data.nupa, numvalue.losses, numvalue.memorisation):
        assert set(module.__all__) <= listed
        assert all(getattr(module, name) is not None for name in module.__all__)
