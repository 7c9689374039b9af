import pytest
import torch

import numvalue
from numvalue.calculator.programs import ARITHMETIC


@pytest.fixture
def make_calculator(make_backbone, base_tokenizer):
    """A head that always writes: the expression before an `=`, and elsewhere what its random weights pick."""

    def make(backbone=None, **options):
        backbone = make_backbone() if backbone is None else backbone
        model = numvalue.attach_calculator(backbone, base_tokenizer, width=16, **options)[0]
        head = model.calculator_head
        with torch.no_grad():
            head.gate.bias.fill_(5)
            head.pointers.weight.mul_(20)
            head.operations.bias[0] = 8
            head.operations.bias[1 + len(ARITHMETIC)] = 30
        return model.eval()

    return make


@pytest.fixture
def calculator(make_calculator):
    return make_calculator()


@pytest.fixture
def write(base_tokenizer):
    """What a model writes after a prompt and a space. A random backbone would not choose to begin a number."""

    def run(model, prompt, count=24, **options):
        ids = torch.tensor([base_tokenizer.encode(prompt + " ")])
        return base_tokenizer.decode(model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :])

    return run
