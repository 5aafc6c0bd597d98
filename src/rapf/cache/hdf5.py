"""The cache file, as docs/formats.md describes it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from rapf.cache import container, limits
from rapf.cache.container import ArrayRecord, Format
from rapf.cache.embeddings import (
    CLASS_ARRAYS,
    ROW_ARRAYS,
    Backbone,
    Cache,
    Embeddings,
    Floats,
    Integers,
    Provenance,
    check_splits,
    content_hash,
)
from rapf.errors import RapfError

CACHE = Format(
    "cache",
    version=1,
    if_absent="`rapf info` lists the caches, and `rapf extract` makes one.",
    if_foreign="Make one from images with `rapf extract`, or from other tools' embeddings with `rapf import`.",
)


@dataclass(frozen=True)
class CacheHeader:
    """All of a cache but its arrays."""

    ids: tuple[str, ...]
    names: tuple[str, ...]
    backbone: Backbone
    provenance: Provenance
    arrays: dict[str, ArrayRecord]

    @property
    def sha256(self) -> str:
        return content_hash(self.arrays, self.ids, self.names, self.backbone)


_HEADER = TypeAdapter(CacheHeader)


@dataclass(frozen=True)
class Rows:
    """A split to be written, its features in blocks so that they need not all be in memory."""

    labels: Integers
    blocks: Iterable[Floats]


def write_cache(
    path: Path,
    splits: dict[str, Rows],
    ids: tuple[str, ...],
    names: tuple[str, ...],
    text: Floats | None,
    backbone: Backbone,
    provenance: Provenance,
) -> None:
    """Write the `train` and `test` splits to `path`, atomically."""
    with container.create(path, CACHE) as file:
        arrays = {}
        for split, rows in splits.items():
            for name, blocks in (("features", rows.blocks), ("labels", [rows.labels.astype(np.int64)])):
                arrays[f"{split}/{name}"] = container.write_blocks(file, f"{split}/{name}", len(rows.labels), blocks)
        if text is not None:
            arrays["text"] = container.write_array(file, "text", text.astype(np.float32))
        provenance = replace(provenance, created=datetime.now(UTC).isoformat(timespec="seconds"))
        container.write_header(file, _HEADER.dump_json(CacheHeader(ids, names, backbone, provenance, arrays)))


def read_header(path: Path) -> CacheHeader:
    """Describe a cache without reading its arrays."""
    with container.opened(path, CACHE) as file:
        return _header(file)


def read_cache(path: Path) -> Cache:
    """Read a cache, and verify every byte of its contents."""
    with container.opened(path, CACHE) as file:
        header = _header(file)
        _check_limits(path, header)
        arrays = container.verified_arrays(file, header.arrays)
        train, test = (_split(split, arrays, header) for split in ("train", "test"))
    check_splits(train, test)
    return Cache(path, header.sha256, train, test, header.provenance)


def _header(file: h5py.File) -> CacheHeader:
    return _HEADER.validate_json(container.verified_header(file))


def _split(split: str, arrays: dict[str, NDArray[Any]], header: CacheHeader) -> Embeddings:
    fields: dict[str, Any] = {name: arrays[f"{split}/{name}"] for name in ROW_ARRAYS}
    fields |= {name: arrays.get(name) for name in CLASS_ARRAYS}
    return Embeddings(ids=header.ids, names=header.names, backbone=header.backbone, **fields)


def verify_cache(path: Path) -> None:
    """Check every byte of a cache against its checksums."""
    for name in read_header(path).arrays:
        for _ in _blocks(path, name):
            pass


def read_rows(path: Path, split: str) -> Rows:
    """Return a split whose features are read, and verified, only as they are used."""
    return Rows(np.concatenate([*_blocks(path, f"{split}/labels")]), _blocks(path, f"{split}/features"))


def _blocks(path: Path, name: str) -> Iterator[NDArray[Any]]:
    with container.opened(path, CACHE) as file:
        yield from container.verified_blocks(file, name, _header(file).arrays[name])


def _check_limits(path: Path, header: CacheHeader) -> None:
    limits.DATA_FILE.check_file(path)
    limits.CLASSES.check(len(header.ids), path)
    for record in header.arrays.values():
        limits.WIDTH.check(math.prod(record.shape[1:]), path)


def check_replaceable(path: Path) -> None:
    """Refuse to write over a file unless its header reads as a cache's. One that is being written may look damaged."""
    if not path.exists():
        return
    try:
        read_header(path)
    except RapfError as error:
        raise RapfError(
            f"{path} exists and is not a cache that this rapf can read, so it was left as it is. "
            "Close any program that is writing to it, choose another --out, or delete it first."
        ) from error
