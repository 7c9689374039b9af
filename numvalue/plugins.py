"""Where a user's own encoders, heads and losses come from. A checkpoint and a result hold only their names."""

import ast
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

_OPTIONS = {"encoder": "encoder", "heads": "head", "losses": "loss", "cross_entropy": "loss"}  # and what each names


class Plugin(NamedTuple):
    module: str | None  #: None for a script or a notebook, which nobody imports
    digest: str | None  #: of its code as it was imported, and of the user's modules that it imports


_PLUGINS: dict[str, Plugin] = {}


def note_plugin(kind: str, name: str, cls: type) -> None:
    """At registration: by the end of a run, the file may no longer be what runs."""
    if not cls.__module__.startswith("numvalue."):
        module, sources = None if cls.__module__ == "__main__" else cls.__module__, dict[str, bytes]()
        if module:
            _read(module, module.partition(".")[0], sources)
        digest = hashlib.sha256(repr(sorted(sources.values())).encode()).hexdigest() if sources else None
        _PLUGINS[f"{kind} {name}"] = Plugin(module, digest)


def plugins_in(options: Mapping[str, Any]) -> dict[str, Plugin]:
    """Those that these options of `attach` name, under keys such as `loss overshoot`."""
    named = ((kind, options.get(option) or ()) for option, kind in _OPTIONS.items())
    keys = (f"{kind} {name}" for kind, names in named for name in ([names] if isinstance(names, str) else names))
    return {key: _PLUGINS[key] for key in keys if key in _PLUGINS}


def _read(name: str, package: str, sources: dict[str, bytes]) -> None:
    """Add a module and what it imports, but no library: of what is installed, only the plugin's own `package`."""
    module, top = sys.modules.get(name), name.partition(".")[0]
    path = Path(getattr(module, "__file__", None) or "")
    installed = top in ("numvalue", *sys.stdlib_module_names) or {"site-packages", "dist-packages"} & {*path.parts}
    if name not in sources and path.suffix == ".py" and (top == package or not installed):
        with suppress(OSError):  # as in a zip file
            sources[name] = path.read_bytes().replace(b"\r\n", b"\n")
            for imported in _imports(sources[name], getattr(module, "__package__", None)):
                _read(imported, package, sources)


def _imports(source: bytes, package: str | None) -> Iterator[str]:
    """Those at the top level, which have run by now whatever else the program has imported."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (parent := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{parent}.{each.name}" for each in node.names)
