"""Which process made something, and whether it is known to be dead."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import dataclass

#: Allows for a clock that was set while the process ran.
_CLOCK_SLACK = 60


@dataclass(frozen=True)
class Process:
    """A process on some host, which was alive at the time ``seen`` by that host's clock."""

    host: str
    pid: int
    seen: int
    #: Containers can share a host's name, but number their processes apart.
    namespace: int

    @classmethod
    def this(cls) -> Process:
        """The running process."""
        try:
            namespace = os.stat("/proc/self/ns/pid").st_ino
        except OSError:
            namespace = 0
        return cls(socket.gethostname(), os.getpid(), int(time.time()), namespace)

    @classmethod
    def from_name(cls, name: str) -> Process | None:
        """The process that a `unique_name` stands for; None for any other text."""
        try:
            host, pid, seen, namespace, _ = name.rsplit("+", 4)
            return cls(host, int(pid), int(seen), int(namespace))
        except ValueError:
            return None

    def unique_name(self) -> str:
        """A file name that tells whose the file is, and differs at each call."""
        return f"{self.host}+{self.pid}+{self.seen}+{self.namespace}+{os.urandom(4).hex()}"

    def is_here(self) -> bool:
        """Whether we can see for ourselves if it runs."""
        this = self.this()
        return (self.host, self.namespace) == (this.host, this.namespace)

    def is_dead(self) -> bool:
        """True only if it ran on this host and has ended. A suspended process is alive."""
        if not self.is_here():
            return False
        import psutil

        try:
            process = psutil.Process(self.pid)
            number_reused = process.create_time() > self.seen + _CLOCK_SLACK
            return number_reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return not _is_hidden(self.pid)
        except psutil.AccessDenied:
            return False


def _is_hidden(pid: int) -> bool:
    """Whether it is a colleague's process, on a node whose /proc shows users only their own."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
