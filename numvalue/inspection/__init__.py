"""`numvalue inspect`: what a model has learned about numbers."""
