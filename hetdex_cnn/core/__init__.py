"""What every package uses: errors, status, provenance, outputs, workers, resuming and drawing."""
