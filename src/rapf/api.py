"""The public functions. Each imports its heavy libraries only when it is called."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from rapf.cache.catalog import cache_folder, find_cache, list_caches
from rapf.cache.concat import concatenate
from rapf.cache.copies import without_copies
from rapf.cache.embeddings import Cache
from rapf.cache.hdf5 import read_cache
from rapf.cache.imports import import_arrays, import_values
from rapf.cluster import open_cluster
from rapf.errors import RapfError
from rapf.experiment.execution import OnTask
from rapf.experiment.experiment_file import ENDINGS, contradiction, read_experiment, within
from rapf.experiment.file_sweep import plan_entries, run_entries
from rapf.experiment.grid import Grid, own_params, parse_list, parse_methods, parse_scenarios, parse_values
from rapf.experiment.ranking import ranking_metric
from rapf.experiment.request import Request, number, paths, scenario_fields
from rapf.experiment.result import Result, Summary
from rapf.experiment.runner import open_runner
from rapf.experiment.store import read_result, runs_folder
from rapf.experiment.sweep import run_sweep
from rapf.extract.options import DEFAULT_MODEL, EncoderOptions, given_options
from rapf.files import PathLike, user_path
from rapf.incremental.methods import find_method
from rapf.incremental.protocols import protocol_options
from rapf.report.interface import Results
from rapf.report.output import check_destinations
from rapf.terminal import log

if TYPE_CHECKING:
    from rapf.incremental.learner import Learner

Value = TypeVar("Value")
Caches: TypeAlias = Cache | PathLike | Iterable[Cache | PathLike]
Several: TypeAlias = Value | Iterable[Value] | str


def extract_features(
    dataset: PathLike,
    *,
    root: PathLike = "data",
    model: PathLike = DEFAULT_MODEL,
    weights: PathLike | None = None,
    text_model: PathLike | None = None,
    templates: str | Iterable[str] = (),
    out: PathLike | None = None,
    cache_dir: PathLike | None = None,
    split_file: PathLike | Iterable[PathLike] | None = None,
    class_file: PathLike | None = None,
    test_fraction: float = 0.2,
    split_seed: int = 0,
    skip_unreadable: bool = False,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    decoders: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Path:
    """Encode a dataset's images and class names, as `rapf extract` does, and return the cache's path."""
    from rapf.extract.datasets import list_images

    given = given_options(
        model=model,
        weights=weights,
        text_model=text_model,
        templates=templates,
        device=device,
        precision=precision,
        batch_size=batch_size,
        decoders=decoders,
    )
    name = dataset if isinstance(dataset, str) else str(user_path(dataset).absolute())  # a path is never a name
    folder = cache_folder(cache_dir)
    with open_cluster(workers, scheduler, device) as cluster:
        images = list_images(name, user_path(root), paths(split_file), _optional(class_file), test_fraction, split_seed)

        from rapf.extract.extraction import extract

        path = extract(images, EncoderOptions(**given), folder, _optional(out), skip_unreadable, cluster)
        return _listed(path, folder)


def import_features(
    file: PathLike,
    *,
    out: PathLike | None = None,
    cache_dir: PathLike | None = None,
    aligned: bool | None = None,
    keys: Mapping[str, str] | None = None,
    test_fraction: float | None = None,
) -> Path:
    """Turn a file or a folder of embeddings into a cache, as `rapf import` does, and return the cache's path."""
    folder = cache_folder(cache_dir)
    return _listed(import_arrays(user_path(file), folder, _optional(out), aligned, keys or {}, test_fraction), folder)


def cache_from_arrays(
    train_x: object,
    train_y: object,
    test_x: object,
    test_y: object,
    *,
    text: object = None,
    names: object = None,
    aligned: bool | None = None,
    dataset: str = "arrays",
) -> Cache:
    """Return a cache in memory of copies of NumPy arrays, tensors or lists, checked as `rapf import` checks a file.

    Unless `aligned` says, whether `text` shares the images' space is measured.
    """
    values = {"train_x": train_x, "train_y": train_y, "test_x": test_x, "test_y": test_y}
    values |= {role: value for role, value in (("text", text), ("names", names)) if value is not None}
    return import_values(values, aligned, str(dataset))


def load_cache(path: PathLike | None = None, *, dataset: str | None = None, cache_dir: PathLike | None = None) -> Cache:
    """Read and verify a cache: the one at `path`, else the one made last (of `dataset`), else the bundled sample."""
    if path is not None and dataset is not None:
        raise RapfError("Both a cache and a dataset were named. Give only one of --cache and --dataset.")
    return read_cache(find_cache(cache_folder(cache_dir), dataset) if path is None else user_path(path))


