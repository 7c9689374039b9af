"""Tokenizers that write `<num>` before each number."""
