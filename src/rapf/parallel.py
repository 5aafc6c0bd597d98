"""Calling functions side by side. One loop collects the results, and only the executor differs."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import loky
import psutil

T = TypeVar("T")
Calls = Sequence[Callable[..., T]]

_SECONDS_KEPT_WARM = 300
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FILES = ("memory.max", "memory.stat", "anon"), ("memory.limit_in_bytes", "memory.stat", "total_rss")  # v2, v1


def cores() -> int:
    """Return how many this process may use, within its affinity and its container's limit."""
    return int(loky.cpu_count())


def free_memory() -> int:
    """Return how many more bytes can be allocated. A container's or a batch job's limit counts."""
    free = int(psutil.virtual_memory().available)
    for folder in _own_cgroups():
        for limit, statistics, used in _MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):  # the other version of cgroups, or no limit
                held = dict(line.split() for line in (folder / statistics).read_text().splitlines())[used]
                free = min(free, int((folder / limit).read_text()) - int(held))
    return free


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


class Workers:
    """Where calls are made. This base class makes them in turn, in this process."""

    size = 1  # how many at once
    shares_memory = True  # with this process, so a call need not be pickled

    def map(
        self, calls: Calls[T], shared: Sequence[object] = (), waiting: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, T]]:
        """Yield each call's number and result as it finishes. `waiting` is called meanwhile, a few times a second.

        Every call is given the `shared` arguments, which a cluster sends once to each worker.
        A killed worker raises `BrokenExecutor`.
        """
        return ((number, call(*shared)) for number, call in enumerate(calls))

    def call(self, call: Callable[[], T]) -> T:
        ((_, result),) = self.map([call])
        return result


class Pool(Workers):
    """Workers behind a `concurrent.futures` executor."""

    def map(
        self, calls: Calls[T], shared: Sequence[object] = (), waiting: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, T]]:
        with self.submitted(calls, shared) as futures:
            running = {future: number for number, future in enumerate(futures)}
            futures.clear()  # so that a result is freed once it is used
            while running:
                finished, _ = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
                waiting()
                self.check()
                for future in sorted(finished, key=lambda each: each.cancelled() or each.exception() is not None):
                    yield running.pop(future), future.result()  # failures come last, so no finished work is lost

    def submitted(self, calls: Calls[T], shared: Sequence[object]) -> AbstractContextManager[list[Future[T]]]:
        """Yield a future for each call. If the block fails, the work stops."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise an error if waiting is in vain."""


class Forked(Pool):
    """Processes that start at once, and share this one's features and the user's classes as they are."""

    calls: Sequence[Callable[[], Any]] = ()  # in a worker, which inherits them

    def __init__(self, size: int) -> None:
        self.size = size

    @contextmanager
    def submitted(self, calls: Calls[T], shared: Sequence[object]) -> Iterator[list[Future[T]]]:
        context, others = multiprocessing.get_context("fork"), multiprocessing.active_children()
        with ProcessPoolExecutor(
            self.size, context, self._inherit, (os.getpid(), [partial(call, *shared) for call in calls])
        ) as executor:
            try:
                wait_for_threads_to_rest()
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of torch's idle threads
                    futures = [executor.submit(self._call, number) for number in range(len(calls))]
                yield futures
            except BaseException:
                for worker in set(multiprocessing.active_children()) - set(others):
                    worker.kill()
                raise

    @staticmethod
    def _inherit(parent: int, calls: Sequence[Callable[[], Any]]) -> None:
        Forked.calls = calls
        serve_parent(parent)

    @staticmethod
    def _call(number: int) -> Any:
        with ThreadPoolExecutor(1) as thread:  # on the forked one, OpenMP would wait for the parent's threads for ever
            return thread.submit(Forked.calls[number]).result()


class Spawned(Pool):
    """Fresh processes, which take seconds to start and inherit nothing. loky does not run the user's script in them.

    Each gets one of the `gpus`, in turn. Workers that are kept `warm` serve later calls too.
    """

    shares_memory = False

    def __init__(self, size: int, gpus: Sequence[str] = (), warm: bool = False) -> None:
        multiprocessing.current_process().daemon = False  # Dask's workers are daemons, which may start no process
        self.size, turns = size, loky.backend.get_context().SimpleQueue() if gpus else None
        for gpu in gpus:
            turns.put(gpu)  # type: ignore[union-attr]
        options = {"initializer": self._start, "initargs": (os.getpid(), turns)}
        if warm:
            self.executor = loky.get_reusable_executor(size, timeout=_SECONDS_KEPT_WARM, **options)
        else:
            threads = os.environ.get("OMP_NUM_THREADS") or str(max(cores() // size, 1))
            self.executor = loky.ProcessPoolExecutor(size, env={"OMP_NUM_THREADS": threads}, **options)

    @contextmanager
    def submitted(self, calls: Calls[T], shared: Sequence[object]) -> Iterator[list[Future[T]]]:
        try:
            yield [self.executor.submit(call, *shared) for call in calls]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.executor.shutdown(kill_workers=True)

    @staticmethod
    def _start(parent: int, turns: Any) -> None:
        serve_parent(parent)
        if turns:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu = turns.get()
            turns.put(gpu)
