"""What matters on an accelerator, counted or imitated on the CPU."""

import copy
from itertools import islice

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import numvalue
from numvalue.data import nupa
from numvalue.losses.vocabulary import Choice, Vocabulary
from numvalue.modeling.numbers.digits import NumberDigits
from numvalue.numerals import parse_numeral

PAIRS = [("it is 1234 and 12 + 7 =", " 19"), ("it is 3.5 and 4 =", " 7.5")]
READS = {"cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}


class Reads(TorchFunctionMode):
    """The calls that would wait for a device, outside the backbone."""

    def __init__(self, backbone):
        super().__init__()
        self.names, self.inside = [], False
        backbone.register_forward_pre_hook(lambda *_: setattr(self, "inside", True))
        backbone.register_forward_hook(lambda *_: setattr(self, "inside", False))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        masked = function.__name__ == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.names += [function.__name__] * ((function.__name__ in READS or masked) and not self.inside)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"encoder": "mlp", "place_values": True, "emitted_places": True, "losses": {"ntl_was": 0.3}}, 1),
        ({"encoder": "quantile", "given_digits": False, "heads": {"mixture": 1}}, 1),
        ({"place_attention": True, "projection": False}, 2),
        ({"place_attention": True}, 3),
    ],
)
def test_a_training_forward_seldom_reads_from_the_device(make_model, encode, options, count):
    model, batch = make_model(**options).train(), encode(*PAIRS)
    model(**batch)  # the first call copies the tables

    with Reads(model.backbone) as reads:
        model(**batch, loss_only=True)

    assert reads.names == ["cpu"] * count


def test_batches_of_one_shape_make_few_shapes_of_second_pass(make_model, encode):
    model, shapes, stream = make_model(encoder="constant").train(), set(), nupa.stream(max_length=7)
    model.backbone.model.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.add((kwargs["input_ids"].shape, kwargs["attention_mask"].shape)),
        with_kwargs=True,
    )
    with torch.no_grad():
        for _ in range(100):
            batch = encode(*((each.prompt[-30:], each.completion) for each in islice(stream, 3)))
            padding = (0, 72 - batch["labels"].shape[1])
            padded = {
                name: torch.nn.functional.pad(each, padding, value=-100 * (name == "labels"))
                for name, each in batch.items()
            }
            model(**padded, loss_only=True)

    assert 2 < len(shapes) <= 1 + 8  # one is the first pass's


def test_the_gru_equals_torchs_and_never_calls_it(make_model, monkeypatch):
    ours, theirs = make_model().num_encoder.network.whole, torch.nn.GRU(10, 16)
    theirs.load_state_dict(ours.state_dict())
    numbers = NumberDigits.of([parse_numeral(text) for text in ("12", "98765", "4", "30")], torch.device("cpu"))
    rows = [torch.nn.functional.one_hot(row[row >= 0], 10).float() for row in numbers.whole]
    expected = torch.stack([theirs(row)[1][0] for row in rows])
    monkeypatch.setattr(torch.nn.GRU, "forward", None)

    found = ours(numbers.whole, (numbers.whole >= 0).sum(1).numpy())

    assert_close(found, expected)
    gradients = [
        torch.autograd.grad(each.square().sum(), list(gru.parameters()))
        for each, gru in ((found, ours), (expected, theirs))
    ]
    assert_close(*gradients)


def test_our_parts_stay_float32_over_a_bf16_backbone(make_model, make_backbone, encode, tmp_path):
    model = make_model(make_backbone(load_options={"dtype": torch.bfloat16}), place_attention=True)
    model.save_pretrained(tmp_path)
    loaded = numvalue.NumValueForCausalLM.from_pretrained(tmp_path)

    for each in (model, loaded):
        assert {weight.dtype for part in each.parts().values() for weight in part.parameters()} == {torch.float32}
        assert each.dtype == each(**encode(*PAIRS)).logits.dtype == torch.bfloat16
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_offloading_leaves_the_logits_as_they_are(model, encode, tmp_path):
    model.save_pretrained(tmp_path / "model")
    options = {"device_map": "auto", "max_memory": {"cpu": "90KB"}, "offload_folder": tmp_path / "disk"}
    loaded = numvalue.NumValueForCausalLM.from_pretrained(tmp_path / "model", **options)
    batch = encode(*PAIRS)

    assert loaded.hf_device_map.get("num_encoder", loaded.hf_device_map.get("")) == "disk"
    assert_close(loaded(**batch).logits, model(**batch).logits)
    prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 3}
    assert_close(loaded.generate(**prompt), model.generate(**prompt))


def test_a_backbone_on_the_cpu_is_probed_without_flash_attention(make_model, make_backbone):
    backbone = make_backbone()
    backbone.config._attn_implementation = "flash_attention_2"

    numvalue.modeling.prepare_backbone.add_num_token(backbone, 5, [6])

    assert backbone.config._attn_implementation == "flash_attention_2"


def test_probes_and_scoring_leave_4_bit_layers_trainable(make_model, make_backbone):
    backbone, repacked = make_backbone(), []
    layer = backbone.model.layers[0].mlp.up_proj
    layer.support_avx512bf16_for_cpu = True  # as on bitsandbytes' layers, which then repack in eval mode
    layer.register_forward_pre_hook(lambda *_: repacked.append(layer.support_avx512bf16_for_cpu))

    model = make_model(backbone)
    assert layer.support_avx512bf16_for_cpu
    numvalue.lora_config(model)
    model.eval()(torch.tensor([[5, 6]]))

    assert repacked and not any(repacked)


def test_mps_gets_no_float64(base_tokenizer, monkeypatch):
    moved = []
    monkeypatch.setattr(torch.Tensor, "to", lambda table, device: moved.append(table.dtype) or copy.copy(table))

    Vocabulary.of(base_tokenizer).numbers(Choice(), torch.device("mps"))

    assert set(moved) == {torch.float32, torch.int64}
    with pytest.raises(numvalue.NumValueError, match="float64, which Apple's MPS lacks"):
        numvalue.devices.refuse_mps(torch.device("mps"), "A loss")


@pytest.mark.parametrize("attach", [numvalue.attach, numvalue.attach_calculator, lambda *both: both])
def test_a_model_whose_embeddings_are_on_disk_answers_as_before(make_backbone, base_tokenizer, tmp_path, attach):
    model, tokenizer = attach(make_backbone(tie_word_embeddings=True), base_tokenizer)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    owners = {name.rpartition(".")[0] or name for name in model.state_dict()}
    places = {name: "cpu" if name.endswith(("norm", "spellings", "token_texts")) else "disk" for name in owners}

    loaded, _ = numvalue.load(tmp_path, device_map=places, offload_folder=tmp_path / "disk")

    assert any(weight.is_meta for weight in loaded.parameters())
    asked = tokenizer, ["12 + 7 ="]
    assert numvalue.complete(loaded, *asked, max_new_tokens=3) == numvalue.complete(model, *asked, max_new_tokens=3)
    assert numvalue.score(loaded, *asked, [" 19"]) == pytest.approx(numvalue.score(model, *asked, [" 19"]))
    with pytest.raises(numvalue.NumValueError, match="cannot take output_loading_info"):
        numvalue.load(tmp_path, output_loading_info=True)
    with pytest.raises(numvalue.NumValueError, match="this device_map does not work"):
        numvalue.load(tmp_path, device_map="everywhere")
