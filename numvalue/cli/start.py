"""The slow part of each command's start, which waits until the arguments are read."""

import importlib
import sys
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

import numvalue
from numvalue.errors import explaining


class Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        import transformers

        from numvalue import processes
        from numvalue.cli.tuning import tune_process

        if ctx.obj and ctx.obj["owns_process"]:
            tune_process()
        numvalue._import_core()
        transformers.logging.disable_progress_bar()
        if not processes.is_main():
            transformers.logging.set_verbosity_error()
        for plugin in ctx.params["plugins"] or ():
            _import_plugin(plugin)
        return super().invoke(ctx)


def _import_plugin(plugin: str) -> None:
    """A module, which may lie in the current folder, or a `.py` file."""
    path = Path(plugin)
    folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), plugin)
    sys.path.insert(0, str(folder.absolute()))
    remedy = "Name a .py file, or a module that is installed or lies in the current folder."
    with explaining(f"Cannot import the plugin {plugin}:", remedy, ModuleNotFoundError):
        importlib.import_module(name)
