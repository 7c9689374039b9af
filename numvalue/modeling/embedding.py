"""The two vectors that can stand at `<num>`: f(x), from the value, and proj(h), from the state before."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.encoders import encoder_class
from numvalue.modeling.values import NumberDigits, past_limit
from numvalue.numerals import Numeral


def _with_rms(vectors: Tensor, rms: float) -> Tensor:
    return (F.rms_norm(vectors.float(), vectors.shape[-1:], eps=1e-12) * rms).to(vectors.dtype)


class ValueEmbedding(nn.Module):
    """f(x): the encoder's output, at the size of the backbone's token embeddings."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.config = config
        self.network = encoder_class(config)(config, **config.encoder_options)
        self.fallback = nn.Parameter(torch.randn(config.embedding_size))

    def forward(self, values: Sequence[Numeral | None]) -> tuple[Tensor, Tensor]:
        """(N, E) vectors, and (N,) whether each was encoded. None and values past the limits get the fallback."""
        distinct = [value for value in dict.fromkeys(values) if value and not past_limit(value, self.config)]
        device = self.fallback.device
        vectors = self.fallback[None]
        if distinct:
            encoded = self.network(NumberDigits.of(distinct, device))
            if encoded.shape != (len(distinct), self.config.embedding_size):
                raise NumValueError(
                    f"The {self.config.encoder} encoder returned shape {tuple(encoded.shape)} for {len(distinct)} "
                    f"numbers. Return one vector of config.embedding_size ({self.config.embedding_size}) for each."
                )
            vectors = torch.cat([vectors, encoded.to(vectors.dtype)])
        row_of: dict[Numeral | None, int] = {value: row for row, value in enumerate(distinct, 1)}
        rows = torch.tensor([row_of.get(value, 0) for value in values], dtype=torch.long, device=device)
        return F.embedding(rows, _with_rms(vectors, self.config.embedding_rms)), rows > 0


class Projection(nn.Module):
    """proj(h): a linear map of the normalised state, at the size of the backbone's token embeddings."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.rms = config.embedding_rms
        self.linear = nn.Linear(config.state_size, config.embedding_size)

    def forward(self, states: Tensor) -> Tensor:
        """(..., H) to (..., E). A zero state, which stands for the start of a text, gives the scaled bias."""
        return _with_rms(self.linear(_with_rms(states, 1.0).to(self.linear.weight)), self.rms)
