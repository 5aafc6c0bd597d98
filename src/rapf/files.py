"""Reading users' text files, and writing files that appear whole or not at all."""

import hashlib
import json
import os
import secrets
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ftfy import guess_bytes

from rapf.errors import RapfError, reason

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """Return a path as the user meant it, with `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name like "~x")


def canonical(name: str) -> str:
    """Return a file name as the same text on every system. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def read_text(path: Path, what: str) -> str:
    """Return the text of a file saved as UTF-8, UTF-16 or Windows-1252. `what` names it in errors."""
    if not path.is_file():
        raise RapfError(f"There is no {what} at {path}. Check the path.")
    try:
        return guess_bytes(path.read_bytes())[0].removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        raise RapfError(f"The {what} {path} is cut short, or mixes encodings. Save it again as UTF-8.") from error


def fingerprint(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_hash(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def file_state(path: Path) -> tuple[int, int, int]:
    """Return enough to notice a change without reading the file. No program can set back its time of change."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of writers that were killed: those that nothing has written to for a day."""
    for path in folder.glob(f".{'[0-9a-f]' * 16}.tmp"):
        with suppress(OSError):  # another process was first, or it is another user's
            if time.time() - path.stat().st_mtime > 24 * 3600:
                path.unlink()


@contextmanager
def publish(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path`, synced, only if the block succeeds."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise RapfError(
            f"Could not write {path}: {reason(error)}. Choose a folder that you can write to, with free space."
        ) from error
