"""Measuring a survey's own pixels at a given position, as its pipeline would."""
