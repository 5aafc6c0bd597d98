"""Where jobs are trained, and which of them are trained together."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from rapf.cache.embeddings import Cache
from rapf.cluster import Cluster
from rapf.errors import RapfError
from rapf.experiment.request import Job, Pruned, Setting
from rapf.experiment.result import Result
from rapf.incremental.methods import Method, has_users_code
from rapf.machine import cores, free_memory
from rapf.terminal import log

Outcome = Result | Pruned | RapfError
Advance = Callable[[int], None]  # counts finished tasks
OnTask = Callable[[Any, dict[str, Any]], object]  # is given the learner and the task's figures, after each task
Runs = Sequence[tuple[Cache, Job]]

# Jobs that train together finish together, so this also bounds the work that an interruption loses.
_MOST_TOGETHER_ON_A_GPU = 128
_MOST_TOGETHER_ON_A_CPU = 12
_BYTES_OF_A_WORKER = 400_000_000


class Group(NamedTuple):
    """Jobs that train together."""

    cache: Cache
    jobs: list[Job]
    numbers: list[int]  # their places among the runs


class Executor:
    """Trains on this machine, side by side where it can. It imports torch only when there is something to do."""

    def __init__(self, workers: int | None = None, on_task: OnTask | None = None, gpus: Cluster | None = None) -> None:
        """`workers` limits the processes. `gpus` has one for each GPU, and starts only if it is needed."""
        self._workers, self.on_task, self._gpus = workers, on_task, gpus

    def resolve(self, method: Method, params: Mapping[str, object], device: str) -> Setting:
        from rapf.experiment.training import resolve

        return resolve(method, params, device)

    def run(self, runs: Runs, advance: Advance) -> Iterator[tuple[int, Outcome]]:
        """Yield each run's number and outcome, as soon as it has one."""
        on_cpu = runs[0][1].setting.device == "cpu"
        if self._gpus and not on_cpu:
            yield from ClusterExecutor(self._gpus).run(runs, advance)
        elif self.on_task:  # it is given each live learner, which it may change, so nothing is shared
            alone = [Group(cache, [job], [number]) for number, (cache, job) in enumerate(runs)]
            yield from self._run_groups(alone, 1, advance)
        else:
            workers = _fit_in_memory(runs, self._workers or cores()) if on_cpu else 1
            waiting = groups(runs, workers)
            if stock := [group for group in waiting if _needs_fresh_process(group.jobs[0])]:
                yield from self._run_groups(stock, workers, advance)
            if others := [group for group in waiting if not _needs_fresh_process(group.jobs[0])]:
                with ExitStack() as sharing:
                    _share_statistics(others, sharing)
                    yield from self._run_groups(others, workers, advance)

    def _run_groups(self, waiting: list[Group], workers: int, advance: Advance) -> Iterator[tuple[int, Outcome]]:
        from rapf.pool import can_fork, map_in_processes

        if not can_fork() and any(_is_altered(group.jobs[0].method) for group in waiting):
            workers = 1
        workers, calls = min(workers, len(waiting)), []
        for place, group in enumerate(waiting):
            beside = min(workers, len(waiting) - place // workers * workers)  # the last few share all the cores
            calls.append((partial(run_group, group.jobs, group.cache, on_task=self.on_task), max(cores() // beside, 1)))
        unfinished = dict(enumerate(waiting))
        try:
            for place, outcomes in map_in_processes(calls, workers, advance, _needs_fresh_process(waiting[0].jobs[0])):
                yield from zip(unfinished.pop(place).numbers, outcomes, strict=True)
        except BrokenExecutor:
            if workers == 1:  # a pool of the method's own
                raise
            log.warning("A worker was killed, most likely for lack of memory. Going on with %d.", workers // 2)
            yield from self._run_groups(list(unfinished.values()), workers // 2, advance)


def _needs_fresh_process(job: Job) -> bool:
    """A stock method never trains where a user's code may have changed what it rests on."""
    return job.method.is_stock and has_users_code()


def _is_altered(method: Method) -> bool:
    """Say whether this program has patched a built-in method, which a new process would know nothing of."""
    return method.source is None and not method.is_stock


def _fit_in_memory(runs: Runs, workers: int) -> int:
    """Return how many of the workers the free memory holds, by a generous estimate of the largest run."""
    counts, needed = {cache: cache.train.counts() for cache, _ in runs}, 0
    for cache, job in runs:
        rows, width = cache.train.features.shape
        largest_task = max(counts[cache][list(classes)].sum() for classes in job.conditions.scenario.tasks())
        remembered = 3 * rows if job.setting.keeps_rows else counts[cache].clip(max=width).sum()
        floats = width * int(4 * largest_task + remembered + len(cache.test.labels))
        needed = max(needed, _BYTES_OF_A_WORKER + 4 * floats + job.setting.working_bytes)
    return max(1, min(workers, free_memory() // needed))


def _share_statistics(waiting: Sequence[Group], sharing: ExitStack) -> None:
    """For each cache, fit RAPF's Gaussians beforehand on the rows that the most runs would each fit them on."""
    from rapf.experiment.training import shared_statistics

    for cache in dict.fromkeys(group.cache for group in waiting):
        jobs, fits = defaultdict(list), Counter[object]()
        for group in waiting:
            its = [job for job in group.jobs if job.method.is_rapf and job.setting.params["sampler"] == "gaussian"]
            for job in its if group.cache is cache else []:
                jobs[job.conditions.rows_key()].append(job)
            fits.update(each.rows_key() for each in {job.conditions for job in its if group.cache is cache})
        for key, times in fits.most_common(1):
            if times > 1:
                sharing.enter_context(shared_statistics(cache, jobs[key]))


class ClusterExecutor(Executor):
    """Resolves and trains on workers, so device and precision are theirs. Results come back to this process."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._cluster = cluster

    def resolve(self, method: Method, params: Mapping[str, object], device: str) -> Setting:
        return self._cluster.call(partial(Executor().resolve, method, params, device))

    def run(self, runs: Runs, advance: Advance) -> Iterator[tuple[int, Outcome]]:
        waiting = groups(runs, self._cluster.connect())
        codes = {method: method.built_in_code() for method in {job.method for _, job in runs}}
        for cache in dict.fromkeys(group.cache for group in waiting):
            its = [group for group in waiting if group.cache is cache]
            calls = (partial(_run_on_worker, codes[group.jobs[0].method], group.jobs) for group in its)
            for place, outcomes in self._cluster.map(calls, cache):
                yield from zip(its[place].numbers, outcomes, strict=True)
                advance(sum(job.tasks for job in its[place].jobs))


def _run_on_worker(code: list[str], jobs: Sequence[Job], cache: Cache) -> list[Outcome]:
    from rapf.pool import map_in_processes

    if code != jobs[0].method.built_in_code() or _is_altered(jobs[0].method):  # it would be stored as other code's
        raise RapfError(
            f"The workers' rapf has other code for {jobs[0].method} than this program's. Install the same rapf on "
            "both, and derive a class in place of changing a built-in one."
        )
    calls = [(partial(run_group, jobs, cache), cores())]
    ((_, outcomes),) = map_in_processes(calls, 1, lambda _: None, _needs_fresh_process(jobs[0]))
    return outcomes


def groups(runs: Runs, workers: int) -> list[Group]:
    """Gather the jobs that gain from training together, but never so that a worker is left without any.

    A CPU gains where runs see the same rows. A GPU also takes other orders and seeds in one stack.
    """
    on_gpu, alike = runs[0][1].setting.device != "cpu", defaultdict(list)
    for number, (cache, job) in enumerate(runs):
        shape = tuple(map(len, job.conditions.scenario.tasks())) if on_gpu else job.conditions
        alike[cache, job.method, shape, None if job.setting.accelerated else number].append(number)
    most = min(_MOST_TOGETHER_ON_A_GPU if on_gpu else _MOST_TOGETHER_ON_A_CPU, math.ceil(len(runs) / workers))
    parts = [part for numbers in alike.values() for part in _split(numbers, math.ceil(len(numbers) / most))]
    if last_few := len(parts) % workers:
        parts[-last_few:] = [piece for part in parts[-last_few:] for piece in _split(part, workers // last_few)]
    return [Group(runs[part[0]][0], [runs[number][1] for number in part], part) for part in parts]


def _split(numbers: list[int], pieces: int) -> list[list[int]]:
    size = math.ceil(len(numbers) / pieces)
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def run_group(
    jobs: Sequence[Job], cache: Cache, advance: Advance = lambda _: None, on_task: OnTask | None = None
) -> list[Outcome]:
    """Run jobs together. If that fails, halve the group until the failure is one job's own, or memory suffices."""
    from rapf.experiment.training import as_failure, run_together

    counted = 0

    def after_task(learner: object, figures: dict[str, Any]) -> None:
        nonlocal counted
        counted += 1
        advance(1)
        if on_task:
            on_task(learner, figures)

    try:
        return list(run_together(cache, jobs, after_task))
    except Exception as error:
        if (failure := as_failure(error, jobs[0].method)) is None:
            raise
    advance(-counted)
    if len(jobs) == 1:
        advance(jobs[0].tasks)
        return [failure]
    log.info("%d runs failed together, so they are tried in halves. %s", len(jobs), failure)
    half = len(jobs) // 2
    return [*run_group(jobs[:half], cache, advance), *run_group(jobs[half:], cache, advance)]
