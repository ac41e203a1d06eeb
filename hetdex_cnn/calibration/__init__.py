"""From scores to probabilities: a sample with evidence, the curve fitted to it, and what a cut then gives."""
