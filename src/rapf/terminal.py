"""Standard error: progress bars and log messages, with users' text kept as text."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

log = logging.getLogger("rapf")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LINES = 30


def plain(value: object, style: str = "") -> Text:
    """Return text that neither rich nor the terminal will interpret: control codes are spelled out."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)), style)


class StderrHandler(logging.Handler):
    """Prints each record on one line, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}
        stderr.print(Text.assemble(label.get(record.levelno, ""), plain(record.getMessage())), soft_wrap=True)


@contextmanager
def warning_once() -> Iterator[None]:
    """Give no warning twice within the block."""
    given: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.levelno == logging.WARNING and record.getMessage() in given
        given.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished units, and show their rate and the time left.

    A terminal gets a bar. A log file gets a line every half minute.
    """
    start = last_line = time.monotonic()
    count = done

    def advance(units: int) -> None:
        nonlocal count, last_line
        if not units:
            return
        count += units
        now = time.monotonic()
        rate = (count - done) / max(now - start, 1e-9)
        left = timedelta(seconds=round(max(total - count, 0) / rate)) if rate > 0 else "unknown time"
        status = f"{count:,}/{total:,} {unit}, {rate:,.1f} {unit}/s, {left} left"
        bar.update(task, completed=count, status=status, refresh=True)
        if not stderr.is_terminal and (count == total or now - last_line > _SECONDS_BETWEEN_LINES):
            log.info("%s: %s", label, status)
            last_line = now

    columns = TextColumn(label), BarColumn(20), TextColumn("{task.fields[status]}")
    # It has no thread of its own, which could hold the terminal's lock as a worker is forked.
    with Progress(*columns, console=stderr, auto_refresh=False, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(label, total=total, completed=done, status="")
        yield advance
