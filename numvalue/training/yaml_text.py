"""YAML as people mean it: a number is decimal, a date stays text, and what is in doubt is refused."""

import re
from functools import cache
from typing import Any

import yaml

from numvalue.errors import NumValueError, shorten

_MOST_VALUES = 100_000  # once aliases are expanded
_COUNT = re.compile(r"(steps|size|length|items|epochs|seed|limit|pool)$")  # keys whose values are counts
_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.000")


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        @cache
        def size(part: yaml.Node | tuple[yaml.Node, yaml.Node]) -> int:
            inner = part if isinstance(part, tuple) else () if isinstance(part, yaml.ScalarNode) else part.value
            return 1 + sum(map(size, inner))

        if size(node) > _MOST_VALUES:
            raise yaml.MarkedYAMLError(problem=f"its aliases expand to more than {_MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else str(id(key))
            if problem := (name in seen and f"the key {shorten(name)} stands twice") or _doubt(name, value.value):
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 has `0100` for 64, and `1:30` for 90."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        digits = node.value.replace("_", "")
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _doubt(key: str, value: object) -> str:
    if isinstance(value, str) and _COUNT.search(key) and _GROUPED.fullmatch(value := value.strip()):
        return f"{key} is {value}, which may mean {value[:-4]} or {value.replace('.', '')}"
    return ""


def parse_yaml(text: str, place: object, key: str = "") -> Any:
    """`key` is the one whose value `text` is, if any."""
    try:
        if problem := _doubt(key, text):
            raise yaml.MarkedYAMLError(problem=problem)
        return yaml.load(text, _Loader)
    except RecursionError:
        raise NumValueError(f"{place}: the YAML is nested too deeply, or holds itself. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or re.split("[;\n]", str(error))[0]
        raise NumValueError(f"{place}{line}: not valid YAML ({problem[:200]}). Mend it there.") from None
