"""Where runs are trained, and which of them are trained together."""

import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager
from functools import cache, partial

import torch

from rapf.cache.embeddings import Cache
from rapf.cache.extras import CLASS_EXTRAS, ROW_EXTRAS
from rapf.cluster import check_workers, open_cluster
from rapf.devices import pick_device
from rapf.errors import RapfError
from rapf.experiment.result import Source
from rapf.experiment.selection import gather
from rapf.experiment.spec import Ending, Experiment, RunSpec
from rapf.experiment.training import precompute, train_group
from rapf.incremental.methods import Method, has_users_code
from rapf.parallel import Calls, Forked, Pool, Spawned, Workers, cores, free_memory
from rapf.terminal import log

Caches = Mapping[Source, Cache]
Advance = Callable[[int], None]  # counts finished steps
Group = list[RunSpec]  # runs that train together
Endings = Iterator[tuple[RunSpec, Ending]]

# Runs that train together finish together, so this also bounds the work that an interruption loses.
_MOST_TOGETHER_ON_A_GPU = 128
_MOST_TOGETHER_ON_A_CPU = 12
_BYTES_OF_A_WORKER = 400_000_000
_SECONDS_BETWEEN_LOOKS = 1


def remote_workers(experiment: Experiment) -> AbstractContextManager[Pool | None]:
    """Open a scheduler's workers, or a process for each GPU, if the experiment asks for either."""
    workers, scheduler, device = experiment.workers, experiment.scheduler, experiment.device
    check_workers(workers, scheduler, device)
    is_for_gpus = (workers or 1) > 1 and pick_device(device).type != "cpu"
    return open_cluster(workers if is_for_gpus else None, scheduler, device)


