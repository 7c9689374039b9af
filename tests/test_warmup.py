import peft
import pytest
import torch

import numvalue


def step(model, optimizer, batch):
    model.train()(**batch).loss.backward()
    gradients = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizer.step()
    optimizer.zero_grad()
    changes = {name: weight - before[name] for name, weight in model.named_parameters()}
    return {name: change for name, change in changes.items() if change.any()}, gradients


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("phi", False)])
def test_only_our_parts_move_and_then_all_do(kind, tied, make_model, make_backbone, encode):
    model, batch = make_model(make_backbone(kind, tie_word_embeddings=tied)), encode(("12 + 7 =", " 19"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    head = set(model.get_output_embeddings().parameters())

    with numvalue.warm_up(model):
        for _ in range(10):
            changes, gradients = step(model, optimizer, batch)
    for tensors in (changes, gradients):  # gradients too, since clipping reads them
        assert {name.split(".")[0] for name, each in tensors.items() if each.any()} == {
            "backbone",
            "num_encoder",
            "num_projection",
        }
        for name, each in tensors.items():
            if name.startswith("backbone") and each.any():
                assert model.get_parameter(name) in head
                assert each.nonzero()[:, 0].unique().tolist() == [model.config.num_token_id]

    changes, _ = step(model, optimizer, batch)
    own = {name: change for name, change in changes.items() if name.startswith("backbone")}
    assert len(own) == len(list(model.backbone.parameters()))
    assert max(change.abs().max() for change in own.values()) < 0.012  # a first step of Adam is the rate, and decay


def test_under_lora_the_row_moves_and_the_lora_matrices_wait(make_model, encode):
    model, batch = make_model(), encode(("12 + 7 =", " 19"))
    model = peft.get_peft_model(model, numvalue.lora_config(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with numvalue.warm_up(model):
        during = " ".join(step(model, optimizer, batch)[0])

    assert (
        all(part in during for part in ("num_encoder", "num_projection", "trainable_tokens")) and "lora_" not in during
    )
    assert "lora_B" in " ".join(step(model, optimizer, batch)[0])


def test_a_plain_model_is_refused(make_backbone):
    with pytest.raises(numvalue.NumValueError, match="has none"), numvalue.warm_up(make_backbone()):
        pass
