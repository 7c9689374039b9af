"""Three ideas that are not part of numvalue, as a plugin, so that their trials can be repeated.

    numvalue compare benchmarks/studies/ideas.yaml --plugin benchmarks/ideas.py --out results/ideas

It patches private parts of the model.
"""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

import numvalue
from numvalue.modeling import passes
from numvalue.modeling.embedding import ValueEmbedding
from numvalue.modeling.encoders import MLPEncoder
from numvalue.modeling.places import PLACE_COUNT, PLACES

PLANNED = 8  # places on each side of the point


@numvalue.register_encoder("ideas")
class Ideas(MLPEncoder):
    """The MLP encoder, with the options and the weights of two ideas.

    plan_weight: the weight of a loss that reads each digit of the coming number from proj(h).
    max_offset: half of the training batches have all places moved by one random offset, up to this.
    constant: f(x) is one vector for every value.
    """

    def __init__(self, config, plan_weight=0.0, max_offset=0, constant=False):
        config.max_integer_digits = config.max_fraction_digits = PLACES
        super().__init__(config)
        self.plan_weight, self.max_offset, self.constant = plan_weight, max_offset, constant
        with torch.random.fork_rng():  # the other weights start as they do without these
            self.plan = nn.Linear(config.embedding_size, 2 * PLANNED * 11) if plan_weight else None

    def forward(self, numbers):
        return self.output.bias.expand(len(numbers.negative), -1) if self.constant else super().forward(numbers)


class Stages(passes._Stages):
    def output(self, last):
        output, ideas = super().output(last), self.model.num_encoder.network
        if getattr(ideas, "plan", None) and self.model.training and self.targets:
            values = [value for value, used in zip(self.numbers.values, self.labelled.tolist(), strict=True) if used]
            text = "".join(  # ":" comes just after "9", and stands for no digit
                each.whole[-PLANNED:].rjust(PLANNED, ":") + each.fraction[:PLANNED].ljust(PLANNED, ":")
                for each in values
            )
            digits = self.call.input_ids.new_tensor(list(text.encode())) - ord("0")
            loss = F.cross_entropy(ideas.plan(self.projected[self.labelled]).view(-1, 11), digits, reduction="sum")
            output.loss_terms["plan"] = self.targets.share(loss)
            output.loss = output.loss + ideas.plan_weight * output.loss_terms["plan"]
        return output


def with_offset(encoder, *arguments, original=ValueEmbedding.forward):
    encoded, most = original(encoder, *arguments), getattr(encoder.network, "max_offset", 0)
    if not (most and encoder.training and torch.rand(()) < 0.5):
        return encoded
    rows = torch.arange(PLACE_COUNT)
    moved = (rows % PLACES + torch.randint(most + 1, ())).clamp(max=PLACES - 1)
    return encoded._replace(places=encoded.places[rows - rows % PLACES + moved])


class Loop(nn.ModuleList):
    """Goes round its layers for as long as a slice asks. Each visit has its own place in the cache."""

    def __getitem__(self, visits):
        layers = list(self)
        for visit in range(visits.stop):
            layers[visit % len(layers)].self_attn.layer_idx = visit
            yield layers[visit % len(layers)]


class LoopedConfig(Qwen3Config):
    model_type = "looped_qwen3"


class Looped(Qwen3ForCausalLM):
    """Reused layers: half of `num_hidden_layers`, each run twice."""

    config_class = LoopedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers = Loop(self.model.layers[: config.num_hidden_layers // 2])


passes._Stages, ValueEmbedding.forward = Stages, with_offset
AutoConfig.register(LoopedConfig.model_type, LoopedConfig)
AutoModelForCausalLM.register(LoopedConfig, Looped)
