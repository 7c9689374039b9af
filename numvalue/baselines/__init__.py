"""Other papers' ways to handle numbers, for comparison. They are reached through recipes: see `docs/studies.md`."""
