"""Statistics on scores: metrics, calibration, purity and completeness."""
