"""Where jobs are trained, and which of them are trained together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, reason
from rapf.experiment.request import Job, Setting
from rapf.experiment.result import Result
from rapf.terminal import log

Outcome = Result | RapfError
Advance = Callable[[int], None]  # counts finished tasks

# Jobs that train together finish together, so this also bounds the work that an interruption loses.
_MOST_TOGETHER = {"cuda": 128}
_MOST_TOGETHER_ON_A_CPU = 12


class Executor:
    """Trains in this process, and imports torch only when there is something to do."""

    def settle(self, method: str, params: Mapping[str, object], device: str) -> Setting:
        from rapf.experiment.runner import settle

        return settle(method, params, device)

    def run(self, cache: Cache, jobs: Sequence[Job], advance: Advance) -> Iterator[tuple[Job, Outcome]]:
        """Yield each job's outcome as soon as it has one."""
        for group in groups(jobs):
            yield from zip(group, run_group(cache, group, advance), strict=True)


def groups(jobs: Sequence[Job], parts: int = 1) -> list[list[Job]]:
    """Gather the jobs that gain from training together, in groups of at most an equal share among `parts` workers."""
    alike = defaultdict(list)
    for number, job in enumerate(jobs):
        alone = None if job.setting.trains_together else number
        alike[job.course, job.setting.method, job.setting.device, alone].append(job)
    found = []
    for members in alike.values():
        most = _MOST_TOGETHER.get(members[0].setting.device.partition(":")[0], _MOST_TOGETHER_ON_A_CPU)
        size = min(most, -(-len(jobs) // parts))
        found += [members[start : start + size] for start in range(0, len(members), size)]
    return found


def run_group(cache: Cache, jobs: Sequence[Job], advance: Advance) -> list[Outcome]:
    """Run jobs together. If that fails, halve the group until the fault is one job's own, or memory suffices."""
    from rapf.experiment.runner import run_together

    counted = 0

    def count(_: object) -> None:
        nonlocal counted
        counted += 1
        advance(1)

    try:
        return list(run_together(cache, jobs, count))
    except Exception as error:
        failure = as_failure(error)
    advance(-counted)
    if len(jobs) == 1:
        advance(len(jobs[0].course.scenario.tasks()))
        return [failure]
    log.info("%d runs failed together, so they are tried in halves. %s", len(jobs), failure)
    half = len(jobs) // 2
    return [*run_group(cache, jobs[:half], advance), *run_group(cache, jobs[half:], advance)]


def as_failure(error: Exception) -> RapfError:
    """Return an error that holds no traceback, and so none of the failed run's tensors."""
    if isinstance(error, RapfError):
        return RapfError(str(error))
    return RapfError(f"Training failed ({type(error).__name__}: {reason(error)}). Try less extreme parameters.")
