"""`train` and `evaluate`: recipes, fitting, metrics and their report."""
