"""Place attention's weights, and how they become the backbone's positions and bias.

With d the place of a key that is a digit, less the query's place, each head has a learned bias for each d near 0.
What it does with the digits further away makes three kinds of head:

- A *local* head does not see them.
- A *global* head sees them all, but the far ones on each side weigh together as one.
- A *left* head is local, and counts places from each number's first digit, for tasks that align at the left.

As keys, words and `<num>` get no bias, and exponents share one. With `shared_position`, a number's tokens share
one position, so a longer number moves nothing after it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.modeling.backbone.inputs import BackboneInputs, History
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.place_attention.bias import GAIN, KEYWORD, Bias, check_implementation
from numvalue.modeling.place_attention.digit_roles import E_MARK, OPENING, ROLES, DigitRoles, RoleReader
from numvalue.modeling.workarounds import eager, of_any_size

Options = dict[str, Any]  # those of `PlaceOptions`
#: A key's buckets: a word, part of an exponent, a digit far below or far above, and then each near d, upwards.
_NO_BIAS, _OF_EXPONENT, _FAR_BELOW, _FAR_ABOVE, _NEAR = range(5)
_HIDDEN = -1e4  # exactly zero after the softmax, and finite in float16
_PLACES, _RANKS = 2, 7  # the greatest place and rank that have a vector of their own
_EXPONENT_ROW = 2 * _PLACES + 1  # of `vectors`: after those of the places, and before those of the ranks


class PositionsAndBias(NamedTuple):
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
        local, global_, left = _head_counts(self.options, heads)
        by_place, from_left = _buckets(torch.stack([roles.place, -roles.rank]), roles, count, self.options)
        apart = None
        if document_starts is not None:
            documents = document_starts.to(by_place.device).cumsum(1)[:, None]
            apart = documents[..., None] != documents[:, :, None]
            by_place = by_place.masked_fill(apart, _NO_BIAS)
        # Far digits are hidden. A global head instead gets -log(their count), so that together they weigh as one.
        far = torch.arange(_FAR_BELOW, _NEAR, device=by_place.device)[:, None, None]
        seen = (by_place == far).tril_(by_place.shape[3] - count).sum(3)  # (B, 2, Q)
        offsets = torch.zeros(len(seen), heads, count, size, device=seen.device)
        offsets[..., _FAR_BELOW:_NEAR] = _HIDDEN
        offsets[:, local : local + global_, :, _FAR_BELOW:_NEAR] = -seen.clamp(min=1).log().mT[:, None]
        if torch.is_grad_enabled():  # in training, each batch has other sizes
            by_place, from_left = (of_any_size(each, 0, 2, 3) for each in (by_place, from_left))
            offsets = of_any_size(offsets, 0, 2)
        return Bias((by_place, from_left), (local + global_, left), offsets, tables, apart)


def attention_shape(config: Any) -> tuple[int, int]:
    """The layers and the heads of each, from any model's config."""
    text = config.get_text_config()
    return text.num_hidden_layers, text.num_attention_heads


def _head_counts(options: Options, heads: int) -> tuple[int, int, int]:
    """Local, global and left, in the order in which they stand. A left head never takes the last local one."""
    global_ = min(options["global_heads"], heads)
    left = min(options["left_heads"], max(heads - global_ - 1, 0))
    return heads - global_ - left, global_, left


def _buckets(places: Tensor, roles: DigitRoles, count: int, options: Options) -> Tensor:
    """(G, B, 1, Q, K) for the last `count` tokens as queries, from G ways (G, B, K) of counting places."""
    below, above = options["below"], options["above"]
    table = places.new_tensor([_FAR_BELOW, *range(_NEAR, _NEAR + below + above + 1), _FAR_ABOVE])
    d = (places[:, :, None] - places[:, :, -count:, None]).clamp_(-below - 1, above + 1)
    others = torch.where(roles.part >= E_MARK, _OF_EXPONENT, _NO_BIAS)
    return table[d.add_(below + 1)].where(roles.is_digit[:, None], others[:, None])[:, :, None]


def _peaked(options: Options, layers: int, heads: int) -> Tensor:
    """(layers, heads, buckets) to start from: each head but the global ones looks mostly at one d.

    Local heads take d = 0, -1 and -2 in turn in the first layer, and -1, -2 and -3 in the others. Left ones take -1.
    """
    local, global_, _ = _head_counts(options, heads)
    peaks = -(torch.arange(heads) % 3) - (torch.arange(layers) > 0).long()[:, None]
    peaks[:, local:] = -1
    away = (torch.arange(-options["below"], options["above"] + 1) - peaks[..., None]).abs()
    tables = F.pad(torch.tensor([3, 0.5, -2])[away.clamp(max=2)], (_NEAR, 0))
    tables[:, :local, _OF_EXPONENT] = -2
    tables[:, local : local + global_] = 0
    return tables


class PlaceAttention(nn.Module):
    """Its weights: the biases, and vectors that tell a digit how near it is to the point and to its number's start."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.options: Options = config.place_attention
        tables = _peaked(self.options, *attention_shape(config))[..., 1:]  # the first bucket has no weight
        self.tables = nn.Parameter(tables.contiguous() / GAIN) if self.options["bias"] else None
        self.vectors = nn.Embedding(_EXPONENT_ROW + 1 + _RANKS + 1, config.embedding_size)
        nn.init.normal_(self.vectors.weight, std=config.embedding_rms / 2)
        self._reader: RoleReader | None = None  # it must wait for `spellings`, which a checkpoint fills last

    @eager
    def forward(self, text: BackboneInputs, lengths: Tensor | None, earlier: History, spellings: Tensor) -> Any:
        """Vectors (B, T, E) to add to the embeddings, the roles of all tokens so far, and their `PositionsAndBias`.

        `text` follows the tokens of `earlier`. `lengths` (B, T) is read at each `<num>`, and None if there is none.
        """
        self._reader = self._reader or RoleReader(spellings)
        packed = self._reader.read(text, lengths, earlier.get(ROLES))
        roles = DigitRoles.of(packed[:, -text.ids.shape[1] :].to(self.vectors.weight.device))
        place_row = (roles.place.clamp(-_PLACES, _PLACES) + _PLACES).where(roles.is_digit, _EXPONENT_ROW)
        rank_row = roles.rank.clamp(max=_RANKS) + _EXPONENT_ROW + 1
        added = self.vectors(torch.stack([place_row, rank_row])).sum(0) * (roles.part > OPENING)[..., None]
        # Reentrant checkpointing goes back through this once for each layer, so it must save no tensor.
        tables = None if self.tables is None else F.pad(self.tables, (1, 0))[:, :, None]
        return added, {ROLES: packed}, PositionsAndBias(self.options, tables)
