"""Random offsets on the place values, an idea that is not part of numvalue, as a plugin for `studies/ideas.yaml`.

Half of the training batches have all places moved by one offset. No public seam reaches the places, so it patches
the model.
"""

import torch

import numvalue
from numvalue.modeling.embedding import ValueEmbedding
from numvalue.modeling.encoders import MLPEncoder
from numvalue.modeling.places import PLACE_COUNT, PLACES


@numvalue.register_encoder("ideas")
class WithOffsets(MLPEncoder):
    """The MLP encoder, which carries the greatest offset as its option."""

    def __init__(self, config, max_offset):
        config.max_integer_digits = config.max_fraction_digits = PLACES
        super().__init__(config)
        self.max_offset = max_offset


def with_offset(encoder, *arguments, original=ValueEmbedding.forward):
    encoded, most = original(encoder, *arguments), getattr(encoder.network, "max_offset", 0)
    if not (most and encoder.training and torch.rand(()) < 0.5):
        return encoded
    rows = torch.arange(PLACE_COUNT)
    moved = (rows % PLACES + torch.randint(most + 1, ())).clamp(max=PLACES - 1)
    return encoded._replace(places=encoded.places[rows - rows % PLACES + moved])


ValueEmbedding.forward = with_offset
