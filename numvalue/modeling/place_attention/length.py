"""Predicts an emitted number's length. The lengths before it give the candidates, and the hidden state chooses one."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from numvalue.modeling.backbone.inputs import History
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.place_attention.digit_roles import RECENT, ROLES, DigitRoles

_REACH = 3  # a candidate is a base, plus or minus up to this
_FIXED = (4, 11)  # bases for the lengths 1 to 14
_COUNT = (len(_FIXED) + RECENT + 4) * (2 * _REACH + 1)


class Lengths(NamedTuple):
    """Several candidates may name the same length, which then has the sum of their probabilities."""

    candidates: Tensor  #: (N, C)
    log_probabilities: Tensor  #: (N, C)

    def likeliest(self) -> Tensor:
        same = self.candidates[:, :, None] == self.candidates[:, None]
        summed = (same * self.log_probabilities.detach().exp()[:, None]).sum(2)
        return self.candidates.gather(1, summed.argmax(1, keepdim=True))[:, 0]

    def loss(self, true: Tensor) -> Tensor:
        """(N,) the cross-entropy, and 0 for a length that no candidate names."""
        right = self.candidates == true.to(self.candidates.device)[:, None]
        return -self.log_probabilities.masked_fill(~right, -1e4).logsumexp(1) * right.any(1)


class LengthPredictor(nn.Module):
    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.relative = config.place_attention["relative_length"]
        self.linear = nn.Linear(config.state_size, _COUNT)
        nn.init.zeros_(self.linear.weight)

    def forward(self, states: Tensor, history: History) -> Lengths:
        """From the state (N, H) and the roles of the token before each `<num>`."""
        recent = DigitRoles.of(history[ROLES].to(states.device)).recent
        b, a = recent[:, 0], recent[:, 1]
        derived = torch.stack([a.maximum(b), a.minimum(b), a + b, a - b], 1)
        bases = torch.cat([recent.new_tensor(_FIXED).expand(len(recent), -1), recent, derived], 1)
        candidates = (bases[..., None] + torch.arange(-_REACH, _REACH + 1, device=bases.device)).flatten(1)
        if not self.relative:
            candidates = torch.arange(1, _COUNT + 1, device=bases.device).expand_as(candidates)
        return Lengths(candidates, self.linear(states).float().log_softmax(1))
