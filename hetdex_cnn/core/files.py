"""Users' paths, the checks that every input file gets, and reads and writes that are whole.

POSIX lets a read or a write move fewer bytes than were asked for, and Lustre does so. Every raw read
and write of the package therefore goes through this module, which repeats the call.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
from pathlib import Path
from typing import Any, TypeGuard

from hetdex_cnn.core.aliases import PathLike
from hetdex_cnn.core.errors import InputError

_ACCESS_LIST = "system.posix_acl_access"


def is_path(value: object) -> TypeGuard[PathLike]:
    """Whether ``value`` is text or a path object, and not a table, an array or an open file."""
    return isinstance(value, str | os.PathLike)


def user_path(path: PathLike) -> Path:
    """A path as the user gave it, with ``~`` or ``~name`` expanded. Call it where a path comes in."""
    return Path(os.path.expanduser(path))


def require_file(path: PathLike) -> Path:
    """The `user_path` of a readable file with something in it. Anything else is refused."""
    path = user_path(path)
    try:
        status = os.stat(path)
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if stat.S_ISDIR(status.st_mode):
        raise InputError(f"{path} is a folder, not a file.")
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a file.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} cannot be read: permission denied.")
    if status.st_size == 0:
        raise InputError(f"{path} is empty.")
    return path


def read_into(fd: int, buffer: Any, offset: int) -> int:
    """Fill a contiguous buffer from ``offset`` on, and count the bytes: fewer only where the file ends."""
    view = memoryview(buffer)
    size = view.nbytes
    done = os.preadv(fd, [view], offset)
    while done < size:
        count = os.preadv(fd, [view.cast("B")[done:]], offset + done)
        if count == 0:
            if offset + done < os.fstat(fd).st_size:
                raise OSError(errno.EIO, f"a read gave nothing at byte {offset + done:,}")
            break
        done += count
    return done


def read_at(fd: int, size: int, offset: int) -> bytearray:
    """Exactly ``size`` bytes from ``offset`` on. A file that ends before them is an `OSError`."""
    data = bytearray(size)
    if read_into(fd, data, offset) < size:
        raise OSError(errno.EIO, f"a read ended before byte {offset + size:,}")
    return data


def write_at(fd: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    """Write all of ``data`` at ``offset``, or raise the system's reason why not."""
    view = memoryview(data)
    while len(view):
        written = os.pwrite(fd, view, offset)
        view = view[written:]
        offset += written


class WholeReader(io.FileIO):
    """A file for h5py to read through. h5py calls `readinto` once, and takes the buffer to be full."""

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = read_into(self.fileno(), buffer, start)
        self.seek(start + count)
        return count


def make_shared_folder(path: Path, *, sticky: bool = True) -> None:
    """Make a folder, unless it exists, in which whoever may write beside it may write too.

    Neither the umask nor the user's own group may shut a colleague out of what a killed run leaves. Without
    ``sticky``, a sticky bit of the folder above is not passed on, so colleagues may also delete there.
    """
    try:
        path.mkdir()
    except FileExistsError:
        return
    above = path.parent.stat()
    with contextlib.suppress(OSError):
        os.chown(path, above.st_uid if os.geteuid() == 0 else -1, above.st_gid)
    with contextlib.suppress(OSError, AttributeError):  # only Linux has these calls
        os.setxattr(path, _ACCESS_LIST, os.getxattr(path.parent, _ACCESS_LIST))
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(above.st_mode) & ~(0 if sticky else stat.S_ISVTX) | stat.S_IRWXU)
