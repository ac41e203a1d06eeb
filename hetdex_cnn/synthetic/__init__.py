"""A simulated survey that stands in for HETDEX's private pixels."""
