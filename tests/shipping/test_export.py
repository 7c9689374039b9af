import base64
import io
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import numvalue
from numvalue import NumValueError
from numvalue.integrations.vllm import PromptEmbedder
from numvalue.shipping import for_vllm

PROMPTS = ["12.5 + 7 =", "it is -1,250 or 3 and", "a <num> alone", "no number", [{"role": "user", "content": "6 x 7?"}]]


def ids_of(tokenizer, prompt):
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    )
    return torch.tensor([tokenizer.encode(text)])


@pytest.mark.parametrize("tied", [False, True])
def test_an_exported_adapter_needs_no_backbone_and_gives_the_same_logits(make_adapter, cli, tied):
    model, tokenizer = make_adapter(tied)

    cli("export", "adapter", "--out", "merged")
    shutil.rmtree("base")

    merged, own = numvalue.load("merged")
    ids = ids_of(own, PROMPTS[-1])
    assert type(merged) is numvalue.NumValueForCausalLM and "numvalue.load(" in Path("merged/README.md").read_text()
    before = model(ids_of(tokenizer, PROMPTS[-1]), given_mask=ids >= 0).logits
    assert_close(merged(ids, given_mask=ids >= 0).logits, before, atol=1e-4, rtol=1e-4)
    assert "is in use" in cli("export", "merged", "--out", "merged", status=2).err


def test_an_exported_run_leaves_its_data_and_its_pickles_behind(cli):
    cli("train", "tiny.yaml", "--out", "run", "--set", "method.heads={size: 1}")

    cli("export", "run", "--out", "out")

    assert {path.suffix for path in Path("out").rglob("*")} == {".json", ".safetensors", ".py", ".md"}
    assert all("module that registers `size`." in Path(name, "README.md").read_text() for name in ("run", "out"))
    card = Path("out/README.md").read_text()
    assert "on the run's test set: exact_match" in card and "recipe.yaml" not in card
    assert_close(numvalue.load("out")[0].state_dict(), numvalue.load("run")[0].state_dict())


@pytest.mark.parametrize(
    "options",
    [{"tied": True}, {"place_values": True}, {"given_digits": False, "encoder": "mlp"}, {"num_token": False}],
    ids=str,
)
def test_the_bare_backbone_on_our_embeddings_decodes_as_the_model_does(make_adapter, cli, options):
    model, tokenizer = make_adapter(**{"projection": False, **options})
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}

    def writes_a_num(ids, scores):
        writes_a_num.calls += 1
        return scores.index_fill(1, torch.tensor(len(tokenizer) - 1), 1e4) if writes_a_num.calls % 12 == 3 else scores

    writes_a_num.calls, settings["logits_processor"] = 0, [writes_a_num]
    cli("export", "adapter", "--for", "vllm", "--out", "out")
    backbone, embedder = AutoModelForCausalLM.from_pretrained("out"), PromptEmbedder("out")

    assert type(backbone).__name__ == "LlamaForCausalLM"
    for prompt, given, sent in zip(
        PROMPTS, embedder.for_llm(PROMPTS), embedder.for_server(PROMPTS)["prompt_embeds"], strict=True
    ):
        ours = model.generate(input_ids=ids_of(tokenizer, prompt), **settings).logits
        theirs = backbone.generate(inputs_embeds=given["prompt_embeds"][None], **settings).logits
        assert_close(theirs, ours, atol=1e-3, rtol=1e-3)
        assert_close(torch.load(io.BytesIO(base64.b64decode(sent))), given["prompt_embeds"])
    assert "exported for vLLM" in cli("generate", "out", "1 +", status=2).err
    with pytest.raises(NumValueError, match=r"prompts\[0\]: .* encoder holds|the row has"):
        embedder.for_llm(["9" * 2000])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "projection=True"),
        ({"projection": False, "place_values": True, "emitted_places": True}, "with emitted_places:"),
        ({"projection": False, "place_attention": True}, "with place_attention:"),
    ],
)
def test_what_vllm_cannot_run_is_refused_by_name(make_model, tokenizer, cli, options, named):
    make_model(**options).save_pretrained("model")
    tokenizer.save_pretrained("model")

    message = cli("export", "model", "--for", "vllm", "--out", "out", status=2).err

    assert named in message and "numvalue serve" in message and not Path("out").exists()
    with pytest.raises(NumValueError, match="no export for vLLM"):
        PromptEmbedder("model")


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("lfm2", {}, "ties the output layer"),
        ("lfm2_moe", {}, "ties the output layer"),
        ("zamba2", {}, "ties the output layer"),
        ("gemma4_text", {}, "hidden_size_per_layer_input"),
        ("gemma4_text", {"num_token": False}, "hidden_size_per_layer_input"),
    ],
)
def test_a_family_that_vllm_would_run_wrongly_is_refused(kind, options, named):
    with pytest.raises(NumValueError, match=named):
        for_vllm.check(numvalue.NumValueConfig(text_config=AutoConfig.for_model(kind), projection=False, **options))


def test_without_per_layer_embeddings_or_without_our_parts_such_a_family_is_exported():
    without = AutoConfig.for_model("gemma4_text", hidden_size_per_layer_input=0)

    for_vllm.check(numvalue.NumValueConfig(text_config=without, projection=False))
    for_vllm.check(AutoConfig.for_model("lfm2"))


def test_an_embedding_layer_that_would_change_the_row_of_num_is_refused(make_model, tokenizer, tmp_path):
    model = make_model(projection=False)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, rows: torch.nn.functional.normalize(rows, dim=-1))

    with pytest.raises(NumValueError, match="changes each embedding"):
        for_vllm.save(model, tokenizer, tmp_path)


@pytest.mark.parametrize("flags", [[], ["--for", "vllm"]], ids=str)
def test_an_export_keeps_the_cards_facts_and_takes_the_dtype(make_adapter, cli, flags):
    model, tokenizer = make_adapter(projection=False)
    card = ModelCard.load("adapter/README.md")
    card.data.base_model, card.data.license = "someone/base", "mit"
    card.text = f"\n# Sums\n\nexact_match 0.875\n{card.text}\nMind the units.\n"
    card.save("adapter/README.md")
    assert "LoRA adapter" in card.text

    cli("export", "adapter", "--out", "out", "--dtype", "bfloat16", *flags)

    card = ModelCard.load("out/README.md")
    assert (card.data.base_model, card.data.license, card.data.library_name) == ("someone/base", "mit", "transformers")
    assert "exact_match 0.875" in card.text and "Mind the units." in card.text and "LoRA" not in card.text
    assert ("PromptEmbedder" in card.text, "numvalue.load(" in card.text) == (bool(flags), not flags)
    weights = load_file("out/model.safetensors")
    assert {each.dtype for name, each in weights.items() if "layers" in name or "embed_tokens" in name} == {
        torch.bfloat16
    }
    ids = ids_of(tokenizer, "12.5 + 7 =")
    exported = AutoModelForCausalLM.from_pretrained("out")
    if flags:
        logits = exported(inputs_embeds=PromptEmbedder("out").for_llm(["12.5 + 7 ="])[0]["prompt_embeds"][None]).logits
    else:
        logits = exported(ids, given_mask=ids >= 0).logits
    assert exported.dtype == torch.bfloat16
    assert_close(logits.float(), model(ids, given_mask=ids >= 0).logits, atol=0.3, rtol=0)
