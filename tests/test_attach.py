import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import numvalue
from numvalue import NumValueError
from numvalue.modeling.options import OPTIONS

ROW = ("12.5 + -7e3 =", " 19.5/3")
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt2": {},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 2},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 48},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
}


@pytest.fixture
def saved(make_model, tokenizer, tmp_path):
    make_model().save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_backbone_attaches_trains_generates_and_reloads(family, make_backbone, base_tokenizer, encode, tmp_path):
    backbone = make_backbone(family, **FAMILIES[family])
    words = encode(("no numbers", " here"))["input_ids"]
    before = backbone(words).logits
    model, tokenizer = numvalue.attach(backbone, base_tokenizer)
    assert_close(model(words).logits[..., :-1], before)

    model.train()(**encode(ROW)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.eval().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)

    assert_close(reloaded(**encode(ROW)).logits, model(**encode(ROW)).logits)
    tied = [each.get_input_embeddings().weight is each.get_output_embeddings().weight for each in (model, reloaded)]
    assert tied[0] == tied[1]
    prompt = AutoTokenizer.from_pretrained(tmp_path)(ROW[0], return_tensors="pt")
    assert prompt["input_ids"].tolist() == [tokenizer.encode(ROW[0])]
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options["sequence_bias"] = [[[model.config.num_token_id], 100.0]]
    cached, uncached = (reloaded.generate(**prompt, **options, use_cache=use).logits for use in (True, False))
    assert_close(cached, uncached, atol=1e-4, rtol=1e-4)


def test_reloaded_equals_saved_with_its_settings(make_model, tokenizer, encode, tmp_path):
    model = make_model(
        encoder="mlp",
        place_values=True,
        emitted_places=True,
        rec_weight=0.25,
        max_integer_digits=40,
        overflow="fallback",
    )
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    reloaded, _ = numvalue.load(tmp_path)

    assert_close(reloaded.train()(**encode(ROW)).loss, model.train()(**encode(ROW)).loss, rtol=0, atol=0)
    assert (reloaded.config.overflow, reloaded.generation_config.max_new_tokens) == ("fallback", 7)
    assert reloaded.config.vocab_size == len(tokenizer)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".py"}


def test_loading_options_reach_the_backbone(saved, encode):
    model, _ = numvalue.load(saved, dtype=torch.bfloat16, attn_implementation="eager", device_map="cpu")

    assert {weight.dtype for weight in model.backbone.parameters()} == {torch.bfloat16}
    assert model.backbone.config._attn_implementation == "eager"
    assert model(**encode(ROW)).loss.isfinite()


def test_a_process_without_extras_that_never_imported_numvalue_loads_and_saves(saved, encode, run_python, tmp_path):
    code = """
import importlib, sys, torch
sys.modules.update(trl=None, peft=None, lm_eval=None, datasets=None)
from transformers import AutoModelForCausalLM, AutoTokenizer
try:
    AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=False)
    sys.exit("loaded as something else")
except ValueError:
    assert "numvalue" not in sys.modules
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
assert not {"numvalue.training", "numvalue.eval"} & set(sys.modules)
model.save_pretrained("again")
print(model(**tokenizer("12 + 7 = 19", return_tensors="pt")).logits[0, -1].tolist())
sys.modules["numvalue"].score, sys.modules["numvalue"].evaluate
for name in ("trl", "lm_eval"):
    try:
        importlib.import_module(f"numvalue.integrations.{name}")
    except ImportError as error:
        print(error)
"""
    shown, trl, harness = run_python(code, saved).splitlines()

    assert "pip install 'PATH_TO_CLONE[trl]'" in trl and "numvalue[lm-eval] @ git+" in harness
    logits = torch.tensor(json.loads(shown))
    assert_close(logits, numvalue.load(saved)[0](encode(("12 + 7 = 19", ""))["input_ids"]).logits[0, -1])
    assert [path.name for path in (tmp_path / "again").glob("*.py")] == ["modeling_numvalue.py"]
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (saved, tmp_path / "again"))
    assert after["auto_map"] == before["auto_map"]


def test_weights_missing_from_a_checkpoint_are_initialised(saved):
    weights = load_file(saved / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if ".whole." not in name}
    save_file(kept, saved / "model.safetensors", {"format": "pt"})

    model, _ = numvalue.load(saved)

    assert 0.05 < model.num_encoder.network.whole.weight_hh_l0.std() < 0.25
    assert_close({name: model.state_dict()[name] for name in kept}, kept)


def test_a_model_without_its_token_table_says_so(make_model, encode):
    with pytest.raises(NumValueError, match=r"numvalue\.attach"):
        AutoModelForCausalLM.from_config(make_model().config)(**encode(ROW))


@pytest.mark.parametrize("key", ["format_version", "grammar_version"])
def test_a_newer_format_is_refused_by_name(saved, key):
    config = json.loads((saved / "config.json").read_text())
    assert config[key] == {"format_version": 3, "grammar_version": 2}[key]
    (saved / "config.json").write_text(json.dumps({**config, key: config[key] + 1}))

    with pytest.raises(NumValueError, match=f"{key} is {config[key] + 1}"):
        numvalue.load(saved)


