"""Networks, model folders and inference."""
