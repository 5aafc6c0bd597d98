"""The cache file, as docs/formats.md describes it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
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
from rapf.cache.extras import CLASS_EXTRAS, ROW_EXTRAS, Extra, Whole
from rapf.cache.on_disk import RowsOnDisk
from rapf.errors import RapfError

_FEATURES = "train/features"
_MOST_NUMBERS_IN_MEMORY = 2**27  # of a run's training features: about 0.5 GB in float32

CACHE = Format(
    "cache",
    version=2,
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
    layer_names: tuple[str, ...] = ()

    @property
    def sha256(self) -> str:
        return content_hash(self.arrays, self.ids, self.names, self.backbone, self.layer_names)


_HEADER = TypeAdapter(CacheHeader)


@dataclass(frozen=True)
class Rows:
    """A split to be written, its features in blocks so that they need not all be in memory."""

    labels: Integers
    blocks: Iterable[Floats]
    extras: Mapping[str, Iterable[NDArray[Any]]] = field(default_factory=dict)  # any of ROW_EXTRAS, in blocks too

    @classmethod
    def of(cls, split: Embeddings) -> "Rows":
        extras = {name: [split.extras[name].read()] for name in ROW_EXTRAS if split.has(name)}
        return cls(split.labels, [split.features], extras)


def write_cache(
    path: Path,
    splits: dict[str, Rows],
    ids: tuple[str, ...],
    names: tuple[str, ...],
    text: Floats | None,
    backbone: Backbone,
    provenance: Provenance,
    prompts: Floats | None = None,
    layer_names: tuple[str, ...] = (),
) -> None:
    """Write the `train` and `test` splits to `path`, atomically. A lone prompt is the text, so it is stored once."""
    with container.create(path, CACHE) as file:
        arrays = {}
        for split, rows in splits.items():
            labels = [rows.labels.astype(np.int64)]
            for name, blocks in ("features", rows.blocks), ("labels", labels), *rows.extras.items():
                arrays[f"{split}/{name}"] = container.write_blocks(file, f"{split}/{name}", len(rows.labels), blocks)
        if text is not None:
            arrays["text"] = container.write_array(file, "text", text.astype(np.float32))
        if prompts is not None and prompts.shape[1] > 1:
            arrays["prompts"] = container.write_array(file, "prompts", prompts.astype(np.float32))
        provenance = replace(provenance, created=datetime.now(UTC).isoformat(timespec="seconds"))
        header = CacheHeader(ids, names, backbone, provenance, arrays, layer_names)
        container.write_header(file, _HEADER.dump_json(header))


def replace_provenance(path: Path, provenance: Provenance) -> None:
    """Write the cache again, with the same arrays and so the same hash."""
    header = read_header(path)
    with container.create(path, CACHE) as file:
        for name, record in header.arrays.items():
            container.write_blocks(file, name, record.shape[0], _blocks(path, name))
        container.write_header(file, _HEADER.dump_json(replace(header, provenance=provenance)))


def read_header(path: Path) -> CacheHeader:
    """Describe a cache without reading its arrays."""
    with container.opened(path, CACHE) as file:
        return _header(file)


def read_cache(path: Path, *, to_run: bool = False) -> Cache:
    """Read a cache. Every byte of an array is verified when it is read, which for an extra is when it is used.

    If it is only `to_run`, large training features stay in the file.
    """
    with container.opened(path, CACHE) as file:
        header = _header(file)
        _check_limits(path, header)
        extras = {
            name: Extra(Whole(partial(_read_extra, path.absolute(), name, record), record))
            for name, record in header.arrays.items()
            if name.rpartition("/")[2] in ROW_EXTRAS + CLASS_EXTRAS
        }
        needed = {name: record for name, record in header.arrays.items() if name not in extras}
        on_disk: dict[str, Any] = {}
        if to_run and _is_large(needed[_FEATURES]):
            on_disk[_FEATURES] = RowsOnDisk(path, _FEATURES, needed.pop(_FEATURES))
        arrays = container.verified_arrays(file, needed) | on_disk
        _check_shapes(header)
        train, test = (_split(split, arrays, extras, header) for split in ("train", "test"))
    check_splits(train, test)
    return Cache(path, header.sha256, train, test, header.provenance)


def _is_large(record: container.ArrayRecord) -> bool:
    is_matrix = len(record.shape) == 2 and record.dtype.startswith("float")
    return is_matrix and math.prod(record.shape) > _MOST_NUMBERS_IN_MEMORY


def _header(file: h5py.File) -> CacheHeader:
    return _HEADER.validate_json(container.verified_header(file))


def _split(split: str, arrays: dict[str, NDArray[Any]], extras: dict[str, Extra], header: CacheHeader) -> Embeddings:
    fields: dict[str, Any] = {name: arrays[f"{split}/{name}"] for name in ROW_ARRAYS}
    fields |= {name: arrays.get(name) for name in CLASS_ARRAYS}
    places = {name: f"{split}/{name}" for name in ROW_EXTRAS} | {name: name for name in CLASS_EXTRAS}
    fields["extras"] = {name: extras[place] for name, place in places.items() if place in extras}
    fields["lost_prompts"] = len(header.provenance.templates) > 1 and "prompts" not in extras
    return Embeddings(
        ids=header.ids, names=header.names, backbone=header.backbone, layer_names=header.layer_names, **fields
    )


def _check_shapes(header: CacheHeader) -> None:
    """See from the header alone that each array has an entry for each row, or for each class."""
    for name, record in header.arrays.items():
        split, _, _ = name.rpartition("/")
        if record.shape[:1] != (header.arrays[f"{split}/labels"].shape[:1] if split else (len(header.ids),)):
            raise ValueError(f"{name} has the shape {record.shape}")


def _read_extra(path: Path, name: str, record: ArrayRecord) -> NDArray[Any]:
    with container.opened(path, CACHE) as file:
        if _header(file).arrays.get(name) != record:
            raise RapfError(f"{path} was replaced after it was opened, and before {name} was read. Open it again.")
        return container.verified_arrays(file, {name: record})[name]


def verify_cache(path: Path) -> None:
    """Check every byte of a cache against its checksums."""
    for name in read_header(path).arrays:
        for _ in _blocks(path, name):
            pass


def read_rows(path: Path, split: str) -> Rows:
    """Return a split whose features and extras are read, and verified, only as they are used."""
    stored = read_header(path).arrays
    extras = {name: _blocks(path, f"{split}/{name}") for name in ROW_EXTRAS if f"{split}/{name}" in stored}
    return Rows(np.concatenate([*_blocks(path, f"{split}/labels")]), _blocks(path, f"{split}/features"), extras)


def _blocks(path: Path, name: str) -> Iterator[NDArray[Any]]:
    with container.opened(path, CACHE) as file:
        yield from container.verified_blocks(file, name, _header(file).arrays[name])


def _check_limits(path: Path, header: CacheHeader) -> None:
    limits.DATA_FILE.check_file(path)
    limits.CLASSES.check(len(header.ids), path)
    for record in header.arrays.values():
        limits.WIDTH.check(max(record.shape[1:], default=1), path)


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
