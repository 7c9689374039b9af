"""Tiny random models of many families, each from attach to reload."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import numvalue
from numvalue.modeling.backbone import packing

ATTENTION = """llama qwen2 qwen3 gpt2 gpt_neo gpt_neox gptj gpt_bigcode codegen opt opt:narrow gemma gemma2 gemma3_text
gemma3n_text gemma4_text phi phi3 mistral falcon bloom mpt granite cohere cohere2 olmo olmo2 olmo3 stablelm starcoder2
smollm3 glm4 xglm biogpt ctrl nemotron exaone4 minicpm3"""
EXPERTS = "qwen2_moe qwen3_moe phimoe mixtral granitemoe olmoe deepseek_v3 gpt_oss llama4_text"
RECURRENT = "mamba mamba2 falcon_mamba rwkv recurrent_gemma jamba bamba falcon_h1 lfm2 qwen3_next qwen3_5_text"
UNPACKED = "bloom mpt"  # these too cannot keep packed documents apart
OLDER = Version(transformers.__version__) < Version("5.27")  # in which more families are refused

# A family takes those of these keys that its config has.
SIZES = {
    32: "hidden_size n_embd d_model word_embed_proj_dim attention_hidden_size lru_width mamba_d_ssm",
    48: "intermediate_size intermediate_size_mlp ffn_dim dff moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads num_key_value_heads mamba_n_heads num_experts "
    "num_local_experts n_routed_experts rotary_dim qk_rope_head_dim qk_nope_head_dim altup_num_inputs laurel_rank",
    5: "sliding_window window_size attention_window_size attention_chunk_size",
    8: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank state_size mamba_d_state mamba_d_head chunk_size "
    "mamba_chunk_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "opt:narrow": {"word_embed_proj_dim": 16},
    "gemma3_text": MIXED,
    "gemma3n_text": {**MIXED, "activation_sparsity_pattern": [0.95, 0.0]},
    "gemma4_text": MIXED,
    "cohere2": MIXED,
    "olmo3": MIXED,
    "exaone4": MIXED,
    "phimoe": {"router_jitter_noise": 0.0},
    "deepseek_v3": {"head_dim": 4},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": LINEAR,
    "qwen3_5_text": LINEAR,
}
ROWS = [("12.5 + 7 + 100 =", " 19.5 or 3"), ("it is -3 =", " 7/13"), ("1 + 1 + 1 + 1 + 1 =", " no")]


def tiny(family, vocab_size):
    cls = CONFIG_MAPPING[family.split(":")[0]]
    known = cls().to_dict()
    values = {key: size for size, keys in SIZES.items() for key in keys.split()}
    values.update({key: 0.0 for key in known if "drop" in key and isinstance(known[key], float)})
    values.update(vocab_size=vocab_size, vocab_size_per_layer_input=vocab_size, initializer_range=0.2, init_std=0.2)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = cls(**{**{key: value for key, value in values.items() if key in known}, **ids, **OWN.get(family, {})})
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def trained(model, batch, second_pass):
    model.config.second_pass = second_pass
    model.train().zero_grad()
    torch.manual_seed(0)
    loss = model(**batch).loss
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def decoded(model, tokenizer, prompts, **options):
    """The logits of each step, with each row made to write two numbers."""
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    answer, width = tokenizer.encode(" 19 or 3 "), inputs["input_ids"].shape[1]
    output = model.eval().generate(
        **inputs,
        max_new_tokens=len(answer),
        prefix_allowed_tokens_fn=lambda row, ids: [answer[len(ids) - width]],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize("family", f"{ATTENTION} {EXPERTS} {RECURRENT}".split())
def test_a_family_attaches_trains_generates_and_reloads(family, base_tokenizer, encode, tmp_path):
    backbone = tiny(family, len(base_tokenizer))
    words = torch.tensor([base_tokenizer.encode("it is so and so")])
    before = copy.deepcopy(backbone)(input_ids=words).logits

    model, tokenizer = numvalue.attach(backbone, base_tokenizer, encoder_size=16)

    assert_close(model(words).logits[..., :-1], before)
    first, other = (model(**encode(("12 + 7 =", answer))).logits[:, :-2] for answer in (" 21", " 85"))
    assert_close(first, other)  # the answer's value is hidden,
    assert not torch.allclose(model(**encode(("13 + 7 =", " 21"))).logits[:, 0], first[:, 0])  # the prompt's is not

    plain, (loss, gradients) = (trained(model, encode(*ROWS), way) for way in ("full", "auto"))
    assert model.last_second_pass.kind == ("full" if family in RECURRENT.split() else "shared_prefix")
    assert_close((loss, gradients), plain, atol=2e-4, rtol=1e-3)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert gradients["num_encoder.network.output.weight"].any() and gradients["num_projection.linear.weight"].any()

    texts = [torch.tensor([tokenizer.encode(prompt + answer)]) for prompt, answer in ROWS[:2]]
    packed = torch.cat(texts, 1), None, torch.cat([torch.arange(each.shape[1]) for each in texts])[None]
    assert bool(packing.obstacle(model)) == (family in f"{RECURRENT} {UNPACKED}".split()) or OLDER
    if not packing.obstacle(model):
        assert_close(model.eval()(*packed).logits[:, texts[0].shape[1] :], model(texts[1]).logits, atol=2e-4, rtol=1e-3)

    prompts = [prompt for prompt, _ in ROWS[:2]]
    cached = decoded(model, tokenizer, prompts)
    assert_close(cached, decoded(model, tokenizer, prompts, use_cache=False), atol=2e-4, rtol=1e-3)

    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_close(decoded(*numvalue.load(tmp_path), prompts), cached, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", "gpt2 opt bloom mpt gpt_neo gemma3_text mixtral mamba rwkv bamba lfm2".split())  # noqa: SIM905
def test_a_family_drops_given_digits(family, base_tokenizer, encode):
    model, tokenizer = numvalue.attach(tiny(family, len(base_tokenizer)), base_tokenizer, given_digits=False)
    prompts, close = [prompt for prompt, _ in ROWS[:2]], {"atol": 2e-4, "rtol": 1e-3}

    batch = encode(*ROWS)
    together = model(batch["input_ids"], batch["attention_mask"], given_mask=batch["labels"] == -100).logits
    cached = decoded(model, tokenizer, prompts)

    for index, row in enumerate(ROWS[:2]):
        alone = model(**encode(row)).logits[0]
        assert_close(together[index, : len(alone)], alone, **close)
        assert_close(cached[0, index], alone[len(tokenizer.encode(row[0])) - 1], **close)
    assert_close(cached, decoded(model, tokenizer, prompts, use_cache=False), **close)


@pytest.mark.parametrize("family", "gpt2 gpt_neox gptj opt gemma3_text mistral deepseek_v3 gpt_oss lfm2".split())  # noqa: SIM905
def test_a_family_takes_place_attention(family, base_tokenizer, encode, tmp_path):
    if OLDER and family == "gptj":
        pytest.skip("this transformers passes no bias to GPT-J's layers, so attach refuses it")
    backbone = tiny(family, len(base_tokenizer))
    words = torch.tensor([base_tokenizer.encode("it is so and so")])
    before = copy.deepcopy(backbone)(input_ids=words).logits

    model, tokenizer = numvalue.attach(backbone, base_tokenizer, encoder_size=16, place_attention=True)

    assert_close(model(words).logits[..., :-1], before)
    plain, fast = (trained(model, encode(*ROWS), way) for way in ("full", "auto"))
    assert_close(fast, plain, atol=2e-4, rtol=1e-3)
    assert fast[1]["num_attention.tables"][-1].any()
    prompts = [prompt for prompt, _ in ROWS[:2]]
    cached = decoded(model, tokenizer, prompts)
    assert_close(cached, decoded(model, tokenizer, prompts, use_cache=False), atol=2e-4, rtol=1e-3)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_close(decoded(loaded, tokenizer, prompts), cached, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "reason"), [("mamba", "lacks attention"), ("bloom", "position_ids"), ("xglm", "lacks|does not pass")]
)
def test_a_family_that_cannot_take_place_attention_is_refused_and_left_as_it_was(family, reason, base_tokenizer):
    backbone = tiny(family, len(base_tokenizer)).train()

    with pytest.raises(numvalue.NumValueError, match=f"cannot take place_attention: .*({reason})"):
        numvalue.attach(backbone, base_tokenizer, place_attention=True)

    assert len(backbone.get_input_embeddings().weight) == len(base_tokenizer)
    assert all(each.training and not each._forward_pre_hooks for each in backbone.modules())


@pytest.mark.parametrize("family", ["gpt2", "bloom", "gemma2", *RECURRENT.split()])
def test_a_numbers_distribution_is_the_same_without_the_cache(family, base_tokenizer):
    model, tokenizer = numvalue.attach(tiny(family, len(base_tokenizer)), base_tokenizer, encoder_size=16)

    def run():
        options = {"samples": 24, "max_new_tokens": 3, "min_mass": 0}
        return numvalue.predict_numbers(model, tokenizer, [ROWS[0][0]], **options)[0].probabilities

    cached = run()
    model.register_forward_hook(lambda module, args, output: type(output)(logits=output.logits))

    assert cached == pytest.approx(run(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "message"), [("bert", "see later ones"), ("xlnet", "cannot place"), ("deepseek_v4", "with a new token")]
)
def test_a_backbone_that_cannot_work_is_refused_and_left_as_it_was(base_tokenizer, family, message):
    backbone = tiny(family, len(base_tokenizer)).train()

    with pytest.raises(numvalue.NumValueError, match=message):
        numvalue.attach(backbone, base_tokenizer)

    assert backbone.training and backbone.config.vocab_size == len(base_tokenizer)


@pytest.mark.parametrize("answer", [" 19", " no"])
def test_the_router_loss_of_a_mixture_of_experts_is_added(make_backbone, make_model, encode, answer):
    backbone = make_backbone("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    model, batch = make_model(backbone), encode(("12 + 7 =", answer), ("so it is 1 + 1 + 1 =", " no"))

    plain, fast = (trained(model, batch, way) for way in ("full", "auto"))
    out = model(**batch)

    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    assert_close(out.loss, sum(out.loss_terms.values()))
    words = encode(("it is", " so and so"))
    assert_close(model(**words).loss_terms["router"], 0.5 * backbone(**words).aux_loss)
