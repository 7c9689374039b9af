"""A calculator's checkpoint. Where the backbone has a name and is unchanged, it holds only the head and any adapter."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from numvalue.calculator.configuration import CalculatorConfig
from numvalue.calculator.tokens import stored_tokens
from numvalue.errors import NumValueError, explaining
from numvalue.lora.config import import_peft, lora_config
from numvalue.lora.record import Record
from numvalue.pretrained import (
    Source,
    backbone_tokenizer,
    find_file,
    hub_options,
    load_model,
    note_weights,
    origin,
    sample_weights,
)
from numvalue.tokenization.spelling import token_bytes

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"  # as peft names them
_STRIDE = 97  # of the values that tell whether a weight has changed
_FREE = ("threshold", "max_digits", "chat")  # the options that may change on loading
# What `from_pretrained` is told of the calculator's own files, or by the Auto classes.
_NOT_FOR_BACKBONE = ("revision", "subfolder", "name_or_path", "adapter_kwargs")


class StorageMixin:
    backbone: Any
    config: Any
    _keys_to_ignore_on_save: Any
    _merged: dict[str, Tensor] | None = None  #: the stored adapter, once it is merged into the backbone
    _fingerprint: list[float] | None = None

    def name_backbone(self) -> None:
        """From now on, save the name of the backbone, which has just been loaded, in place of its weights."""
        name, known = self.backbone.name_or_path, origin(self.backbone)
        name = str(Path(name).absolute()) if Path(name).is_dir() else name
        dtype = str(self.backbone.dtype).removeprefix("torch.")
        record = Record(backbone=name, revision=known.revision, subfolder=known.subfolder, dtype=dtype)
        record.sample = sample_weights(self.backbone)
        self.config.named_backbone = record.model_dump(exclude_defaults=True)
        self._note_backbone()

    def add_lora(self, **options: Any) -> None:
        """An adapter in the backbone, which is trained and saved with the head. `options` are `lora_config`'s."""
        config = lora_config(self.backbone, **options)
        import_peft().inject_adapter_in_model(config, self.backbone)
        targets = config.target_modules if isinstance(config.target_modules, str) else sorted(config.target_modules)
        self.config.lora = {**options, "lora_alpha": config.lora_alpha, "target_modules": targets}
        for weight in self.backbone.parameters():
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        self._note_backbone()

    def stand_alone(self) -> None:
        """From now on, save the backbone's weights too, with any adapter merged into them."""
        for name, layer in list(self.backbone.named_modules()):
            if hasattr(layer, "base_layer"):
                layer.merge()
                self.backbone.set_submodule(name, layer.base_layer)
        vars(self.backbone).pop("peft_config", None)
        self.config.named_backbone = self.config.lora = self._merged = self._keys_to_ignore_on_save = None

    def save_pretrained(self, save_directory: Source, *args: Any, state_dict: Any = None, **options: Any) -> Any:
        """A backbone that has been trained or changed since it was loaded is saved whole."""
        if self.config.named_backbone and self._fingerprint != _fingerprint(self.backbone):
            self.stand_alone()
        if self.config.named_backbone:
            state_dict = {**(state_dict or self.state_dict()), **(self._merged or {})}  # type: ignore[attr-defined]
            options["save_original_format"] = False
        return super().save_pretrained(save_directory, *args, state_dict=state_dict, **options)  # type: ignore[misc]

    @classmethod
    def from_pretrained(
        cls: Any, source: Source, *args: Any, backbone: Any = None, trains_lora: bool = False, **options: Any
    ) -> Any:
        """`backbone` replaces the one that the checkpoint names. An adapter is merged, unless it `trains_lora`."""
        for name in options.keys() - _FREE:
            for near in get_close_matches(name, _FREE, n=1, cutoff=0.8):
                raise NumValueError(f"A calculator has no option {name!r}. Did you mean {near!r}?")
        config = options.pop("config", None) or CalculatorConfig.from_pretrained(source, **options)
        config.update({name: options.pop(name) for name in _FREE if name in options})
        if not config.named_backbone:
            if backbone is not None:
                raise NumValueError(f"{source} holds its own backbone. Leave out backbone=.")
            model = super().from_pretrained(source, *args, config=config, **options)  # type: ignore[misc]
            model.backbone.requires_grad_(False)
            return model

        hub, remedy = hub_options(options), "Restore it, or save the model again."
        with explaining(f"{SAFE_WEIGHTS_NAME} in {source} is missing or damaged:", remedy, OSError, SafetensorError):
            weights = load_file(find_file(source, SAFE_WEIGHTS_NAME, **hub) or Path(source, SAFE_WEIGHTS_NAME))
        others = {name: each for name, each in options.items() if name not in _NOT_FOR_BACKBONE and name[0] != "_"}
        backbone = _open_backbone(source, Record(**config.named_backbone), backbone, others)
        config.text_config, config.name_or_path = backbone.config, os.fspath(source)
        config._attn_implementation, config.dtype = backbone.config._attn_implementation, backbone.dtype
        model = cls(config, backbone)
        if find_file(source, GENERATION_CONFIG_NAME, **hub):
            model.generation_config = backbone.generation_config = GenerationConfig.from_pretrained(source, **hub)
        if "token_texts" not in weights:  # the shipped model saves their room
            spelled = token_bytes(backbone_tokenizer(backbone, options).backend_tokenizer)
            weights["token_texts"] = stored_tokens(spelled, len(backbone.get_input_embeddings().weight))
        if config.lora and trains_lora:
            model.add_lora(**config.lora)
        elif config.lora:
            model._merged = {name: weights.pop(name) for name in list(weights) if name.endswith((_A, _B))}
            _merge(model, model._merged, config.lora)
        model._note_backbone()
        with explaining(f"{SAFE_WEIGHTS_NAME} in {source} does not fit its config:", remedy, RuntimeError):
            missing, unexpected = model.load_state_dict(weights, strict=False)
            if odd := sorted({*missing, *unexpected} - model._keys_to_ignore_on_save):
                raise RuntimeError(f"it lacks or adds {odd[0]}")
        return model.eval()

    def _note_backbone(self) -> None:
        self._fingerprint = _fingerprint(self.backbone)
        self._keys_to_ignore_on_save = {
            f"backbone.{name}" for name in self.backbone.state_dict() if ".lora_" not in name
        }


