"""Noticing that a file has changed, without reading it."""

from pathlib import Path

from rapf.files import stamp


def file_state(path: Path) -> tuple[int, ...]:
    """A replacement can keep a file's size and modification time. No program can set back its time of change."""
    return *stamp(path), path.stat().st_ctime_ns
