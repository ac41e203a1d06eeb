"""Batches of cutouts, from shot files and from every stored format."""
