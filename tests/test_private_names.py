"""The private names of other libraries that we lean on. A new release may drop one in silence."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

import numvalue

ROOT = Path(numvalue.__file__).parent
#: By owner, each name with the reason why nothing public does the job.
PRIVATE = {
    "transformers:PreTrainedModel": {
        "_supports_sdpa": "every model declares it",
        "_supports_flash_attn": "every model declares it",
        "_supports_flex_attn": "every model declares it",
        "_supports_attention_backend": "every model declares it",
        "_no_split_modules": "every model declares it",
        "_keep_in_fp32_modules": "every model declares it",
        "_keep_in_fp32_modules_strict": "every model declares it",
        "_keys_to_ignore_on_save": "a calculator's checkpoint leaves its backbone out, and Trainer must know",
        "_tied_weights_keys": "peft reads it to share trained rows between tied layers",
        "_can_set_experts_implementation": "by default it searches the wrapper's source for experts",
    },
    "transformers.core_model_loading": {"_weight_conversions": "save_pretrained would undo a migration's key_mapping"},
    "transformers.modeling_utils": {"_is_hf_initialized": "it tells the weights that a checkpoint has filled"},
    "transformers.utils:PushToHubMixin": {"_upload_modified_files": "the only step after the blank card is written"},
    "transformers:PreTrainedConfig": {
        "_attn_implementation": "there is no public way to read it",
        "_experts_implementation": "there is no public way to read it",
        "_name_or_path": "it is saved within a nested config, and may be a local path",
    },
    "transformers:GenerationMixin": {
        "_prepare_generation_config": "it merges the settings that we must check before generate() runs",
        "_supports_default_dynamic_cache": "the backbone must answer for the wrapper",
        "_reorder_cache": "beam search calls it, and our state must follow the beams",
    },
    "transformers:Trainer": {"_save_checkpoint": "no callback runs before a save, or can start one at once"},
    "transformers:PreTrainedTokenizerFast": {"_add_tokens": "every way of adding a token ends there"},
    "torch:Tensor": {"_version": "it tells that a buffer has changed, without a read from its device"},
    "torch": {"_dynamo": "the home of the error that a missing compiler raises"},
    "accelerate.state:PartialState": {"_shared_state": "a table's fit must put back the state that Trainer resets"},
    "accelerate.hooks": {"_hf_hook": "it holds an offloaded module's weights"},
    "trl:SFTTrainer": {"_prepare_dataset": "TRL's own would cut rows, and label prompts"},
    "lm_eval.models.huggingface:HFLM": {
        "_encode_pair": "the harness's way to extend its model",
        "_loglikelihood_tokens": "the harness's way to extend its model",
        "_model_generate": "the harness's way to extend its model",
        "_detect_batch_size": "the harness's way to extend its model",
    },
}
LISTED = [(owner, name) for owner, names in PRIVATE.items() for name in names]
NAMED_TUPLES = {"_replace", "_asdict", "_make", "_fields"}  # public in spite of their spelling


def private_names(source):
    """Those that it uses, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
            (defined if own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            defined.add(node.name if isinstance(node, ast.FunctionDef) else node.id)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("getattr", "hasattr", ".pop")):
            used |= {each.value for each in node.args[:2] if isinstance(each, ast.Constant)}
        elif isinstance(node, ast.ImportFrom):
            used |= {*(node.module or "").split("."), *(each.name for each in node.names)}
    return tuple({name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", str(name))} for names in (used, defined))


def test_the_search_sees_each_way_to_use_a_name():
    source = "from a._b import _c\nx._d\ny._e = 1\ngetattr(z, '_f', 0)\nclass A:\n def _g(self): self._h = self._i"

    assert private_names(source) == ({"_b", "_c", "_d", "_e", "_f", "_i"}, {"_g", "_h"})


@pytest.mark.parametrize(("owner", "name"), LISTED)
def test_a_library_still_has_the_name(owner, name):
    found = resolve_name(owner)

    assert hasattr(found, name) or re.search(rf"\b{name}\b", inspect.getsource(inspect.getmodule(found)))


def test_we_use_just_the_listed_names():
    found = {path: private_names(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}
    foreign = set().union(*(used for used, _ in found.values())) - set().union(*(own for _, own in found.values()))
    for path, (used, defined) in found.items():
        if re.search(r"^class ", path.read_text(encoding="utf-8"), re.MULTILINE) and path.stem != "server":
            module = import_module(".".join(path.relative_to(ROOT.parent).with_suffix("").parts))
            classes = [each for each in vars(module).values() if isinstance(each, type)]
            bases = {base for each in classes if each.__module__ == module.__name__ for base in each.__mro__}
            theirs = [base for base in bases if not base.__module__.startswith("numvalue")]
            foreign |= {name for name in used | defined if any(name in vars(base) for base in theirs)}

    listed = {name for _, name in LISTED}
    assert foreign - NAMED_TUPLES <= listed <= set().union(*(used | defined for used, defined in found.values()))
    assert {"_attn_implementation", "_save_checkpoint"} <= foreign  # one that we read, and one that we override
