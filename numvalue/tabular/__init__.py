"""A quantity from the rows of a table. Rows become prompts here, and the model knows nothing of tables."""