class Dispatcher:
    """Trains on the `cluster` if there is one, and else on as many of this machine's cores as fit."""

    def __init__(self, experiment: Experiment, cluster: Pool | None) -> None:
        self._cluster, self._most, self._on_task = cluster, experiment.workers or cores(), experiment.on_task
        self._asked = experiment.workers
        self._spawned: Spawned | None = None  # slow to start, so kept for a search's next batch

    def train(self, specs: Sequence[RunSpec], caches: Caches, advance: Advance) -> Endings:
        """Yield each run with its ending, as soon as it has one. Either all of the runs are on images, or none is."""
        for spec in specs:  # a cluster may not see the file, and a user's method may read any array
            may_read = ROW_EXTRAS + CLASS_EXTRAS if self._cluster and spec.method.source else spec.resolved.extras
            caches[spec.source].read_extras(may_read)
        if self._cluster:
            yield from self._train_on(self._cluster, _groups(specs, self._cluster.size), caches, advance)
        elif self._on_task:  # it is given each live learner, which it may change, so nothing is shared
            yield from self._train_on(Workers(), [[spec] for spec in specs], caches, advance)
        else:
            if specs[0].resolved.on_images:
                most = workers_on_images(specs, caches, self._asked)
            else:
                most = _fit_in_memory(specs, caches, self._most)
            for alike in gather(specs, _needs_fresh_process):
                yield from self._train_here(_groups(alike, most), most, caches, advance)

    def _train_here(self, groups: list[Group], most: int, caches: Caches, advance: Advance) -> Endings:
        """Train on this machine. If a worker is killed, go on with half as many."""
        workers, finished = self._local_workers(groups, most), set()
        try:
            for spec, ending in self._train_on(workers, groups, caches, advance):
                finished.add(spec)
                yield spec, ending
        except BrokenExecutor as error:
            if not (fewer := workers.size // 2):
                raise RapfError("Training was killed, most likely for lack of memory. Use a larger machine.") from error
            log.warning("A worker was killed, most likely for lack of memory. Going on with %d.", fewer)
            self.close()
            yield from self._train_here([g for g in groups if g[0] not in finished], fewer, caches, advance)

    def _local_workers(self, groups: list[Group], most: int) -> Workers:
        size = min(most, len(groups))
        if _needs_fresh_process(groups[0][0]):
            return Spawned(size, warm=True)
        if size <= 1 or multiprocessing.current_process().daemon:  # a daemon may not have children
            return Workers()
        if can_fork():
            return Forked(size)
        if any(group[0].method.is_altered for group in groups):  # a new process would lack the patch
            return Workers()
        if self._spawned is None or not size <= self._spawned.size <= most:
            self.close()
            self._spawned = Spawned(size)
        return self._spawned

    def _train_on(self, workers: Workers, groups: list[Group], caches: Caches, advance: Advance) -> Endings:
        by_cache = gather(groups, lambda group: group[0].source)
        for batch in [groups] if workers.shares_memory else by_cache:  # other workers are sent one cache at a time
            progress = _Progress(batch, advance, workers.shares_memory)
            needed = {group[0].source: caches[group[0].source] for group in batch}
            for number, endings in workers.map(self._calls(workers, batch, caches, progress), [needed], progress.show):
                progress.count(number, sum(spec.steps for spec in batch[number]))
                yield from zip(batch[number], endings, strict=True)

    def _calls(
        self, workers: Workers, groups: list[Group], caches: Caches, progress: "_Progress"
    ) -> Calls[list[Ending]]:
        """Return a call for each group, which trains it when it is given the caches."""
        if self._cluster:
            built_in_code = cache(Method.built_in_code)
            return [partial(_train_on_cluster, group, built_in_code(group[0].method)) for group in groups]
        precomputed = _precomputed(groups, caches) if workers.shares_memory and not self._on_task else {}
        calls = []
        for number, group in enumerate(groups):
            at_once = min(workers.size, len(groups) - number // workers.size * workers.size)  # fewer in the last round
            threads = threads_on_images(self._asked) if group[0].resolved.on_images else max(cores() // at_once, 1)
            call = partial(train_group, group, threads, count=_reporter(group))
            if workers.shares_memory:
                shared = precomputed.get(_sharing_key(group[0]))
                call = partial(call, count=partial(progress.count, number), on_task=self._on_task, precomputed=shared)
            calls.append(call)
        return calls

    def close(self) -> None:
        if self._spawned:
            self._spawned.close()
            self._spawned = None


class _Progress:
    """How many steps each group has finished, in memory that forked workers share. Other workers write a file."""

    def __init__(self, groups: list[Group], advance: Advance, shares_memory: bool) -> None:
        self._done, self._shown = multiprocessing.RawArray("q", len(groups)), 0
        self._advance, self._parent, self._next_look = advance, os.getpid(), 0.0
        self._files = {n: its for n, group in enumerate(groups) if (its := group[0].checkpoint) and not shares_memory}

    def count(self, group: int, steps: int) -> None:
        self._done[group] = steps
        if os.getpid() == self._parent:
            self.show()

    def show(self) -> None:
        if time.monotonic() > self._next_look:
            for group, checkpoint in self._files.items():
                self._done[group] = max(self._done[group], checkpoint.reported())
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        done = sum(self._done)
        self._advance(done - self._shown)
        self._shown = done


def _reporter(group: Group) -> Callable[[int], None] | None:
    return group[0].checkpoint.report if group[0].checkpoint else None


def workers_on_images(specs: Sequence[RunSpec], caches: Caches, asked: int | None) -> int:
    """Runs on images take turns unless workers are asked for, since one of them keeps all cores busy."""
    return _fit_in_memory(specs, caches, asked or 1)


def threads_on_images(asked: int | None) -> int:
    """Their rounding follows the threads, so those depend neither on the free memory nor on the runs that are left."""
    return max(cores() // (asked or 1), 1)


def can_fork() -> bool:
    """macOS's libraries do not survive a fork, and nor does autograd on a machine with a GPU, even an unusable one."""
    return sys.platform == "linux" and not torch.cuda.device_count()


def _needs_fresh_process(spec: RunSpec) -> bool:
    """A stock method never trains in a process that has loaded a user's code, which may have patched it."""
    return spec.method.is_stock and has_users_code()


def _train_on_cluster(group: Group, built_in_code: list[str], caches: Caches) -> list[Ending]:
    """Train on a worker, which may have another rapf than the caller, or have run a user's method before."""
    if built_in_code != (method := group[0].method).built_in_code():
        raise RapfError(f"The workers' rapf has other code for {method} than this one. Install the same rapf on both.")
    workers = Spawned(1, warm=True) if _needs_fresh_process(group[0]) else Workers()
    return workers.call(partial(train_group, group, cores(), caches, _reporter(group)))


def _groups(specs: Sequence[RunSpec], workers: int) -> list[Group]:
    """Group runs that are faster together, in groups small enough that every worker gets one.

    A CPU gains where runs see the same rows. A GPU also takes other orders and seeds in one stack.
    """
    on_gpu = specs[0].resolved.device != "cpu"

    def what_is_shared(spec: RunSpec) -> Hashable:
        if not spec.resolved.learns_together:  # it is its own group
            return spec
        return spec.source, spec.method, tuple(map(len, spec.tasks)) if on_gpu else spec.task_key

    most = min(_MOST_TOGETHER_ON_A_GPU if on_gpu else _MOST_TOGETHER_ON_A_CPU, math.ceil(len(specs) / workers))
    groups = [group for runs in gather(specs, what_is_shared) for group in _split(runs, math.ceil(len(runs) / most))]
    if last_few := len(groups) % workers:
        groups[-last_few:] = [piece for group in groups[-last_few:] for piece in _split(group, workers // last_few)]
    return groups


def _split(group: Group, pieces: int) -> list[Group]:
    size = math.ceil(len(group) / pieces)
    return [group[start : start + size] for start in range(0, len(group), size)]


def _fit_in_memory(specs: Sequence[RunSpec], caches: Caches, workers: int) -> int:
    """Return how many of the workers the free memory holds, by a generous estimate of the largest run."""
    if specs[0].resolved.device != "cpu":  # they would share one GPU
        return 1
    counts, needed = {source: cache.train.counts() for source, cache in caches.items()}, 0
    forks = can_fork()
    for spec in specs:
        cache, its_counts = caches[spec.source], counts[spec.source]
        rows, width = cache.train.features.shape
        largest_task = max(its_counts[list(classes)].sum() for classes in spec.tasks)
        remembered = 3 * rows if spec.resolved.keeps_rows else its_counts.clip(max=width).sum()
        floats = width * int(4 * largest_task + remembered + len(cache.test.labels))
        own_copy = 0 if forks and not _needs_fresh_process(spec) else 2 * cache.train.features.nbytes
        needed = max(needed, _BYTES_OF_A_WORKER + 4 * floats + own_copy + spec.resolved.working_bytes)
    return max(1, min(workers, free_memory() // needed))


def _sharing_key(spec: RunSpec) -> tuple[Source, Method, object]:
    return spec.source, spec.method, spec.rows_key


def _precomputed(groups: Sequence[Group], caches: Caches) -> dict[object, object]:
    """For each cache, find the method and rows that most task sequences share, and do their common work once."""

    def sequences(specs: list[RunSpec]) -> int:
        return len({spec.task_key for spec in specs if spec.resolved.learns_together})

    found: dict[object, object] = {}
    for specs in gather((spec for group in groups for spec in group), lambda spec: spec.source):
        if sequences(sharing := max(gather(specs, _sharing_key), key=sequences)) > 1:
            found[_sharing_key(sharing[0])] = precompute(sharing, caches[sharing[0].source])
    return found
