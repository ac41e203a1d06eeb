"""The real hetdex-api, made importable away from TACC. Run it from a folder that holds hdr2.1/."""

import importlib
import sys
import types
import warnings

import numpy as np

np.warnings = warnings
sys.modules["elixer"] = types.ModuleType("elixer")
sys.modules["elixer"].catalogs = None

detections = importlib.import_module("hetdex_api.detections")
spec2d = importlib.import_module("hetdex_tools.get_spec2D")
Detections, Fibers = detections.Detections, importlib.import_module("hetdex_api.shot").Fibers
get_2Dimage = spec2d.get_2Dimage
