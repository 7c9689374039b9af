"""`NumValueConfig`: the method's settings, around the backbone's own config."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from numvalue.errors import NumValueError, check_version
from numvalue.losses.base import plain
from numvalue.losses.composite import CrossEntropy, Losses
from numvalue.modeling.wrapper import WrapperConfig
from numvalue.numerals import GRAMMAR_VERSION

FORMAT_VERSION = 1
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
    """The config of a `NumValueForCausalLM`. `attach` builds it, and `docs/reference.md` lists the options.

    `attach` measures the rest: `embedding_size` and `embedding_rms` are the width and the typical size of
    the backbone's token embeddings, `state_size` is the width of what its output layer reads, and
    `spelling_shape` is the shape of the table by which the model reads digits from ids.
    """

    model_type = "numvalue"
    keys_to_ignore_at_inference: ClassVar = [
        "cache",
        "past_key_values",
        "loss_terms",
        "number_states",
        "fallback_count",
    ]

    def __init__(
        self,
        *,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        encoder: str = "gru",
        encoder_size: int = 128,
        encoder_options: dict[str, Any] | None = None,
        encoder_scale: float = 1.0,
        place_values: bool = False,
        emitted_places: bool = False,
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
        self._nest(text_config, kwargs)
        self.format_version = format_version
        self.grammar_version = grammar_version
        self.encoder = encoder
        self.encoder_size = encoder_size
        self.encoder_options = dict(encoder_options or {})
        self.encoder_scale = encoder_scale
        self.place_values = place_values
        self.emitted_places = emitted_places
        self.emb_weight = emb_weight
        self.proj_weight = proj_weight
        self.rec_weight = rec_weight
        self.losses = {} if losses is None else plain(losses)
        self.cross_entropy = plain(cross_entropy)
        self.second_pass = second_pass
        self.max_digits = max_digits
        default = _MLP_DIGITS if encoder == "mlp" else None
        self.max_integer_digits = default if max_integer_digits is None else max_integer_digits
        self.max_fraction_digits = default if max_fraction_digits is None else max_fraction_digits
        self.overflow = overflow
        self.num_token_id = num_token_id
        self.embedding_size = embedding_size
        self.embedding_rms = embedding_rms
        self.state_size = state_size
        self.spelling_shape = list(spelling_shape)
        self._check_options()
        kwargs["auto_map"] = {
            "AutoConfig": f"{_STUB_MODULE}.NumValueConfig",
            "AutoModelForCausalLM": f"{_STUB_MODULE}.NumValueForCausalLM",
        }
        super().__init__(**kwargs)

    def _check_options(self) -> None:
        if self.overflow not in ("error", "fallback"):
            raise NumValueError(f"overflow is {self.overflow!r}. Choose 'error' or 'fallback'.")
        if self.second_pass not in ("auto", "full"):
            raise NumValueError(f"second_pass is {self.second_pass!r}. Choose 'auto' or 'full'.")
        if self.emitted_places and not self.place_values:
            raise NumValueError("emitted_places extends the place values of given numbers. Also set place_values=True.")
        for name in ("emb_weight", "proj_weight", "rec_weight"):
            weight = getattr(self, name)
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise NumValueError(f"{name} is {weight!r}. Give a finite number, 0 or more.")
        if not isinstance(self.encoder_scale, int | float) or not 0 < self.encoder_scale < math.inf:
            raise NumValueError(f"encoder_scale is {self.encoder_scale!r}. Give a finite number above 0.")
        optional = [name for name in ("max_integer_digits", "max_fraction_digits") if getattr(self, name) is not None]
        for name in ("encoder_size", "max_digits", *optional):
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise NumValueError(f"{name} is {size!r}. Give a whole number, 1 or more.")

    @property
    def value_rms(self) -> float:
        """The root mean square of f(x) and of proj(h)."""
        return self.encoder_scale * self.embedding_rms

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing: transformers would copy our source files into every later checkpoint."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config, and the stub that its `auto_map` names."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{_STUB_MODULE}.py").write_text(_STUB, encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)
