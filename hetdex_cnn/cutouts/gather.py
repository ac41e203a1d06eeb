"""TRANSITIONAL"""

from hetdex_cnn.cutouts.stream import gather  # noqa: F401
