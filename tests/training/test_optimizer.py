import copy

import torch
from torch.testing import assert_close
from transformers import TrainingArguments

from numvalue.training.optimizer import MuonAdamW, muon_optimizer, split_parameters
from numvalue.training.recipe import Muon


def test_the_steps_equal_those_of_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(8, 16), (8, 16), (24, 8), (5,)]]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizers = [
        MuonAdamW([{"params": ours[:3], "muon_momentum": 0.9}, {"params": ours[3:]}], lr=0.1, weight_decay=0.05),
        torch.optim.Muon(theirs[:3], lr=0.1, momentum=0.9, weight_decay=0.05),
        torch.optim.AdamW(theirs[3:], lr=0.1, weight_decay=0.05),
    ]

    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()

    assert_close(ours[3], theirs[3])
    for one, other, before in zip(ours[:3], theirs[:3], start[:3], strict=True):
        assert (one - other).norm() < 0.04 * (other - before).norm()  # theirs is computed in bfloat16


def test_muon_gets_only_the_blocks_matrices(make_model):
    model = make_model()
    names = {weight: name for name, weight in model.named_parameters()}

    parts = {part: [names[weight] for weight in weights] for part, weights in split_parameters(model).items()}

    assert parts["embeddings"] == ["backbone.model.embed_tokens.weight"]
    assert len(parts["matrices"]) == 14 and all(".layers." in name for name in parts["matrices"])
    assert sum(map(len, parts.values())) == len(names)


def test_a_transposed_layer_takes_the_step_of_a_linear_one(make_backbone):
    model = make_backbone("gpt2", n_inner=128)
    optimizer = muon_optimizer(model, Muon(weight_decay=0), TrainingArguments(use_cpu=True))
    mlp = model.transformer.h[0].mlp
    before = [layer.weight.detach().clone() for layer in (mlp.c_fc, mlp.c_proj)]
    mlp.c_fc.weight.grad = torch.randn(32, 128)
    mlp.c_proj.weight.grad = mlp.c_fc.weight.grad.T.clone()

    optimizer.step()

    assert_close(mlp.c_fc.weight - before[0], 2 * (mlp.c_proj.weight - before[1]).T)  # 2 = sqrt(128 / 32)
