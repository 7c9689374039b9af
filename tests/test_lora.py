import dataclasses
import json
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.quantizers import AutoHfQuantizer

import numvalue
from numvalue import NumValueError

PAIRS = (("12 + 7 =", " 19"), ("it is 3 and", " 4"))
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}  # bitsandbytes works in blocks of 64


@pytest.fixture
def save_backbone(make_backbone, base_tokenizer, tmp_path):
    def save(*arguments, **config):
        make_backbone(*arguments, **config).save_pretrained(tmp_path / "base")
        base_tokenizer.save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return save


@pytest.fixture
def batch(encode):
    return encode(*PAIRS)


def fit(model, batch, steps=3, rate=0.01, enough=0):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    model.train()
    for _ in range(steps):
        output = model(**batch)
        if output.loss_terms["proj"] < enough:
            break
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def adapt(model, **options):
    return peft.get_peft_model(model, numvalue.lora_config(model, **options))


@torch.no_grad()
def logits(model, batch):
    return model(**batch).logits


@pytest.fixture
def trained(save_backbone, batch, tmp_path):
    """A trained adapter, which is saved in `adapter`."""
    model = fit(adapt(numvalue.attach(save_backbone(), encoder_size=16)[0]), batch)
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.parametrize(
    ("kind", "tied"), [("llama", False), ("llama", True), ("gpt2", True), ("phi", False), ("mixtral", False)]
)
def test_an_adapter_holds_our_parts_and_survives_loading_and_merging(kind, tied, save_backbone, batch, tmp_path):
    options = {
        "encoder": "mlp",
        "place_values": True,
        "emitted_places": True,
        "place_attention": tied,
        "rec_weight": 0.5,
        "cross_entropy": "tfidf",
    }
    model, tokenizer = numvalue.attach(save_backbone(kind, tie_word_embeddings=tied), encoder_size=16, **options)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    model = fit(adapt(model), batch)
    tokenizer.chat_template, model.generation_config.top_k, model.generation_config.do_sample = "{{ 1 }}", 3, True
    expected = logits(model, batch)

    model.save_pretrained(tmp_path / "adapter")
    loaded, loaded_tokenizer = numvalue.load(tmp_path / "adapter")
    torch.testing.assert_close(logits(loaded, batch), expected, rtol=0, atol=0)
    assert (loaded.config.rec_weight, loaded.generation_config.top_k) == (0.5, 3)
    assert loaded_tokenizer.chat_template == "{{ 1 }}"
    stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert not any(weight.shape == (len(tokenizer), 32) for weight in stored.values())

    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged, batch), expected, rtol=1e-4, atol=1e-4)
    after = merged.state_dict()
    assert after.keys() == before.keys()
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"backbone", "num_encoder", "num_projection", "objective", *["num_attention"] * tied}
    rows = (before["backbone.lm_head.weight"] != after["backbone.lm_head.weight"]).any(1)
    assert rows.nonzero().flatten().tolist() == [merged.config.num_token_id]
    assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == tied


def test_a_loaded_adapter_trains_further_and_is_saved_alike(trained, batch, tmp_path):
    model = fit(numvalue.load(tmp_path / "adapter", overflow="fallback")[0], batch)
    model.save_pretrained(tmp_path / "further")

    again = numvalue.load(tmp_path / "further")[0]
    assert torch.equal(logits(again, batch), logits(model, batch))
    assert not torch.allclose(logits(again, batch), logits(trained, batch))
    assert again.config.overflow == "fallback"
    assert len({(tmp_path / name / "adapter_model.safetensors").stat().st_size for name in ("adapter", "further")}) == 1


def test_the_fast_output_row_agrees_with_pefts_own(save_backbone, batch):
    model = fit(adapt(numvalue.attach(save_backbone("phi"), encoder_size=16)[0]), batch)
    layer, states = model.get_output_embeddings().token_adapter, torch.randn(2, 3, 32, requires_grad=True)
    layer.base_layer.bias.data.normal_()
    inputs = (states, layer.trainable_tokens_delta["default"])

    fast, plain = layer(states), type(layer).forward(layer, states)

    assert "forward" in vars(layer)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (fast, plain)))


@pytest.mark.parametrize("targets", [None, ["q_proj"], r"model\.layers\.1\..*_proj"])
def test_a_plain_model_gets_the_same_targets(targets, make_backbone, make_model):
    plain, ours = (
        adapt(each, target_modules=targets).targeted_module_names for each in (make_backbone(), make_model())
    )

    assert plain and [f"backbone.{name}" for name in plain] == ours


