"""Running one setting, and reading its results."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from rapf.cache.embeddings import Cache
from rapf.experiment.options import one_setting, training_cache
from rapf.experiment.result import Result
from rapf.experiment.spec import Experiment, OnTask
from rapf.experiment.store import read_result, runs_folder
from rapf.files import PathLike, user_path
from rapf.report.records import RunSummary

if TYPE_CHECKING:
    from rapf.incremental.learner import Learner

Caches: TypeAlias = Cache | PathLike | Iterable[Cache | PathLike]
Params = Mapping[str, object]


def run(
    cache: Cache | PathLike | None = None,
    *,
    dataset: str | None = None,
    method: "str | type[Learner]" = "rapf",
    orders: int | None = None,
    order_files: PathLike | Iterable[PathLike] = (),
    base: int | None = None,
    increment: int | None = None,
    tasks: str | Iterable[int] | None = None,
    also_score: Caches = (),
    seed: int = 0,
    preset: str | None = None,
    label_noise: float = 0.0,
    device: str = "auto",
    root: PathLike | None = None,
    out_model: PathLike | None = None,
    cache_dir: PathLike | None = None,
    runs_dir: PathLike | None = None,
    save: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    params: Params | None = None,
    on_task: OnTask | None = None,
    **keywords: object,
) -> RunSummary:
    """Learn the cache's classes task by task, as `rapf run` does. `on_task(learner, metrics)` is called after each.

    `out_model` keeps what was learned as a classifier's file.
    Other keywords are the scenario's further options, such as `shots`, and the method's parameters.
    """
    from rapf.experiment.run import run_experiment

    keywords |= {"base": base, "increment": increment, "tasks": tasks, "label_noise": label_noise}
    features = training_cache(cache, dataset, cache_dir)
    setting = one_setting(features, method, orders, order_files, also_score, seed, preset, params, **keywords)
    if out_model is not None:
        from rapf.classifier.from_run import check_keepable

        check_keepable(user_path(out_model), setting, runs_folder(runs_dir))
        setting = replace(setting, keeps_state=True)
    where: dict[str, Any] = {"device": device, "runs_dir": runs_dir, "workers": workers, "scheduler": scheduler}
    where["root"] = root
    experiment = Experiment(settings=[setting], reuse="nothing", save=save, needs_all=True, on_task=on_task, **where)
    outcomes, _trained, _reused = run_experiment(experiment)
    summary = outcomes[0].summary
    if out_model is not None:
        from rapf.classifier.from_run import keep_run

        keep_run(user_path(out_model), setting, summary.runs[0], cache if isinstance(cache, Cache) else features.path)
    return RunSummary(summary.runs, summary.files)


def load_result(path: PathLike) -> Result:
    """Read and verify a result that `run` saved."""
    return read_result(user_path(path))
