"""Every difference between the transformers versions that we support."""

from dataclasses import fields

from transformers.modeling_outputs import CausalLMOutputWithPast

#: What models call their cache, as an argument and as an output.
CACHE = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
