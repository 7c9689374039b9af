"""The model. It sees tensors and token ids, never a tokenizer."""
