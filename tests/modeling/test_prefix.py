import pytest
from torch.testing import assert_close

from numvalue.modeling.compat import CACHE

ROWS = [("12.5 + 7 =", " 19.5 or 3"), ("it is -3 and 4e2 =", " 7/13"), ("1 + 1 + 1 =", " no")]
DROPOUT_OFF = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}


def step(model, batch, **inputs):
    """The logits, the gradients, and how many columns each pass ran."""
    widths = []
    model.train().zero_grad()
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        out = model(**batch, **inputs)
    out.loss.backward()
    assert out.get(CACHE) is None
    real = batch["attention_mask"] == 1
    return (out.logits[real], out.loss_terms, {name: each.grad for name, each in model.named_parameters()}), widths


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("family", "config", "shares"),
    [
        ("llama", {}, True),
        ("gpt2", DROPOUT_OFF, True),
        ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}, True),
        ("bloom", {}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_the_shared_prefix_equals_two_full_passes(make_backbone, make_model, encode, family, config, shares, side):
    model, batch = make_model(make_backbone(family, **config)), encode(*ROWS, side=side)
    total = batch["input_ids"].shape[1]

    fast, widths = step(model, batch)
    plain, plain_widths = step(model, batch, output_hidden_states=True)

    assert plain_widths == [total, total]
    assert (widths[1] < total) == shares
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)


def test_given_positions_are_cut_with_the_tokens(model, encode):
    batch = encode(*ROWS, side="left")
    batch["position_ids"] = 2 * batch["attention_mask"].cumsum(1)

    (fast, widths), (plain, _) = step(model, batch), step(model, batch, output_hidden_states=True)

    assert widths[1] < widths[0]
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
