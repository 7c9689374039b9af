"""Place attention in blocks of queries."""

from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from numvalue.modeling.place_attention import attention, blocks

MANY_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8}
PAIRS = [("it is 3 and 1234567 + 98765.25 =", " 1333332.25 or 4e2"), ("12 + 7 =", " 19")]


@pytest.fixture
def in_blocks(monkeypatch):
    """Makes all but the shortest rows long, and returns the list of the blocks that attend."""

    def switch():
        attended, rows = [], blocks._attend
        monkeypatch.setattr(attention, "MOST_AT_ONCE", 1)
        monkeypatch.setattr(blocks, "BLOCK", 7)
        monkeypatch.setattr(blocks, "_attend", lambda *args, **kwargs: attended.append(1) or rows(*args, **kwargs))
        return attended

    return switch


@pytest.fixture
def build(make_backbone, make_model):
    def model(kind="llama", implementation="sdpa", **config):
        backbone = make_backbone(kind, {"attn_implementation": implementation}, **MANY_HEADS, **config)
        return make_model(backbone, encoder="mlp", place_attention={"chain_heads": 2})

    return model


def batch_of(form, encode):
    batch = encode(*PAIRS[: 1 if form == "one row" else 2])
    if form != "packed":
        return batch
    real = batch.pop("attention_mask").bool()
    return {name: each[real][None] for name, each in {**batch, "position_ids": real.cumsum(1) - 1}.items()}


@pytest.mark.parametrize(
    ("form", "implementation", "checkpointing"),
    [
        ("one row", "sdpa", None),
        ("padded", "sdpa", None),
        ("packed", "sdpa", None),
        ("padded", "eager", None),
        ("padded", "sdpa", {"use_reentrant": True}),
        ("padded", "sdpa", {"use_reentrant": False}),
    ],
)
def test_blocks_give_the_logits_and_gradients_of_the_whole_mask(
    build, encode, in_blocks, form, implementation, checkpointing
):
    model, batch = build(implementation=implementation).train(), batch_of(form, encode)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)

    def step():
        model.zero_grad()
        output = model(**batch)
        output.loss.backward()
        return output.logits, {name: each.grad for name, each in model.named_parameters()}

    whole, attended = step(), in_blocks()

    assert_close(step(), whole, atol=1e-4, rtol=1e-4)
    assert bool(attended) == (implementation == "sdpa") and model.num_attention.gates.grad.any()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_blocks_fill_a_sliding_cache_as_the_whole_mask_does(build, tokenizer, in_blocks, cache):
    model = build("gemma3_text", layer_types=["sliding_attention", "full_attention"], sliding_window=9)
    prompt = torch.tensor([tokenizer.encode(PAIRS[0][0])])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    whole, attended = model.generate(prompt, cache_implementation=cache, **options).logits, in_blocks()

    assert_close(model.generate(prompt, cache_implementation=cache, **options).logits, whole, atol=1e-4, rtol=1e-4)
    assert attended


@pytest.mark.parametrize("trains", [False, True])
def test_memory_grows_in_step_with_the_row(build, tokenizer, trains):
    model = build(max_position_embeddings=2048, num_hidden_layers=1).train(trains)

    def peak(count):
        ids = torch.tensor([(tokenizer.encode("12 + 7 = 19 and ") * count)[:count]])
        with torch.profiler.profile(profile_memory=True) as profile, torch.set_grad_enabled(trains):
            loss = model(ids, labels=ids.where(torch.arange(count) > count - 9, -100), loss_only=True).loss
            loss.backward() if trains else None
        events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
        return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))

    assert peak(900) < 3.5 * peak(300)  # a whole mask gives nine times


def test_compiled_blocks_of_the_backbone_take_a_long_row(build, encode, in_blocks):
    model, batch = build(num_hidden_layers=1).train(), encode(*PAIRS)
    model.config.second_pass = "full"

    def step():
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, model.num_attention.gates)

    whole, attended = step(), in_blocks()
    model.backbone.model.layers[0].compile(backend="aot_eager")

    assert_close(step(), whole, atol=1e-4, rtol=1e-4)
    assert attended
    torch.compiler.reset()
