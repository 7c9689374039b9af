"""Scores, from free-running generation only."""
