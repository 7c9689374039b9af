import base64
import io
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import numvalue
from numvalue import NumValueError
from numvalue.integrations.vllm import PromptEmbedder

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
    assert_close(merged(ids).logits, model(ids_of(tokenizer, PROMPTS[-1])).logits, atol=1e-4, rtol=1e-4)
    assert "is in use" in cli("export", "merged", "--out", "merged", status=2).err


def test_an_exported_run_leaves_its_data_and_its_pickles_behind(cli):
    cli("train", "tiny.yaml", "--out", "run", "--set", "method.heads={size: 1}")

    cli("export", "run", "--out", "out")

    assert {path.suffix for path in Path("out").rglob("*")} == {".json", ".safetensors", ".py", ".md"}
    assert all("module that registers `size`." in Path(name, "README.md").read_text() for name in ("run", "out"))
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
