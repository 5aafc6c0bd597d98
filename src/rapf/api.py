"""The public functions. Each imports its heavy libraries only when it is called."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rapf.cache.catalog import cache_folder, list_caches
from rapf.cache.concat import concatenate
from rapf.cache.embeddings import Cache, Floats
from rapf.cluster import open_cluster
from rapf.errors import RapfError, within
from rapf.experiment.experiment_file import ENDINGS, contradiction, experiment_of, read_experiment
from rapf.experiment.options import grid_settings, one_setting, parse_list, split_keywords, training_cache
from rapf.experiment.paper import PaperTable, ablation_settings
from rapf.experiment.result import Result, Summary
from rapf.experiment.spec import Experiment, OnTask, Setting
from rapf.experiment.store import read_result
from rapf.extract.imports import import_arrays, import_values
from rapf.extract.options import DEFAULT_MODEL, EncoderOptions, given_options
from rapf.files import PathLike, listed, user_path, user_paths
from rapf.incremental.scenario import checked_option
from rapf.report.results import Results, check_destinations
from rapf.terminal import log

if TYPE_CHECKING:
    from rapf.incremental.learner import Learner

Value = TypeVar("Value")
Caches: TypeAlias = Cache | PathLike | Iterable[Cache | PathLike]
Several: TypeAlias = Value | Iterable[Value] | str
Params = Mapping[str, object]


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
        images = list_images(
            name, user_path(root), user_paths(split_file), _optional(class_file), test_fraction, split_seed
        )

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


def concat_caches(caches: Iterable[Cache | PathLike], out: PathLike) -> Path:
    """Write several datasets as one cache, as `rapf concat` does, and return its path."""
    return concatenate(tuple(map(training_cache, listed(caches))), user_path(out))


def _listed(path: Path, folder: Path) -> Path:
    """Return a new cache's path, with a warning if it is in the cache folder under a name that is not listed."""
    if path.parent.resolve() == folder.resolve() and folder / path.name not in list_caches(folder):
        log.warning(
            "`rapf info` does not list %s, and `rapf run` takes it only with --cache. "
            "Give it a name that ends in .h5 and does not start with a dot.",
            path,
        )
    return path


def _optional(path: PathLike | None) -> Path | None:
    return None if path is None else user_path(path)


def encode_with_papers_model(cache: Cache, template: str) -> Floats:
    """Return text features for a cache's classes. On the CPU they are the same each time, so stored runs are found."""
    from rapf.extract.encode import Encoder

    encoder = Encoder(EncoderOptions(templates=(template,), device="cpu"))
    if encoder.image.weights_sha256 != cache.train.backbone.weights_sha256:
        raise RapfError(f"{encoder.image.name} has other weights here than {cache.path} had. Extract it again.")
    return encoder.encode_names(cache.train.names)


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
    cache_dir: PathLike | None = None,
    runs_dir: PathLike | None = None,
    save: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    params: Params | None = None,
    on_task: OnTask | None = None,
    **keywords: object,
) -> Summary:
    """Learn the cache's classes task by task, as `rapf run` does. `on_task(learner, metrics)` is called after each.

    Other keywords are the scenario's further options, such as `shots`, and the method's parameters.
    """
    from rapf.experiment.run import run_experiment

    keywords |= {"base": base, "increment": increment, "tasks": tasks, "label_noise": label_noise}
    features = training_cache(cache, dataset, cache_dir)
    setting = one_setting(features, method, orders, order_files, also_score, seed, preset, params, **keywords)
    where: dict[str, Any] = {"device": device, "runs_dir": runs_dir, "workers": workers, "scheduler": scheduler}
    experiment = Experiment(settings=[setting], reuse="nothing", save=save, needs_all=True, on_task=on_task, **where)
    outcomes, _trained, _reused = run_experiment(experiment)
    return outcomes[0].summary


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
    figures: PathLike | None = None,
    marks: bool | None = None,
    device: str = "auto",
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
    }
    repeats = {name: value for name, value in repeats.items() if value is not None}
    options: dict[str, Any] = {"device": device, "reuse": "all" if reuse else "built-in", "large": large}
    options |= {"runs_dir": runs_dir, "workers": workers, "scheduler": scheduler, "on_task": on_task}
    outs, figures = user_paths(out), user_path(figures) if figures else None

    if isinstance(cache, str | os.PathLike) and (path := user_path(cache)).suffix.lower() in ENDINGS:
        asked = {"dataset": dataset, "method": method, "preset": preset, "trials": trials, **scenario}
        asked |= {"order_file": listed(order_files) or None, "also_score": listed(also_score) or None}
        asked |= {"no_prune": None if prune else True, **{f"set {name}": True for name in varied}}
        if flags := [f"--{name.replace('_', '-')}" for name, value in asked.items() if value is not None]:
            raise contradiction(flags[0], path)
        file = read_experiment(path).model_copy(update=repeats)
        marks, outs = file.marks, outs or tuple(path.parent / each for each in user_paths(file.out))
        figures = figures or (path.parent / user_path(file.figures) if file.figures else None)
        with within(path):
            experiment = experiment_of(file, path.parent, cache_dir, **options)
    else:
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

    for destination in outs or [None]:
        check_destinations(destination, figures)
    results = _results(experiment, marks is not False)
    if not results.finished:
        raise RapfError(f"No setting finished. {results.failed[0].reason}")
    for failed in results.failed:
        log.warning(
            "The setting %s failed on %s, and is left out. %s", failed.setting, failed.setting.cache.path, failed.reason
        )
    for destination in outs:
        log.info("Saved %s.", results.save_report(destination))
    if figures:
        results.save_figures(figures)
    return results


def load_result(path: PathLike) -> Result:
    """Read and verify a result that `run` saved."""
    return read_result(user_path(path))


def _results(experiment: Experiment, marks: bool = True) -> Results:
    from rapf.experiment.run import run_experiment

    return Results.of(experiment, *run_experiment(experiment), marks)
