"""Place attention's weights, and how they become the backbone's positions and bias.

With d the place of a key that is a digit, less the query's place, each head has a learned bias for each d near 0.
What it does with the digits further away makes four kinds of head:

- A *local* head does not see them.
- A *global* head sees them all, but the far ones on each side weigh together as one.
- A *left* head is local, and counts places from each number's first digit, for tasks that align at the left.
- A *chain* head searches them for the place that decides a carry: see `chains.py`.

As keys, words and `<num>` get no bias, and exponents share one. With `shared_position`, a number's tokens share
one position, so a longer number moves nothing after it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.modeling.backbone.inputs import BackboneInputs, History
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.place_attention.bias import GAIN, KEYWORD, Bias, LongBias, check_implementation
from numvalue.modeling.place_attention.blocks import MOST_AT_ONCE
from numvalue.modeling.place_attention.chains import GATES, Columns, Search
from numvalue.modeling.place_attention.digit_roles import E_MARK, OPENING, ROLES, DigitRoles, RoleReader
from numvalue.modeling.workarounds import eager, of_any_size

Options = dict[str, Any]  # those of `PlaceOptions`
#: A key's buckets: a word, part of an exponent, a digit far below, each near d upwards, and last a digit far above.
_NO_BIAS, _OF_EXPONENT, _FAR_BELOW, _NEAR = range(4)
_STORED_EXPONENT, _STORED_NEAR = 0, 3  # the weights' order: an exponent, far below, far above, and each near d
_HIDDEN = -1e4  # exactly zero after the softmax, and finite in float16
_PLACES, _RANKS = 2, 7  # the greatest place and rank that have a vector of their own
_EXPONENT_ROW = 2 * _PLACES + 1  # of `vectors`: after those of the places, and before those of the ranks


class PositionsAndBias(NamedTuple):
    """The `adjust` of `BackboneInputs`: from the tokens' roles to the backbone's positions and bias."""

    options: Options
    tables: Tensor | None  #: this and the next are those of `Bias`
    gates: Tensor | None

    def __call__(self, inputs: BackboneInputs, backbone: Any) -> dict[str, Any]:
        check_implementation(backbone)
        roles, count = DigitRoles.of(inputs.history[ROLES]), inputs.ids.shape[1]
        # Without a mask, transformers takes a repeated position for the start of a packed text.
        mask, positions = torch.ones_like(roles.part) if inputs.mask is None else inputs.mask, inputs.positions
        if positions is None:  # from each row's first real token
            positions = (mask.long().cummax(1).values.cumsum(1)[:, -count:] - 1).clamp(min=0)
        if self.options["shared_position"]:
            positions = positions - roles.merged[:, -count:]
        arguments: dict[str, Any] = {"attention_mask": mask, "position_ids": positions}
        if self.tables is None:
            return arguments
        pairs, keys = _Pairs(self, self.tables, roles, inputs.document_starts), roles.part.shape[1]
        if count > MOST_AT_ONCE:
            return {**arguments, KEYWORD: LongBias(count, keys, pairs.bias)}
        bias = pairs.bias(slice(keys - count, keys))
        return {**arguments, KEYWORD: bias.ready() if count == 1 and not torch.is_grad_enabled() else bias}


class _Pairs:
    """Sorts the pairs of some queries and all keys into buckets. It keeps only what grows with the keys."""

    def __init__(self, weights: PositionsAndBias, tables: Tensor, roles: DigitRoles, starts: Tensor | None) -> None:
        self.options, self.tables, self.gates, self.roles = weights.options, tables, weights.gates, roles
        self.places = torch.stack([roles.place, -roles.rank])
        others = torch.where(roles.part >= E_MARK, _OF_EXPONENT, _NO_BIAS)
        self.lowest = others.masked_fill(roles.is_digit, _FAR_BELOW)[:, None]
        self.highest = self.lowest.masked_fill(self.lowest == _FAR_BELOW, tables.shape[3] - 1)
        self.documents = None if starts is None else starts.to(roles.part.device).cumsum(1)
        self.columns = None if self.gates is None else Columns.of(roles, self.places[0], self.documents)

    def bias(self, queries: slice) -> Bias:
        _, heads, _, size = self.tables.shape
        local, global_, left, chain = _head_counts(self.options, heads)
        own = self.places[:, :, queries, None] - (_NEAR + self.options["below"])
        buckets = list((self.places[:, :, None] - own).clamp_(self.lowest, self.highest)[:, :, None])  # (B, 1, Q, K)
        apart, search = None, None
        if self.documents is not None:
            apart = self.documents[:, None, queries, None] != self.documents[:, None, None]
            buckets[0] = buckets[0].masked_fill(apart, _NO_BIAS)
        # Far digits are hidden. A global head instead gets -log(their count), so that together they weigh as one.
        offsets = torch.zeros(len(buckets[0]), heads, own.shape[2], size, device=own.device)
        for far in (_FAR_BELOW, size - 1):
            seen = (buckets[0] == far).tril_(queries.start).sum(3, dtype=torch.float32)
            offsets[..., far] = _HIDDEN
            offsets[:, local : local + global_, :, far] = -seen.clamp_(min=1).log_()
        if self.columns is not None:
            search = self.columns.searched(self.roles, self.places[0], queries)
            buckets.append(self.lowest[:, None] + search.seen.long())  # from _FAR_BELOW to _NEAR
        if torch.is_grad_enabled():  # in training, each batch has other sizes
            buckets, offsets = [of_any_size(each, 0, 2, 3) for each in buckets], of_any_size(offsets, 0, 2)
            if search is not None:
                search = Search(of_any_size(search.pairs, 0, 2), *(of_any_size(each, 0, 2, 3) for each in search[1:]))
        groups = (local + global_, left, chain)[: len(buckets)]
        return Bias(tuple(buckets), groups, offsets, self.tables, apart, search, self.gates)


def attention_shape(config: Any) -> tuple[int, int]:
    """The layers and the heads of each, from any model's config."""
    text = config.get_text_config()
    return text.num_hidden_layers, text.num_attention_heads


