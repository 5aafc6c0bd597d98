"""Where jobs are trained, and which of them are trained together."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rapf.cache.embeddings import Cache
from rapf.cluster import Cluster
from rapf.errors import RapfError
from rapf.experiment.request import Job, Setting
from rapf.experiment.result import Result
from rapf.files import publish
from rapf.incremental.methods import Method
from rapf.terminal import log

Outcome = Result | RapfError
Advance = Callable[[int], None]  # counts finished tasks
OnTask = Callable[[Any, dict[str, Any]], object]  # is given the learner and the task's figures, after each task

# Jobs that train together finish together, so this also bounds the work that an interruption loses.
_MOST_TOGETHER = {"cuda": 128}
_MOST_TOGETHER_ON_A_CPU = 12


class Executor:
    """Trains in this process, and imports torch only when there is something to do."""

    def __init__(self, on_task: OnTask | None = None) -> None:
        self.on_task = on_task

    def resolve(self, method: Method, params: Mapping[str, object], device: str) -> Setting:
        from rapf.experiment.training import resolve

        return resolve(method, params, device)

    def run(self, cache: Cache, jobs: Sequence[Job], advance: Advance) -> Iterator[tuple[Job, Outcome]]:
        """Yield each job's outcome as soon as it has one."""
        for group in [[job] for job in jobs] if self.on_task else groups(jobs):
            yield from zip(group, run_group(group, cache, advance, self.on_task), strict=True)


class ClusterExecutor(Executor):
    """Resolves and trains on workers, so device and precision are theirs. Results come back to this process."""

    def __init__(self, cluster: Cluster, notes: Path | None = None) -> None:
        super().__init__()
        self._cluster, self._unchecked = cluster, notes

    def resolve(self, method: Method, params: Mapping[str, object], device: str) -> Setting:
        self._check_hardware()
        return self._cluster.call(partial(Executor().resolve, method, params, device))

    def run(self, cache: Cache, jobs: Sequence[Job], advance: Advance) -> Iterator[tuple[Job, Outcome]]:
        self._check_hardware()
        for method in {job.method for job in jobs}:
            if self._cluster.call(method.built_in_code) != method.built_in_code():
                raise RapfError(
                    f"The workers' rapf has other code for {method} than this program's. Install the same rapf on "
                    "both, and derive a class in place of changing a built-in one."
                )
        parts = groups(jobs, self._cluster.connect())
        for number, outcomes in self._cluster.map((partial(run_group, group) for group in parts), cache):
            yield from zip(parts[number], outcomes, strict=True)
            advance(sum(job.tasks for job in parts[number]))

    def _check_hardware(self) -> None:
        """Before the first work, see that what was resolved at this address was resolved by workers like today's."""
        notes, self._unchecked = self._unchecked, None
        if notes is None:
            return
        path, hardware = notes / "hardware", self._cluster.call(_hardware)
        if path.exists() and path.read_bytes() != hardware:
            shutil.rmtree(notes)
            raise RapfError(
                f"The workers at {self._cluster.address} have other hardware than last time. "
                "Run the same command again, which plans the runs for them."
            )
        with suppress(RapfError), publish(path) as temporary:  # a folder that cannot be written is reported later
            temporary.write_bytes(hardware)


def _hardware() -> bytes:
    from rapf.devices import has_bfloat16, pick_device

    device = pick_device("auto")
    return f"{device.type}, bfloat16: {has_bfloat16(device)}".encode()


def groups(jobs: Sequence[Job], parts: int = 1) -> list[list[Job]]:
    """Gather the jobs that gain from training together, in groups of at most an equal share among `parts` workers."""
    alike = defaultdict(list)
    for number, job in enumerate(jobs):
        alone = None if job.setting.accelerated else number
        alike[job.conditions, job.method, job.setting.device, alone].append(job)
    found = []
    for members in alike.values():
        most = _MOST_TOGETHER.get(members[0].setting.device.partition(":")[0], _MOST_TOGETHER_ON_A_CPU)
        size = min(most, -(-len(jobs) // parts))
        found += [members[start : start + size] for start in range(0, len(members), size)]
    return found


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
