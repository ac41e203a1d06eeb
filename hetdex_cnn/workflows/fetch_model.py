"""Downloading the collaboration's weights, which state no licence and so are not shipped."""

from __future__ import annotations

import errno
from pathlib import Path

from hetdex_cnn.errors import ModelError
from hetdex_cnn.model.architectures import Shape
from hetdex_cnn.model.folder import COLLABORATION_FILES
from hetdex_cnn.model.locate import fetched_folder, load_model
from hetdex_cnn.util.outputs import new_folder

#: A commit, not a branch, so that the weights cannot change under the same name.
URL = "https://raw.githubusercontent.com/HETDEX/elixer/29eab971379c9618be20e4f05638e0912f7039a1/elixer/cnn/model"


def fetch_model(url: str | None = None, *, overwrite: bool = False) -> Path:
    """Download the three folds of Mukae et al. 2026 into the cache, all or none.

    The cache is ``HETDEX_CNN_CACHE``, or else the user's own cache folder.

    Parameters
    ----------
    url
        A mirror of the folder that holds the three checkpoints.
    overwrite
        Download them even if they are there.

    Returns
    -------
    pathlib.Path
        Their folder.

    Examples
    --------
    >>> hetdex_cnn.fetch_model().name
    'mukae2026'
    """
    import pooch

    from hetdex_cnn.model.checkpoints import read_checkpoint

    folder = fetched_folder()
    if not overwrite and all((folder / name).is_file() for name in COLLABORATION_FILES):
        return folder
    with new_folder(folder) as partial:
        for name in COLLABORATION_FILES:
            address = f"{(url or URL).rstrip('/')}/{name}"
            try:
                pooch.HTTPDownloader(timeout=30)(address, str(partial / name), None)
                read_checkpoint(partial / name, (partial / name).read_bytes(), "paper", Shape())
            except ModelError as error:
                raise ModelError(f"{address} did not give the collaboration's checkpoint.") from error
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise  # the write failed, and not the download
                raise ModelError(
                    f"{address} could not be downloaded ({type(error).__name__}: {error!s:.120}). Copy "
                    "the three files by hand, and name their folder with `model=`."
                ) from error
    load_model(folder)  # which caches what later runs need to start without torch
    return folder
