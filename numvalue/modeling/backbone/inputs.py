"""What the backbone is given in one pass: token ids, with our vectors for the numbers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from numvalue.modeling.backbone.dropped_digits import DroppedDigits

#: By the name of the part that keeps it, a state (B, K, D) for each token so far: those in a cache, then a pass's own.
#: Caches, beams and the shared prefix slice it along the first two dimensions, and need not know what it says.
History = Mapping[str, Tensor]


class BackboneInputs(NamedTuple):
    ids: Tensor  #: (B, T)
    mask: Tensor | None = None
    positions: Tensor | None = None
    vectors: Tensor | None = None  #: (B, T, E): they replace the embeddings of `<num>`, and add to the others
    num_token_id: int = -1
    history: History = {}  # noqa: RUF012 (never changed in place)
    #: From these inputs, as they are when the pass runs, to further arguments of the backbone, such as its positions.
    adjust: Callable[["BackboneInputs", Any], dict[str, Any]] | None = None
    dropped: DroppedDigits | None = None  #: with `given_digits=False`
    document_starts: Tensor | None = None  #: in packed rows, (B, T) bool

    def shortened(self, backbone: Any) -> "BackboneInputs":
        """Without the `dropped` digits."""
        if (dropped := self.dropped) is None:
            return self
        ids, vectors = dropped.cut(self.ids), None if self.vectors is None else dropped.cut(self.vectors)
        positions = dropped.positions(self.positions, backbone)
        return BackboneInputs(ids, dropped.mask_for(backbone), positions, vectors, self.num_token_id)
