"""Our own weights: the encoders of f(x), the projection, and the heads."""