def run(
    cache: Cache | PathLike | None = None,
    *,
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
    runs_dir: PathLike | None = None,
    save: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    params: Mapping[str, object] | None = None,
    on_task: OnTask | None = None,
    **keywords: object,
) -> Summary:
    """Learn the cache's classes task by task, as `rapf run` does. `on_task(learner, figures)` is called after each.

    Other keywords are the options of protocols, such as `shots`, and the method's parameters.
    """
    found = find_method(method)
    scenario: dict[str, object] = {"base": base, "increment": increment, "tasks": tasks, "label_noise": label_noise}
    scenario |= {name: keywords.pop(name, None) for name in protocol_options()}
    request = Request(
        method=found,
        params=own_params(found, _joined(params, keywords), [found]),
        orders=number("orders", orders, int),
        order_files=paths(order_files),
        also_score=read_caches(also_score),
        seeds=(number("seed", seed, int),),
        preset=preset,
        device=device,
        **scenario_fields(scenario),
    )
    with open_runner(runs_folder(runs_dir), workers, scheduler, device, on_task) as runner:
        return runner.afresh(_cache(cache), request, save)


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
    figures: PathLike | None = None,
    marks: bool | None = None,
    device: str = "auto",
    cache_dir: PathLike | None = None,
    runs_dir: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    params: Mapping[str, object] | None = None,
    on_task: OnTask | None = None,
    **keywords: object,
) -> Results:
    """Run a grid of settings, a search, or an experiment file (.yaml, in place of a cache), as `rapf sweep` does.

    Where the command takes several values, give a list, or the command's own text, such as "0.4:0.7". Other keywords
    are as for `run`. By default, rapf runs with the seed 0, and Last on 0.1 of the training rows chooses.
    Stored runs of a method of your own are trained again, unless `reuse` trusts them.
    """
    scenario: dict[str, object] = {"base": base, "increment": increment, "tasks": tasks, "label_noise": label_noise}
    scenario |= {name: keywords.pop(name, None) for name in protocol_options()}
    repeats = {
        "orders": number("orders", orders, int),
        "seeds": None if seed is None else parse_list("--seed", seed, int),
        "validation": number("validation", validation, float),
        "choose": choose,
        "marks": marks,
    }
    repeats = {name: value for name, value in repeats.items() if value is not None}
    outs, figures, file = paths(out), _optional(figures), None

    if isinstance(cache, str | os.PathLike) and (path := user_path(cache)).suffix.lower() in ENDINGS:
        asked = {"dataset": dataset, "method": method, "preset": preset, "trials": trials, **scenario}
        asked |= {"order_file": paths(order_files) or None, "also_score": read_caches(also_score) or None}
        asked |= {"no_prune": None if prune else True, **{f"set {name}": True for name in _joined(params, keywords)}}
        if flags := [f"--{name.replace('_', '-')}" for name, value in asked.items() if value is not None]:
            raise contradiction(flags[0], path)
        file = read_experiment(path).model_copy(update=repeats)
        outs = outs or tuple(path.parent / each for each in paths(file.out))
        figures = figures or (path.parent / user_path(file.figures) if file.figures else None)
    for destination in outs or [None]:
        check_destinations(destination, figures)

    if file:
        with within(path):
            entries = plan_entries(file, path.parent, cache_folder(cache_dir), device, large)
        with open_runner(runs_folder(runs_dir), workers, scheduler, device, on_task, reuse) as runner:
            results = Results.of_file(file, entries, run_entries(runner, entries, file.choose))
    else:
        metric = ranking_metric(repeats.get("choose", "last"))
        grid = Grid(
            common=Request(
                orders=repeats.get("orders"),
                order_files=paths(order_files),
                seeds=tuple(repeats.get("seeds", [0])),
                also_score=read_caches(also_score),
                device=device,
                validation=repeats.get("validation", 0.1),
            ),
            scenarios=parse_scenarios(scenario),
            methods=parse_methods("rapf" if method is None else method),
            presets=parse_list("--preset", preset),
            params={name: parse_values(name, values) for name, values in _joined(params, keywords).items()},
        )
        names = parse_list("--dataset", dataset)
        caches = [_cache(each, name, cache_dir) for each in _listed_caches(cache) for name in names]
        with open_runner(runs_folder(runs_dir), workers, scheduler, device, on_task, reuse) as runner:
            done = run_sweep(runner, caches, grid, metric, trials, large, prune)
        results = Results.of_sweep(done, repeats.get("marks", True))

    for destination in outs:
        log.info("Saved %s.", results.save_report(destination))
    if figures:
        results.save_figures(figures)
    return results


def load_result(path: PathLike) -> Result:
    """Read and verify a result that `run` saved."""
    return read_result(user_path(path))


def concat_caches(caches: Iterable[Cache | PathLike], out: PathLike) -> Path:
    """Write several datasets as one cache, as `rapf concat` does, and return its path."""
    return concatenate(read_caches(caches), user_path(out))


def read_caches(given: Caches) -> tuple[Cache, ...]:
    return tuple(map(_cache, _listed_caches(given)))


def _listed_caches(given: Caches | None) -> list[Cache | PathLike | None]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _cache(given: Cache | PathLike | None, dataset: str | None = None, cache_dir: PathLike | None = None) -> Cache:
    cache = given.identified() if isinstance(given, Cache) else load_cache(given, dataset=dataset, cache_dir=cache_dir)
    return without_copies(cache)


def _joined(params: Mapping[str, object] | None, keywords: Mapping[str, object]) -> dict[str, object]:
    for name in keywords.keys() & (params or {}).keys():
        raise RapfError(f"{name} is given both as a keyword and in params. Keep one.")
    return {**keywords, **(params or {})}


def _listed(path: Path, folder: Path) -> Path:
    """Return a new cache's path, with a warning if it lies among the caches under a name that they do not have."""
    if path.parent.resolve() == folder.resolve() and folder / path.name not in list_caches(folder):
        log.warning(
            "`rapf info` does not list %s, and `rapf run` takes it only with --cache. "
            "Give it a name that ends in .h5 and does not start with a dot.",
            path,
        )
    return path


def _optional(path: PathLike | None) -> Path | None:
    return None if path is None else user_path(path)
