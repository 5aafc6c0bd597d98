"""Where runs are trained, and which of them are trained together."""

import math
import multiprocessing
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any

from rapf.cache.embeddings import Cache
from rapf.cluster import check_workers, open_cluster
from rapf.devices import pick_device
from rapf.errors import RapfError
from rapf.experiment.result import Source
from rapf.experiment.spec import Resolved, RunSpec
from rapf.experiment.store import Ending
from rapf.experiment.training import OnTask, precompute, resolve, train_group
from rapf.incremental.methods import Method, has_users_code
from rapf.parallel import Forked, Spawned, Workers, can_fork, cores, free_memory
from rapf.terminal import log

Caches = Mapping[Source, Cache]
Advance = Callable[[int], None]  # counts finished tasks
Group = list[RunSpec]  # runs that train together

# Runs that train together finish together, so this also bounds the work that an interruption loses.
_MOST_TOGETHER_ON_A_GPU = 128
_MOST_TOGETHER_ON_A_CPU = 12
_BYTES_OF_A_WORKER = 400_000_000


class Dispatcher(ExitStack):
    """Trains on a scheduler's workers, on a process for each GPU, or on as many of this machine's cores as fit."""

    def __init__(self, device: str, workers: int | None, scheduler: str | None, on_task: OnTask | None) -> None:
        super().__init__()
        check_workers(workers, scheduler, device)
        self._device, self._most, self.on_task = device, workers, on_task
        is_for_gpus = (workers or 1) > 1 and pick_device(device).type != "cpu"
        self._cluster = self.enter_context(open_cluster(workers if is_for_gpus else None, scheduler, device))

    def resolve(self, method: Method, params: Mapping[str, object]) -> Resolved:
        """Workers have their own device and precision."""
        if self._cluster and method.is_altered:
            raise RapfError(f"This program has patched {method}, and workers would not. Derive a class in its place.")
        return (self._cluster or Workers()).call(partial(resolve, method, params, self._device))

    def train(self, specs: Sequence[RunSpec], caches: Caches, advance: Advance) -> Iterator[tuple[RunSpec, Ending]]:
        """Yield each run with its ending, as soon as it has one."""
        if self._cluster:
            yield from self._train_on(self._cluster, _groups(specs, self._cluster.size), caches, advance)
        elif self.on_task:  # it is given each live learner, which it may change, so nothing is shared
            yield from self._train_on(Workers(), [[spec] for spec in specs], caches, advance)
        else:
            size = _fit_in_memory(specs, caches, self._most or cores()) if specs[0].resolved.device == "cpu" else 1
            for fresh in True, False:
                if some := [spec for spec in specs if _needs_fresh_process(spec) == fresh]:
                    yield from self._train_here(_groups(some, size), size, caches, advance)

    def _train_here(
        self, groups: list[Group], size: int, caches: Caches, advance: Advance
    ) -> Iterator[tuple[RunSpec, Ending]]:
        workers, size, finished = Workers(), min(size, len(groups)), set()
        if _needs_fresh_process(groups[0][0]):
            workers = Spawned(size, warm=True)
        elif size > 1 and not multiprocessing.current_process().daemon:  # a daemon may not have children
            if can_fork():
                workers = Forked(size)
            elif not any(group[0].method.is_altered for group in groups):  # a new process would lack the patch
                workers = self.enter_context(closing(Spawned(size)))
        try:
            for spec, ending in self._train_on(workers, groups, caches, advance):
                finished.add(spec)
                yield spec, ending
        except BrokenExecutor as error:
            if size == 1:
                raise RapfError("Training was killed, most likely for lack of memory. Use a larger machine.") from error
            log.warning("A worker was killed, most likely for lack of memory. Going on with %d.", size // 2)
            yield from self._train_here([g for g in groups if g[0] not in finished], size // 2, caches, advance)

    def _train_on(
        self, workers: Workers, groups: list[Group], caches: Caches, advance: Advance
    ) -> Iterator[tuple[RunSpec, Ending]]:
        sources = dict.fromkeys(group[0].source for group in groups)
        if len(sources) > 1 and not workers.shares_memory:  # a worker is sent one cache at a time
            for source in sources:
                yield from self._train_on(workers, [g for g in groups if g[0].source == source], caches, advance)
            return
        progress, calls, built_in_code = _Progress(len(groups), advance), [], cache(Method.built_in_code)
        precomputed = _precomputed(groups, caches) if workers.shares_memory and not self.on_task else {}
        for number, group in enumerate(groups):
            beside = min(workers.size, len(groups) - number // workers.size * workers.size)  # the last share the cores
            call = partial(_train, group, max(cores() // beside, 1))
            if self._cluster:
                call = partial(_train_on_cluster, group, built_in_code(group[0].method))
            elif workers.shares_memory:
                shared = precomputed.get(_sharing_key(group[0]))
                call = partial(call, count=partial(progress.count, number), on_task=self.on_task, precomputed=shared)
            calls.append(call)
        for number, endings in workers.map(calls, [{source: caches[source] for source in sources}], progress.show):
            progress.count(number, sum(len(spec.tasks) for spec in groups[number]))
            yield from zip(groups[number], endings, strict=True)


class _Progress:
    """How many tasks each group has finished, in memory that forked workers share."""

    def __init__(self, groups: int, advance: Advance) -> None:
        self._done, self._shown = multiprocessing.RawArray("q", groups), 0
        self._advance, self._parent = advance, os.getpid()

    def count(self, group: int, tasks: int) -> None:
        self._done[group] = tasks
        if os.getpid() == self._parent:
            self.show()

    def show(self) -> None:
        done = sum(self._done)
        self._advance(done - self._shown)
        self._shown = done


def _needs_fresh_process(spec: RunSpec) -> bool:
    """A stock method never trains where a user's code may have changed what it rests on."""
    return spec.method.is_stock and has_users_code()


def _train(group: Group, threads: int, caches: Caches, **options: Any) -> list[Ending]:
    return train_group(group, caches[group[0].source], threads, **options)


def _train_on_cluster(group: Group, built_in_code: list[str], caches: Caches) -> list[Ending]:
    """This worker may have another rapf than the caller, or have run a user's method before."""
    if built_in_code != (method := group[0].method).built_in_code():
        raise RapfError(f"The workers' rapf has other code for {method} than this one. Install the same rapf on both.")
    workers = Spawned(1, warm=True) if _needs_fresh_process(group[0]) else Workers()
    return workers.call(partial(_train, group, cores(), caches))


def _groups(specs: Sequence[RunSpec], workers: int) -> list[Group]:
    """Gather the runs that gain from training together, but never so that a worker is left without any.

    A CPU gains where runs see the same rows. A GPU also takes other orders and seeds in one stack.
    """
    on_gpu, alike = specs[0].resolved.device != "cpu", defaultdict(list)
    for spec in specs:
        tasks = tuple(map(len, spec.tasks)) if on_gpu else spec.task_key
        alike[spec.source, spec.method, tasks, None if spec.resolved.learns_together else spec].append(spec)
    most = min(_MOST_TOGETHER_ON_A_GPU if on_gpu else _MOST_TOGETHER_ON_A_CPU, math.ceil(len(specs) / workers))
    groups = [group for runs in alike.values() for group in _split(runs, math.ceil(len(runs) / most))]
    if last_few := len(groups) % workers:
        groups[-last_few:] = [piece for group in groups[-last_few:] for piece in _split(group, workers // last_few)]
    return groups


def _split(group: Group, pieces: int) -> list[Group]:
    size = math.ceil(len(group) / pieces)
    return [group[start : start + size] for start in range(0, len(group), size)]


def _fit_in_memory(specs: Sequence[RunSpec], caches: Caches, workers: int) -> int:
    """Return how many of the workers the free memory holds, by a generous estimate of the largest run."""
    counts, needed = {source: cache.train.counts() for source, cache in caches.items()}, 0
    for spec in specs:
        cache, its_counts = caches[spec.source], counts[spec.source]
        rows, width = cache.train.features.shape
        largest_task = max(its_counts[list(classes)].sum() for classes in spec.tasks)
        remembered = 3 * rows if spec.resolved.keeps_rows else its_counts.clip(max=width).sum()
        floats = width * int(4 * largest_task + remembered + len(cache.test.labels))
        own_copy = 0 if can_fork() and not _needs_fresh_process(spec) else 2 * cache.train.features.nbytes
        needed = max(needed, _BYTES_OF_A_WORKER + 4 * floats + own_copy + spec.resolved.working_bytes)
    return max(1, min(workers, free_memory() // needed))


def _sharing_key(spec: RunSpec) -> tuple[Source, Method, object]:
    return spec.source, spec.method, spec.rows_key


def _precomputed(groups: Sequence[Group], caches: Caches) -> dict[object, object]:
    """For each cache, let the method that would most often work on the same rows do that once, beforehand."""
    distinct = {
        (_sharing_key(spec), spec.task_key) for group in groups for spec in group if spec.resolved.learns_together
    }
    found: dict[object, object] = {}
    for source in dict.fromkeys(key[0] for key, _ in distinct):
        ((key, times),) = Counter(key for key, _ in distinct if key[0] == source).most_common(1)
        if times > 1:
            found[key] = precompute(
                [spec for group in groups for spec in group if _sharing_key(spec) == key], caches[source]
            )
    return found
