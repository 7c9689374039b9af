"""Two ideas that are not part of numvalue, as a plugin for `studies/ideas.yaml`: a digit head, and reused layers."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

import numvalue


@numvalue.register_head("digits")
class Digits(nn.Module):
    """Reads each digit of the coming number from h, up to `places` on each side of the point. Class 10 is no digit."""

    def __init__(self, config, places=8):
        super().__init__()
        self.places = places
        with torch.random.fork_rng():  # the run's later draws are those of a run without this head
            self.linear = nn.Linear(config.state_size, 2 * places * 11)

    def forward(self, states):
        return self.linear(F.rms_norm(states, states.shape[1:])).unflatten(1, (-1, 11))

    def loss(self, logits, numbers):
        places = torch.arange(self.places, device=logits.device)
        from_units = (numbers.whole >= 0).sum(1, keepdim=True) - 1 - places
        whole = numbers.whole.gather(1, from_units.clamp(min=0)).where(from_units >= 0, -1)
        fraction = F.pad(numbers.fraction, (0, self.places), value=-1)[:, places]
        return F.cross_entropy(logits.mT, torch.cat([whole, fraction], 1) % 11, reduction="none").sum(1)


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


AutoConfig.register(LoopedConfig.model_type, LoopedConfig)
AutoModelForCausalLM.register(LoopedConfig, Looped)
