"""From a recipe to a trained, saved and scored model."""
