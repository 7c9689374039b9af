"""The options of `attach`, and their checks."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StrictBool, TypeAdapter, ValidationError

from numvalue.errors import NumValueError, suggest

Heads = Mapping[str, float | Mapping[str, Any]]

#: What `attach` finds out by itself.
_MEASURED = ("grammar_version", "num_token_id", "embedding_size", "embedding_rms", "state_size", "spelling_shape")
_FLAG = bool, "Give True or False."
_SIZE = PositiveInt, "Give a whole number, 1 or more."
_WEIGHT = Annotated[float, Field(ge=0, allow_inf_nan=False)], "Give a finite number, 0 or more."
_SHARE = Annotated[float, Field(ge=0, lt=1)], "Give a number from 0 to below 1."
_SCALE = Annotated[float, Field(gt=0, allow_inf_nan=False)], "Give a finite number above 0."


class Option(NamedTuple):
    default: Any
    kind: Any  #: its type, for pydantic
    remedy: str = ""  #: for a value of another type. Empty where the part that reads the option checks it
    free: bool = False  #: whether it may change once the weights exist
    saved: bool = True  #: False if it only steers `attach`


#: Every option of `attach`. The config takes the same, and a recipe's `method` is built from them.
#: `docs/reference.md` explains them.
OPTIONS = {
    "encoder": Option("gru", str),
    "encoder_size": Option(128, *_SIZE),
    "encoder_options": Option(None, dict[str, Any]),
    "encoder_scale": Option(1.0, *_SCALE),
    "num_token": Option(True, *_FLAG),
    "projection": Option(True, *_FLAG),
    "given_digits": Option(True, *_FLAG),
    "place_attention": Option(False, bool | dict[str, Any], "Give True, False or a dict of its options."),
    "place_values": Option(False, bool),
    "emitted_places": Option(False, bool),
    "heads": Option(None, dict[str, Any], "Give each head's name a weight, as in {'my_head': 1}."),
    "gentle_start": Option(None, *_FLAG, saved=False),
    "emb_weight": Option(1.0, *_WEIGHT, free=True),
    "proj_weight": Option(1.0, *_WEIGHT, free=True),
    "rec_weight": Option(1.0, *_WEIGHT, free=True),
    "losses": Option(None, dict[str, Any], free=True),
    "cross_entropy": Option(None, Any, free=True),
    "split_digits": Option(False, bool, saved=False),
    "second_pass": Option("auto", Literal["auto", "full"], "Choose 'auto' or 'full'.", free=True),
    "max_digits": Option(1024, *_SIZE, free=True),
    "max_integer_digits": Option(None, *_SIZE),
    "max_fraction_digits": Option(None, *_SIZE),
    "overflow": Option("error", Literal["error", "fallback"], "Choose 'error' or 'fallback'.", free=True),
    "value_dropout": Option(0.0, *_SHARE, free=True),
}


def check_values(arguments: Mapping[str, Any]) -> None:
    """Check the options among a function's `arguments`."""
    for name, (default, kind, remedy, *_) in OPTIONS.items():
        if remedy and (value := arguments.get(name, default)) is not default:
            try:
                TypeAdapter(kind).validate_python(value, strict=not isinstance(value, bool | Mapping))
            except ValidationError:
                raise NumValueError(f"{name} is {value!r}. {remedy}") from None


def saved_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `arguments` that a config keeps, checked."""
    check_values(arguments)
    return {name: arguments[name] for name, option in OPTIONS.items() if option.saved}


def refuse_fixed(caller: str, names: Iterable[str]) -> None:
    """Refuse the options among `names` that cannot change once the weights exist."""
    if fixed := ", ".join(name for name in names if name in _MEASURED or (name in OPTIONS and not OPTIONS[name].free)):
        raise NumValueError(f"{caller} cannot change {fixed}: the saved weights depend on it. Set it in attach.")


def refuse_mistyped(caller: str, names: Iterable[str]) -> None:
    """Refuse a name that is nearly an option's, before it passes for one of `from_pretrained`."""
    for name in set(names) - OPTIONS.keys():
        for near in get_close_matches(name, OPTIONS, n=1, cutoff=0.9):
            raise NumValueError(f"{caller} has no option {name!r}. Did you mean {near!r}?")


class PlaceOptions(BaseModel):
    """Those of `place_attention`. `docs/place-attention.md` explains them."""

    bias: StrictBool = True
    shared_position: StrictBool = True
    relative_length: StrictBool = True
    global_heads: NonNegativeInt = 1
    left_heads: NonNegativeInt = 1
    chain_heads: NonNegativeInt = 1
    below: NonNegativeInt = 3
    above: NonNegativeInt = 2

    @classmethod
    def resolve(cls, given: bool | Mapping[str, Any]) -> Any:
        """False, or every option by name, so that a checkpoint does not depend on the defaults."""
        if not isinstance(given, Mapping):
            return given and cls().model_dump()
        for name in given.keys() - cls.model_fields.keys():
            hint = f"{suggest(str(name), cls.model_fields)} A recipe also takes 'optional'."
            raise NumValueError(f"place_attention has no option {name!r}. {hint}")
        try:
            return cls(**given).model_dump()
        except ValidationError as error:
            problem = error.errors()[0]
            raise NumValueError(
                f"place_attention's {problem['loc'][0]} is {problem['input']!r}. {problem['msg']}."
            ) from None
