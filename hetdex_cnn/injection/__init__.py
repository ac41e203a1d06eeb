"""Measuring a survey's own pixels: at any position, with lines planted in them, and with the sign flipped."""