def _open_backbone(source: Source, record: Record, given: Any, options: dict[str, Any]) -> PreTrainedModel:
    remedy = "If you have it elsewhere: numvalue.load(RUN, backbone=FOLDER_OR_MODEL)."
    backbone, shown = given, Path(source).name
    if not isinstance(given, nn.Module):
        place = {} if given else {"revision": record.revision, "subfolder": record.subfolder or ""}
        if not given and not Path(str(record.backbone)).is_absolute():
            revision = f" --revision {record.revision}" * bool(record.revision)
            remedy = f"With a network, download it once: hf download {record.backbone}{revision}. {remedy}"
        dtype = options.get("dtype") or record.dtype
        try:
            backbone = load_model(given or str(record.backbone), **{**options, **place, "dtype": dtype})
        except NumValueError as error:
            if isinstance(error.__cause__, TypeError):  # a wrong option
                raise
            raise NumValueError(
                f"{shown} needs its backbone, {given or record.backbone}. {remedy} ({error})"
            ) from error
    if matrix := record.differs_from(backbone):
        raise NumValueError(
            f"{shown} was trained on other weights than those of {backbone.name_or_path!r}: {matrix} differs. {remedy}"
        )
    note_weights(backbone)
    return backbone


@torch.no_grad()
def _merge(model: nn.Module, adapter: dict[str, Tensor], options: dict[str, Any]) -> None:
    """Without peft, so that a plain install runs a stored calculator, and at the backbone's own speed."""
    for name in (name.removesuffix(_A) for name in adapter if name.endswith(_A)):
        layer: Any = model.get_submodule(name)
        if type(layer.weight) is not nn.Parameter or layer.weight.is_meta:
            raise NumValueError(
                "This calculator's adapter cannot be merged into quantised or offloaded weights. "
                "Write a whole checkpoint with numvalue export, and load that."
            )
        down, up = (adapter[name + end].to(layer.weight.device, torch.float32) for end in (_A, _B))
        change = up @ down * options["lora_alpha"] / len(down) ** (0.5 if options.get("use_rslora") else 1)
        layer.weight.copy_(layer.weight + (change.T if isinstance(layer, Conv1D) else change))


def _fingerprint(backbone: nn.Module) -> list[float]:
    """Of every weight but an adapter's. It is the same on any device."""
    weights = (each.detach() for name, each in backbone.named_parameters() if ".lora_" not in name and not each.is_meta)
    return [float(each.flatten()[:: _STRIDE if each.ndim > 1 else 1].cpu().double().numpy().sum()) for each in weights]
