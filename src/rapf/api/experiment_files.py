"""From an experiment file to what runs: check all of it, and only then extract the datasets that it describes."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from rapf.api import caches as api
from rapf.errors import RapfError, within
from rapf.experiment.experiment_file import ExperimentFile, FileDataset, check_names, check_values, experiment_of
from rapf.experiment.options import training_cache
from rapf.experiment.published import CLASSES
from rapf.experiment.spec import Experiment
from rapf.experiment.store import runs_folder
from rapf.extract.text_tables import read_order
from rapf.files import PathLike, file_hash, listed, user_path
from rapf.incremental.scenario import checked_option
from rapf.report.layout import Layout, seen_from
from rapf.report.quotes import Dataset, plan_layout
from rapf.terminal import log, warning_once

_OF_THE_COMMAND = "device", "workers", "scheduler"  # the file says what to extract, and the command where
_NAME_OR_PATH = "dataset", "model", "text_model"


@warning_once()  # each dataset is listed to be checked, and again to be extracted
def prepare(
    path: Path, file: ExperimentFile, cache_dir: PathLike | None, options: dict[str, Any]
) -> tuple[Experiment, Layout]:
    """Return the file's experiment, with these `options`, and its tables."""
    folder, caches, requests = path.parent, {}, {}
    where = {"cache_dir": cache_dir, **{name: options[name] for name in _OF_THE_COMMAND}}
    for name, dataset in file.datasets.items():
        with within(name):
            if request := _request(name, dataset, folder, options["root"]):
                requests[name] = request | where
            else:
                caches[name] = training_cache(*dataset.stored(name, folder), cache_dir)
    experiment = experiment_of(file, folder, caches, **options)
    if requests:
        check_values(experiment)

    datasets = {name: Dataset.of(cache) for name, cache in caches.items()}
    for name, request in requests.items():
        with within(name):
            images = api.check_extraction(**request)
            for order in file.datasets[name].order_files:
                read_order(folder / user_path(order), len(images.ids))
        datasets[name] = Dataset(images.dataset, images.benchmark, len(images.ids), len(images.test), images.caveats)
    layout = plan_layout(file, folder, datasets)
    layout = replace(layout, file=seen_from(runs_folder(experiment.runs_dir), path), sha256=file_hash(path))

    for name, request in requests.items():
        with within(name):
            caches[name] = training_cache(api.extract_features(**request))
    return experiment_of(file, folder, caches, **options) if requests else experiment, layout


def _request(name: str, dataset: FileDataset, folder: Path, root: PathLike | None) -> dict[str, Any] | None:
    """Return the keywords of `extract_features` for a dataset, or None if it has only a cache to read."""
    if dataset.extract is None:
        return None
    hints = get_type_hints(api.extract_features)
    with within("extract"):
        check_names(
            dataset.extract, [key for key in hints if key not in (*_OF_THE_COMMAND, "out", "cache_dir", "return")]
        )
        given = {"dataset": dataset.dataset or name, "root": "data", **dataset.extract}
        request = {key: _value(key, value, hints[key], folder) for key, value in given.items()}
    request |= {"root": user_path(root)} if root else {}
    request |= {"out": folder / user_path(dataset.cache)} if dataset.cache else {}
    if given["dataset"] in CLASSES:  # one of the paper's, as with `rapf extract`, even if a folder has its name
        return request | {"dataset": given["dataset"]}

    named, above = user_path(given["dataset"]), Path(request["root"])
    places = [folder / named, above / named]
    if root:  # it is the dataset's folder, or one above it
        places = [above / named.name, *([above] if above.name == named.name else []), *places]
    if images := next((place for place in places if place.is_dir()), None):
        return request | {"dataset": images}
    if not dataset.cache or not request["out"].is_file():
        raise RapfError(f"There is no folder of images at {places[0]}. Say where they are with --root.")
    log.info("There are no images at %s, so %s is used as it is.", places[0], request["out"])
    return None


def _value(key: str, given: Any, hint: Any, folder: Path) -> Any:
    """Read a value as the type of its keyword. A path starts from the file's folder."""
    kinds = get_args(hint) or (hint,)
    origins = [get_origin(kind) or kind for kind in kinds]
    if isinstance(given, dict) and Mapping in origins:
        return given
    several = isinstance(given, list) and Iterable in origins
    if not all(isinstance(each, str) and each for each in (listed(given) if several else [given])):
        raise RapfError(f"{key}: Give one value here, and put it in quotes if it has : or # or starts with {{.")
    if several:
        return [_value(key, each, hint, folder) for each in given]
    if os.PathLike not in origins:
        return checked_option(key, given, hint)
    path = folder / user_path(given)
    return given if key in _NAME_OR_PATH and not path.exists() and not given.startswith(".") else path.absolute()
