"""Plumbing that knows neither HETDEX nor any file format: arrays, outputs, resuming and workers."""
