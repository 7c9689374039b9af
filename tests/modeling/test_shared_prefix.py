import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from numvalue import NumValueError
from numvalue.modeling.workarounds import CACHE

ROWS = [
    ("12.5 + 7 + 100 + 100 =", " 19.5 or 3"),
    ("it is -3 =", " 7/13"),
    ("1 + 1 + 1 =", " no"),
    ("a", " 1 and so on"),
]
DROPOUT_OFF = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
DYNAMIC_ROPE = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
ROBERTA = {"is_decoder": True, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def step(model, batch, second_pass="auto", **inputs):
    """The logits, the terms and the gradients; and the shape that each pass ran."""
    shapes = []
    model.config.second_pass = second_pass
    model.train().zero_grad()
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        out = model(**batch, **inputs)
    out.loss.backward()
    assert out.get(CACHE) is None
    assert model.last_second_pass.tokens == sum(shape.numel() for shape in shapes[1:])
    logits = None if out.logits is None else out.logits[batch["attention_mask"] == 1]
    return (logits, out.loss_terms, {name: each.grad for name, each in model.named_parameters()}), shapes


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("family", "config", "sharing"),
    [
        ("llama", {}, "by row"),
        ("gpt2", DROPOUT_OFF, "by row"),
        ("opt", {"dropout": 0, "word_embed_proj_dim": 32}, "by row"),
        ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}, "by row"),
        ("gpt_neo", {"window_size": 4, "attention_types": [[["global", "local"], 1]]}, "by row"),
        ("bloom", {}, "one column"),
        ("llama", DYNAMIC_ROPE, "one column"),
        ("llama4_text", {"floor_scale": 4, "no_rope_layer_interval": 2, "intermediate_size_mlp": 48}, "one column"),
        ("roberta", ROBERTA, "none"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "none"),
    ],
)
def test_the_shared_prefix_equals_two_full_passes(make_backbone, make_model, encode, family, config, sharing, side):
    model, batch = make_model(make_backbone(family, **config), losses={"ntl_was": 1}), encode(*ROWS, side=side)

    plain, (whole, again) = step(model, batch, "full")
    fast, (_, rerun) = step(model, batch)

    assert whole == again
    assert model.last_second_pass.kind == ("full" if sharing == "none" else "shared_prefix")
    assert (rerun == whole) == (sharing == "none")
    if side == "right" and sharing == "by row":  # the longest answer sets the width, which is rounded up
        assert rerun == (4, 12) and 8 < (batch["labels"] >= 0).sum(1).max() <= 12
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(
        st.tuples(st.text("a 12.", max_size=12), st.text("a 12", min_size=2, max_size=6)), min_size=1, max_size=4
    ),
    side=st.sampled_from(["left", "right"]),
    positions=st.booleans(),
)
def test_any_batch_gives_the_reference_with_or_without_logits(make_backbone, make_model, encode, rows, side, positions):
    options = {"place_values": True, "emitted_places": True, "place_attention": len(rows) % 2 == 0}
    model = make_model(make_backbone("mistral", sliding_window=5), **options)
    batch = encode(*rows, side=side)
    if positions:
        batch["position_ids"] = 2 * batch["attention_mask"].cumsum(1)

    plain, fast = step(model, batch, "full")[0], step(model, batch)[0]
    loss_only = step(model, batch, loss_only=True)[0]

    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    assert_close(loss_only, (None, *plain[1:]), atol=1e-4, rtol=1e-4)


def test_in_eval_mode_the_logits_at_padding_are_the_projected_ones_too(model, encode):
    fast = model(**encode(*ROWS)).logits
    assert model.last_second_pass.kind == ("shared_prefix" if model.config.given_digits else "full")
    model.config.second_pass = "full"

    assert_close(fast, model(**encode(*ROWS)).logits, atol=1e-4, rtol=1e-4)


def test_the_user_can_see_why_nothing_was_shared(make_model, encode):
    model, batch = make_model().train(), encode(*ROWS)

    def seen(**inputs):
        model(**{**batch, **inputs})
        return model.last_second_pass.kind, model.last_second_pass.reason

    assert seen(output_hidden_states=False) == ("shared_prefix", "")
    assert seen(output_hidden_states=True) == ("full", "the call has output_hidden_states")
    assert seen(use_cache=True) == ("full", "a cache is to be returned")
    assert seen(**encode(("1 + 1 =", " no"))) == ("none", "no number is emitted")
    model.gradient_checkpointing_enable()
    assert seen() == ("full", "gradient checkpointing keeps no cache")


def test_loss_only_builds_no_logits_for_a_position_without_a_label(model, encode):
    batch, built = encode(*ROWS), []
    model.get_output_embeddings().register_forward_hook(lambda _, args, logits: built.append(logits.shape[:-1].numel()))

    model.train()(**batch, loss_only=True)

    assert built == [(batch["labels"] >= 0).sum()] * (2 if model.config.projection else 1)
    with pytest.raises(NumValueError, match="Pass labels too"):
        model(batch["input_ids"], loss_only=True)


def test_the_first_logits_are_gone_before_the_second_are_built(make_model, encode):
    model, batch, built, alive = make_model(losses={"ntl_was": 1}).train(), encode(*ROWS), [], []

    def note(module, args, logits):
        alive.extend(not each.expired() for each in built)
        built.append(torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage()))

    model.get_output_embeddings().register_forward_hook(note)
    model(**{**batch, "labels": batch["input_ids"]})

    assert alive == [False]


@pytest.mark.parametrize("options", [{}, {"losses": {"ntl_was": 1}, "heads": {"size": 1}, "place_attention": True}])
def test_a_compiled_model_equals_the_eager_one_and_stays_within_the_limit_of_graphs(
    make_backbone, make_model, encode, options
):
    model, graphs, counts = make_model(make_backbone(num_hidden_layers=1), **options).train(), [], []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    products = [[(12, 3), (7, 8)], [(450, 21), (9, 9)], [(4, 5), (6, 7)], [(1234, 5678), (1, 2)], [(12, 3)] * 3]
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for pairs in products:
            batch = encode(*((f"{a} * {b} =", f" {a * b}") for a, b in pairs))
            losses = [each(**batch, loss_only=True).loss for each in (compiled, model)]
            counts.append(len(graphs))

            assert_close(*((loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses))
    torch.compiler.reset()

    assert counts[0] > 0 and counts[1] == counts[-2]
