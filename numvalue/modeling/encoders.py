"""Encoders: from a number's digits to a vector."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError, suggest
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.values import NumberDigits

Encoder = TypeVar("Encoder", bound=type[nn.Module])

_ENCODERS: dict[str, type[nn.Module]] = {}
_COUNTS = 16  # digit counts below this each have a feature of their own
_FEATURES = 2 + 3 * (_COUNTS + 1)


def register_encoder(name: str) -> Callable[[Encoder], Encoder]:
    """A class decorator that makes a module available as `encoder=name`.

    The module is built as `cls(config, **config.encoder_options)`. It is called with `NumberDigits` of N
    values and returns (N, `config.embedding_size`). The model scales the result.
    """
    if not isinstance(name, str):
        raise NumValueError('register_encoder takes a name. Write @register_encoder("name") above the class.')

    def register(cls: Encoder) -> Encoder:
        known = _ENCODERS.get(name, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise NumValueError(f"The encoder name {name!r} is taken by {known.__qualname__}. Choose another.")
        _ENCODERS[name] = cls
        return cls

    return register


def encoder_class(config: NumValueConfig) -> type[nn.Module]:
    """The class that `config` names, once it is known to take the config's options."""
    if config.encoder not in _ENCODERS:
        raise NumValueError(
            f"There is no encoder {config.encoder!r}. {suggest(config.encoder, _ENCODERS)} For an encoder of "
            "your own, first import the module that registers it (--plugin MODULE on the command line)."
        )
    cls = _ENCODERS[config.encoder]
    try:
        inspect.signature(cls).bind(config, **config.encoder_options)
    except TypeError as error:
        raise NumValueError(f"encoder_options do not fit the {config.encoder} encoder: {error}.") from None
    return cls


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
        like = self.hidden.weight
        fraction = F.pad(numbers.fraction, (0, self.fraction_places - numbers.fraction.shape[1]), value=-1)
        digits = torch.cat([self._units_first(numbers.whole), fraction, self._units_first(numbers.exponent)], 1)
        inputs = torch.cat([_one_hot(digits, like).flatten(1), _features(numbers, like)], 1)
        return self.output(F.gelu(self.hidden(inputs)))

    def _units_first(self, digits: Tensor) -> Tensor:
        source = _lengths(digits)[:, None] - 1 - torch.arange(self.integer_places, device=digits.device)
        return digits.gather(1, source.clamp(min=0)).masked_fill(source < 0, -1)


@register_encoder("gru")
class GRUEncoder(nn.Module):
    """One GRU each over the whole part, the fraction and the exponent, and a linear layer over their states."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.whole, self.fraction, self.exponent = (nn.GRU(10, config.encoder_size, batch_first=True) for _ in range(3))
        self.output = nn.Linear(3 * config.encoder_size + _FEATURES, config.embedding_size)
        for gru in (self.whole, self.fraction, self.exponent):
            nn.init.normal_(gru.get_parameter("weight_ih_l0"))  # one input is set at a time

    def forward(self, numbers: NumberDigits) -> Tensor:
        parts = [
            self._last_states(self.whole, numbers.whole),
            self._last_states(self.fraction, numbers.fraction),
            self._last_states(self.exponent, numbers.exponent),
            _features(numbers, self.output.weight),
        ]
        return self.output(torch.cat(parts, 1))

    def _last_states(self, gru: nn.GRU, digits: Tensor) -> Tensor:
        """(N, size), zero without digits. Runs in groups of like length: a long number delays only itself."""
        like = self.output.weight
        lengths = _lengths(digits)
        states = like.new_zeros(len(digits), gru.hidden_size)
        low, high = 0, 16
        while low < digits.shape[1]:
            (group,) = ((lengths > low) & (lengths <= high)).nonzero(as_tuple=True)
            if len(group):
                steps, _ = gru(_one_hot(digits[group, :high], like))
                last = steps[torch.arange(len(group), device=digits.device), lengths[group] - 1]
                states = states.index_copy(0, group, last.to(states.dtype))
            low, high = high, 4 * high
        return states


@register_encoder("constant")
class ConstantEncoder(nn.Module):
    """One learned vector for every value. It tells what the value brings from what one more token does."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.randn(config.embedding_size))

    def forward(self, numbers: NumberDigits) -> Tensor:
        return self.vector.expand(len(numbers.negative), -1)
