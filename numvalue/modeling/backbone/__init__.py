"""One pass through any causal LM, with our vectors in its embeddings. `run.py` makes it."""