def _head_counts(options: Options, heads: int) -> tuple[int, int, int, int]:
    """Local, global, left and chain, in the order in which they stand. The last two leave at least one local head."""
    global_ = min(options["global_heads"], heads)
    left = min(options["left_heads"], max(heads - global_ - 1, 0))
    chain = min(options["chain_heads"], max(heads - global_ - left - 1, 0))
    return heads - global_ - left - chain, global_, left, chain


def _peaked(options: Options, layers: int, heads: int) -> Tensor:
    """(layers, heads, weights) to start from: each head but the global ones looks mostly at one d.

    Local heads take d = 0, -1 and -2 in turn in the first layer, and -1, -2 and -3 in the others. Left ones take -1.
    """
    local, global_, _, chain = _head_counts(options, heads)
    peaks = -(torch.arange(heads) % 3) - (torch.arange(layers) > 0).long()[:, None]
    peaks[:, local:] = -1
    away = (torch.arange(-options["below"], options["above"] + 1) - peaks[..., None]).abs()
    tables = F.pad(torch.tensor([3, 0.5, -2])[away.clamp(max=2)], (_STORED_NEAR, 0))
    tables[:, :local, _STORED_EXPONENT] = -2
    tables[:, local : local + global_] = 0
    tables[:, heads - chain :, _STORED_NEAR] = 3  # the one bucket of a search
    return tables


class PlaceAttention(nn.Module):
    """Its weights: the biases, and vectors that tell a digit how near it is to the point and to its number's start."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.options: Options = config.place_attention
        layers, heads = attention_shape(config)
        self.tables = nn.Parameter(_peaked(self.options, layers, heads) / GAIN) if self.options["bias"] else None
        chain = _head_counts(self.options, heads)[3] * self.options["bias"]
        self.gates = nn.Parameter(torch.zeros(layers, GATES, chain)) if chain else None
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
        return added, {ROLES: packed}, PositionsAndBias(self.options, *self._weights())

    def _weights(self) -> tuple[Tensor | None, Tensor | None]:
        """Reentrant checkpointing goes back through these once for each layer, so no step may save a tensor."""
        if self.tables is None:
            return None, None
        first, far_above, near = self.tables[:, :, None].tensor_split([_STORED_NEAR - 1, _STORED_NEAR], 3)
        by_bucket = torch.cat([torch.zeros_like(far_above), first, near, far_above], 3)
        return by_bucket, None if self.gates is None else self.gates.clone()
