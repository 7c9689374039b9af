"""The table of NUPA's 53 task names, with their wording."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from numvalue.data.nupa.notation import FLOAT, FRACTION, INDEX, INTEGER, NONE, SCIENTIFIC
from numvalue.errors import NumValueError, suggest

_KINDS = {"I": INTEGER, "F": FLOAT, "Q": FRACTION, "S": SCIENTIFIC}
_HINT = "Directly return the answer as {} without any comma separator, like {} ."
_HINTS = {
    INTEGER: _HINT.format("an integer", "123"),
    INDEX: _HINT.format("an integer", "123"),
    FLOAT: _HINT.format("a float", "10.4"),
    FRACTION: _HINT.format("an **irreducible** fraction", "7/13"),
    SCIENTIFIC: _HINT.format("a scientific notation", "1.23e4") + " The float part should be in the range [1, 10).",
}
_DIVIDE = "Divide two numbers and return the "
_COMPARE = (
    "Compare two numbers digit by digit and return the %s digit at each position, "
    "treating any missing digits as 0. {a} and {b}"
)
_DIGIT_ADD = (
    "The task is to add two given numbers digit by digit and return the result modulo 10 (ignoring carry), "
    "treating any missing digits as 0. {a} digit add {b}"
)
_GET_DIGIT = "Get the digit at the given position (from left to right, starting from 0). {a} at position {b}"
_COUNT = "Count the number of the given digit in the given number: {a} count the occurrence time of digit {b}"
_TO_SCIENTIFIC = "Convert the number to scientific notation: {a}"

# Operation, kinds of a, kind of b, kind of the answer (None: as a), question. "mininal" is official.
_BASE = (
    ("add", "IFQS", None, None, "Add two numbers: {a} + {b}"),
    ("sub", "IFQS", None, None, "Subtract two numbers: {a} - {b}"),
    ("multiply_hard", "IFQS", None, None, "Multiply two numbers: {a} * {b}"),
    ("truediv", "I", None, FRACTION, _DIVIDE + "result as a fraction. {a} / {b}"),
    ("truediv", "Q", None, FRACTION, _DIVIDE + "result as a fraction. ({a}) / ({b})"),
    ("floordiv", "I", None, None, _DIVIDE + "result as an integer. {a} // {b}"),
    ("mod", "I", None, None, _DIVIDE + "remainder. {a} % {b}"),
    ("max", "IFQS", None, None, "Get the maximal number: {a} and {b}"),
    ("min", "IFQS", None, None, "Get the mininal number: {a} and {b}"),
    ("digit_max", "IF", None, None, _COMPARE % "larger"),
    ("digit_min", "IF", None, None, _COMPARE % "smaller"),
    ("digit_add", "IF", None, None, _DIGIT_ADD),
    ("get_digit", "IF", INDEX, INDEX, _GET_DIGIT),
    ("length", "IF", NONE, INDEX, "The total number of digits of {a}"),
    ("count", "I", INDEX, INDEX, _COUNT),
    ("to_float", "QS", NONE, FLOAT, "Convert the number to float: {a}"),
    ("to_scient", "IF", NONE, SCIENTIFIC, _TO_SCIENTIFIC),
    ("sig", "IF", INDEX, SCIENTIFIC, _TO_SCIENTIFIC + " and keep significant figures as {b}"),
)
# A variant draws other operands, and has the wording and the answers of its base operation.
_VARIANTS = {
    "add": ("add_easy", "Q"),
    "multiply_hard": ("multiply_easy", "IFQS"),
    "mod": ("mod_easy", "I"),
    "max": ("max_hard", "IFS"),
    "min": ("min_hard", "IFS"),
}
_SHORT = ("add", "sub", "multiply_hard", "truediv", "floordiv", "mod")


@dataclass(frozen=True)
class Task:
    op: str
    base: str  #: `op`, or the operation of which it is a variant
    a: str
    b: str
    answer: str
    question: str

    @cached_property
    def name(self) -> str:
        return f"{self.op}_{self.a}_{self.b}_{self.answer}"

    @property
    def short(self) -> bool:
        """Whether the official lengths end at 20, not at 100."""
        return self.base in _SHORT or self.a == FRACTION

    def prompt(self, a: str, b: str) -> str:
        return f"{_HINTS[self.answer]} {self.question.format(a=a, b=b)} ="


def _table() -> dict[str, Task]:
    tasks = []
    for base, letters, b, answer, question in _BASE:
        for op, kinds in ((base, letters), _VARIANTS.get(base, ("", ""))):
            tasks += [Task(op, base, a, b or a, answer or a, question) for a in map(_KINDS.__getitem__, kinds)]
    return {task.name: task for task in tasks}


TASKS = _table()
TASK_NAMES = tuple(TASKS)


def select_tasks(names: str | Sequence[str]) -> list[Task]:
    """The tasks that `names` stand for: `base` (41), `all` (53), operations (`add`) or full names."""
    chosen: set[str] = set()
    for name in (each.strip() for each in (names.split(",") if isinstance(names, str) else names)):
        found = {
            task.name
            for task in TASKS.values()
            if name in ("all", task.name, task.op) or (name == "base" and task.op == task.base)
        }
        if not found:
            known = TASK_NAMES if name[:1].islower() and not name.islower() else {task.op for task in TASKS.values()}
            raise NumValueError(
                f"There is no NUPA task {name!r}. {suggest(name, known)} "
                "Name 'base', 'all', operations, or tasks in full, such as add_Float_Float_Float."
            )
        chosen |= found
    if not chosen:
        raise NumValueError("The list of NUPA tasks is empty. Name at least one, or 'base'.")
    return [task for task in TASKS.values() if task.name in chosen]


#: The 14 tasks whose answer follows the operands place by place.
ALIGNED = frozenset(
    task.name for task in select_tasks("add,sub,max,min,digit_max,digit_min,digit_add") if task.a in (INTEGER, FLOAT)
)
