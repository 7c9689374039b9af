"""The method's options, and `NumValueConfig`, which holds them around the backbone's own config."""

import os
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError
from transformers import PreTrainedConfig

from numvalue.errors import NumValueError, check_version
from numvalue.losses.base import plain
from numvalue.losses.composite import CrossEntropy, Losses
from numvalue.modeling.outputs import NumValueOutput
from numvalue.modeling.place_options import PlaceOptions
from numvalue.modeling.wrapper import WrapperConfig
from numvalue.numerals import GRAMMAR_VERSION

Heads = Mapping[str, float | Mapping[str, Any]]

FORMAT_VERSION = 2
INSTALL_COMMAND = "pip install PATH_OR_GIT_URL"

_STUB_MODULE = "modeling_numvalue"
_STUB = f'''"""Lets `trust_remote_code=True` find the classes of the installed numvalue package."""

try:
    from numvalue import NumValueConfig, NumValueForCausalLM
except ModuleNotFoundError as error:
    raise ImportError(
        "This checkpoint needs numvalue, which is not on PyPI. Install it from its repository: {INSTALL_COMMAND}"
    ) from error
'''
_MLP_DIGITS = 32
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


class NumValueConfig(WrapperConfig):
    """The config of a `NumValueForCausalLM`. `attach` builds it, and `docs/reference.md` lists the options."""

    model_type = "numvalue"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values", *NumValueOutput.__annotations__]

    def __init__(
        self,
        *,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        encoder: str = "gru",
        encoder_size: int = 128,
        encoder_options: dict[str, Any] | None = None,
        encoder_scale: float = 1.0,
        num_token: bool = True,
        projection: bool = True,
        given_digits: bool = True,
        place_attention: bool | Mapping[str, Any] = False,
        place_values: bool = False,
        emitted_places: bool = False,
        heads: Heads | None = None,
        emb_weight: float = 1.0,
        proj_weight: float = 1.0,
        rec_weight: float = 1.0,
        losses: Losses | None = None,
        cross_entropy: CrossEntropy | None = None,
        second_pass: str = "auto",
        max_digits: int = 1024,
        max_integer_digits: int | None = None,
        max_fraction_digits: int | None = None,
        overflow: str = "error",
        value_dropout: float = 0.0,
        num_token_id: int = 0,
        embedding_size: int = 0,
        embedding_rms: float = 1.0,
        state_size: int = 0,
        spelling_shape: Sequence[int] = (0, 0),
        format_version: int = FORMAT_VERSION,
        grammar_version: int = GRAMMAR_VERSION,
        **kwargs: Any,
    ) -> None:
        check_version("The checkpoint's format_version", format_version, FORMAT_VERSION)
        check_version("The checkpoint's grammar_version", grammar_version, GRAMMAR_VERSION)
        options = saved_options(locals())
        options.update(encoder_options=dict(encoder_options or {}), place_values=place_values or not num_token)
        options.update(plain({"losses": {} if losses is None else losses, "cross_entropy": cross_entropy}))
        options.update(heads=plain(heads or {}), place_attention=PlaceOptions.resolve(place_attention))
        for name in ("max_integer_digits", "max_fraction_digits") if encoder == "mlp" else ():
            options[name] = options[name] or _MLP_DIGITS
        for name in ("emitted_places", "place_attention", "heads") if not num_token else ():
            if options[name]:
                raise NumValueError(f"{name} needs the state before a <num>. Remove it, or set num_token=True.")
        if not given_digits and (options["place_attention"] or not num_token):
            other = "place_attention" if num_token else "num_token=False"
            raise NumValueError(f"{other} needs the digits that given_digits=False drops. Remove one of the two.")
        if emitted_places and not place_values:
            raise NumValueError("emitted_places extends the place values of given numbers. Also set place_values=True.")
        self.update({**options, "format_version": FORMAT_VERSION, "grammar_version": grammar_version})
        classes = {"AutoConfig": "NumValueConfig", "AutoModelForCausalLM": "NumValueForCausalLM"}
        kwargs["auto_map"] = {auto: f"{_STUB_MODULE}.{name}" for auto, name in classes.items()}
        super().__init__(text_config, num_token_id, embedding_size, embedding_rms, state_size, spelling_shape, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """`from_pretrained` would set its keywords on the config unchecked."""
        refuse_fixed("from_pretrained", kwargs)
        check_values(kwargs)
        return super().from_dict(config_dict, **kwargs)

    @property
    def predicts_lengths(self) -> bool:
        """Whether an emitted number's digits count down from a length that the model predicts."""
        return bool(self.emitted_places or self.place_attention)

    @property
    def value_rms(self) -> float:
        """The root mean square of f(x) and of proj(h)."""
        return float(self.encoder_scale * self.embedding_rms)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing: transformers would copy our source files into every later checkpoint."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config, and the stub that its `auto_map` names."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{_STUB_MODULE}.py").write_text(_STUB, encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)


def drops_digits(config: PreTrainedConfig) -> bool:
    """Whether any model's `config` is that of one with `given_digits=False`."""
    return isinstance(config, NumValueConfig) and not config.given_digits


def has_num_token(config: PreTrainedConfig) -> bool:
    """Whether any model's `config` is that of one with `<num>`, and so with f(x) and proj(h)."""
    return isinstance(config, NumValueConfig) and config.num_token
