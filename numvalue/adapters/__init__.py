"""What an adapter stores beside its weights."""
