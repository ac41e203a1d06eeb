"""`score` and `annotate`: scoring runs, further columns, and every join of finished scores."""
