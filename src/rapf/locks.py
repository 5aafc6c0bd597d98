"""Taking turns with other processes at a file, also where the file system has no `flock`."""

import errno
import math
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from rapf.terminal import log

_NO_FLOCK = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP  # from NFS with no lock service, Lustre, and others
_LEASE_SECONDS = 30


def acquire(path: Path, activity: str, patience: float = math.inf) -> AbstractContextManager[object]:
    """Take the lock at `path`, for a `with` block. Its holder's `activity` is named if this has to wait.

    After `patience` seconds it raises `filelock.Timeout`. A lock never outlives a killed holder for long: a lease,
    which stands in for `flock`, runs out unless its holder renews it.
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


def is_held(path: Path) -> bool:
    """Say whether a program holds this very file for itself alone, as far as the system tells."""
    with suppress(ImportError, OSError), path.open("rb") as file:
        import fcntl  # which Windows lacks

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
