"""TRL's `SFTTrainer`, with the model's own loss and numvalue's labels."""

import copy
import os
from collections import defaultdict
from statistics import fmean
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase, Trainer

from numvalue.data.commas import warn_of_examples
from numvalue.data.example import Example, paired
from numvalue.errors import NumValueError, needs_extra
from numvalue.inference.rows import Row, check_limits, check_tokenizer, context_length, encode, with_dropped
from numvalue.loading import load
from numvalue.losses.targets import IGNORE
from numvalue.modeling.backbone import packing
from numvalue.modeling.configuration import NumValueConfig, drops_digits

with needs_extra("numvalue.integrations.trl", "trl"):
    from trl import SFTTrainer
    from trl.data_utils import maybe_convert_to_chatml, pack_dataset

__all__ = ["NumValueSFTTrainer"]

_OWN_LOSS = "the loss is the model's own. For digit losses, use attach(..., losses=...)"
_REFUSED = {
    "label_smoothing_factor": _OWN_LOSS,
    "router_aux_loss_coef": _OWN_LOSS,
    "use_liger_kernel": "a fused loss would skip the passes that train the encoder and the projection",
}


class NumValueSFTTrainer(SFTTrainer):
    """Takes the arguments of `trl.SFTTrainer`, for a numvalue model with or without an adapter.

    The loss is on the completions, or on the assistant's turns of `messages`, so the other numbers are given.
    A row longer than `max_length` is refused, not cut. Packed rows see nothing of each other.
    """

    _trains_numvalue = True

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **options: Any,
    ) -> None:
        _check_arguments(args, options.get("compute_loss_func"))
        args = copy.copy(args)
        if isinstance(model, str | os.PathLike):
            loading = {"dtype": "float32", **(getattr(args, "model_init_kwargs", None) or {})}  # TRL's default
            if (quantization := options.pop("quantization_config", None)) is not None:
                loading["quantization_config"] = quantization
            model, tokenizer = load(model, **loading)
            processing_class = tokenizer if processing_class is None else processing_class
            if hasattr(args, "model_init_kwargs"):
                args.model_init_kwargs = None
        _check_model(model, processing_class, options.get("peft_config"))
        if (asked := _packing_options(args)) and (reason := packing.obstacle(model)):
            raise NumValueError(f"Leave out {asked[0]} for this model: {reason}.")
        if hasattr(args, "assistant_only_loss"):
            args.assistant_only_loss = False  # it always holds here, and TRL's way needs a template that it knows
        self._model_config, self._terms = model.config, defaultdict[str, list[float]](list)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        forward = vars(inner).get("forward")  # accelerate's, under a device_map
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, **options)
        vars(inner).pop("forward", None)  # TRL's fused head
        if forward is not None:
            inner.forward = forward

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = {**inputs, "loss_only": not return_outputs}
        if self.aux_loss_enabled:  # a mixture of experts, whose balance loss is then among the model's terms
            inputs["output_router_logits"] = True
        loss, output = Trainer.compute_loss(self, model, inputs, True, num_items_in_batch)
        # TRL logs the mean over micro-batches, and under num_items_in_batch each holds only its share of a step.
        parts = 1
        if num_items_in_batch is not None:
            processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            parts = self.current_gradient_accumulation_steps * processes
        prefix = "" if self.model.training else "eval_"
        for name, term in output["loss_terms"].items():
            self._terms[f"{prefix}loss_{name}"].append(self.accelerator.gather(term.detach()).mean().item() * parts)
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for name in [each for each in self._terms if each.startswith("eval_") != self.model.training]:
            logs[name] = fmean(self._terms.pop(name))
        super().log(logs, *args, **kwargs)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, pack: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        first = maybe_convert_to_chatml(dict(next(iter(dataset))))
        if formatting_func is not None and "messages" in first:
            raise NumValueError("TRL ignores a formatting_func beside messages. Leave it out, or remove that column.")
        options = {"with_indices": True, **({"num_proc": args.dataset_num_proc} if hasattr(dataset, "__len__") else {})}
        if formatting_func is None and "input_ids" not in first and {"prompt", "messages"} & first.keys():
            details = {"tokenizer": processing_class, "config": self._model_config, "name": dataset_name}
            details["label_all"] = args.completion_only_loss is False and "messages" not in first
            dataset = dataset.map(_tokenized, batched=True, fn_kwargs=details, **options)
        uncut = copy.copy(args)
        uncut.max_length = None
        dataset = super()._prepare_dataset(dataset, processing_class, uncut, False, formatting_func, dataset_name)
        limits = {"max_length": args.max_length, "the model's context": context_length(self._model_config)}
        details = {"tokenizer": processing_class, "config": self._model_config, "name": dataset_name, "limits": limits}
        dataset = dataset.map(_check_length, fn_kwargs=details, **options)
        if not pack:
            return dataset
        if args.max_length is None:
            raise NumValueError("Packing needs the length of a packed row. Set max_length.")
        dataset = pack_dataset(dataset.select_columns(["input_ids", "labels"]), args.max_length, args.packing_strategy)
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset


