"""Adapters for other libraries. Each needs an extra, and is imported by its own name."""
