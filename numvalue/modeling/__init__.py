"""The model. It sees tensors and token ids, never a tokenizer. `model.py` has the method: start there."""
