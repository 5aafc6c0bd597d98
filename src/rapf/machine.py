"""What this process may use of the machine, within its affinity and its container's limits."""

import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SHARED_MEMORY = "/dev/shm"
_MEMORY_FILES = ("memory.max", "memory.stat", "anon"), ("memory.limit_in_bytes", "memory.stat", "total_rss")  # v2, v1


def cores() -> int:
    import joblib  # slow to import

    return int(joblib.cpu_count())


def free_memory() -> int:
    """Return how many more bytes can be allocated. A container's or a batch job's limit counts."""
    free = int(psutil.virtual_memory().available)
    for folder in _own_cgroups():
        for limit, statistics, used in _MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):  # the other version of cgroups, or no limit
                held = dict(line.split() for line in (folder / statistics).read_text().splitlines())[used]
                free = min(free, int((folder / limit).read_text()) - int(held))
    return free


def free_shared_memory() -> int:
    """Return the bytes that Linux has left for tensors that pass between processes. Docker gives 64 MB."""
    return shutil.disk_usage(_SHARED_MEMORY).free if os.access(_SHARED_MEMORY, os.W_OK) else 0


def release_memory() -> None:
    """Give the system back the holes that many small arrays have left in the heap, where a large one cannot go."""
    if hasattr(psutil, "heap_trim"):  # not every C library can
        psutil.heap_trim()


def _own_cgroups() -> list[Path]:
    """Return the folders of this process's memory cgroup and of those above it."""
    folders = []
    with suppress(OSError):  # it is not Linux
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, place = line.split(":", 2)
            if controller in ("", "memory"):
                own = Path(place.lstrip("/"))
                folders += [_CGROUPS / controller / folder for folder in (own, *own.parents)]
    return folders


def wait_for_threads_to_rest(most_seconds: float = 1) -> None:
    """Call this before a fork. Python's join returns while a thread is still ending, and may hold a lock of MKL's.

    A forked process would wait for that lock for ever, at its first matrix product.
    """
    deadline = time.monotonic() + most_seconds
    while time.monotonic() < deadline and any(_is_busy(thread.id) for thread in psutil.Process().threads()):
        time.sleep(0.001)


def _is_busy(thread: int) -> bool:
    with suppress(psutil.Error):  # it has ended
        is_another = thread != threading.get_native_id()
        return is_another and psutil.Process(thread).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def serve_parent(parent: int) -> None:
    """Make this a worker: it leaves Ctrl-C to the process `parent`, and ends when that does, however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
