"""Metrics, calibration, Grad-CAM++ and Monte Carlo uncertainty."""
