"""`NumValueConfig`, which holds the method's options around the backbone's own config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from numvalue.errors import NumValueError, check_version
from numvalue.losses.base import plain
from numvalue.losses.composite import CrossEntropy, Losses
from numvalue.modeling.options import Heads, PlaceOptions, check_values, refuse_fixed, saved_options
from numvalue.modeling.outputs import NumValueOutput
from numvalue.modeling.wrapper import WrapperConfig
from numvalue.numerals import GRAMMAR_VERSION

FORMAT_VERSION = 3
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
        if format_version < 3 and isinstance(place_attention, Mapping):  # those formats had no such heads
            place_attention = {"chain_heads": 0, **place_attention}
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
