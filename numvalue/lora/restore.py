"""Load an adapter: build the model that it was trained over, and put the adapter on it."""

import inspect
import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from numvalue import pretrained
from numvalue.attach import attach, wrap
from numvalue.errors import NumValueError, explaining
from numvalue.lora.config import config_class, import_peft, keep_trainable, note_tying, refuse_offloading
from numvalue.lora.record import RECORD_FILE, START_FILE, Record, Recorder
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.numbers.digits import spelling_table
from numvalue.pretrained import Source, backbone_tokenizer, find_file, load_tokenizer, origin
from numvalue.tokenization.spelling import reader_spellings

logger = logging.getLogger(__name__)


def load_adapter(source: Any, config_file: Path, given: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The `peft.PeftModel` and its tokenizer. `given` is a backbone to use in place of the recorded one."""
    peft, hub = import_peft(), pretrained.hub_options(options)
    if not find_file(source, ADAPTER_SAFE_WEIGHTS_NAME, **hub):
        raise NumValueError(f"{source} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Save the adapter again, as safetensors.")
    if path := find_file(source, RECORD_FILE, **hub):
        record, saved = Record.read(path), ()
    else:  # not from lora_config
        with pretrained.loading("model", source):
            plain = peft.PeftConfig.from_pretrained(str(config_file.parent))
        record = Record(backbone=plain.base_model_name_or_path, revision=plain.revision)
        saved = getattr(plain, "modules_to_save", None) or ()

    ours = {name: options[name] for name in inspect.signature(NumValueConfig).parameters if name in options}
    others = {name: value for name, value in options.items() if name not in (*ours, "revision", "subfolder")}
    model = _load_backbone(source, record, given, others, {} if record.attached else ours)
    if "num_encoder" in saved and not isinstance(model, NumValueForCausalLM):
        raise NumValueError(
            f"{source} lacks {RECORD_FILE}. Restore it, or attach as in training and pass that model as backbone=."
        )
    if find_file(source, "tokenizer_config.json", **hub):
        tokenizer = load_tokenizer(source, alone=True, **options)
    elif record.attached:
        raise NumValueError(f"{source} has lost its tokenizer. Save there the one that attach returned.")
    else:
        tokenizer = backbone_tokenizer(model, others)
    if record.attached:
        attach(model, tokenizer, num_token=record.adds_num)  # for the new row. The adapter keeps its own config
        table = spelling_table(reader_spellings(tokenizer.backend_tokenizer, record.attached["grammar_version"]))
        config = NumValueConfig(**{**record.attached, **ours, "spelling_shape": table.shape}, text_config=model.config)
        if record.num_bias is not None:
            model.get_output_embeddings().bias.data[config.num_token_id] = record.num_bias
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # an adapter without a stored start gets the same each time
            model = wrap(model, config, table, tokenizer)
        if start := find_file(source, START_FILE, **hub):
            with explaining(f"{start} is damaged:", "Restore it, or delete it.", SafetensorError, RuntimeError):
                model.load_state_dict(load_file(start), strict=False)
    if record.generation_config is not None:
        model.generation_config = GenerationConfig.from_dict(record.generation_config)
    origin(model).tokenizer = tokenizer
    return _with_adapter(model, config_file.parent, record if path else None), tokenizer


def _load_backbone(
    adapter: Source, record: Record, given: Any, options: dict[str, Any], changes: dict[str, Any]
) -> PreTrainedModel:
    """The model under an adapter, as it was in training but for `options`, and `changes` to its config."""
    remedy = "Name the right one: numvalue.load(adapter, backbone=FOLDER_HUB_ID_OR_MODEL)."
    backbone = given
    pretrained.refuse_adapted(given)
    if not isinstance(given, nn.Module):
        if (name := given or record.backbone) is None:
            raise NumValueError(f"The adapter {adapter} names no backbone. {remedy}")
        options = {"dtype": record.dtype, "revision": None if given else record.revision, **options}
        options |= {"subfolder": record.subfolder} if record.subfolder and not given else {}
        with explaining(f"The adapter {adapter} needs its backbone.", remedy, NumValueError):
            config = pretrained.load_config(name, **options)
        record.apply_settings(config)
        config.update(changes)
        if record.quantization and not hasattr(config, "quantization_config"):
            options.setdefault("quantization_config", BitsAndBytesConfig.from_dict(record.quantization))
        backbone = pretrained.load_model(name, config=config, **options)
    if matrix := record.differs_from(backbone):
        problem = f"The adapter {adapter} was trained over other weights than those of {backbone.name_or_path!r}"
        if given is None:
            raise NumValueError(f"{problem}: {matrix} differs. {remedy}")
        logger.warning("%s: %s differs.", problem, matrix)
    if (size := record.settings.get("vocab_size", 0)) > len(backbone.get_input_embeddings().weight) + record.adds_num:
        logger.warning(
            "Tokens were added before %s was trained. Rows that it does not hold start as the mean.", adapter
        )
        backbone.resize_token_embeddings(size)
    pretrained.note_weights(backbone)
    return backbone


def _with_adapter(model: PreTrainedModel, folder: Path, record: Record | None) -> Any:
    """`model` under the adapter in a local folder: in eval mode and ready to be trained, as any loaded model is."""
    peft = import_peft()
    refuse_offloading(model)
    problem = f"The adapter in {folder} is damaged, or does not fit its backbone. peft says:"
    remedy = "Restore it, or name the right one with backbone=."
    with explaining(problem, remedy, OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError):
        config = peft.PeftConfig.from_pretrained(str(folder))
        if record is not None:
            values = {field.name: getattr(config, field.name) for field in fields(config) if field.init}
            recorder = Recorder(model, record)
            name = None if recorder.is_attached else recorder.record.backbone
            values.update(base_model_name_or_path=name, revision=recorder.record.revision)
            config = config_class()(numvalue=recorder, **values)
            keep_trainable(model)
            note_tying(model, config)
        options = {"is_trainable": not config.is_prompt_learning, "strict_adapter_check": "error"}
        return peft.PeftModel.from_pretrained(model, str(folder), config=config, torch_device="cpu", **options).eval()