def test_a_tokenizer_that_lost_the_rule_is_refused_at_load(saved, base_tokenizer):
    base_tokenizer.save_pretrained(saved)

    with pytest.raises(NumValueError, match="does not write <num>"):
        numvalue.load(saved)


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(NumValueError, match=r"nowhere: there is no such folder"):
        numvalue.load(tmp_path / "nowhere")
    with pytest.raises(NumValueError, match="save_pretrained"):
        numvalue.load(tmp_path)


def test_attaching_keeps_a_replaced_head_and_needs_no_new_row_if_one_is_spare(make_backbone, make_model):
    backbone = make_backbone(vocab_size=320)
    backbone.lm_head = torch.nn.Linear(32, 320)
    before = copy.deepcopy(backbone.state_dict())

    model = make_model(backbone)

    rows = torch.arange(320) != model.config.num_token_id
    for name, weight in backbone.state_dict().items():
        assert_close(*((each[rows] if len(each) == 320 else each) for each in (weight, before[name])))


def test_a_bfloat16_backbone_keeps_its_float32_buffers(make_backbone, make_model, encode):
    model = make_model(make_backbone(load_options={"dtype": torch.bfloat16})).train()

    model(**encode(ROW)).loss.backward()

    assert model.backbone.model.rotary_emb.inv_freq.dtype == torch.float32
    assert all(weight.grad.dtype == weight.dtype and weight.grad.isfinite().all() for weight in model.parameters())


def test_vectors_match_the_size_of_scaled_embeddings(make_backbone, make_model):
    model = make_model(make_backbone("gemma2"))
    embedding = model.get_input_embeddings()

    size = model.embed_numbers(["12"]).norm().item()

    assert size == pytest.approx(embedding(torch.arange(200)).norm(dim=1).mean().item(), rel=0.05)
    assert size > 3 * embedding.weight.norm(dim=1).mean()


def test_tokens_added_later_end_a_number(model, encode):
    model.resize_token_embeddings(400, mean_resizing=False)
    ids = torch.cat([encode(("12", ""))["input_ids"], torch.tensor([[399]]), encode(("a3", ""))["input_ids"][:, 1:]], 1)

    states = model(ids, output_number_states=True).number_states

    assert_close(states.embedded, model.embed_numbers(["12"]))


def test_mistakes_are_refused_before_the_backbone_changes(make_backbone, make_model, base_tokenizer):
    backbone = make_backbone()
    for arguments, options, message in [
        ((backbone,), {}, "needs the backbone's tokenizer"),
        ((backbone, base_tokenizer), {"encodr": "gru"}, "no option 'encodr'. Did you mean 'encoder'"),
        ((backbone, base_tokenizer), {"rec_weight": -1}, "rec_weight is -1"),
        ((backbone, base_tokenizer), {"overflow": "cut"}, "'error' or 'fallback'"),
        ((backbone, base_tokenizer), {"max_digits": 0}, "max_digits is 0"),
        ((backbone.model, base_tokenizer), {}, "not a causal LM"),
        ((make_backbone(vocab_size=100), base_tokenizer), {}, "the backbone embeds 100"),
        ((make_model(), base_tokenizer), {}, "attached already"),
    ]:
        with pytest.raises(NumValueError, match=message):
            numvalue.attach(*arguments, **options)
    assert backbone.config.vocab_size == len(base_tokenizer)


def test_a_saved_config_does_not_show_the_backbones_folder(make_backbone, base_tokenizer, tmp_path):
    make_backbone().save_pretrained(tmp_path / "private")

    numvalue.attach(tmp_path / "private", base_tokenizer)[0].save_pretrained(tmp_path / "shared")

    assert "private" not in (tmp_path / "shared/config.json").read_text()


@pytest.mark.parametrize(
    "load", [numvalue.load, AutoModelForCausalLM.from_pretrained, numvalue.NumValueForCausalLM.from_pretrained]
)
def test_loading_refuses_to_change_what_the_weights_depend_on(saved, load):
    fixed = {name: option.default for name, option in OPTIONS.items() if not option.free}

    for name, value in {**fixed, "encoder_scale": 5.0, "embedding_rms": 5.0, "grammar_version": 1}.items():
        with pytest.raises(NumValueError, match=f"cannot change {name}"):
            load(saved, **{name: value})
    with pytest.raises(NumValueError, match="overflow is 'cut'"):
        load(saved, overflow="cut")


@pytest.mark.parametrize("call", [numvalue.attach, numvalue.load])
def test_a_mistyped_option_is_not_taken_for_one_of_loading(saved, call):
    with pytest.raises(NumValueError, match="Did you mean 'value_dropout'"):
        call(saved, value_droput=0.1)


def test_an_end_token_that_generate_would_miss_is_pointed_out(make_backbone, make_model, caplog):
    make_model()
    assert "generate() stops" not in caplog.text
    make_model(make_backbone(eos_token_id=2))
    assert "generate() stops at token 2" in caplog.text
