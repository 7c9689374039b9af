"""The slow start of a process, which the `launch` fixture makes only once."""

import gc
from contextlib import suppress
from importlib import import_module

gc.disable()
for name in (
    "numvalue.cli.examples",
    "numvalue.training.run",
    "transformers.models.llama.modeling_llama",
    "peft.tuners.lora.bnb",
):
    with suppress(ImportError):
        import_module(name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
gc.enable()
