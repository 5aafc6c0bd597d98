"""Several datasets as one cache."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from rapf.cache import limits
from rapf.cache.copies import is_published, originals, rows_to_keep
from rapf.cache.embeddings import Cache, Embeddings, Provenance, check_same_encoders
from rapf.cache.hdf5 import Rows, check_replaceable, write_cache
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
    dtype = np.result_type(*(split.features for cache in caches for split in (cache.train, cache.test)))

    trains = [_without_tested_rows(cache, caches) for cache in caches]

    def joined(splits: list[Embeddings]) -> Rows:
        labels = np.concatenate([split.labels + start for split, start in zip(splits, starts, strict=True)])
        return Rows(labels, (split.features.astype(dtype, copy=False) for split in splits))

    origins = [cache.provenance for cache in caches]
    parts = [origin.parts or ((origin.dataset, size),) for origin, size in zip(origins, sizes, strict=True)]
    provenance = Provenance(
        dataset="+".join(origin.dataset for origin in origins),
        split="each dataset's own",
        templates=origins[0].templates if len({origin.templates for origin in origins}) == 1 else (),
        caveats={f"{each.dataset}: {topic}": text for each in origins for topic, text in each.caveats.items()},
        versions={"rapf": version("rapf")},
        parts=tuple(part for its in parts for part in its),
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
    write_cache(out, splits, ids, names, np.concatenate(texts) if texts else None, backbone, provenance)
    return out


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
