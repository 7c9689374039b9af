"""What a loss is, and the table of their names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import ValidationError, validate_call
from torch import Tensor, nn

from numvalue.errors import NumValueError, suggest
from numvalue.losses.batch import Batch
from numvalue.losses.vocabulary import Choice
from numvalue.plugins import note_plugin

#: For an `__init__`: checks the options against their annotations.
checked = validate_call(config={"allow_inf_nan": False})

RESERVED = ("emb", "proj", "rec", "length", "router", "cross_entropy")  # other keys of `loss_terms`
_WEIGHT_NAMES = ("weight", "coefficient", "lambda", "ntil_lambda", "alpha")  # what the papers call a weight


class Term(nn.Module):
    """One loss. It takes its options as keywords, and maps a `Batch` to its unweighted mean: a scalar."""

    replaces_cross_entropy: ClassVar[bool] = False
    default_weight: ClassVar[float] = 1.0
    #: Whether the term is scaled to the size of the cross-entropy before it is weighted.
    rescaled: ClassVar[bool] = False
    #: The number tokens that it reads, if any, and whether it reads their share of the whole vocabulary.
    choice: Choice | None = Choice()
    needs_mass = False

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, batch).")

    def allocate(self, vocabulary_size: int) -> None:
        """Make the state whose size depends on the vocabulary."""

    def check(self, values: Tensor) -> None:
        """Refuse options that do not fit the number tokens' `values` (K,)."""


TermClass = TypeVar("TermClass", bound=type[Term])
TERMS: dict[str, type[Term]] = {}


def register(name: str) -> Callable[[TermClass], TermClass]:
    """A class decorator that makes a subclass of `Term` available by `name`, wherever ours are."""
    if not isinstance(name, str) or not name.isidentifier() or name in RESERVED or hasattr(nn.ModuleDict(), name):
        raise NumValueError(f'{name!r} cannot name a loss. Write a name such as @losses.register("my_loss").')

    def add(cls: TermClass) -> TermClass:
        if not (isinstance(cls, type) and issubclass(cls, Term)):
            raise NumValueError(f"The loss {name!r} must be a subclass of numvalue.losses.Term.")
        known = TERMS.get(name, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise NumValueError(f"The loss name {name!r} is taken by {known.__qualname__}. Choose another.")
        TERMS[name] = cls
        note_plugin("loss", name, cls)
        return cls

    return add


def term_class(name: str) -> type[Term]:
    if not isinstance(name, str) or name not in TERMS:
        raise NumValueError(
            f"There is no loss {name!r}. {suggest(str(name), TERMS)} For a loss of your own, first import the "
            "module that registers it (--plugin MODULE on the command line)."
        )
    return TERMS[name]


def build(name: str, options: Mapping[str, Any]) -> Term:
    cls = term_class(name)
    parameters = {} if cls.__init__ is nn.Module.__init__ else inspect.signature(cls).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for option in () if takes_any else options:
        if option not in parameters:
            hint = suggest(str(option), parameters) or "It takes none."
            if option in _WEIGHT_NAMES and not cls.replaces_cross_entropy:
                hint += f" A term is unweighted: multiply it, or weigh it with losses={{{name!r}: 0.3}}."
            raise NumValueError(f"The loss {name} has no option {option!r}. {hint}")
    for option, parameter in parameters.items():
        needed = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if needed and option not in options:
            raise NumValueError(f"The loss {name} needs the option {option!r}. Give it.")
    try:
        return cls(**{option: plain(value) for option, value in options.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        key, *inside = problem["loc"]
        place = "".join(f"[{index}]" for index in inside)
        raise NumValueError(f"The loss {name}: {key}{place} is {problem['input']!r}. {problem['msg']}.") from None


def plain(value: Any) -> Any:
    """`value` with tensors and arrays as lists, so that it can be stored as JSON."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
