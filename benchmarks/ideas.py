"""Four ideas that are not part of numvalue, as a plugin, so that their trials can be repeated.

    numvalue compare benchmarks/studies/ideas.yaml --plugin benchmarks/ideas.py --out results/ideas

It patches private parts of the model, and is good for NUPA, a built vocabulary and greedy decoding only.
"""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

import numvalue
from numvalue.modeling import passes
from numvalue.modeling.backbone import spread
from numvalue.modeling.compat import CACHE
from numvalue.modeling.encoders import MLPEncoder
from numvalue.modeling.places import PLACES
from numvalue.modeling.values import spelled_texts

Model = numvalue.NumValueForCausalLM
PLANNED = 8  # places on each side of the point


@numvalue.register_encoder("ideas")
class Ideas(MLPEncoder):
    """The MLP encoder, with the options and the weights of three ideas. They need `place_values`.

    emitted_places: the count of whole digits is predicted from proj(h), and gives emitted digits their places.
    plan_weight: the weight of a loss that reads each digit of the coming number from proj(h).
    max_offset: half of the training batches have all places moved by one random offset, up to this.
    """

    def __init__(self, config, emitted_places=False, plan_weight=0.0, max_offset=0):
        config.max_integer_digits = config.max_fraction_digits = PLACES
        super().__init__(config)
        self.plan_weight, self.max_offset = plan_weight, max_offset
        with torch.random.fork_rng():  # the other weights start as they do without these
            self.length = nn.Linear(config.embedding_size, PLACES) if emitted_places else None
            self.plan = nn.Linear(config.embedding_size, 2 * PLANNED * 11) if plan_weight else None


def ideas_of(model):
    return model.encoder.network if isinstance(model.encoder.network, Ideas) else None


def place_vectors(model, ids, lengths):
    """(B, T, E) for the emitted digits. `lengths` (B, T) has the count of whole digits at each emitted `<num>`."""
    if not hasattr(model, "token_kinds"):
        texts = spelled_texts(model.spellings)
        model.token_kinds = torch.tensor([(text.strip().isdigit(), text == ".") for text in texts], device=ids.device)
    digit, point = model.token_kinds[ids].unbind(-1)
    start = (torch.arange(ids.shape[1], device=ids.device) * (ids == model.config.num_token_id)).cummax(1).values

    def since(flags):
        counts = flags.cumsum(1)
        return counts - counts.gather(1, start)

    length, decimals = lengths.gather(1, start), since(digit & (since(point) > 0))
    places = torch.where(decimals > 0, PLACES - 1 + decimals.clamp(max=PLACES), (length - since(digit)).clamp(min=0))
    return model.encoder.places(places) * (digit & (length > 0) & (since(~digit & ~point) == 0))[..., None]


class Stages(passes._Stages):
    """The first pass has the true lengths, as it has f(x). The projected pass has the predicted ones."""

    def __init__(self, model, call):
        super().__init__(model, call)
        self.ideas, self.unplaced = ideas_of(model), self.vectors
        if self.ideas and self.ideas.length:
            counts = [min(len(value.whole), PLACES) if value else 1 for value in self.numbers.values]
            self.lengths = call.input_ids.new_tensor(counts)
            self._place(self.lengths)

    def _place(self, lengths):
        ids = self.call.input_ids
        lengths = spread((lengths * ~self.given)[:, None], self.numbers.rows, self.numbers.starts, ids.shape)
        self.vectors = self.unplaced + place_vectors(self.model, ids, lengths[..., 0])

    def _project(self, states):
        super()._project(states)
        if self.ideas and self.ideas.length:
            self._place(self.ideas.length(self.projected).argmax(1) + 1)

    def output(self, last):
        output = super().output(last)
        if not (self.ideas and self.model.training and self.targets):
            return output
        projected = self.projected[self.labelled]
        if self.ideas.length:
            loss = F.cross_entropy(self.ideas.length(projected), self.lengths[self.labelled] - 1, reduction="sum")
            output.loss_terms["length"] = self.targets.share(loss)
            output.loss = output.loss + output.loss_terms["length"]
        if self.ideas.plan:
            values = [value for value, used in zip(self.numbers.values, self.labelled.tolist(), strict=True) if used]
            text = "".join(  # ":" comes just after "9", and stands for no digit
                each.whole[-PLANNED:].rjust(PLANNED, ":") + each.fraction[:PLANNED].ljust(PLANNED, ":")
                for each in values
            )
            digits = self.call.input_ids.new_tensor(list(text.encode())) - ord("0")
            loss = F.cross_entropy(self.ideas.plan(projected).view(-1, 11), digits, reduction="sum")
            output.loss_terms["plan"] = self.targets.share(loss)
            output.loss = output.loss + self.ideas.plan_weight * output.loss_terms["plan"]
        return output


def read(model, *arguments, original=Model._read):
    numbers, ideas = original(model, *arguments), ideas_of(model)
    if ideas and ideas.max_offset and model.training and torch.rand(()) < 0.5:
        within = numbers.places[2] % PLACES
        numbers.places[2] += (within + torch.randint(ideas.max_offset + 1, ())).clamp(max=PLACES - 1) - within
    return numbers


def prepare(model, input_ids, given_mask=None, original=Model.prepare_inputs_for_generation, **kwargs):
    inputs, ideas = original(model, input_ids, given_mask, **kwargs), ideas_of(model)
    if not (ideas and ideas.length):
        return inputs
    cache, step = kwargs[CACHE], inputs["decoding_step"]
    if kwargs.get("is_first_iteration"):
        cache.lengths = torch.zeros_like(input_ids)
        return inputs
    is_num = input_ids[:, -1:] == model.config.num_token_id
    lengths = 0 if step.vectors is None else ideas.length(step.vectors).argmax(2) + 1
    cache.lengths = torch.cat([cache.lengths, lengths * is_num], 1)
    vectors = place_vectors(model, input_ids, cache.lengths)[:, -1:] + (0 if step.vectors is None else step.vectors)
    return {**inputs, "decoding_step": replace(step, vectors=vectors)}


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


passes._Stages, Model._read, Model.prepare_inputs_for_generation = Stages, read, prepare
AutoConfig.register(LoopedConfig.model_type, LoopedConfig)
AutoModelForCausalLM.register(LoopedConfig, Looped)
