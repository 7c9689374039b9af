"""A learned vector for each digit's position in its number: Abacus (McLeish et al., arXiv:2405.17399), and ours."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.baselines.base import Part, Rival, Text
from numvalue.baselines.reversal import Reversed
from numvalue.devices import to_host
from numvalue.modeling.numbers.digits import spell
from numvalue.modeling.numbers.place_values import PLACE_COUNT, digit_places
from numvalue.numerals import BARE_NUMBER

_ABACUS_ROWS = 1024


class _Table(Part):
    spellings: Tensor

    def __init__(self, rows: int, config: Any) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, config.embedding_size)
        nn.init.normal_(self.table.weight, std=config.embedding_rms / 2)
        self.register_buffer("spellings", torch.zeros(config.spelling_shape, dtype=torch.uint8))


class AbacusPart(_Table):
    def __init__(self, rival: "Abacus", config: Any) -> None:
        super().__init__(_ABACUS_ROWS, config)
        self.max_offset = rival.max_offset

    def indices(self, ids: Tensor) -> Tensor:
        """(B, T): 1, 2, 3, ... along each run of digits, and 0 elsewhere. `21+543` gives `1 2 0 1 2 3`."""
        first, second = self.spellings[ids.clamp(max=len(self.spellings) - 1), :2].unbind(-1)
        spaced = first == ord(" ")
        shown = torch.where(spaced, second, first)
        digit = (shown >= ord("0")) & (shown <= ord("9"))
        columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        starts = digit & (spaced | ~F.pad(digit, (1, 0))[:, :-1])
        return (columns - (columns * starts).cummax(1).values + 1) * digit

    def forward(self, text: Text, embedding: nn.Module) -> Tensor:
        indices = self.indices(text.ids)
        if self.training:
            indices = indices + (indices > 0) * int(torch.randint(self.max_offset + 1, ()))
        return self.table(indices.clamp(max=_ABACUS_ROWS - 1))


class Abacus(Reversed):
    """Operands are reversed too. In training, one random offset for each batch is added to the digits' indices."""

    max_offset: Annotated[int, Field(ge=0, lt=_ABACUS_ROWS)] = 99
    part = AbacusPart

    def prompt(self, text: str) -> str:
        return self.answer(text)


class PlacesPart(_Table):
    """For transformers' Auto classes, on a folder of format version 1. `load` converts such a folder instead."""

    def __init__(self, rival: "Places", config: Any) -> None:
        super().__init__(PLACE_COUNT, config)

    def forward(self, text: Text, embedding: nn.Module) -> Tensor:
        """Only the prompt is read: a digit's place tells how many digits are still to come."""
        ids, given = to_host([text.ids, text.given])
        spelled, token_of_byte = spell(ids, given, self.spellings)
        found = digit_places(spelled, list(BARE_NUMBER.finditer(spelled)), token_of_byte)
        tokens, _, places = torch.from_numpy(found).to(text.ids.device)
        vectors = self.table(places)
        empty = vectors.new_zeros(text.ids.numel(), vectors.shape[-1])
        return empty.index_add(0, tokens, vectors).unflatten(0, text.ids.shape)


class Places(Rival):
    """In a recipe, this name stands for `attach(..., num_token=False)`."""

    part = PlacesPart
