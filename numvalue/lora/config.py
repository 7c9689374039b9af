"""`lora_config`: the peft config that also trains our parts."""

import re
from dataclasses import fields
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from numvalue.errors import NumValueError, explaining, needs_extra, suggest
from numvalue.lora.record import Recorder
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.workarounds import repacking_layers
from numvalue.modeling.wrapper import Wrapper

if TYPE_CHECKING:
    from peft import LoraConfig


def import_peft() -> Any:
    with needs_extra("LoRA", "peft"):
        return import_module("peft")


def lora_config(model: PreTrainedModel, r: int = 8, **options: Any) -> "LoraConfig":
    """The config for `peft.get_peft_model(model, config)`. It also trains the encoder, heads and `<num>` row.

    `options` are those of `peft.LoraConfig`, with modules named as in the backbone. By default the targets are all
    its linear layers but the output layer, and `lora_alpha` is `2 * r`. A plain causal LM gets the same targets.
    The encoder and the heads are cast to float32, in which peft keeps the rest of the adapter.
    """
    cls = config_class()
    if not isinstance(model, PreTrainedModel) or hasattr(model, "peft_config"):
        raise NumValueError(
            f"lora_config takes a model from attach or load, or a plain causal LM, not this {type(model).__name__}. "
            "If it has an adapter already, train that further, or merge, save and load it first."
        )
    if isinstance(model, Wrapper) and not isinstance(model, NumValueForCausalLM):
        raise NumValueError(
            f"A {type(model).__name__} takes no adapter around it. For a calculator, use a recipe's lora."
        )
    if isinstance(r, bool) or not isinstance(r, int) or r < 1:
        raise NumValueError(f"r is {r!r}. Give a whole number, 1 or more.")
    known = {field.name for field in fields(cls)} - {"numvalue"}
    for name in options.keys() - known:
        raise NumValueError(f"peft.LoraConfig has no option {name!r}. {suggest(name, known) or 'Remove it.'}")

    refuse_offloading(model)
    backbone = model.backbone if isinstance(model, NumValueForCausalLM) else model
    layers = linear_layers(backbone)
    if options.get("target_modules") in (None, "all-linear"):
        options["target_modules"] = list(layers)
    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    options = {"lora_alpha": 2 * r, "task_type": "CAUSAL_LM", "fan_in_fan_out": transposed, **options}
    if isinstance(model, NumValueForCausalLM):
        options.update(_with_our_parts(model, options))
    recorder = Recorder(model)
    with explaining("peft refuses these LoRA options:", "", ValueError, TypeError):
        config = cls(r=r, numvalue=recorder, **{"revision": recorder.record.revision, **options})
    problem = "target_modules must name linear layers of the backbone, as a list or a valid pattern:"
    with explaining(problem, "", re.error):
        _refuse_ends(model, config)
    keep_trainable(model)
    note_tying(model, config)
    return config


def config_class() -> Any:
    import_peft()
    from numvalue.lora.peft_config import NumValueLoraConfig

    return NumValueLoraConfig


def refuse_offloading(model: PreTrainedModel) -> None:
    """peft would place the model anew, by the names that its weights had before `attach`."""
    if isinstance(model, NumValueForCausalLM) and any(weight.is_meta for weight in model.parameters()):
        raise NumValueError(
            "This device_map offloads weights, which an adapter over a numvalue model does not support. "
            "Leave out the offloading, or merge the adapter and load the checkpoint with that device_map."
        )


def _refuse_ends(model: PreTrainedModel, config: Any) -> None:
    """The output layer has the `<num>` row's adapter. One on a tied embedding would change that layer when merged."""
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    is_target = import_module("peft.tuners.tuners_utils").check_target_module_exists
    for name, module in model.named_modules() if isinstance(model, NumValueForCausalLM) else ():
        if (module is last or (module is first and first.weight is last.weight)) and is_target(config, name):
            raise NumValueError(
                f"LoRA cannot target {name}, which holds the output layer's weights. Take it out of target_modules."
            )


