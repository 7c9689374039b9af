"""Against a mock hub: pushes land in a cache folder of the test's own, and loads read it with the network off."""

import hashlib
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from huggingface_hub import HfApi, ModelCard, constants
from huggingface_hub.errors import EntryNotFoundError

import numvalue
from numvalue import NumValueError

PICKLES = {".bin", ".pt", ".pth", ".pkl"}


class Hub:
    def __init__(self, cache):
        self.cache, self.commits = cache, 0

    def folder(self, name, revision="main"):
        repository = self.cache / f"models--{name.replace('/', '--')}"
        ref = repository / "refs" / revision
        return repository / "snapshots" / (ref.read_text() if ref.exists() else "none")

    def create_commit(self, repo_id, operations, revision=None, **_):
        self.commits += 1
        before = self.folder(repo_id, revision or "main")
        after = before.with_name(hashlib.sha1(bytes(self.commits)).hexdigest())
        shutil.copytree(before, after) if before.exists() else after.mkdir(parents=True)
        for operation in operations:
            with operation.as_file() as file:
                (after / operation.path_in_repo).write_bytes(file.read())
        (after.parents[1] / "refs").mkdir(exist_ok=True)
        (after.parents[1] / "refs" / (revision or "main")).write_text(after.name)

    def card(self, name):
        return (self.folder(name) / "README.md").read_text()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub, load_card = Hub(tmp_path / "hub"), ModelCard.load

    def card(source, **_):
        path = Path(source) if Path(source).is_file() else hub.folder(source) / "README.md"
        if not path.exists():
            raise EntryNotFoundError(source)
        return load_card(path)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **options: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(HfApi, "create_branch", lambda *arguments, **options: None)
    monkeypatch.setattr(HfApi, "create_commit", hub.create_commit)
    monkeypatch.setattr(ModelCard, "load", card)
    return hub


@pytest.fixture
def push_backbone(hub, make_backbone, base_tokenizer):
    def push(revision=None, **config):
        backbone = make_backbone(**config)
        backbone.push_to_hub("mock/base", revision=revision)
        base_tokenizer.push_to_hub("mock/base", revision=revision)
        return backbone

    return push


def logits(model, tokenizer):
    return model.eval()(**tokenizer("12 + 7 = 19", return_tensors="pt")).logits


def load_as_the_card_says(hub, name):
    assert "pip install" in hub.card(name) and "More Information Needed" not in hub.card(name)
    assert not {path.suffix for path in hub.folder(name).rglob("*")} & PICKLES
    names = {}
    exec(re.search(r"```python\n(.*?)```", hub.card(name), re.DOTALL)[1], names)
    return names["model"], names["tokenizer"]


@pytest.mark.parametrize("on_saving", [False, True])
def test_a_pushed_checkpoint_loads_as_its_card_says(on_saving, hub, make_model, tokenizer):
    model = make_model()
    model.save_pretrained("copy", push_to_hub=True, repo_id="mock/m") if on_saving else model.push_to_hub("mock/m")
    tokenizer.push_to_hub("mock/m")

    assert torch.equal(logits(*load_as_the_card_says(hub, "mock/m")), logits(model, tokenizer))
    half = numvalue.load("mock/m", dtype=torch.bfloat16, device_map="cpu")[0]
    assert half.backbone.dtype == torch.bfloat16


def test_a_card_that_someone_wrote_is_kept(hub, make_model):
    model = make_model()
    model.push_to_hub("mock/m")
    (hub.folder("mock/m") / "README.md").write_text("---\nlicense: mit\n---\n# Mine\n")

    model.push_to_hub("mock/m")
    model.push_to_hub("mock/m")

    card = hub.card("mock/m")
    assert "license: mit" in card and "# Mine" in card and card.count('numvalue.load("mock/m")') == 1


def test_an_adapter_has_its_own_revision_and_pins_its_backbones(hub, push_backbone):
    push_backbone(initializer_range=0.1)
    wanted = push_backbone("stable")
    model, tokenizer = numvalue.attach("mock/base", revision="stable")
    assert torch.equal(model.backbone.lm_head.weight[:-1], wanted.lm_head.weight)
    model = peft.get_peft_model(model, numvalue.lora_config(model, init_lora_weights=False))
    model.push_to_hub("mock/adapter", revision="first")
    first = logits(model, tokenizer)
    model.num_projection.linear.weight.data.normal_()
    model.push_to_hub("mock/adapter")
    push_backbone("stable", initializer_range=0.3)  # the branch moves on

    assert not torch.allclose(first, logits(model, tokenizer))
    assert torch.equal(logits(*numvalue.load("mock/adapter", revision="first")), first)
    assert torch.equal(logits(*load_as_the_card_says(hub, "mock/adapter")), logits(model, tokenizer))
    assert "base_model: mock/base" in hub.card("mock/adapter") and "[peft]" in hub.card("mock/adapter")


