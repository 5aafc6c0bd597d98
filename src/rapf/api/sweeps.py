"""Running many settings: a sweep, the paper's ablation, and its tables."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rapf.api.experiment_files import prepare
from rapf.api.runs import Caches, Params
from rapf.errors import RapfError, within
from rapf.experiment.experiment_file import ENDINGS, contradiction, read_experiment
from rapf.experiment.options import grid_settings, parse_list, split_keywords, training_cache
from rapf.experiment.paper import PaperTable, ablation_settings
from rapf.experiment.spec import Experiment, OnTask, Setting
from rapf.experiment.store import runs_folder
from rapf.files import PathLike, listed, user_path, user_paths
from rapf.incremental.scenario import checked_option
from rapf.report.layout import Layout, save_layout
from rapf.report.results import Results, check_destinations, check_only
from rapf.terminal import log

if TYPE_CHECKING:
    from rapf.incremental.learner import Learner

Value = TypeVar("Value")
Several: TypeAlias = Value | Iterable[Value] | str


def ablate(setting: Setting, reuse: bool, **where: Any) -> Results:
    """Run the paper's Table 5 on a setting, as `rapf ablate` does."""
    settings = ablation_settings(setting)
    return _results(Experiment(settings=settings, reuse="all" if reuse else "built-in", needs_all=True, **where))


def reproduce(tables: list[PaperTable], **where: Any) -> Results:
    """Run the rows of these tables that can run, as `rapf reproduce` does."""
    settings = [setting for table in tables for setting in table.settings.values() if isinstance(setting, Setting)]
    return _results(Experiment(settings=settings, **where))


def sweep(
    cache: Caches | None = None,
    *,
    dataset: Several[str] | None = None,
    method: "Several[str | type[Learner]] | None" = None,
    orders: int | None = None,
    order_files: PathLike | Iterable[PathLike] = (),
    base: Several[int] | None = None,
    increment: Several[int] | None = None,
    tasks: Several[str] | None = None,
    also_score: Caches = (),
    seed: Several[int] | None = None,
    preset: Several[str] | None = None,
    label_noise: Several[float] | None = None,
    validation: float | None = None,
    choose: str | None = None,
    trials: int | None = None,
    prune: bool = True,
    large: bool = False,
    reuse: bool = False,
    out: PathLike | Iterable[PathLike] = (),
    only: str | None = None,
    figures: PathLike | None = None,
    marks: bool | None = None,
    device: str = "auto",
    root: PathLike | None = None,
    cache_dir: PathLike | None = None,
    runs_dir: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    params: Params | None = None,
    on_task: OnTask | None = None,
    **keywords: object,
) -> Results:
    """Run a grid of settings, a search, or an experiment file (.yaml, in place of a cache), as `rapf sweep` does.

    Where the command takes several values, give a list, or the command's own text, such as "0.4:0.7". Other keywords
    are as for `run`. By default, rapf runs with the seed 0, and Last on 0.1 of the training rows chooses.
    Stored runs of a method of your own are trained again, unless `reuse` trusts them.
    """
    keywords |= {"base": base, "increment": increment, "tasks": tasks, "label_noise": label_noise}
    scenario, varied = split_keywords(keywords, params)
    repeats: dict[str, Any] = {  # these may also replace an experiment file's
        "orders": checked_option("orders", orders, int | None),
        "seeds": None if seed is None else parse_list("seed", seed, int),
        "validation": checked_option("validation", validation, float | None),
        "choose": choose,
        "marks": marks,
        "only": only,
    }
    repeats = {name: value for name, value in repeats.items() if value is not None}
    options: dict[str, Any] = {"device": device, "reuse": "all" if reuse else "built-in", "large": large}
    options |= {"root": root, "runs_dir": runs_dir, "workers": workers, "scheduler": scheduler, "on_task": on_task}
    outs, figures = user_paths(out), user_path(figures) if figures else None

    if isinstance(cache, str | os.PathLike) and (path := user_path(cache)).suffix.lower() in ENDINGS:
        asked = {"dataset": dataset, "method": method, "preset": preset, "trials": trials, **scenario}
        asked |= {"order_file": listed(order_files) or None, "also_score": listed(also_score) or None}
        asked |= {"no_prune": None if prune else True, **{f"set {name}": True for name in varied}}
        if flags := [f"--{name.replace('_', '-')}" for name, value in asked.items() if value is not None]:
            raise contradiction(flags[0], path)
        file = read_experiment(path).model_copy(update=repeats)
        marks, only = file.marks, file.only
        outs = outs or tuple(path.parent / each for each in user_paths(file.out))
        figures = figures or (path.parent / user_path(file.figures) if file.figures else None)
        _check_output(outs, figures, only, has_ablation=file.ablation is not None)
        with within(path):
            experiment, layout = prepare(path, file, cache_dir, options)
    else:
        _check_output(outs, figures, only, has_ablation=False)
        common = {
            "orders": repeats.get("orders"),
            "order_files": user_paths(order_files),
            "seeds": tuple(repeats.get("seeds", [0])),
            "validation": repeats.get("validation", 0.1),
            "also_score": tuple(map(training_cache, listed(also_score))),
        }
        caches = [
            training_cache(each, name, cache_dir)
            for each in listed(cache) or [None]
            for name in parse_list("dataset", dataset)
        ]
        settings = grid_settings(caches, scenario, "rapf" if method is None else method, preset, varied, common)
        experiment = Experiment(settings=settings, choose=choose or "last", trials=trials, prune=prune, **options)
        layout = None

    results = replace(_results(experiment, layout), marks=marks is not False, only=only)
    if not results.finished:
        raise RapfError(f"No setting finished. {results.failed[0].reason}")
    for failed in results.failed:
        log.warning(
            "The setting %s failed on %s, and is left out. %s", failed.setting, failed.setting.cache.path, failed.reason
        )
    for layout in results.layouts:
        try:
            save_layout(layout, runs_folder(runs_dir))
        except RapfError as error:  # someone else's runs are still of use
            log.warning("%s Until then, other commands do not know this file's names.", error)
    for destination in outs:
        log.info("Saved %s.", results.save_report(destination))
    if figures:
        results.save_figures(figures)
    return results


def _check_output(outs: Iterable[Path], figures: Path | None, only: str | None, has_ablation: bool) -> None:
    check_only(only, has_ablation)
    for out in (None, *outs):
        check_destinations(out, figures)


def _results(experiment: Experiment, layout: Layout | None = None) -> Results:
    from rapf.experiment.run import run_experiment

    return Results.of(experiment, *run_experiment(experiment), layout)
