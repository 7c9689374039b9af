"""`numvalue export`: a checkpoint that stands alone."""

import logging
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME

from numvalue.calculator.model import CalculatorForCausalLM
from numvalue.folders import claimed, filling, unused
from numvalue.loading import load
from numvalue.lora.record import RECORD_FILE, Record
from numvalue.pretrained import MODEL_MARKS, find_file, load_config, shipped
from numvalue.shipping import card, for_vllm

logger = logging.getLogger(__name__)


def export(source: str, out: Path, *, vllm: bool, dtype: str | None = None) -> None:
    """Nothing of the training goes along: no log, no data and no pickle. The config is written last."""
    unused(out)
    options: dict[str, Any] = {"dtype": dtype} if dtype else {}
    if adapter := find_file(source, ADAPTER_CONFIG_NAME):
        options["quantization_config"] = None  # merged into quantised weights, most of an adapter is rounded away
    elif vllm:
        for_vllm.check(load_config(source))  # before the weights are read
    model, tokenizer = load(source, **options)
    if adapter:
        if (record := find_file(source, RECORD_FILE)) and Record.read(record).quantization:
            logger.warning("The adapter was trained over quantised weights, and is merged into the full ones.")
        model = model.merge_and_unload()
    if vllm:
        for_vllm.check(model.config)
    if isinstance(model, CalculatorForCausalLM):
        model.stand_alone()
    with claimed(out), filling(out, MODEL_MARKS) as draft:
        tokenizer.save_pretrained(draft)
        if vllm:
            for_vllm.save(model, tokenizer, draft)
        else:
            model.save_pretrained(draft)
        card.carry_over(shipped(source), draft, model.config, merged=bool(adapter), vllm=vllm)
