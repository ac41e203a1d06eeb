"""Measuring a survey's own pixels: at any position, and with lines planted in them."""