def linear_layers(backbone: PreTrainedModel) -> dict[str, nn.Module]:
    head = backbone.get_output_embeddings()
    return {
        f"{prefix}.{name}".lstrip("."): layer
        for prefix, parent in backbone.named_modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
        # A state-space mixer hands these weights to its kernel, past any adapter.
        if not (name in ("out_proj", "dt_proj") and hasattr(parent, "conv1d"))
    }


def _with_our_parts(model: NumValueForCausalLM, options: dict[str, Any]) -> dict[str, Any]:
    parts = [*model.parts(), *(["objective"] if model.objective.state_dict() else [])]
    for name, _ in model.backbone.named_modules():
        if name.rpartition(".")[2] in parts:
            raise NumValueError(
                f"peft picks modules by the ends of their names, and would take the backbone's {name} for a part of "
                "numvalue. Attach to the text model alone, or train without LoRA."
            )
    saved = list(options.get("modules_to_save") or ())
    patterns = [name for name in ("target_modules", "exclude_modules") if isinstance(options.get(name), str)]
    changed: dict[str, Any] = {name: rf"(?:backbone\.)?(?:{options[name].removeprefix('^')})" for name in patterns}
    if model.config.num_token:
        changed["trainable_token_indices"] = _trained_rows(model, options.get("trainable_token_indices") or [], saved)
    return {**changed, "modules_to_save": [*parts, *saved]}


def _trained_rows(model: NumValueForCausalLM, asked: Any, saved: list[str]) -> dict[str, list[int]]:
    """By layer: the output row of `<num>`, whose input row our vectors replace, and both rows of the `asked` tokens."""
    names = {module: name for name, module in model.named_modules()}
    first, last = (names[layer] for layer in (model.get_input_embeddings(), model.get_output_embeddings()))
    if any(f".{last}".endswith(f".{name}") for name in saved):
        raise NumValueError(
            f"lora_config trains the <num> row of {last} itself. Leave that layer out of modules_to_save, and name "
            "the ids of other tokens to train in trainable_token_indices."
        )
    rows = {name: list(ids) for name, ids in asked.items()} if isinstance(asked, dict) else {first: list(asked)}
    ends = [name for name in rows if any(f".{layer}".endswith(f".{name}") for layer in (first, last))]
    tokens = sorted({int(token) for name in ends for token in rows.pop(name)} - {model.config.num_token_id})
    # With the full names of the layers, peft raises an error over a plain backbone, and loads no half of the adapter.
    both = [model.config.num_token_id, *tokens]
    if tokens and model.get_input_embeddings().weight is model.get_output_embeddings().weight:
        return {**rows, first: both}  # and `note_tying` gives them to the output layer
    return {**rows, **({first: tokens} if tokens else {}), last: both}


def note_tying(model: PreTrainedModel, config: Any) -> None:
    """peft shares trained rows between tied layers only if the outermost config says that they are tied."""
    rows = getattr(config, "trainable_token_indices", None)
    if isinstance(model, NumValueForCausalLM) and isinstance(rows, dict):
        first, last = model.get_input_embeddings(), model.get_output_embeddings()
        layers = [module for name, module in model.named_modules() if name in rows]
        if first.weight is last.weight and first in layers and last not in layers:
            model.config.tie_word_embeddings, model._tied_weights_keys = True, {}  # it then finds the backbone's keys


def keep_trainable(model: PreTrainedModel) -> None:
    """In 16 bits, an optimizer's small steps would be rounded away. And a scoring pass must not end all learning."""
    for part in model.parts().values() if isinstance(model, NumValueForCausalLM) else ():
        if any(weight.dtype.itemsize < 4 for weight in part.parameters()):
            part.float()
    for layer in repacking_layers(model):
        layer.support_avx512bf16_for_cpu = False
