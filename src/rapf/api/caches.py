"""Making caches."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rapf.cache.catalog import cache_folder, list_caches
from rapf.cache.concat import concatenate
from rapf.cache.embeddings import Cache, Floats
from rapf.cluster import open_cluster
from rapf.errors import RapfError
from rapf.experiment.options import training_cache
from rapf.extract.imports import import_arrays, import_values
from rapf.extract.options import DEFAULT_MODEL, EncoderOptions, GivenDescriptions, Request, given_layers, given_options
from rapf.files import PathLike, listed, user_path, user_paths
from rapf.terminal import log

if TYPE_CHECKING:
    from rapf.extract.images import ImageSet


def extract_features(
    dataset: PathLike,
    *,
    root: PathLike = "data",
    model: PathLike = DEFAULT_MODEL,
    weights: PathLike | None = None,
    text_model: PathLike | None = None,
    templates: str | Iterable[str] = (),
    descriptions: GivenDescriptions | None = None,
    views: int = 0,
    view_seed: int = 0,
    layers: str | Iterable[str] = (),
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
    keywords = dict(locals())
    request = _request(keywords)
    with open_cluster(workers, scheduler, device) as cluster:
        images = _images(keywords)

        from rapf.extract.extraction import Extraction

        return _listed(Extraction(images, request, cluster).run(), request.folder)


def check_extraction(dataset: PathLike, **keywords: Any) -> "ImageSet":
    """Refuse what `extract_features` would refuse before it encodes an image, and return the images."""
    from rapf.extract.extraction import Extraction

    call = signature(extract_features).bind(dataset, **keywords)
    call.apply_defaults()
    request, images = _request(call.arguments), _images(call.arguments)
    if call.arguments["scheduler"]:  # the device is the workers'
        request = replace(request, options=replace(request.options, device="cpu"))
    Extraction(images, request).check()
    return images


def _request(keywords: Mapping[str, Any]) -> Request:
    encoder = {field.name: keywords[field.name] for field in fields(EncoderOptions)}
    return Request(
        EncoderOptions(**given_options(described=keywords["descriptions"] is not None, **encoder)),
        cache_folder(keywords["cache_dir"]),
        _optional(keywords["out"]),
        layers=given_layers(keywords["layers"]),
        **{name: keywords[name] for name in ("skip_unreadable", "views", "view_seed", "descriptions")},
    )


def _images(keywords: Mapping[str, Any]) -> "ImageSet":
    from rapf.extract.datasets import list_images

    dataset = keywords["dataset"]
    return list_images(
        dataset if isinstance(dataset, str) else str(user_path(dataset).absolute()),  # a path is never a name
        user_path(keywords["root"]),
        user_paths(keywords["split_file"]),
        _optional(keywords["class_file"]),
        keywords["test_fraction"],
        keywords["split_seed"],
    )


def encode_prompts(
    cache: Cache | PathLike,
    *,
    out: PathLike,
    templates: str | Iterable[str] = (),
    descriptions: GivenDescriptions | None = None,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    aligned: bool | None = None,
    device: str = "auto",
) -> Path:
    """Write a copy of a cache with new text features, as `rapf prompts` does, and return its path."""
    described = descriptions is not None
    given = given_options(model=model, weights=weights, templates=templates, described=described, device=device)
    source = cache.identified() if isinstance(cache, Cache) else user_path(cache)

    from rapf.extract.new_text import write_with_new_text

    return write_with_new_text(source, given, descriptions, aligned, user_path(out))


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
    train_views: object = None,
    train_layers: object = None,
    test_layers: object = None,
    layers: object = None,
    prompts: object = None,
    aligned: bool | None = None,
    dataset: str = "arrays",
) -> Cache:
    """Return a cache in memory of copies of NumPy arrays, tensors or lists, checked as `rapf import` checks a file.

    Unless `aligned` says, whether `text` shares the images' space is measured.
    """
    values = {"train_x": train_x, "train_y": train_y, "test_x": test_x, "test_y": test_y}
    optional = {"text": text, "names": names, "train_views": train_views, "prompts": prompts}
    optional |= {"train_layers": train_layers, "test_layers": test_layers, "layers": layers}
    values |= {role: value for role, value in optional.items() if value is not None}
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