def test_pefts_own_loaders_raise_over_the_plain_backbone(trained, batch, tmp_path):
    for load in (
        peft.AutoPeftModelForCausalLM.from_pretrained,
        AutoModelForCausalLM.from_pretrained,
        lambda folder: peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), folder),
    ):
        with pytest.raises(ValueError, match=r"backbone\.lm_head"):
            load(str(tmp_path / "adapter"))

    attached = numvalue.attach(tmp_path / "base", encoder_size=16)[0]
    same = peft.PeftModel.from_pretrained(attached, tmp_path / "adapter")
    assert torch.equal(logits(same, batch), logits(trained, batch))


def test_an_adapter_over_a_checkpoint_loads_with_peft_too(make_model, tokenizer, batch, tmp_path):
    make_model().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model = fit(adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base")), batch)
    model.save_pretrained(tmp_path / "adapter")

    ours = numvalue.load(tmp_path / "adapter", rec_weight=0.25)[0]
    for loaded in (ours, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")):
        assert torch.equal(logits(loaded, batch), logits(model, batch))
    assert ours.config.rec_weight == 0.25
    with pytest.warns(UserWarning, match="does not train the encoder"):
        checkpoint = numvalue.load(tmp_path / "base")[0]
        fit(peft.get_peft_model(checkpoint, peft.LoraConfig(target_modules=["q_proj"])), batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the encoder, the projection, the <num> output row frozen"),
        ({"modules_to_save": ["num_encoder", "num_projection"]}, "leaves the <num> output row frozen"),
        ({"modules_to_save": ["num_encoder", "num_projection"], "trainable_token_indices": [3]}, "output row frozen"),
        ({"modules_to_save": ["num_encoder", "num_projection", "lm_head"]}, "without what it takes to load"),
    ],
)
def test_another_config_is_refused_at_the_first_step(options, message, make_model, batch):
    model = peft.get_peft_model(make_model(), peft.LoraConfig(target_modules=["q_proj"], **options))

    with pytest.raises(NumValueError, match=f"{message}.*lora_config"):
        fit(model, batch)


def test_an_adapter_on_the_backbone_alone_is_refused(make_model, batch):
    model = make_model()
    model.backbone.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))

    with pytest.raises(NumValueError, match="output row frozen"):
        fit(model, batch)


def test_a_changed_copy_of_the_config_still_saves_all(save_backbone, batch, tmp_path):
    model = numvalue.attach(save_backbone())[0]
    fit(peft.get_peft_model(model, dataclasses.replace(numvalue.lora_config(model), r=2)), batch).save_pretrained(
        tmp_path / "adapter"
    )

    assert numvalue.load(tmp_path / "adapter")[0].peft_config["default"].r == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": 0}, "r is 0"),
        ({"lora_alhpa": 3}, "Did you mean 'lora_alpha'"),
        ({"modules_to_save": ["lm_head"]}, "trains the <num> row"),
        ({"use_dora": True, "lora_bias": True}, "peft refuses"),
    ],
)
def test_bad_options_are_refused(options, message, make_model):
    with pytest.raises(NumValueError, match=message):
        numvalue.lora_config(make_model(), **options)


def test_a_backbone_with_a_module_named_like_ours_is_refused(make_model):
    model = make_model()
    model.backbone.model.encoder = torch.nn.Linear(2, 2)  # as in a vision tower
    assert "model.encoder" in numvalue.lora_config(model).target_modules
    model.backbone.model.num_encoder = torch.nn.Linear(2, 2)

    with pytest.raises(NumValueError, match=r"model\.num_encoder"):
        numvalue.lora_config(model)


def test_a_missing_peft_gets_the_install_command(trained, make_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)

    for call in (lambda: numvalue.lora_config(make_model()), lambda: numvalue.load(tmp_path / "adapter")):
        with pytest.raises(NumValueError, match=r"pip install .*\[peft\]"):
            call()


def test_a_moved_or_changed_backbone_is_noticed(trained, batch, tmp_path, caplog):
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(NumValueError, match=r"needs its backbone.*backbone="):
        numvalue.load(tmp_path / "adapter")
    other = AutoModelForCausalLM.from_pretrained(tmp_path / "moved")
    for backbone in (tmp_path / "moved", AutoModelForCausalLM.from_pretrained(tmp_path / "moved")):
        found = numvalue.load(tmp_path / "adapter", backbone=backbone)[0]
        assert torch.equal(logits(found, batch), logits(trained, batch))

    for weight in other.parameters():
        weight.data *= 1.001
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(NumValueError, match="trained over other weights"):
        numvalue.load(tmp_path / "adapter")
    numvalue.load(tmp_path / "adapter", backbone=tmp_path / "base")
    assert "trained over other weights" in caplog.text


