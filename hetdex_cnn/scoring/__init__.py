"""Scores for a selection, as a table or as columns of a detection file."""
