"""The package's version."""

from __future__ import annotations

VERSION = "0.3.0"