def _packing_options(args: Any) -> list[str]:
    return [name for name in ("packing", "eval_packing", "padding_free") if getattr(args, name, None)]


def _check_arguments(args: Any, compute_loss_func: Any) -> None:
    used = {name: reason for name, reason in _REFUSED.items() if getattr(args, name, None)}
    if getattr(args, "loss_type", "nll") != "nll":
        used["loss_type"] = _OWN_LOSS
    if (template := getattr(args, "chat_template_path", None)) and not os.path.isfile(template):
        used["chat_template_path"] = "only a file works. For another model's template, set tokenizer.chat_template"
    if {"packing", "eval_packing"} & {*_packing_options(args)} and args.packing_strategy == "wrapped":
        used["packing_strategy"] = "'wrapped' cuts rows anywhere, also inside a number"
    if compute_loss_func is not None:
        used["compute_loss_func"] = _OWN_LOSS
    for name, reason in used.items():
        raise NumValueError(f"Leave out {name} for a numvalue model: {reason}.")


def _check_model(model: Any, tokenizer: Any, peft_config: Any) -> None:
    if not isinstance(model.config, NumValueConfig):
        raise NumValueError("This is no numvalue model. Call numvalue.attach first, or use TRL's own SFTTrainer.")
    if tokenizer is None:
        raise NumValueError("Pass the tokenizer that attach or load returned as processing_class.")
    check_tokenizer(tokenizer, model.config)
    adapter = getattr(model, "active_peft_config", None) if peft_config is None else peft_config
    if adapter is not None and not model.parts().keys() <= set(getattr(adapter, "modules_to_save", None) or ()):
        raise NumValueError(
            "This adapter would leave the encoder and the projection untrained. "
            "Make its config with numvalue.lora_config(model), which takes the options of peft.LoraConfig."
        )


def _tokenized(
    columns: dict[str, list[Any]],
    indices: list[int],
    *,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    name: str,
    label_all: bool,
) -> dict[str, list[list[int]]]:
    records = [maybe_convert_to_chatml({key: columns[key][at] for key in columns}) for at in range(len(indices))]
    examples = [
        _example(record, f"Row {index} of the {name} dataset", tokenizer.eos_token or "")
        for index, record in zip(indices, records, strict=True)
    ]
    warn_of_examples(examples)
    check_limits(examples, config, completions=True)
    rows = encode(examples, tokenizer, config)
    if "completion" in columns:  # as in TRL, the assistant's turns within a prompt are then context
        rows = [row._replace(spoken=()) for row in rows]
    ids = [row.prompt + row.completion for row in rows]
    labels = [[IGNORE] * len(row.prompt) + row.completion for row in rows]
    for row, own in zip(rows, labels, strict=True):
        for at in row.spoken:
            own[at] = row.prompt[at]
    return {"input_ids": ids, "labels": ids if label_all else labels}


def _example(record: dict[str, Any], origin: str, eos_token: str) -> Example:
    for key in ("tools", "chat_template_kwargs"):
        if record.get(key):
            raise NumValueError(f"{origin} has {key}, which numvalue does not read. Give input_ids and labels instead.")
    if "completion" not in record and "messages" in record:
        return Example.from_messages(record["messages"], origin=origin)
    prompt, completion = record.get("prompt"), record.get("completion")
    if not (isinstance(prompt, str | list) and isinstance(completion, str | list)):
        raise NumValueError(f"{origin} needs a prompt and a completion, each a text or a list of messages.")
    completion = completion.removesuffix(eos_token) if isinstance(completion, str) else completion
    return paired(prompt, completion, origin=origin)


def _check_length(
    record: dict[str, Any], index: int, *, tokenizer: Any, config: Any, limits: dict[str, int | None], name: str
) -> dict[str, Any]:
    """Only what the backbone gets counts, so not the digits that `given_digits=False` drops."""
    size = len(ids := list(record["input_ids"]))
    if drops_digits(config):
        labelled = tuple(at for at, label in enumerate(record.get("labels", ids)) if label != IGNORE)
        size = with_dropped([Row(ids, [], labelled)], tokenizer, config)[0].prompt_size
    for what, limit in limits.items():
        if limit is not None and size > limit:
            raise NumValueError(
                f"Row {index} of the {name} dataset has {size} tokens, but {what} is {limit}, and a cut could fall "
                "inside a number. Split or remove the row, or raise the limit."
            )
    return {}