def test_a_backbone_without_a_name_must_be_handed_in(make_model, make_backbone, batch, tmp_path, caplog):
    model = fit(adapt(make_model()), batch)
    model.save_pretrained(tmp_path)

    assert "names no backbone" in caplog.text
    with pytest.raises(NumValueError, match="names no backbone"):
        numvalue.load(tmp_path)
    assert torch.equal(logits(numvalue.load(tmp_path, backbone=make_backbone())[0], batch), logits(model, batch))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("numvalue_adapter.json", json.dumps({"format_version": 2}), "format_version is 2"),
        ("numvalue_adapter.json", "{", "is damaged"),
        ("numvalue_adapter.json", None, "lacks numvalue_adapter.json"),
        ("adapter_model.safetensors", "cut", "is damaged"),
        ("adapter_model.safetensors", None, "has no adapter_model.safetensors"),
        ("adapter_config.json", "{", "is damaged"),
        ("tokenizer_config.json", None, "lost its tokenizer"),
    ],
)
def test_a_damaged_adapter_is_refused(name, content, message, trained, tmp_path):
    path = tmp_path / "adapter" / name
    path.unlink() if content is None else path.write_text(content)

    with pytest.raises(NumValueError, match=message):
        numvalue.load(tmp_path / "adapter")


def test_an_adapter_without_its_record_loads_over_an_attached_model(trained, batch, tmp_path):
    (tmp_path / "adapter/numvalue_adapter.json").unlink()

    loaded = numvalue.load(tmp_path / "adapter", backbone=numvalue.attach(tmp_path / "base", encoder_size=16)[0])[0]

    assert torch.equal(logits(loaded, batch), logits(trained, batch))


def test_over_bfloat16_the_whole_adapter_trains_in_float32(save_backbone, batch, tmp_path):
    model = fit(adapt(numvalue.attach(save_backbone(), dtype=torch.bfloat16)[0]), batch)
    model.save_pretrained(tmp_path / "adapter")
    loaded, tokenizer = numvalue.load(tmp_path / "adapter")

    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert torch.equal(logits(loaded, batch), logits(model, batch))
    assert numvalue.complete(loaded, tokenizer, ["12 + 7 ="]) == numvalue.complete(model, tokenizer, ["12 + 7 ="])
    assert numvalue.load(tmp_path / "adapter", dtype=torch.float32)[0].backbone.dtype == torch.float32


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_qlora_trains_and_loads_quantised(bits, save_backbone, batch, tmp_path):
    quantization = BitsAndBytesConfig(**{bits: True}, bnb_4bit_quant_type="nf4")
    model = numvalue.attach(save_backbone(**WIDE), quantization_config=quantization, device_map="cpu")[0]
    model = adapt(model).eval()
    before = model(**batch).loss

    assert fit(model, batch, steps=8)(**batch).loss < before / 2
    model.save_pretrained(tmp_path / "adapter")
    loaded = numvalue.load(tmp_path / "adapter")[0]
    assert type(loaded.backbone.model.layers[0].mlp.up_proj).__module__.endswith("bnb")
    torch.testing.assert_close(logits(loaded, batch), logits(model, batch))
    merged = numvalue.load(tmp_path / "adapter", quantization_config=None)[0].merge_and_unload()
    merged.save_pretrained(tmp_path / "whole")
    assert merged(**batch).loss < before / 2


def test_other_quantisations_are_refused(save_backbone, make_backbone, make_model):
    everything = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["o_proj"])
    with pytest.raises(NumValueError, match="output layer is quantised"):
        numvalue.attach(save_backbone(**WIDE), quantization_config=everything, device_map="cpu")

    backbone = make_backbone()
    backbone.hf_quantizer = AutoHfQuantizer.from_config(FineGrainedFP8Config())
    with pytest.raises(NumValueError, match="only over bitsandbytes"):
        make_model(backbone)


