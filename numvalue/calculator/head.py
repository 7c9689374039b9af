"""The learned part: from the backbone's states to a gate, and a probability for each program."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.calculator.configuration import CalculatorConfig
from numvalue.calculator.programs import ARITHMETIC, FIXED, WINDOW
from numvalue.calculator.reader import Start
from numvalue.devices import upload

_POINTERS = 1 + 2 * len(ARITHMETIC)  # one for a copy, and two for each other operation
_AGES, _ORDINALS, _FLAGS = 6, 4, 5
_FEATURES = WINDOW + _AGES + _ORDINALS + _FLAGS
_SHUT = -4.0  # the gate's first bias, far below any threshold
NEVER = -1e4  #: a log-probability of none, whose gradient stays finite


class Choice(NamedTuple):
    """For N starts."""

    gate: Tensor  #: (N,) the log-odds that the head writes the next number, if one comes
    programs: Tensor  #: (N, P) log-probabilities


class Head(nn.Module):
    def __init__(self, config: CalculatorConfig) -> None:
        super().__init__()
        width, self.layers = config.width, config.layers
        self.narrow = nn.Linear(config.read_size, width)
        self.key = _network(2 * width, width)
        self.features = nn.Linear(_FEATURES, width)
        self.query = _network(width, width)
        self.at_expression = nn.Parameter(torch.randn(width))
        self.pointers = nn.Linear(width, _POINTERS * width)
        self.operations = nn.Linear(width, 1 + len(ARITHMETIC) + len(FIXED))
        self.gate = nn.Linear(width, 1)
        nn.init.normal_(self.narrow.weight, std=0.05)  # its output is normalised, so a larger start only steadies it
        nn.init.normal_(self.features.weight, std=0.5)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, _SHUT)

    def read(self, hidden_states: Sequence[Tensor]) -> Tensor:
        """(B, T, width): all that the head keeps of each token."""
        states = [hidden_states[layer].to(self.gate.weight) for layer in self.layers]
        narrow = self.narrow(torch.cat([F.layer_norm(each, each.shape[-1:]) for each in states], -1))
        return F.layer_norm(narrow, narrow.shape[-1:]).to(self.gate.weight)

    def forward(self, reads: Tensor, places: Sequence[tuple[int, int]], starts: Sequence[Start]) -> Choice:
        """`places` are the row and the column of each start in `reads`."""
        tokens, features = np.zeros((len(starts), WINDOW, 2), np.int64), np.zeros((len(starts), WINDOW, _FEATURES))
        for at, start in enumerate(starts):
            tokens[at, : len(start.numbers)] = [(each.first, each.after) for each in start.numbers]
            _describe(start, features[at])
        facts = [(*place, len(each.numbers), bool(each.expression)) for place, each in zip(places, starts, strict=True)]
        rows, columns, counts, expressed = upload(facts, reads.device, np.int64).T

        keys = self.key(reads[rows[:, None, None], upload(tokens, reads.device)].flatten(2))
        keys = keys + self.features(upload(features, reads.device, np.float32).to(reads))
        query = reads[rows, columns] + self.at_expression * (2 * expressed[:, None] - 1)
        query = query + self.query(query)
        scores = (self.pointers(query).unflatten(1, (_POINTERS, -1)) @ keys.mT).float() / keys.shape[2] ** 0.5
        absent = torch.arange(WINDOW, device=reads.device) >= counts[:, None]
        pointers = scores.masked_fill(absent[:, None], NEVER).log_softmax(2)
        lacking = [expressed == 0, *(counts < len(program.ranks) for program in FIXED[1:])]
        lacking_ = F.pad(torch.stack(lacking, 1), (1 + len(ARITHMETIC), 0))
        operations = self.operations(query).float().masked_fill(lacking_, NEVER).log_softmax(1)

        copy, arithmetic, fixed = operations.split([1, len(ARITHMETIC), len(FIXED)], 1)
        pairs = arithmetic[..., None, None] + pointers[:, 1::2, :, None] + pointers[:, 2::2, None]
        return Choice(self.gate(query)[:, 0].float(), torch.cat([copy + pointers[:, 0], pairs.flatten(1), fixed], 1))


def _network(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


def _describe(start: Start, features: np.ndarray) -> None:
    """What a small model's states do not tell of a long number: where it stands, and how it compares with others."""
    values = [each.operand.value or 0 for each in start.numbers]
    for rank, (number, value) in enumerate(zip(start.numbers, values, strict=True)):
        age, own = min(start.turn - number.turn, _AGES - 1), features[rank]
        ordinal = min(sum(each.turn == number.turn for each in start.numbers[rank + 1 :]), _ORDINALS - 1)
        own[[rank, WINDOW + age, WINDOW + _AGES + ordinal]] = 1
        neighbours = values[max(rank - 1, 0)], values[min(rank + 1, len(values) - 1)], values[0]
        own[-_FLAGS:] = value in values[:rank], value in values[rank + 1 :], *(value > each for each in neighbours)
