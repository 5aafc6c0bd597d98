"""Getting results: stored ones where there are any, and else trained and stored at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.cluster import open_cluster
from rapf.errors import RapfError, some
from rapf.experiment.execution import Advance, ClusterExecutor, Executor, OnTask, Outcome
from rapf.experiment.plan import Planner
from rapf.experiment.request import Job, Pruned, Request
from rapf.experiment.result import Result, Source, Summary
from rapf.experiment.retention import as_asked, scoring_for_both, with_earlier_scores
from rapf.experiment.store import RETIRED, check_writable, read_result, result_path, retire_setting, save_result
from rapf.terminal import log, progress


@contextmanager
def open_runner(
    folder: Path,
    workers: int | None,
    scheduler: str | None,
    device: str,
    on_task: OnTask | None = None,
    reuse: bool = False,
) -> Iterator["Runner"]:
    """Yield a runner that trains on this machine, or on a scheduler's workers."""
    if on_task and (scheduler is not None or (workers or 1) > 1):
        raise RapfError("on_task is called in this process, where no worker trains. Leave out one of the two.")
    with open_cluster(None if workers == 1 and scheduler is None else workers, scheduler, device) as cluster:
        if cluster is None or scheduler is None:
            yield Runner(folder, Executor(workers, on_task, gpus=cluster), reuse)
        else:
            yield Runner(folder, ClusterExecutor(cluster), reuse)


class Runner:
    """A folder of results, and an executor for the runs that it lacks."""

    def __init__(self, folder: Path, executor: Executor, reuse: bool = False) -> None:
        """With `reuse`, the stored runs of a user's method are trusted too."""
        self.folder, self.executor, self._reuse = folder, executor, reuse
        self.trained = self.reused = 0
        self._planners: dict[Cache, Planner] = {}
        self._ended: dict[str, Job] = {}  # the runs of this command, by the stems of their files

    def jobs(self, cache: Cache, request: Request) -> list[Job]:
        if cache not in self._planners:
            self._planners[cache] = Planner(cache, self.executor.resolve)
        method = request.method.as_run_here(has_callback=self.executor.on_task is not None)
        return self._planners[cache].jobs(replace(request, method=method))

    def trusts(self, job: Job, path: Path) -> bool:
        """Say whether a stored run stands for the job. A user's code may read files that have changed since."""
        return self._reuse or job.method.is_stock or path.stem in self._ended

    def stored(self, cache: Cache, job: Job, path: Path) -> Result | None:
        """Return the job's result, if a whole one is stored at `path`."""
        if not self.trusts(job, path) or not path.exists():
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
        try:
            for number, outcome in self.executor.run(list(runs.values()), advance):
                outcomes[paths[number]] = outcome
                if not isinstance(outcome, RapfError):
                    self._save(*runs[paths[number]], outcome, paths[number])
        except KeyboardInterrupt:
            if own := [job.method.name for job in self._ended.values() if not job.method.is_stock]:
                log.warning(
                    "The finished runs of %s are saved. To go on from them, repeat the command with --reuse. "
                    "Without it they are trained again.", some(dict.fromkeys(own)),
                )  # fmt: skip
            raise
        return outcomes

    def _save(self, cache: Cache, job: Job, outcome: Result | Pruned, path: Path) -> None:
        """Store a result. If the run has come out differently before, its setting's older runs are not of today's."""
        usual, earlier = result_path(self.folder, cache, job), None  # a search saves elsewhere at first
        with suppress(RapfError):  # absent or damaged
            earlier = read_result(usual)
        if earlier and not _comes_out_alike(earlier, outcome):
            retired, earlier = retire_setting(usual, but=self._ended), None
            log.info(
                "A run of %s came out differently than before, so that setting's %d older runs are moved to %s.",
                job.method, retired, self.folder / RETIRED,
            )  # fmt: skip
        self._ended[path.stem] = job
        if isinstance(outcome, Result):
            save_result(with_earlier_scores(outcome, earlier) if earlier else outcome, path)
            self.trained += 1

    def afresh(self, cache: Cache, request: Request, save: bool) -> Summary:
        """Train every order, whatever is stored, and stop at the first failure."""
        jobs = self.jobs(cache, request)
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
                    self._save(cache, jobs[number], outcome, paths[number])
        warn([summary := Summary(tuple(finished[number] for number in range(len(jobs))), tuple(paths if save else ()))])
        return summary

    def summaries(self, plans: Sequence[tuple[Cache, list[Job]]]) -> list[Summary | RapfError]:
        """Return the summary of each plan's jobs, or why one of them failed."""
        paths = [[result_path(self.folder, cache, job) for job in jobs] for cache, jobs in plans]
        wanted: dict[Path, tuple[Cache, Job]] = {}
        for (cache, jobs), its_paths in zip(plans, paths, strict=True):
            for job, path in zip(jobs, its_paths, strict=True):
                wanted[path] = cache, scoring_for_both(wanted[path][1], job) if path in wanted else job
        outcomes: dict[Path, Outcome] = {
            path: result for path, (cache, job) in wanted.items() if (result := self.stored(cache, job, path))
        }
        if missing := {path: run for path, run in wanted.items() if path not in outcomes}:
            if again := [
                job.method.name for path, (_, job) in missing.items() if not self.trusts(job, path) and path.exists()
            ]:
                log.info(
                    "%s is trained again, since your code may read what has changed. To trust its %s stored runs, as "
                    "after an interruption, give --reuse.", some(dict.fromkeys(again)), f"{len(again):,}",
                )  # fmt: skip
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


def _comes_out_alike(earlier: Result, outcome: Result | Pruned) -> bool:
    if isinstance(outcome, Pruned):
        return earlier.validation is not None and earlier.validation.accuracy[: len(outcome.curve)] == outcome.curve
    return all(getattr(earlier, name) == getattr(outcome, name) for name in ("correct", "predictions", "validation"))


def warn(summaries: Sequence[Summary]) -> None:
    """Give each kind of warning once, with how many runs had it."""
    runs = [run for summary in summaries for run in summary.runs]
    for name in dict.fromkeys(name for run in runs for name in run.warnings):
        messages = [run.warnings[name] for run in runs if name in run.warnings]
        log.warning("%s%s", messages[0], f" (In {len(messages)} of {len(runs)} runs.)" if len(runs) > 1 else "")


def _summary(outcomes: list[Outcome], paths: list[Path]) -> Summary | RapfError:
    failure = next((outcome for outcome in outcomes if isinstance(outcome, RapfError)), None)
    return failure or Summary(tuple(run for run in outcomes if isinstance(run, Result)), tuple(paths))
