"""Downloading the collaboration's weights, which state no licence and so are not shipped."""

from __future__ import annotations

from pathlib import Path

import pooch

from hetdex_cnn.errors import ModelError
from hetdex_cnn.model.folder import COLLABORATION_FILES, read_checkpoint
from hetdex_cnn.model.locate import cache_folder
from hetdex_cnn.util.outputs import new_folder

#: A commit, not a branch, so that the weights cannot change under the same name.
URL = "https://raw.githubusercontent.com/HETDEX/elixer/29eab971379c9618be20e4f05638e0912f7039a1/elixer/cnn/model"


def fetch_model(url: str | None = None, *, overwrite: bool = False) -> Path:
    """Put the three folds of Mukae et al. 2026 in the cache, all or none, and return their folder.

    ``url`` is a mirror of the folder that holds them. The cache is ``HETDEX_CNN_CACHE``, or else the
    user's own cache folder.
    """
    folder = cache_folder()
    if not overwrite and all((folder / name).is_file() for name in COLLABORATION_FILES):
        return folder
    with new_folder(folder) as partial:
        for name in COLLABORATION_FILES:
            address = f"{(url or URL).rstrip('/')}/{name}"
            try:
                pooch.HTTPDownloader(timeout=30)(address, str(partial / name), None)
                read_checkpoint(partial / name)
            except ModelError as error:
                raise ModelError(f"{address} did not give the collaboration's checkpoint.") from error
            except OSError as error:
                raise ModelError(
                    f"{address} could not be downloaded ({type(error).__name__}: {error!s:.120}). Copy "
                    "the three files by hand, and name their folder with --model."
                ) from error
    return folder
