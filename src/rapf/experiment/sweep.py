"""Running a grid of settings, or a search over ranges."""

from collections.abc import Sequence
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError
from rapf.experiment.grid import Grid
from rapf.experiment.ranking import Metric, Row, Stop, Sweep
from rapf.experiment.request import Job, Request
from rapf.experiment.result import Summary
from rapf.experiment.runner import Runner, warn
from rapf.experiment.store import result_path
from rapf.terminal import log

MOST_RUNS = 10_000


def run_sweep(
    runner: Runner,
    caches: Sequence[Cache],
    grid: Grid,
    metric: Metric,
    trials: int | None = None,
    large: bool = False,
    prune: bool = True,
) -> Sweep:
    """Check every setting, then run those that are not stored. With `trials`, search in place of the whole grid."""
    settings = grid.size() if trials is None else trials * len(list(grid.parts()))
    check_size(len(caches) * settings * grid.common.runs, large)
    if trials is None:
        ended, pruned = _run_grid(runner, caches, grid), list[Stop]()
    else:
        from rapf.experiment.search import run_search

        ended, pruned = run_search(runner, caches, grid, metric, trials, prune)

    rows, failed = [row for row in ended if isinstance(row, Row)], [stop for stop in ended if isinstance(stop, Stop)]
    if not rows:
        raise RapfError(f"No setting finished. {failed[0].reason}")
    warn([row.summary for row in rows])
    for stop in failed:
        asked = [stop.request.method.name, *(f"{name}={value}" for name, value in stop.request.params.items())]
        log.warning("The setting %s failed on %s, and is left out. %s", " ".join(asked), stop.cache, stop.reason)
    return Sweep(rows, failed, pruned, metric, runner.trained, runner.reused)


def check_size(runs: int, large: bool) -> None:
    if runs > MOST_RUNS and not large:
        raise RapfError(
            f"This sweep has {runs:,} runs, which is over {MOST_RUNS:,}. "
            "Narrow it, search it with --trials, or allow it with --large."
        )


def _run_grid(runner: Runner, caches: Sequence[Cache], grid: Grid) -> list[Row | Stop]:
    plans: dict[Path, tuple[Request, Cache, list[Job]]] = {}  # by the first run's file: 0.5 and 0.50 are one setting
    for cache in caches:
        for request in grid.requests():
            try:
                jobs = runner.jobs(cache, request)
            except RapfError as error:
                raise grid.explain(error) from error
            plans.setdefault(result_path(runner.folder, cache, jobs[0]), (request, cache, jobs))
    summaries = runner.summaries([(cache, jobs) for _, cache, jobs in plans.values()])
    return [
        Row(request, summary) if isinstance(summary, Summary) else Stop(request, str(cache.path), str(summary))
        for (request, cache, _), summary in zip(plans.values(), summaries, strict=True)
    ]
