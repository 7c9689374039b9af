"""LoRA through peft: an adapter that also trains our parts, and what it stores to be loaded again."""
