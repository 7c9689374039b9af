"""Encoders, from a number's digits to a vector, and the kind of table in which they and the heads are found."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.devices import upload
from numvalue.errors import NumValueError, explaining, suggest
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.digits import NumberDigits
from numvalue.plugins import note_plugin

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])
_COUNTS = 16  # digit counts below this each have a feature of their own
_FEATURES = 2 + 3 * (_COUNTS + 1)


class Registry(dict[str, type[nn.Module]]):
    """Classes by name, each built as `cls(config, **options)` and with these `methods`."""

    def __init__(self, kind: str, *methods: str) -> None:
        self.kind, self.methods = kind, methods

    def register(self, name: str) -> Callable[[ModuleClass], ModuleClass]:
        if not isinstance(name, str):
            raise NumValueError(f'register_{self.kind} takes a name. Write @register_{self.kind}("name") above it.')

        def add(cls: ModuleClass) -> ModuleClass:
            known = self.get(name, cls)
            if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
                raise NumValueError(f"The {self.kind} name {name!r} is taken by {known.__qualname__}. Choose another.")
            for method in self.methods:
                if getattr(cls, method, None) is getattr(nn.Module, method, None) or not issubclass(cls, nn.Module):
                    raise NumValueError(f"The {self.kind} {name!r} must be a torch.nn.Module with a {method} method.")
            self[name] = cls
            note_plugin(self.kind, name, cls)
            return cls

        return add

    def find(self, name: str, options: Mapping[str, Any], what: str) -> type[nn.Module]:
        """The class, once it is known to take `options`, which a message calls `what`."""
        if name not in self:
            raise NumValueError(
                f"There is no {self.kind} {name!r}. {suggest(name, self)} If it is your own, first import the "
                "module that registers it (--plugin MODULE on the command line).".replace("  ", " ")
            )
        with explaining(f"{what} do not fit the {name} {self.kind}:", "", TypeError, ValueError):
            (signature := inspect.signature(self[name])).bind(None, **options)
            for key, value in options.items() if self[name].__module__.startswith("numvalue.") else ():
                try:
                    TypeAdapter(signature.parameters[key].annotation).validate_python(value, strict=True)
                except ValidationError as error:
                    raise ValueError(f"{key} is {value!r}. {error.errors()[0]['msg']}") from None
        return self[name]


_ENCODERS = Registry("encoder")


def register_encoder(name: str) -> Callable[[ModuleClass], ModuleClass]:
    """A class decorator that makes a module available as `encoder=name`.

    The module is built as `cls(config, **config.encoder_options)`. It is called with `NumberDigits` of N
    values and returns (N, `config.embedding_size`). The model scales the result.
    """
    return _ENCODERS.register(name)


def encoder_class(config: NumValueConfig) -> type[nn.Module]:
    return _ENCODERS.find(config.encoder, config.encoder_options, "encoder_options")


def _lengths(digits: Tensor) -> Tensor:
    return (digits >= 0).sum(1)


def _one_hot(digits: Tensor, like: Tensor) -> Tensor:
    """(..., 10), all zero for padding."""
    return (digits.unsqueeze(-1) == torch.arange(10, device=digits.device)).to(like.dtype)


def _features(numbers: NumberDigits, like: Tensor) -> Tensor:
    """(N, _FEATURES): both signs, and the digit counts of the whole part, the fraction and the exponent."""
    counts = torch.stack([_lengths(part) for part in (numbers.whole, numbers.fraction, numbers.exponent)], 1)
    signs = torch.stack([numbers.negative, numbers.negative_exponent], 1)
    exact = F.one_hot(counts.clamp(max=_COUNTS - 1), _COUNTS).flatten(1)
    return torch.cat([part.to(like.dtype) for part in (signs, exact, counts.log1p())], 1)


@register_encoder("mlp")
class MLPEncoder(nn.Module):
    """A feed-forward network over one-hot digits, each at its place value."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        assert config.max_integer_digits and config.max_fraction_digits  # the config has defaults for "mlp"
        self.integer_places = config.max_integer_digits
        self.fraction_places = config.max_fraction_digits
        places = 2 * self.integer_places + self.fraction_places
        self.hidden = nn.Linear(10 * places + _FEATURES, config.encoder_size)
        self.output = nn.Linear(config.encoder_size, config.embedding_size)
        nn.init.normal_(self.hidden.weight, std=0.25)  # by the dozen inputs that are set, not by all of them

    def forward(self, numbers: NumberDigits) -> Tensor:
        like, sizes = self.hidden.weight, (self.integer_places, self.fraction_places, self.integer_places)
        parts = _units_first(numbers.whole), numbers.fraction, _units_first(numbers.exponent)
        digits = (
            F.pad(_one_hot(part, like).flatten(1), (0, 10 * (size - part.shape[1])))
            for part, size in zip(parts, sizes, strict=True)
        )
        return self.output(F.gelu(self.hidden(torch.cat([*digits, _features(numbers, like)], 1))))


def _units_first(digits: Tensor) -> Tensor:
    source = _lengths(digits)[:, None] - 1 - torch.arange(digits.shape[1], device=digits.device)
    return digits.gather(1, source.clamp(min=0)).masked_fill(source < 0, -1)


class _Recurrence(nn.GRU):
    """`nn.GRU`'s weights, stepped by its cell so that cuDNN is never used.

    cuDNN moves the weights to a buffer that FSDP does not fill, autocasts to float16 whatever was asked for, and has
    no backward in eval mode.
    """

    def flatten_parameters(self) -> None:
        pass

    def forward(self, digits: Tensor, lengths: np.ndarray) -> Tensor:  # type: ignore[override]
        """(N, size), zero without digits. A number leaves the batch as it ends: a long one delays only itself."""
        weights = [getattr(self, f"{name}_l0") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        order = np.argsort(-lengths, kind="stable")
        order_on_device, back = upload(np.stack([order, np.argsort(order)]), digits.device)
        inputs = _one_hot(digits[order_on_device].T, weights[0])
        states, ended = inputs.new_zeros(len(digits), self.hidden_size), []
        for step, count in enumerate(len(lengths) - np.bincount(lengths, minlength=1).cumsum()[:-1]):
            if count < len(states):
                states, done = states.split([count, len(states) - count])
                ended.append(done)
            states = torch.gru_cell(inputs[step, :count], states, *weights).to(inputs.dtype)
        return torch.cat([states, *reversed(ended)]).index_select(0, back)


@register_encoder("gru")
class GRUEncoder(nn.Module):
    """One GRU each over the whole part, the fraction and the exponent, and a linear layer over their states."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.whole, self.fraction, self.exponent = (_Recurrence(10, config.encoder_size) for _ in range(3))
        self.output = nn.Linear(3 * config.encoder_size + _FEATURES, config.embedding_size)
        for gru in (self.whole, self.fraction, self.exponent):
            nn.init.normal_(gru.get_parameter("weight_ih_l0"))  # one input is set at a time

    def forward(self, numbers: NumberDigits) -> Tensor:
        host = numbers._on_host
        parts = [
            getattr(self, name)(getattr(numbers, name), (host[name] >= 0).sum(1))
            for name in ("whole", "fraction", "exponent")
        ]
        return self.output(torch.cat([*parts, _features(numbers, self.output.weight)], 1))


@register_encoder("constant")
class ConstantEncoder(nn.Module):
    """One learned vector for every value. It tells what the value brings from what one more token does."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.randn(config.embedding_size))

    def forward(self, numbers: NumberDigits) -> Tensor:
        return self.vector.expand(len(numbers.negative), -1)
