"""Paths, users' text files, hashes, atomic writes and locks."""

import errno
import hashlib
import json
import math
import os
import secrets
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import chardet
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from rapf.errors import RapfError, brief, reason
from rapf.terminal import log

PathLike = str | os.PathLike[str]

# Short Western files would often be taken for the encodings that are left out, such as Windows-1250 and Big5.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "gb18030", "cp932", "cp949"


def user_path(path: PathLike) -> Path:
    """Return a path as the user meant it, with `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name like "~x")


def listed(given: Any) -> list[Any]:
    """Return one value, or several, as a list. None is no value."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def user_paths(given: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    return tuple(user_path(path) for path in listed(given) if path)


def canonical(name: str) -> str:
    """Return a file name as the same text on every system."""
    return composed(os.fsencode(name).decode(errors="backslashreplace"))


def composed(text: str) -> str:
    """Return valid Unicode with each accent on its letter. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def read_text(path: Path, what: str) -> str:
    """Return the text of a file in any of the usual encodings. `what` names it in errors."""
    if not path.is_file():
        raise RapfError(f"There is no {what} at {path}. Check the path.")
    content = path.read_bytes()
    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"] or "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise RapfError(f"The {what} {path} is cut short, or is not text. Save it again as UTF-8 text.") from error
    if not encoding.lower().startswith("utf") and not text.isascii():
        example = brief(next(line.strip() for line in text.split("\n") if not line.isascii()))
        log.warning("%s is read as %s, as in '%s'. If that is garbled, save it as UTF-8.", path, encoding, example)
    return text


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


_NO_FLOCK = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP  # from NFS with no lock service, Lustre, and others
_LEASE_SECONDS = 30


def acquire(path: Path, activity: str, patience: float = math.inf) -> AbstractContextManager[object]:
    """Take the lock at `path`, for a `with` block. Its holder's `activity` is named if this has to wait.

    After `patience` seconds it raises `filelock.Timeout`. Where there is no `flock`, it takes a lease,
    which runs out soon after its holder is killed.
    """
    try:
        return _wait_for(FileLock(path, fallback_to_soft=False), activity, patience)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lease = SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
    return _wait_for(lease, activity, patience + _LEASE_SECONDS)


def _wait_for(lock: BaseFileLock, activity: str, patience: float) -> AbstractContextManager[object]:
    with suppress(Timeout):
        return lock.acquire(timeout=1)
    log.info("Waiting for another command that is %s.", activity)
    return lock.acquire(timeout=patience)
