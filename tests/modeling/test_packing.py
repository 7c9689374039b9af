import pytest
import torch
from torch.testing import assert_close
from transformers import DataCollatorWithFlattening

from numvalue import NumValueError

# A document ends in digits and the next begins with some, with and without a <num> of its own.
PAIRS = [("12 + 7 =", " 19"), ("305.5 and 4", " are 309"), ("<nonum>77 is", " -8"), ("", "6,000 or 5"), ("it", " is")]
OPTIONS = {
    "gru": {},
    "emitted places": {"encoder": "mlp", "place_values": True, "emitted_places": True},
    "place attention": {"encoder": "mlp", "place_attention": True},
    "one pass": {"encoder": "mlp", "place_attention": {"global_heads": 0, "left_heads": 0}, "projection": False},
    "heads and losses": {"heads": {"size": 1}, "losses": {"ntl_was": 1, "ntl_number": 1}},
    "no num": {"num_token": False},
}


def flat(padded):
    rows = zip(padded["input_ids"], padded["labels"], padded["attention_mask"].bool(), strict=True)
    batch = DataCollatorWithFlattening()([{"input_ids": ids[real], "labels": own[real]} for ids, own, real in rows])
    return {**batch, "labels": padded["labels"][padded["attention_mask"].bool()][None]}  # also at the first tokens


def gradients(model, batch):
    model.train().zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output.loss_terms, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_packed_rows_give_the_logits_losses_and_gradients_of_padded_ones(make_model, encode, base_tokenizer, options):
    model, padded = make_model(**options), encode(*PAIRS)
    if not model.config.num_token:
        for ids in (padded["input_ids"], padded["labels"]):
            ids[ids >= len(base_tokenizer)] = base_tokenizer.encode("1")[0]
    packed, real = flat(padded), padded["attention_mask"].bool()

    logits = model.eval()(**packed).logits[0]
    assert_close(logits, model(**padded).logits[real], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits, model(packed["input_ids"], labels=packed["labels"]).logits[0], atol=0.01)
    assert_close(gradients(model, packed), gradients(model, padded), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_mask_beside_the_positions_keeps_the_documents_apart(make_model, encode, side):
    model, packed = make_model(), flat(encode(*PAIRS))
    packed = {name: packed[name] for name in ("input_ids", "position_ids")} | {"given_mask": packed["labels"] < 0}
    padding, real = ((3, 0), slice(3, None)) if side == "left" else ((0, 3), slice(-3))
    masked = {**packed, "attention_mask": torch.ones_like(packed["input_ids"])}
    masked = {name: torch.nn.functional.pad(each, padding) for name, each in masked.items()}

    assert_close(model(**masked).logits[:, real], model(**packed).logits, atol=1e-4, rtol=1e-4)


def test_what_cannot_keep_documents_apart_is_refused(make_model, make_backbone, encode):
    packed = flat(encode(*PAIRS))
    bounds = DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)
    llama4 = {"intermediate_size_mlp": 8, "num_local_experts": 1, "num_hidden_layers": 1}
    chunked = make_model(make_backbone("llama4_text", attention_chunk_size=6, **llama4), place_attention=True)

    for model, batch, message in [
        (chunked, packed, "chunks of attention would not start again"),
        (make_model(make_backbone("llama4_text", floor_scale=8, **llama4)), packed, "from 8 tokens on"),
        (make_model(make_backbone("mamba")), packed, "MambaForCausalLM does not keep"),
        (make_model(given_digits=False), packed, "given_digits=False"),
        (make_model(place_attention={"bias": False}), packed, "its bias, which is off"),
        (make_model(), {**packed, "use_cache": True}, "use_cache=False"),
        (make_model(), bounds([{"input_ids": [5, 6]}] * 2), "Pass those too"),
    ]:
        with pytest.raises(NumValueError, match=message):
            model(**batch)