def offloading(name, prefix=""):
    places = dict.fromkeys(["model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places = {prefix + key: place for key, place in {**places, name: "disk"}.items()}
    ours = dict.fromkeys(["num_encoder", "num_projection", "spellings"] if prefix else [], "cpu")
    return {"device_map": {**places, **ours}, "offload_folder": "offload"}


@pytest.mark.filterwarnings("ignore:The following device_map keys")  # accelerate does not expect a buffer there
def test_dtype_and_device_map_reach_the_backbone(hub, push_backbone):
    push_backbone()
    model, tokenizer = numvalue.attach("mock/base")
    model.push_to_hub("mock/m")
    tokenizer.push_to_hub("mock/m")
    expected = logits(model, tokenizer)
    peft.get_peft_model(model, numvalue.lora_config(model)).push_to_hub("mock/adapter")

    whole = numvalue.load("mock/m", dtype=torch.float64, **offloading("model.layers", "backbone."))[0]
    adapter = numvalue.load("mock/adapter", dtype=torch.float64, device_map="cpu")[0]
    attached = numvalue.attach("mock/base", dtype=torch.float64, **offloading("model.layers"))[0]

    assert {each.backbone.dtype for each in (whole, adapter, attached)} == {torch.float64}
    for each in (whole, attached):
        assert next(each.backbone.model.layers.parameters()).is_meta and logits(each, tokenizer).isfinite().all()
    for each in (whole, adapter):
        torch.testing.assert_close(logits(each, tokenizer).float(), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(NumValueError, match="offloads weights"):
        numvalue.load("mock/adapter", **offloading("model.layers"))
    with pytest.raises(NumValueError, match="offloads the embeddings"):
        numvalue.attach("mock/base", **offloading("lm_head"))


@pytest.mark.parametrize("lora", [None, {}])
def test_a_run_is_pushed_without_its_pickles(lora, hub, push_backbone, tiny_recipe):
    push_backbone()
    tiny_recipe.update(backbone={"name": "mock/base"}, lora=lora)
    tiny_recipe["training"].update(max_steps=2, push_to_hub=True, hub_model_id="mock/run")

    run = numvalue.train(tiny_recipe, out="run")

    assert {path.suffix for path in run.folder.rglob("*")} & PICKLES
    assert torch.equal(logits(*load_as_the_card_says(hub, "mock/run")), logits(run.model, run.tokenizer))
    assert not list(hub.folder("mock/run").glob("*.jsonl"))


def test_the_manuals_way_to_share_runs(hub, push_backbone):
    push_backbone()
    page = (Path(__file__).parents[1] / "docs/models.md").read_text(encoding="utf-8")
    attaching, *_, sharing = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = attaching + sharing

    exec(script.replace("distilbert/distilgpt2", "mock/base").replace("USER/", "mock/"), names := {})

    assert names["model"].name_or_path == "mock/my-model" and names["model"].backbone.dtype == torch.bfloat16


def test_a_push_that_fails_loses_nothing(hub, tiny_recipe, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("no way")

    tiny_recipe["training"].update(max_steps=2, push_to_hub=True)
    with pytest.raises(NumValueError, match="needs hub_model_id"):
        numvalue.train(tiny_recipe, out="run")
    tiny_recipe["training"]["hub_model_id"] = "mock/run"
    for method, message, written in (("create_repo", "HF_TOKEN", False), ("create_commit", "--resume", True)):
        with monkeypatch.context() as patch, pytest.raises(NumValueError, match=message):
            patch.setattr(HfApi, method, refuse)
            numvalue.train(tiny_recipe, out="run")
        assert Path("run/model.safetensors").exists() == written

    numvalue.train(out="run", resume=True)

    assert (hub.folder("mock/run") / "model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()


def test_the_hubs_own_reason_is_kept(monkeypatch):
    def gated(*args, **kwargs):
        raise OSError("You are trying to access a gated repo.")

    monkeypatch.setattr("numvalue.pretrained.cached_file", gated)
    monkeypatch.setattr("numvalue.pretrained.AutoModelForCausalLM.from_pretrained", gated)

    with pytest.raises(numvalue.NumValueError, match="gated repo"):
        numvalue.load("someone/model")
