"""The public functions. Each imports its heavy libraries only when it is called."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from rapf.cache.catalog import cache_folder, find_cache, list_caches
from rapf.cache.embeddings import Cache
from rapf.cache.hdf5 import read_cache
from rapf.cache.imports import import_arrays, import_values
from rapf.cluster import open_cluster
from rapf.errors import RapfError
from rapf.experiment.lab import run_request
from rapf.experiment.request import Request
from rapf.experiment.result import Result, Summary
from rapf.experiment.store import read_result, runs_folder
from rapf.extract.options import DEFAULT_MODEL, EncoderOptions, given_options
from rapf.files import PathLike, user_path
from rapf.terminal import log

Number = TypeVar("Number", int, float)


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
    split_file: PathLike | None = None,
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
            name, user_path(root), _optional(split_file), _optional(class_file), test_fraction, split_seed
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


def load_cache(path: PathLike | None = None, *, dataset: str | None = None, cache_dir: PathLike | None = None) -> Cache:
    """Read and verify a cache: the one at `path`, else the one made last (of `dataset`), else the bundled sample."""
    if path is not None and dataset is not None:
        raise RapfError("Both a cache and a dataset were named. Give only one of --cache and --dataset.")
    return read_cache(find_cache(cache_folder(cache_dir), dataset) if path is None else user_path(path))


def run(
    cache: Cache | PathLike | None = None,
    *,
    method: str = "rapf",
    orders: int | None = None,
    order_files: PathLike | Iterable[PathLike] = (),
    base: int | None = None,
    increment: int | None = None,
    seed: int = 0,
    preset: str | None = None,
    label_noise: float = 0.0,
    device: str = "auto",
    runs_dir: PathLike | None = None,
    save: bool = True,
    **params: object,
) -> Summary:
    """Learn the cache's classes task by task, as `rapf run` does. Other keywords are the method's parameters."""
    files = order_files if isinstance(order_files, Iterable) and not isinstance(order_files, str) else [order_files]
    request = Request(
        method=method,
        params=params,
        orders=None if orders is None else _number("orders", orders, int),
        order_files=tuple(map(user_path, files)),
        base=None if base is None else _number("base", base, int),
        increment=None if increment is None else _number("increment", increment, int),
        seeds=(_number("seed", seed, int),),
        preset=preset,
        device=device,
        label_noise=_number("label_noise", label_noise, float),
    )
    return run_request(
        cache if isinstance(cache, Cache) else load_cache(cache), request, runs_folder(runs_dir) if save else None
    )


def load_result(path: PathLike) -> Result:
    """Read and verify a result that `run` saved."""
    return read_result(user_path(path))


def _number(name: str, value: object, kind: type[Number]) -> Number:
    """Return a plain Python number, given any kind, such as NumPy's."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise RapfError(f"{name} cannot be {value!r}. Give a {'whole ' * (kind is int)}number.") from error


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
