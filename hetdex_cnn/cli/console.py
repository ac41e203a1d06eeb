"""Messages, the progress bar and the closing summary. They all go to standard error."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hetdex_cnn.core.aliases import Progress
from hetdex_cnn.core.errors import printable
from hetdex_cnn.core.notes import warn

if TYPE_CHECKING:
    from hetdex_cnn.core.status import Summary

INCOMPLETE = 3
#: The keywords whose flag has another name.
_FLAGS = {"detectid": "dets", "settings": "set"}
#: The progress bar that is showing, if any.
_bars: list[Any] = []
_log = logging.getLogger("hetdex_cnn")


def _is_quiet() -> bool:
    return not _log.isEnabledFor(logging.INFO)


def set_quiet(on: bool) -> None:
    """Show only warnings and errors, or everything again."""
    _log.setLevel(logging.WARNING if on else logging.INFO)


def _as_flag(keyword: re.Match[str]) -> str:
    name, value = keyword[1], keyword[2].strip("\"'")
    flag = _FLAGS.get(name, name.replace("_", "-"))
    if value == "False":
        return f"--no-{flag}"
    if value in ("", "True"):
        return f"--{flag}"
    return f"--{flag} {value}"


def _with_flags(text: str) -> str:
    """The library's messages name keywords, as in `overwrite=True`. Here they become flags."""
    return re.sub(r"`([a-z_]+)=([^`]*)`", _as_flag, text)


def say(text: str, *, always: bool = False) -> None:
    """Print a line on standard error, above any progress bar, with keywords turned into flags."""
    if always or not _is_quiet():
        with contextlib.ExitStack() as stack:
            for bar in _bars:
                stack.enter_context(bar.external_write_mode(sys.stderr))
            sys.stderr.write(printable(_with_flags(text)) + "\n")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        say(label + record.getMessage(), always=True)


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """While open, the library's log messages are printed as the command's own."""
    handler, level = _Console(), _log.level
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)


@contextlib.contextmanager
def progress_bar(unit: str) -> Iterator[Progress]:
    """On a terminal, a bar. In a batch job's log, a line now and then."""
    wait = 0.2 if sys.stderr.isatty() else 60
    start = time.monotonic()

    def advance(done: int, total: int) -> None:
        if not _bars and done < total and time.monotonic() > start + wait and not _is_quiet():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # which would take a thread
            pace = {"mininterval": wait, "maxinterval": 600}
            _bars.append(
                tqdm(total=total, initial=done, unit=f" {unit}", leave=False, file=sys.stderr, **pace)
            )
        for bar in _bars:
            bar.total = total
            bar.update(done - bar.n)
        if _bars and done >= total:
            _bars.pop().close()

    try:
        yield advance
    finally:
        while _bars:
            _bars.pop().close()


def say_metrics(metrics: Mapping[str, Any]) -> None:
    """Print AUC, threshold, F1, precision and recall for each regime of S/N."""
    names = ("n", "auc", "threshold", "f1", "precision", "recall")
    say(f"{'S/N':<9}" + "".join(f"{name:>10}" for name in names))
    for regime in ("high", "low", "combined"):
        values = [metrics[regime][name] for name in names]
        say(
            f"{regime:<9}"
            + "".join(
                f"{v:>10.3f}" if isinstance(v, float) else f"{'-' if v is None else v:>10}" for v in values
            )
        )


def exit_if_missing(missing: list[str]) -> None:
    """Name the input files that could not be used, if there are any, and exit with status 3."""
    from hetdex_cnn.core.arrays import first_few

    if missing:
        warn(f"{len(missing):,} inputs were missing or unreadable: {first_few(missing, 3)}")
        sys.exit(INCOMPLETE)


def conclude(summary: Summary, done: str, target: str) -> None:
    """Print what a run did, and exit with status 3 if an input file was missing."""
    from hetdex_cnn.core.status import MEANINGS, NOT_LINES, Status

    if summary.rows or not summary.notes:
        model = f" with the model {summary.model}" if summary.model else ""
        say(f"{target}: {summary.good:,} of {summary.rows:,} rows {done}{model}, in {summary.seconds:.1f} s")
    if summary.reused:
        say(f"  {summary.reused:>10,}  finished by an earlier run")
    if summary.not_lines:
        say(f"  {summary.not_lines:>10,}  {NOT_LINES}")
    for bit, n in summary.counts.items():
        if n := n - summary.not_lines * (bit is Status.MISSING):
            say(f"  {n:>10,}  status {bit.value}: {MEANINGS[bit].replace('scored', done)}")
    exit_if_missing(summary.missing)
    if not summary.complete:
        sys.exit(INCOMPLETE)
