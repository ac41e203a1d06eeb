"""The errors that users are expected to meet. Each message names the cause and the way out."""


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
