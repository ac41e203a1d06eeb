"""Save our columns of a curated catalog as the real hetdex-api loads them."""

import types

import numpy as np
from oracle import Detections, detections

# The survey table is private, and only adds columns that are of no use here.
detections.Survey = lambda survey: types.SimpleNamespace(shotid=[], close=lambda: None)

detects = Detections(curated_version="2.1.4")
np.savez("loaded.npz", cnn_score=detects.cnn_score, cnn_status=detects.cnn_status)
detects.hdfile.close()
