"""Reading a quantity out of a model."""
