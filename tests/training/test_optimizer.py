import copy

import pytest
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

    parts = {part: [names[each] for each in weights] for part, weights in split_parameters(model)._asdict().items()}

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


EXPERTS = {
    "qwen3_moe": ({"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 48}, False),
    "gpt_oss": ({"num_local_experts": 2, "num_experts_per_tok": 1}, True),
    "llama4_text": ({"num_local_experts": 2, "intermediate_size_mlp": 48}, True),
}


def with_gradients(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return model


@pytest.mark.parametrize("family", EXPERTS)
def test_each_expert_takes_the_step_of_a_linear_layer(make_backbone, family):
    config, transposed = EXPERTS[family]
    model = with_gradients(make_backbone(family, num_hidden_layers=1, **config))
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]

    def as_linear(tensors):
        return [matrix for each in tensors for matrix in (each.mT if transposed else each).detach().clone()]

    alone = as_linear(stacks)
    for weight, gradient in zip(alone, as_linear(each.grad for each in stacks), strict=True):
        weight.grad = gradient

    muon_optimizer(model, Muon(), TrainingArguments(use_cpu=True)).step()
    MuonAdamW([{"params": alone, "muon_momentum": 0.95}], lr=0.01, weight_decay=0.05).step()

    assert len(alone) == 4
    assert_close(as_linear(stacks), alone)
    matrices = set(split_parameters(model).matrices)
    assert not any(weight in matrices for name, weight in model.named_parameters() if "bias" in name)


def test_a_convolution_is_no_stack_of_experts():
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3), torch.nn.Linear(4, 4))
    model.config, model.get_output_embeddings = None, torch.nn.Identity

    assert split_parameters(model).matrices == [model[1].weight]


@pytest.mark.parametrize("experts_in_muon", [False, True])
def test_a_stored_optimizer_goes_on_with_its_own_groups(make_backbone, experts_in_muon):
    model = with_gradients(make_backbone("qwen3_moe", **EXPERTS["qwen3_moe"][0]))
    stored = muon_optimizer(model, Muon(), arguments := TrainingArguments(use_cpu=True))
    if not experts_in_muon:
        _, rest, _, muon = stored.param_groups
        del muon["takes_experts"]
        muon["params"] = [each for each in muon["params"] if each.ndim == 2]
        rest["params"][:0] = [each for each in model.parameters() if each.ndim == 3]
    stored.step()
    other = copy.deepcopy(model)
    for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
        ours.grad = theirs.grad
    resumed = muon_optimizer(other, Muon(), arguments)

    resumed.load_state_dict(copy.deepcopy(stored.state_dict()))

    stored.step(), resumed.step()
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
