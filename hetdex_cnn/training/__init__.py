"""Recipes, splits and fitting."""
