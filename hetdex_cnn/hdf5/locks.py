"""``flock``, the lock that HDF5 itself takes: shared for readers, exclusive for a writer."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

from hetdex_cnn.aliases import PathLike
from hetdex_cnn.errors import FileInUseError, OutputError


def lock(fd: int, path: PathLike, *, exclusive: bool, patience: float = 0) -> None:
    """Take or change the lock on ``fd``, waiting at most ``patience`` seconds for others to let go."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError as error:
            if time.monotonic() >= deadline:
                raise FileInUseError(
                    f"{path} is in use by another program. Close it there and run again, or use `score`."
                ) from error
            time.sleep(0.05)
        except OSError as error:
            raise OutputError(
                f"{path} lies on a file system without locks ({error.strerror}), so other users of it "
                "cannot be kept out. If no other program has it open, pass `lock=False` and start with "
                "HDF5_USE_FILE_LOCKING=FALSE in the environment."
            ) from error


def require_only_handle(fd: int, path: PathLike) -> None:
    """Refuse a file that this process has open twice. HDF5's locking may be switched off, so look."""
    ours = os.fstat(fd)
    for other in map(int, os.listdir("/dev/fd")):
        same = False
        with contextlib.suppress(OSError):
            same = other != fd and os.path.samestat(ours, os.fstat(other))
        if same:
            raise FileInUseError(
                f"{path} is in use by an open handle in this program. Close it first (for hetdex_api, "
                "`detections.close()`), or use `score`."
            )
