"""Getting results: stored ones where there are any, and else trained and stored at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.cluster import open_cluster
from rapf.errors import RapfError
from rapf.experiment.execution import Advance, ClusterExecutor, Executor, OnTask, Outcome
from rapf.experiment.plan import Planner, ResolvedSettings
from rapf.experiment.request import Job, Request
from rapf.experiment.result import Result, Source, Summary
from rapf.experiment.retention import as_asked, scoring_for_both, with_earlier_scores
from rapf.experiment.store import check_writable, read_result, result_path, save_result
from rapf.files import fingerprint
from rapf.terminal import log, progress


@contextmanager
def open_runner(
    folder: Path, workers: int | None, scheduler: str | None, device: str, on_task: OnTask | None = None
) -> Iterator["Runner"]:
    """Yield a runner that trains on this machine, or on a scheduler's workers."""
    if on_task and (scheduler is not None or (workers or 1) > 1):
        raise RapfError("on_task is called in this process, where no worker trains. Leave out one of the two.")
    with open_cluster(None if workers == 1 and scheduler is None else workers, scheduler, device) as cluster:
        if cluster is None or scheduler is None:
            yield Runner(folder, Executor(workers, on_task, gpus=cluster))
        else:  # other machines resolve parameters in their own way, so they get a record of their own
            notes = folder / ".clusters" / fingerprint(scheduler)[:20]
            yield Runner(folder, ClusterExecutor(cluster, notes), notes)


class Runner:
    """A folder of results, and an executor for the runs that it lacks."""

    def __init__(self, folder: Path, executor: Executor, notes: Path | None = None) -> None:
        self.folder, self.executor = folder, executor
        self.trained = self.reused = 0
        self.settings = ResolvedSettings(notes or folder, executor.resolve)
        self._planners: dict[Cache, Planner] = {}

    def jobs(self, cache: Cache, request: Request) -> list[Job]:
        if cache not in self._planners:
            self._planners[cache] = Planner(cache, self.settings.resolve)
        return self._planners[cache].jobs(request)

    def stored(self, cache: Cache, job: Job, path: Path) -> Result | None:
        """Return the job's result, if a whole one is stored at `path`."""
        if not path.exists():
            return None
        try:
            result = as_asked(read_result(path), job)
        except RapfError:
            log.warning("The result %s is damaged, so it is computed again.", path)
            return None
        if result is None:
            return None
        self.reused += 1
        source = Source.of(cache)
        return replace(
            result, params=job.setting.params, preset=job.preset, cache=source, method_source=job.method.source
        )

    def train(self, runs: Mapping[Path, tuple[Cache, Job]], advance: Advance) -> dict[Path, Outcome]:
        """Return each run's outcome. A result is stored at its path as soon as it is there."""
        check_writable(self.folder)
        paths, outcomes = list(runs), {}
        for number, outcome in self.executor.run(list(runs.values()), advance):
            outcomes[paths[number]] = outcome
            if isinstance(outcome, Result):
                earlier = result_path(self.folder, *runs[paths[number]])  # a search saves elsewhere at first
                save_result(with_earlier_scores(outcome, earlier), paths[number])
                self.trained += 1
        return outcomes

    def afresh(self, cache: Cache, request: Request, save: bool) -> Summary:
        """Train every order, whatever is stored, and stop at the first failure."""
        jobs = Planner(cache, self.executor.resolve).jobs(request)
        paths, finished = [result_path(self.folder, cache, job) for job in jobs], {}
        if save:
            check_writable(self.folder)
        with progress("Learning", sum(job.tasks for job in jobs), "tasks") as advance:
            for number, outcome in self.executor.run([(cache, job) for job in jobs], advance):
                if isinstance(outcome, RapfError):
                    raise outcome
                assert isinstance(outcome, Result)
                finished[number] = outcome
                if save:
                    save_result(with_earlier_scores(outcome, paths[number]), paths[number])
        warn([summary := Summary(tuple(finished[number] for number in range(len(jobs))), tuple(paths if save else ()))])
        return summary

    def summaries(self, plans: Sequence[tuple[Cache, list[Job]]]) -> list[Summary | RapfError]:
        """Return the summary of each plan's jobs, or why one of them failed."""
        self.settings.save()
        paths = [[result_path(self.folder, cache, job) for job in jobs] for cache, jobs in plans]
        wanted: dict[Path, tuple[Cache, Job]] = {}
        for (cache, jobs), its_paths in zip(plans, paths, strict=True):
            for job, path in zip(jobs, its_paths, strict=True):
                wanted[path] = cache, scoring_for_both(wanted[path][1], job) if path in wanted else job
        outcomes: dict[Path, Outcome] = {
            path: result for path, (cache, job) in wanted.items() if (result := self.stored(cache, job, path))
        }
        if missing := {path: run for path, run in wanted.items() if path not in outcomes}:
            log.info("%s runs are stored already, and %s are to do.", f"{len(outcomes):,}", f"{len(missing):,}")
            with progress("Learning", sum(job.tasks for _, job in missing.values()), "tasks") as advance:
                outcomes |= self.train(missing, advance)
        return [_summary([outcomes[path] for path in its_paths], its_paths) for its_paths in paths]

    def complete(self, cache: Cache, requests: Sequence[Request]) -> list[Summary]:
        """Return each request's summary, where all of them are needed."""
        summaries = []
        for summary in self.summaries([(cache, self.jobs(cache, request)) for request in requests]):
            if isinstance(summary, RapfError):
                raise summary
            summaries.append(summary)
        warn(summaries)
        return summaries


def warn(summaries: Sequence[Summary]) -> None:
    """Give each kind of warning once, with how many runs had it."""
    runs = [run for summary in summaries for run in summary.runs]
    for name in dict.fromkeys(name for run in runs for name in run.warnings):
        messages = [run.warnings[name] for run in runs if name in run.warnings]
        log.warning("%s%s", messages[0], f" (In {len(messages)} of {len(runs)} runs.)" if len(runs) > 1 else "")


def _summary(outcomes: list[Outcome], paths: list[Path]) -> Summary | RapfError:
    failure = next((outcome for outcome in outcomes if isinstance(outcome, RapfError)), None)
    return failure or Summary(tuple(run for run in outcomes if isinstance(run, Result)), tuple(paths))
