"""`numvalue_adapter.json`: what it takes, beside peft's own files, to build the model under an adapter again."""

import json
import logging
import math
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, ValidationError
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from numvalue.errors import NumValueError, check_version
from numvalue.folders import write_json
from numvalue.modeling.adapters import origin
from numvalue.modeling.card import add_usage
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.pretrained import Source, load_config, load_model, refuse_adapted

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_FILE = "numvalue_adapter.json"

# These describe one copy of a model's files, or one process.
_NOT_SETTINGS = ("architectures", "auto_map", "dtype", "quantization_config", "transformers_version", "use_cache")
_SAMPLED_MATRICES, _SAMPLED_VALUES = 16, 8


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    backbone: str | None  #: the folder or hub id under the adapter
    revision: str | None = None
    dtype: str | None = None
    quantization: dict[str, Any] | None = None
    settings: dict[str, Any] = {}  #: of its config, as they were in training
    sample: dict[str, list[float]] = {}  #: the first values of some of its matrices
    attached: dict[str, Any] | None = None  #: the `NumValueConfig`, if `attach` came between it and the adapter
    num_bias: float | None = None  #: the output layer's for `<num>`, which peft does not keep
    generation_config: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            check_version(f"{path}: format_version", content["format_version"], FORMAT_VERSION)
            return cls.model_validate(content)
        except (json.JSONDecodeError, UnicodeError, ValidationError, KeyError, TypeError) as error:
            raise NumValueError(f"{path} is damaged. Restore it, or save the adapter again.") from error

    def apply_settings(self, config: PreTrainedConfig) -> None:
        own = settings(config)
        for name, value in self.settings.items():
            if name in own and own[name] != value and name != "vocab_size":
                setattr(config, name, value)

    def differs_from(self, backbone: PreTrainedModel) -> str | None:
        """The name of a matrix that is not the one that the adapter was trained over."""
        weights = dict(backbone.named_parameters(remove_duplicate=False))
        rounded = self.quantization or str(backbone.dtype) != f"torch.{self.dtype}"
        for name, values in self.sample.items():
            found = _first_values(weights[name]) if name in weights else None
            if found and not all(
                math.isclose(one, other, rel_tol=0.01 if rounded else 0, abs_tol=1e-7)
                for one, other in zip(found, values, strict=False)
            ):
                return name
        return None


class Recorder:
    """Made before peft changes `model`, and kept by the adapter's config, which peft asks to save itself."""

    def __init__(self, model: Any, record: Record | None = None) -> None:
        """With the `record` that it was loaded from, an adapter goes on naming the same backbone."""
        self.config, self.origin = model.config, origin(model)
        self.generation_config = model.generation_config
        self.is_numvalue = isinstance(model, NumValueForCausalLM)
        self.is_attached = self.is_numvalue and not model.name_or_path
        base = model.backbone if self.is_attached else model
        name = base.name_or_path or None
        quantization = getattr(base.config, "quantization_config", None)
        bias = getattr(model.get_output_embeddings(), "bias", None) if self.is_attached else None
        self.record = Record(
            backbone=str(Path(name).absolute()) if name and Path(name).is_dir() else name,
            revision=origin(base).revision,
            dtype=str(base.dtype).removeprefix("torch."),
            quantization=None if quantization is None else quantization.to_dict(),
            sample=_sample(base),
            num_bias=None if bias is None else bias[self.config.num_token_id].item(),
        )
        if name and Record(backbone=name, sample=origin(base).sample).differs_from(base):
            self.record.backbone = None
            logger.warning(
                "These weights are no longer those of %s, so an adapter over them will not load by itself. "
                "First save this model and load it again, or merge the adapter in the end and save that.",
                name,
            )
        if record is not None and name is None:
            self.record.backbone, self.record.revision = record.backbone, record.revision

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def save(self, folder: Path) -> None:
        record = self.record
        record.settings = settings(self.config.text_config if self.is_attached else self.config)
        record.attached = settings(self.config) if self.is_attached else None
        record.generation_config = json.loads(self.generation_config.to_json_string(ignore_metadata=True))
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / RECORD_FILE, record.model_dump())
        if self.origin.tokenizer is not None:
            self.origin.tokenizer.save_pretrained(folder)
        if self.is_numvalue:
            add_usage(folder, adapter=True, base_model=hub_id(record.backbone))
        if record.backbone is None:
            logger.warning(
                "The adapter in %s names no backbone, since its own came from no folder or hub id. Keep that "
                "backbone, and load with numvalue.load(adapter, backbone=...). Or merge the adapter and save that.",
                folder,
            )


def note_weights(model: nn.Module) -> None:
    """So that `Recorder` can tell when they have been trained or merged into since."""
    origin(model).sample = origin(model).sample or _sample(model)


def load_backbone(
    adapter: Source, record: Record, given: Any, options: dict[str, Any], changes: dict[str, Any]
) -> PreTrainedModel:
    """The model under an adapter, as it was in training but for `options`, and `changes` to its config."""
    remedy = "Name the right one: numvalue.load(adapter, backbone=FOLDER_HUB_ID_OR_MODEL)."
    backbone = given
    refuse_adapted(given)
    if not isinstance(given, nn.Module):
        if (name := given or record.backbone) is None:
            raise NumValueError(f"The adapter {adapter} names no backbone. {remedy}")
        options = {"dtype": record.dtype, "revision": None if given else record.revision, **options}
        try:
            config = load_config(name, **options)
        except NumValueError as error:
            raise NumValueError(f"The adapter {adapter} needs its backbone. {error} {remedy}") from error
        record.apply_settings(config)
        config.update(changes)
        if record.quantization and not hasattr(config, "quantization_config"):
            options.setdefault("quantization_config", BitsAndBytesConfig.from_dict(record.quantization))
        backbone = load_model(name, config=config, **options)
    if matrix := record.differs_from(backbone):
        problem = f"The adapter {adapter} was trained over other weights than those of {backbone.name_or_path!r}"
        if given is None:
            raise NumValueError(f"{problem}: {matrix} differs. {remedy}")
        logger.warning("%s: %s differs.", problem, matrix)
    if (size := record.settings.get("vocab_size", 0)) > len(backbone.get_input_embeddings().weight) + bool(
        record.attached
    ):
        logger.warning(
            "Tokens were added before %s was trained. Rows that it does not hold start as the mean.", adapter
        )
        backbone.resize_token_embeddings(size)
    note_weights(backbone)
    return backbone


def hub_id(name: str | None) -> str | None:
    """The hub refuses a card whose `base_model` is a path."""
    return None if name is None or Path(name).is_absolute() or Path(name).is_dir() else name


def settings(config: PreTrainedConfig) -> dict[str, Any]:
    values = json.loads(config.to_json_string(use_diff=False))
    left_out = {*_NOT_SETTINGS, *config.sub_configs}
    return {name: value for name, value in values.items() if name not in left_out and not name.startswith("_")}


def _sample(model: nn.Module) -> dict[str, list[float]]:
    parts = (
        ("num_encoder.", "num_projection.") if isinstance(model, NumValueForCausalLM) else ()
    )  # the adapter has its own
    matrices = [
        (name, values)
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and not name.startswith(parts) and (values := _first_values(weight))
    ]
    return dict(matrices[:: len(matrices) // _SAMPLED_MATRICES + 1])


def _first_values(weight: torch.Tensor) -> list[float] | None:
    """None where the values cannot be read: quantised, sharded or offloaded."""
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
        return None
    return weight.detach()[0, :_SAMPLED_VALUES].float().tolist()
