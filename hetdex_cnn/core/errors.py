"""The errors that users are expected to meet. Each message names the cause and the way out."""

from collections.abc import Mapping

#: No message of ours is this long, nor has a word this long, unless it quotes a file.
_LONGEST_MESSAGE, _LONGEST_WORD = 1500, 300


def shortened(text: str, most: int) -> str:
    """``text``, less its middle if it has over ``most`` characters."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def printable(text: str) -> str:
    """A message as one line of bounded length, with escapes for what a terminal would obey and not show."""
    if not text.isprintable():
        text = shortened(text, 4 * _LONGEST_MESSAGE)
        text = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
    return shortened(" ".join(shortened(word, _LONGEST_WORD) for word in text.split(" ")), _LONGEST_MESSAGE)


class HetdexCnnError(Exception):
    """Base of every expected failure."""

    def __str__(self) -> str:
        return printable(super().__str__())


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
