"""`CalculatorConfig`, which holds the head's sizes around the backbone's own config."""

from collections.abc import Sequence
from typing import Any, ClassVar

from numvalue.errors import NumValueError, check_version
from numvalue.modeling.wrapper import WrapperConfig

FORMAT_VERSION = 1
_FIXED = ("width", "layers", "read_size", "token_bytes", "lora")


class CalculatorConfig(WrapperConfig):
    """`attach_calculator` builds it, and `docs/reference.md` lists the options.

    `layers` index the backbone's hidden states, whose widths add up to `read_size`. With a `named_backbone`, which is a
    `Record`, the checkpoint holds none of the backbone's own weights. `lora` has the options of an adapter in it.
    """

    model_type = "numvalue_calculator"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values", "calculations"]

    def __init__(
        self,
        *,
        threshold: float = 0.6,
        max_digits: int = 1024,
        width: int = 128,
        layers: Sequence[int] = (),
        read_size: int = 0,
        token_bytes: int = 0,
        named_backbone: dict[str, Any] | None = None,
        lora: dict[str, Any] | None = None,
        chat: bool = False,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        check_version("The calculator's format_version", format_version, FORMAT_VERSION)
        check_options({"threshold": threshold, "max_digits": max_digits, "width": width})
        self.threshold, self.max_digits, self.width, self.layers = threshold, max_digits, width, list(layers)
        self.read_size, self.token_bytes, self.named_backbone, self.lora = read_size, token_bytes, named_backbone, lora
        self.chat, self.format_version = chat, FORMAT_VERSION  #: `chat`: whether commands ask it as a user's turn
        super().__init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """`from_pretrained` would set its keywords on the config unchecked."""
        for name in kwargs.keys() & _FIXED:
            raise NumValueError(f"{name} cannot change: the saved weights depend on it. Leave it out.")
        check_options(kwargs)
        return super().from_dict(config_dict, **kwargs)


def check_options(options: dict[str, Any]) -> None:
    if type(threshold := options.get("threshold", 1)) not in (int, float) or not 0.5 <= threshold <= 1:
        raise NumValueError(
            f"threshold is {threshold!r}. Give a probability from 0.5 to 1, where 1 turns the head off."
        )
    for name in ("max_digits", "width"):
        if type(size := options.get(name, 1)) is not int or size < 1:
            raise NumValueError(f"{name} is {size!r}. Give a whole number, 1 or more.")
