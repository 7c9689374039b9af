"""Place attention's weights, and how they become the backbone's positions and bias.

With d the place of a key that is a digit, less the query's place, each head has a learned bias for each d near 0.
What it does with the digits further away makes three kinds of head:

- A *local* head does not see them.
- A *global* head sees them all, but the far ones on each side weigh together as one.
- A *left* head is local, and counts places from each number's first digit.

Words and `<num>` get no bias. All tokens of a number share one position, so a longer number moves nothing after it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.modeling.backbone.inputs import BackboneInputs, History
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.place_attention.bias import GAIN, KEYWORD, Bias, check_implementation
from numvalue.modeling.place_attention.digit_roles import OPENING, ROLES, SCALE, DigitRoles, RoleReader
from numvalue.modeling.workarounds import eager

Options = dict[str, Any]  # those of `PlaceOptions`
#: A key's buckets: a word, part of an exponent, a digit far below or far above, and then each near d, upwards.
_NO_BIAS, _OF_EXPONENT, _BELOW, _ABOVE, _NEAR = range(5)
_HIDDEN = -1e4  # exactly zero after the softmax, and finite in float16
_PLACES, _INDICES = 2, 7  # the greatest place and index that have a vector of their own
_EXPONENT_ROW = 2 * _PLACES + 1  # of `vectors`: after those of the places, and before those of the indices


class PlacedAttention(NamedTuple):
    """The `adjust` of `BackboneInputs`: from the tokens' roles to the backbone's positions and bias."""

    options: Options
    tables: Tensor | None  #: those of `Bias`

    def __call__(self, inputs: BackboneInputs, backbone: Any) -> dict[str, Any]:
        check_implementation(backbone)
        roles, count = DigitRoles.of(inputs.history[ROLES]), inputs.ids.shape[1]
        # Without a mask, transformers takes a repeated position for the start of a packed text.
        mask, positions = torch.ones_like(roles.part) if inputs.mask is None else inputs.mask, inputs.positions
        if positions is None:  # from each row's first real token
            positions = (mask.long().cummax(1).values.cumsum(1)[:, -count:] - 1).clamp(min=0)
        if self.options["shared_position"]:
            positions = positions - roles.merged[:, -count:]
        bias = {} if self.tables is None else {KEYWORD: self._bias(self.tables, roles, count, inputs.document_starts)}
        return {"attention_mask": mask, "position_ids": positions, **bias}

    def _bias(self, tables: Tensor, roles: DigitRoles, count: int, document_starts: Tensor | None) -> Bias:
        _, heads, _, size = tables.shape
        local, wide, left = _head_counts(self.options, heads)
        by_place, from_left = _buckets(torch.stack([roles.place, -roles.rank]), roles, count, self.options)
        apart = None
        if document_starts is not None:
            documents = document_starts.to(by_place.device).cumsum(1)[:, None]
            apart = documents[..., None] != documents[:, :, None]
            by_place = by_place.masked_fill(apart, _NO_BIAS)
        # Far digits are hidden. A global head instead gets -log(their count), so that together they weigh as one.
        far = torch.arange(_BELOW, _NEAR, device=by_place.device)[:, None, None]
        seen = (by_place == far).tril_(by_place.shape[3] - count).sum(3)  # (B, 2, Q)
        offsets = torch.zeros(len(seen), heads, count, size, device=seen.device)
        offsets[..., _BELOW:_NEAR] = _HIDDEN
        offsets[:, local : local + wide, :, _BELOW:_NEAR] = -seen.clamp(min=1).log().mT[:, None]
        return Bias((by_place, from_left), (local + wide, left), offsets, tables, apart)


def attention_shape(config: Any) -> tuple[int, int]:
    """The layers and the heads of each, from any model's config."""
    text = config.get_text_config()
    return text.num_hidden_layers, text.num_attention_heads


def _head_counts(options: Options, heads: int) -> tuple[int, int, int]:
    """Local, global and left, in the order in which they stand. A left head never takes the last local one."""
    wide = min(options["global_heads"], heads)
    left = min(options["left_heads"], max(heads - wide - 1, 0))
    return heads - wide - left, wide, left


def _buckets(places: Tensor, roles: DigitRoles, count: int, options: Options) -> Tensor:
    """(G, B, 1, Q, K) for the last `count` tokens as queries, from G ways (G, B, K) of counting places."""
    below, above = options["below"], options["above"]
    table = places.new_tensor([_BELOW, *range(_NEAR, _NEAR + below + above + 1), _ABOVE])
    d = (places[:, :, None] - places[:, :, -count:, None]).clamp_(-below - 1, above + 1).add_(below + 1)
    others = torch.where(roles.part >= SCALE, _OF_EXPONENT, _NO_BIAS)
    return table[d].where(roles.is_digit[:, None], others[:, None])[:, :, None]


def _peaked(options: Options, layers: int, heads: int) -> Tensor:
    """(layers, heads, buckets) to start from: each head but the global ones looks mostly at one d.

    The first layer's look at the same place and the next two below, and the later ones' one place lower.
    """
    local, wide, _ = _head_counts(options, heads)
    peaks = -(torch.arange(heads) % 3) - (torch.arange(layers) > 0).long()[:, None]
    peaks[:, local:] = -1
    away = (torch.arange(-options["below"], options["above"] + 1) - peaks[..., None]).abs()
    tables = F.pad(torch.tensor([3, 0.5, -2])[away.clamp(max=2)], (_NEAR, 0))
    tables[:, :local, _OF_EXPONENT] = -2
    tables[:, local : local + wide] = 0
    return tables


#: Vectors (B, T, E) to add to the embeddings, the roles of all tokens so far, and what turns those into attention.
Placed = tuple[Tensor, History, PlacedAttention]


class PlaceAttention(nn.Module):
    """Its weights: the biases, and vectors that tell a digit how near it is to the point and to its number's start."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.options: Options = config.place_attention
        tables = _peaked(self.options, *attention_shape(config))[..., 1:]  # the first bucket has no weight
        self.tables = nn.Parameter(tables.contiguous() / GAIN) if self.options["bias"] else None
        self.vectors = nn.Embedding(_EXPONENT_ROW + 1 + _INDICES + 1, config.embedding_size)
        nn.init.normal_(self.vectors.weight, std=config.embedding_rms / 2)
        self._reader: RoleReader | None = None  # it must wait for `spellings`, which a checkpoint fills last

    @eager
    def forward(self, text: BackboneInputs, lengths: Tensor | None, earlier: History, spellings: Tensor) -> Placed:
        """For the ids of `text`, which follow the tokens of `earlier`. `lengths` (B, T) is read at each `<num>`."""
        self._reader = self._reader or RoleReader(spellings)
        packed = self._reader.read(text, lengths, earlier.get(ROLES))
        roles = DigitRoles.of(packed[:, -text.ids.shape[1] :].to(self.vectors.weight.device))
        place = (roles.place.clamp(-_PLACES, _PLACES) + _PLACES).where(roles.is_digit, _EXPONENT_ROW)
        index = roles.rank.clamp(max=_INDICES) + _EXPONENT_ROW + 1
        added = self.vectors(torch.stack([place, index])).sum(0) * (roles.part > OPENING)[..., None]
        # Reentrant checkpointing goes back through this once for each layer, so it must save no tensor.
        tables = None if self.tables is None else F.pad(self.tables, (1, 0))[:, :, None]
        return added, {ROLES: packed}, PlacedAttention(self.options, tables)
