"""Several datasets as one cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache import limits
from rapf.cache.copies import is_published, originals, rows_to_keep
from rapf.cache.embeddings import Cache, Embeddings, Floats, Place, Provenance, check_same_encoders
from rapf.cache.extras import IMAGE_EXTRAS, ROW_EXTRAS, packed_keys, part_of
from rapf.cache.hdf5 import Rows, check_replaceable, write_cache
from rapf.cache.places import folders_at, place_of
from rapf.errors import RapfError, some
from rapf.terminal import log


def concatenate(caches: Sequence[Cache], out: Path) -> Path:
    """Write the caches' classes one dataset after another. Every class stays a class of its own."""
    if len({cache.sha256 for cache in caches}) < max(len(caches), 2):
        raise RapfError("There are not two or more different caches to join. Name each once.")
    if any(out.resolve() == cache.path.resolve() for cache in caches):
        raise RapfError(f"{out} is one of the caches to join. Choose another --out.")
    check_replaceable(out)
    first = caches[0].train
    for cache in caches[1:]:
        check_same_encoders(caches[0], cache)
    if first.backbone.weights_sha256 is None:
        log.warning("Imported features do not say what made them. See for yourself that one encoder made all of these.")
    _warn_of_shared_names(caches)

    sizes = [len(cache.train.ids) for cache in caches]
    limits.CLASSES.check(sum(sizes), out)
    starts = np.cumsum([0, *sizes[:-1]])
    dtype = np.result_type(*(split.features.dtype for cache in caches for split in (cache.train, cache.test)))

    trains = [_without_tested_rows(cache, caches) for cache in caches]

    kept = _shared_extras(caches)

    def joined(splits: list[Embeddings]) -> Rows:
        labels = np.concatenate([split.labels + start for split, start in zip(splits, starts, strict=True)])
        extras = {name: _blocks(splits, name) for name in kept if splits[0].has(name) and name != "images"}
        if "images" in kept:
            extras["images"] = iter([packed_keys(_numbered_keys(caches, splits))])
        return Rows(labels, (split.features[:].astype(dtype, copy=False) for split in splits), extras)

    origins = [cache.provenance for cache in caches]
    placed = next((origin for origin in origins if origin.model), origins[0])  # version 1 has no encoder's path
    parts = [origin.parts or ((origin.dataset, size),) for origin, size in zip(origins, sizes, strict=True)]
    provenance = Provenance(
        dataset="+".join(origin.dataset for origin in origins),
        split="each dataset's own",
        templates=origins[0].templates if len({origin.templates for origin in origins}) == 1 else (),
        caveats={f"{each.dataset}: {topic}": text for each in origins for topic, text in each.caveats.items()},
        versions={"rapf": version("rapf")},
        model=placed.model,
        weights=placed.weights,
        text_model=placed.text_model,
        parts=tuple(part for its in parts for part in its),
        places=tuple(_places(caches, out)) if "images" in kept else (),
        copies_left_out=sum(
            (cache.provenance.copies_left_out or 0) + len(cache.train.labels) - len(train.labels)
            for cache, train in zip(caches, trains, strict=True)
        ),
    )
    ids = tuple(f"{number}:{c}" for number, cache in enumerate(caches, start=1) for c in cache.train.ids)
    names = tuple(name for cache in caches for name in cache.train.names)
    texts = [cache.train.text for cache in caches if cache.train.text is not None]
    backbone = replace(first.backbone, aligned=all(cache.train.backbone.aligned for cache in caches))
    splits = {"train": joined(trains), "test": joined([cache.test for cache in caches])}
    text, prompts = (np.concatenate(texts), _prompts(caches)) if texts else (None, None)
    layer_names = first.layer_names if "layers" in kept else ()
    write_cache(out, splits, ids, names, text, backbone, provenance, prompts, layer_names)
    return out


def _shared_extras(caches: Sequence[Cache]) -> list[str]:
    """Return the arrays that every cache has, in one shape, and warn of the others."""

    def form(split: Embeddings, name: str) -> object:
        if name in IMAGE_EXTRAS or not split.has(name):
            return split.has(name)
        return split.extras[name].take([]).read().shape, split.layer_names if name == "layers" else ()

    shared = []
    for name in ROW_EXTRAS:
        if len({form(cache.train, name) for cache in caches}) == 1:
            shared += [name] if caches[0].train.has(name) else []
        elif name != "digests":
            what = "images' keys" if name == "images" else name
            log.warning("The %s are left out, since not every cache has them alike. Extract all in one way.", what)
    return shared


def _blocks(splits: list[Embeddings], name: str) -> Iterator[NDArray[Any]]:
    dtype = np.result_type(*(split.extras[name].take([]).read() for split in splits))
    return (split.extras[name].read().astype(dtype, copy=False) for split in splits)


def _numbered_keys(caches: Sequence[Cache], splits: list[Embeddings]) -> Iterator[str]:
    """Yield each image's key after the number of its dataset, as in 2:train/cat/1.jpg."""
    before = 0
    for cache, split in zip(caches, splits, strict=True):
        for key in split.images or []:
            part, own_key = part_of(key, len(cache.provenance.places))
            yield f"{before + part + 1}:{own_key}"
        before += len(cache.provenance.places)


def _places(caches: Sequence[Cache], out: Path) -> Iterator[Place]:
    for cache in caches:
        for place in cache.provenance.places:
            yield place_of([*folders_at(place, cache.path), Path(place.path)][0], place.benchmark, out)


def _prompts(caches: Sequence[Cache]) -> Floats | None:
    """Return every class's prompts, padded with zeros. A cache that keeps none has one a class."""
    if not any(cache.train.has("prompts") for cache in caches):
        return None
    parts = [cache.train.prompts for cache in caches]
    texts = [np.asarray(cache.train.text, np.float32) for cache in caches]
    lone = [(text / np.linalg.norm(text, axis=1, keepdims=True))[:, None] for text in texts]
    filled = [one if part is None else part for part, one in zip(parts, lone, strict=True)]
    most = max(part.shape[1] for part in filled)
    return np.concatenate([np.pad(part, [(0, 0), (0, most - part.shape[1]), (0, 0)]) for part in filled])


def _without_tested_rows(cache: Cache, caches: Sequence[Cache]) -> Embeddings:
    """Leave out the training rows that any of the caches tests on, but for those of a named dataset's own split."""
    tested = np.concatenate([each.test.features for each in caches if each is not cache or not is_published(cache)])
    return rows_to_keep(cache.train, originals(cache.train.features, tested) < len(tested))


def _warn_of_shared_names(caches: Sequence[Cache]) -> None:
    seen: set[str] = set()
    for cache in caches:
        if again := sorted(seen.intersection(cache.train.names)):
            log.warning(
                "%s has classes of the same name as an earlier cache. They stay apart: %s.", cache.path, some(again)
            )
        seen.update(cache.train.names)
