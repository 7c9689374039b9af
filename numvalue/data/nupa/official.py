"""The official file layout: `{task: {length: ["prompt = answer", ...]}}`."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from numvalue.data.example import Example
from numvalue.data.nupa.tasks import TASKS
from numvalue.errors import NumValueError, shorten, suggest
from numvalue.folders import writing

_LAYOUT = 'The official layout is {"task": {"length": ["prompt = answer", ...]}}.'


def from_layout(tasks: dict[str, Any], path: Path) -> Iterator[Example]:
    """The items of a parsed official file, in its order. Each list is emptied once it is read, to free its memory."""
    for task, cells in tasks.items():
        if task not in TASKS:
            raise NumValueError(f"{path}: {shorten(task, 80)} is not a NUPA task. {suggest(task, TASKS)} {_LAYOUT}")
        if not isinstance(cells, dict):
            raise NumValueError(f"{path}, {task}: expected its items by length. {_LAYOUT}")
        for length, items in cells.items():
            origin = f"{path}, {task}, length {length}"
            if not length.isdecimal() or not isinstance(items, list):
                raise NumValueError(f"{origin}: expected a length with a list of items. {_LAYOUT}")
            for number, item in enumerate(items, 1):
                prompt, _, answer = item.strip().partition("=") if isinstance(item, str) else ("", "", "")
                if not answer.strip() or "=" in answer:
                    raise NumValueError(f"{origin}, item {number}: expected a text with one '='. {_LAYOUT}")
                yield Example(f"{prompt}=", f" {answer.strip()}", task=task, length=int(length), origin=origin)
            items.clear()


def write(examples: Iterable[Example], path: str | os.PathLike[str]) -> None:
    """Write NUPA items to a new file: in the official layout (`.json`) or as JSON Lines (`.jsonl`)."""
    path = check_target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path, new=True) as file:
        if path.suffix.lower() == ".jsonl":
            keys = ("prompt", "completion", "task", "length")
            file.writelines(json.dumps({key: getattr(example, key) for key in keys}) + "\n" for example in examples)
        else:
            json.dump(_to_layout(examples), file, indent=1)
            file.write("\n")


def _to_layout(examples: Iterable[Example]) -> dict[str, dict[str, list[str]]]:
    tasks: dict[str, dict[str, list[str]]] = {}
    for example in examples:
        if example.task not in TASKS or example.length is None:
            raise NumValueError(f"{shorten(example.prompt)} has no NUPA task and length. Write a .jsonl file.")
        cell = tasks.setdefault(example.task, {}).setdefault(str(example.length), [])
        cell.append(f"{example.prompt} {example.completion.strip()}")
    return tasks


def check_target(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that `write` cannot use."""
    path = Path(path)
    if path.suffix.lower() not in (".json", ".jsonl"):
        raise NumValueError(f"{path}: end the name in .json for the official layout, or in .jsonl for JSON Lines.")
    if path.exists():
        raise NumValueError(f"{path} exists already. Choose another name, or delete it first.")
    return path