def test_a_quantised_checkpoint_keeps_our_parts_whole(save_backbone, batch, tmp_path):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    base = save_backbone(**WIDE)
    for name, loading in (("whole", {}), ("quantised", options)):
        torch.manual_seed(0)
        model, tokenizer = numvalue.attach(base, **loading)
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)

    saved = numvalue.load(tmp_path / "quantised", device_map="cpu")[0]
    torch.testing.assert_close(logits(saved, batch), logits(model, batch))
    late = numvalue.load(tmp_path / "whole", **options)[0]
    assert [type(each).__name__ for each in (late.num_projection.linear, late.num_encoder.network.output)] == [
        "Linear"
    ] * 2
    assert type(late.backbone.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"


@pytest.mark.parametrize(("target", "tied"), [("lm_head", False), ("embed_tokens", True)])
def test_a_target_that_holds_the_output_weights_is_refused(save_backbone, target, tied):
    model = numvalue.attach(save_backbone(tie_word_embeddings=tied))[0]

    with pytest.raises(NumValueError, match=f"cannot target .*{target}"):
        numvalue.lora_config(model, target_modules=["q_proj", target])


def test_a_backbone_takes_only_one_adapter(trained, base_tokenizer, batch, tmp_path):
    backbone = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    first = numvalue.load(tmp_path / "adapter", backbone=backbone)[0]

    with pytest.raises(NumValueError, match="holds an adapter already"):
        numvalue.load(tmp_path / "adapter", backbone=backbone)
    with pytest.raises(NumValueError, match="holds an adapter already"):
        numvalue.attach(backbone, base_tokenizer)
    torch.testing.assert_close(logits(first, batch), logits(trained, batch))


def test_an_adapter_with_an_added_token_loads(save_backbone, batch, tmp_path):
    model, tokenizer = numvalue.attach(save_backbone(), encoder_size=16)
    tokenizer.add_special_tokens({"sep_token": "[SEP]"})
    model.resize_token_embeddings(len(tokenizer))
    model = fit(adapt(model), batch)
    model.save_pretrained(tmp_path / "adapter")

    loaded = numvalue.load(tmp_path / "adapter")[0]

    torch.testing.assert_close(logits(loaded, batch)[..., :-1], logits(model, batch)[..., :-1])


def test_an_adapter_over_changed_weights_is_warned_of_before_training(trained, caplog):
    assert "no longer those" not in caplog.text

    adapt(trained.merge_and_unload())

    assert "no longer those" in caplog.text


def test_a_disabled_adapter_gives_the_same_after_loading(trained, batch, tmp_path):
    def disabled(model):
        with model.disable_adapter():
            return logits(model, batch)

    torch.testing.assert_close(disabled(numvalue.load(tmp_path / "adapter")[0]), disabled(trained))
    (tmp_path / "adapter/numvalue_start.safetensors").unlink()  # an adapter may lack it
    torch.testing.assert_close(*(disabled(numvalue.load(tmp_path / "adapter")[0]) for _ in range(2)))


def test_an_adapter_remembers_its_backbones_subfolder(save_backbone, batch, tmp_path):
    save_backbone()
    model = fit(adapt(numvalue.attach(tmp_path, subfolder="base", encoder_size=16)[0]), batch)
    model.save_pretrained(tmp_path / "adapter")

    torch.testing.assert_close(logits(numvalue.load(tmp_path / "adapter")[0], batch), logits(model, batch))


@pytest.mark.parametrize(
    ("tied", "early", "layer"), [(True, True, "embed_tokens"), (False, False, "lm_head"), (True, False, None)]
)
def test_a_users_own_tokens_are_learned_saved_and_merged(save_backbone, tmp_path, tied, early, layer):
    pair = numvalue.load(save_backbone(tie_word_embeddings=tied))
    model, tokenizer = pair if early else numvalue.attach(*pair, encoder_size=16)
    tokenizer.add_tokens(["<up>", "<down>"])
    model.resize_token_embeddings(len(tokenizer))
    model, tokenizer = numvalue.attach(model, tokenizer, encoder_size=16) if early else (model, tokenizer)
    own = tokenizer.convert_tokens_to_ids(["<up>", "<down>"])
    ids = tokenizer(["rise:<up> 1", "fall:<down> 2"], return_tensors="pt")["input_ids"]
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(ids.shape[1]) >= 5, -100)}

    model = fit(adapt(model, trainable_token_indices={layer: own} if layer else own), batch, steps=60, enough=0.05)
    model.save_pretrained(tmp_path / "adapter")
    loaded, expected = numvalue.load(tmp_path / "adapter")[0], logits(model, batch)

    assert expected[:, 4].argmax(1).tolist() == own
    torch.testing.assert_close(logits(loaded, batch), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = numvalue.NumValueForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged, batch), expected, atol=1e-4, rtol=1e-4)
