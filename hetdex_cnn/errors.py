"""The errors that users are expected to meet. Each message names the cause and the way out."""

from collections.abc import Mapping


class HetdexCnnError(Exception):
    """Base of every expected failure."""


class InputError(HetdexCnnError, ValueError):
    """A file, table, array or option cannot be used."""


class ModelError(HetdexCnnError, ValueError):
    """A model cannot be found or loaded, or cannot do what was asked."""


class OutputError(HetdexCnnError, OSError):
    """A result cannot be written."""


class FileInUseError(OutputError):
    """Another program, or another handle in this one, holds the file."""


def require_within(settings: object, limits: Mapping[str, tuple[float, float]]) -> None:
    """Refuse settings of which an attribute lies outside its lowest and highest value."""
    for name, (low, high) in limits.items():
        if not low <= getattr(settings, name) <= high:
            raise InputError(f"{name} must be {low} to {high}, not {getattr(settings, name)}.")
