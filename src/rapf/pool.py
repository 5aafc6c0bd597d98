"""Calling functions side by side, in processes on this machine."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from rapf.devices import limited_threads
from rapf.machine import serve_parent, wait_for_threads_to_rest

T = TypeVar("T")
Advance = Callable[[int], None]  # counts finished units of work
Call = tuple[Callable[[Advance], T], int]  # a function, and how many threads it may compute on

_inherited: tuple[Sequence[Call[Any]], Any] = ((), None)  # in a forked worker: the calls, and each one's count


def map_in_processes(
    calls: Sequence[Call[T]], workers: int, advance: Advance, fresh: bool = False
) -> Iterator[tuple[int, T]]:
    """Yield each call's number and result as it finishes. When this ends, in whatever way, so do the workers.

    `fresh` workers inherit nothing from this process. If one is killed, it raises `concurrent.futures.BrokenExecutor`.
    """
    if fresh:
        multiprocessing.current_process().daemon = False  # Dask's workers are daemons; ours end with their parent
        return _map_spawned(calls, workers, advance, fresh)
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may not have children
        return ((number, _call(call, advance)) for number, call in enumerate(calls))
    return (_map_forked if can_fork() else _map_spawned)(calls, workers, advance)


def can_fork() -> bool:
    """macOS's libraries do not survive a fork, and nor does autograd on a machine with a GPU, even an unusable one."""
    return sys.platform == "linux" and not torch.cuda.device_count()


def _call(call: Call[T], advance: Advance) -> T:
    function, threads = call
    with limited_threads(threads):
        return function(advance)


def _map_forked(calls: Sequence[Call[T]], workers: int, advance: Advance) -> Iterator[tuple[int, T]]:
    """A forked worker starts at once, and shares this process's features and the user's classes as they are."""
    context, others = multiprocessing.get_context("fork"), multiprocessing.active_children()
    counts, shown = context.RawArray("q", len(calls)), 0
    with ProcessPoolExecutor(workers, context, _inherit, (os.getpid(), calls, counts)) as pool:
        try:
            wait_for_threads_to_rest()
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of torch's idle threads
                running = {pool.submit(_call_inherited, number): number for number in range(len(calls))}
            while running:
                finished, _ = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
                advance((counted := sum(counts)) - shown)
                shown = counted
                for future in sorted(finished, key=lambda future: future.exception() is not None):
                    yield running.pop(future), future.result()
        except BaseException:
            for worker in set(multiprocessing.active_children()) - set(others):
                worker.kill()
            raise


def _inherit(parent: int, calls: Sequence[Call[Any]], counts: Any) -> None:
    global _inherited
    _inherited = calls, counts
    serve_parent(parent)


def _call_inherited(number: int) -> Any:
    calls, counts = _inherited

    def advance(units: int) -> None:
        counts[number] += units

    if calls[number][1] == 1:
        return _call(calls[number], advance)
    with ThreadPoolExecutor(1) as fresh:  # on the forked thread, OpenMP would wait for the parent's threads for ever
        return fresh.submit(_call, calls[number], advance).result()


def _map_spawned(
    calls: Sequence[Call[T]], workers: int, advance: Advance, fresh: bool = False
) -> Iterator[tuple[int, T]]:
    """joblib starts its workers without running the user's script again, and maps large arrays from one file."""
    from joblib import Parallel, delayed

    options = {"return_as": "generator_unordered", "batch_size": 1, "mmap_mode": "c", "backend": "loky"}
    # With one job, joblib would stay in this process. It keeps its workers for later calls with the same `initargs`.
    options |= {"n_jobs": max(workers, 2), "pre_dispatch": workers, "initargs": (os.getpid(), fresh)}
    with Parallel(initializer=_start_worker, **options) as parallel:
        for number, result, counted in parallel(delayed(_call_counting)(*each) for each in enumerate(calls)):
            advance(counted)
            yield number, result


def _start_worker(parent: int, _fresh: bool) -> None:
    serve_parent(parent)


def _call_counting(number: int, call: Call[T]) -> tuple[int, T, int]:
    counts: list[int] = []
    return number, _call(call, counts.append), sum(counts)
