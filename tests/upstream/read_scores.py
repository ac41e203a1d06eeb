"""Print, as JSON, our columns of hdr2.1's detection file as the real hetdex-api loads them."""

import json
import types

import numpy as np
from oracle import Detections, detections

# The dust maps and the survey table are private, and only add columns that are of no use here.
detections.SFDQuery = lambda: lambda coordinates: np.zeros(len(coordinates))
detections.get_2pt1_extinction_fix = lambda: np.ones_like
detections.Survey = lambda survey: types.SimpleNamespace(shotid=[], close=lambda: None)

detects = Detections("hdr2.1", loadtable=True)
print(json.dumps({name: getattr(detects, name).tolist() for name in ("detectid", "cnn_score", "cnn_status")}))
detects.hdfile.close()
