"""Scoring runs, extra columns, and every join of score tables."""
