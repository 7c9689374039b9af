"""proj(h): what stands in for f(x) at a number that the model is about to write."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.modeling.backbone.inputs import History
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.numbers.place_values import PLACES
from numvalue.modeling.parts.embedding import Encoded, with_rms
from numvalue.modeling.place_attention.length import LengthPredictor, Lengths
from numvalue.modeling.workarounds import eager


class Projected(NamedTuple):
    """What stands in for N emitted numbers. Where a count or a length is None, the true one is used."""

    vectors: Tensor  #: (N, E) proj(h)
    digit_logits: Tensor | None = None  #: (N, PLACES) for 1, 2, ... whole digits, with `emitted_places`
    lengths: Lengths | None = None  #: with `place_attention`

    @property
    def whole_digits(self) -> Tensor | None:
        return None if self.digit_logits is None else self.digit_logits.argmax(-1) + 1


class Projection(nn.Module):
    """proj(h) is a linear map of the normalised state, at the size of f(x).

    With `projection=False` it is one learned vector, and only the lengths depend on the state.
    Like every head, it uses its weights only in `forward`, where FSDP gathers them, and sees values only in `losses`.
    """

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.rms, size = config.value_rms, config.embedding_size
        self.linear = nn.Linear(config.state_size, size) if config.projection else None
        self.vector = None if config.projection else nn.Parameter(torch.randn(size))
        read = size if config.projection else config.state_size
        # Checkpoints fix the names of these two.
        self.length = nn.Linear(read, PLACES) if config.emitted_places else None
        self.top = LengthPredictor(config) if config.place_attention else None

    @eager
    def forward(self, states: Tensor, history: History | None = None) -> Projected:
        """From the state (N, H) and the history of the token before each `<num>`. Zero is for a text's start."""
        states = read = with_rms(states, 1.0).to(next(self.parameters()))
        if self.linear is None:
            assert self.vector is not None
            vectors = with_rms(self.vector, self.rms).expand(len(states), -1)
        else:
            vectors = with_rms(self.linear(states), self.rms)
            read = vectors / self.rms
        logits = None if self.length is None else self.length(read)
        return Projected(vectors, logits, self.top(states, history) if self.top and history else None)

    def losses(self, projected: Projected, layout: Layout, encoded: Encoded) -> dict[str, Tensor]:
        """Sums over the labelled numbers: the cosine distance of proj(h) from f(x), and the length's cross-entropy."""
        (vectors, logits, lengths), sums, missed = projected, {}, []
        if layout.config.projection:
            distances = 1 - F.cosine_similarity(vectors.float(), encoded.vectors.detach().to(vectors.device).float())
            sums["rec"] = (distances * (layout.labelled.to(vectors.device) & encoded.readable.to(vectors.device))).sum()
        if logits is not None:
            missed.append(F.cross_entropy(logits.float(), layout.whole_digits.to(logits.device) - 1, reduction="none"))
        if lengths is not None:
            missed.append(lengths.loss(layout.lengths))
        if missed:
            sums["length"] = (torch.stack(missed) * (layout.labelled & layout.has_value).to(vectors.device)).sum()
        return sums
