"""One writer at a time: ``flock`` on this node, and a lease across a cluster's nodes.

The lease on ``FILE`` is an empty file in the folder ``FILE.hetdex-cnn-lease``. Its name gives the host and
the process, and its time of modification is the heartbeat. A run adds its own claim and then lists the
folder, so of two that come together at least one sees the other. No name is used twice, so breaking a dead
run's claim can never remove its successor's.

No lock library serves. flufl.lock expires a lock by age, and a suspended job must keep its own. filelock's
``SoftFileLock`` has no heartbeat by which to judge a holder on another host, and no check before a write.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import shlex
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from hetdex_cnn.core.aliases import PathLike
from hetdex_cnn.core.errors import FileInUseError, OutputError
from hetdex_cnn.core.files import make_shared_folder
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.processes import Process
from hetdex_cnn.core.threads import start_thread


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


SUFFIX = ".hetdex-cnn-lease"
#: Seconds between heartbeats.
BEAT = 1.0
#: A holder writes only within this many beats of its last one.
_TRUSTED_BEATS = 2
#: A heartbeat has stopped after this many missed beats.
_SILENT_BEATS = 20


class NoRoomForLeaseError(OutputError):
    """The file's folder cannot be written to."""


class Lease:
    """The right to change the file at ``path``, held for the length of a ``with`` block.

    Entering waits ``patience`` seconds for another holder. The claim of a dead process on this host is
    cleared at once. Another host's is broken only with ``recover``, once its heartbeat has stopped.
    """

    def __init__(self, path: Path, *, recover: bool = False, patience: float = 0) -> None:
        real = path.resolve()
        self._path = path
        self._recover = recover
        self._patience = patience
        self._folder = real.with_name(real.name + SUFFIX)
        self._claim = self._folder / Process.this().unique_name()
        self._last_beat = -float("inf")
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        #: Whether entering cleared a dead run's claim.
        self.took_over = False

    def __enter__(self) -> Lease:
        try:
            self._acquire()
            self._heart = start_thread(self._keep_beating)  # without it, each write brings a beat
        except BaseException:
            self._withdraw()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._withdraw()
        if self._heart:
            self._heart.join()

    def require_held(self) -> None:
        """Call this just before each change to the file."""
        try:
            os.stat(self._claim)
            # The clock comes last, so that a suspension during a slow system call is noticed too.
            while time.monotonic() - self._last_beat > _TRUSTED_BEATS * BEAT:
                self._beat()
        except FileNotFoundError:
            raise FileInUseError(
                f"{self._path}: another run took over this one's lease, so this one stopped writing. "
                "Run again."
            ) from None

    def _beat(self) -> None:
        started = time.monotonic()
        os.utime(self._claim)
        self._last_beat = started

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT):
            with contextlib.suppress(OSError):  # `require_held` meets it again, and reports it
                self._beat()

    def _acquire(self) -> None:
        deadline = time.monotonic() + self._patience
        while True:
            self._stake_claim()
            rival = next((claim for claim in self._other_claims() if not self._clear_if_dead(claim)), None)
            if rival is None:
                return
            self._withdraw()
            if time.monotonic() >= deadline:
                raise FileInUseError(self._refusal(rival))
            time.sleep(random.uniform(0.05, 0.25) * BEAT)  # two runs that came together now part

    def _stake_claim(self) -> None:
        try:
            for attempts_left in reversed(range(10)):
                make_shared_folder(self._folder, sticky=False)
                try:
                    return self._claim.touch()
                except (FileNotFoundError, PermissionError):
                    # A run that just ended removed the folder, or a colleague's has not yet opened it to us.
                    if not attempts_left:
                        raise
                    self._withdraw()
                    time.sleep(0.01)
        except OSError as error:
            raise NoRoomForLeaseError(
                f"{self._path} could not be written: its lease cannot be made in {self._folder.parent} "
                f"({error.strerror}). Put that right; or, if no other run can be writing to the file, pass "
                "`lock=False`."
            ) from error

    def _withdraw(self) -> None:
        with contextlib.suppress(OSError):
            self._claim.unlink(missing_ok=True)
            self._folder.rmdir()  # fails while it holds another claim

    def _other_claims(self) -> Iterator[_Claim]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:  # removed by hand, which `require_held` reports
            return
        for name in names:
            owner = Process.from_name(name)
            if owner and name != self._claim.name:
                yield _Claim(self._folder / name, owner)

    def _clear_if_dead(self, claim: _Claim) -> bool:
        if claim.owner.is_here():
            if not claim.owner.is_dead():
                return False
            with contextlib.suppress(PermissionError):  # a dead claim that we may not remove holds nothing
                claim.path.unlink(missing_ok=True)
        elif self._recover and claim.has_stopped():
            claim.path.unlink(missing_ok=True)
            time.sleep(_TRUSTED_BEATS * BEAT)  # had it woken just now, it would write for this long
            warn("{}: broke the lease of process {} on {}".format(self._path, *claim.who))
        else:
            return False
        self.took_over = True
        return True

    def _refusal(self, claim: _Claim) -> str:
        in_use = "{} is in use by process {} on {}".format(self._path, *claim.who)
        if claim.owner.is_here() or self._recover:
            return f"{in_use}, which is still running. Wait for it or end it, and run again."
        command = f"hetdex-cnn annotate --recover {shlex.quote(str(self._path))}"
        return (
            f"{in_use}, whose last heartbeat was {claim.silence():,.0f} s ago. Wait for that run. If it is "
            f"gone, and not just suspended, run `{command}`."
        )


class _Claim:
    """Another run's claim."""

    def __init__(self, path: Path, owner: Process) -> None:
        self.path = path
        self.owner = owner
        self.who = (owner.pid, owner.host)

    def _last_beat(self) -> float | None:
        """None once the claim is withdrawn."""
        try:
            with contextlib.suppress(PermissionError):
                open(self.path, "rb").close()  # makes NFS ask its server, and not its cache
            return self.path.stat().st_mtime
        except FileNotFoundError:
            return None

    def silence(self) -> float:
        """Seconds since the last heartbeat, if the two hosts' clocks agree."""
        last = self._last_beat()
        return 0 if last is None else max(0, time.time() - last)

    def has_stopped(self) -> bool:
        """Watch the heartbeat until it is overdue. The clocks may differ, so always for a few beats."""
        first = self._last_beat()
        wait = max(_SILENT_BEATS * BEAT - self.silence(), (_TRUSTED_BEATS + 1) * BEAT)
        tell("watching for {:.0f} s for a heartbeat of process {} on {}".format(wait, *self.who))
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(BEAT / 4)
            if first is None or self._last_beat() != first:
                return False
        return True
