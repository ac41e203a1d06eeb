"""`inject` and `completeness`: planted lines, and the share of them that a cut keeps."""
