"""The cache file, as docs/formats.md describes it."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from rapf.cache.embeddings import Backbone, Cache, Embeddings, Floats, Integers, Provenance, check_splits
from rapf.errors import RapfError, reason
from rapf.files import fingerprint, publish

FORMAT = "rapf-cache"
VERSION = 1


class DamagedCacheError(RapfError):
    """The file says that it is a cache of a known version, but its contents are not whole."""


@dataclass(frozen=True)
class ArrayRecord:
    shape: tuple[int, ...]
    dtype: str
    sha256: str


@dataclass(frozen=True)
class Header:
    """All of a cache but its arrays."""

    ids: tuple[str, ...]
    names: tuple[str, ...]
    backbone: Backbone
    provenance: Provenance
    arrays: dict[str, ArrayRecord]

    @property
    def sha256(self) -> str:
        """The cache's identity. Stored results refer to it, so it must never change for a given file."""
        arrays = {name: [a.shape, a.dtype, a.sha256] for name, a in self.arrays.items()}
        known = {name: fact for name, fact in asdict(self.backbone).items() if fact is not None}
        return fingerprint([arrays, self.ids, self.names, known])


_HEADER = TypeAdapter(Header)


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
    # HDF5 writes through a Python file, so that a full disk is an OSError and never a crash.
    with publish(path) as temporary, temporary.open("wb+") as stream, h5py.File(stream, "w") as file:
        arrays = {}
        for split, rows in splits.items():
            for name, blocks in (("features", rows.blocks), ("labels", [rows.labels.astype(np.int64)])):
                arrays[f"{split}/{name}"] = _write_array(file, f"{split}/{name}", len(rows.labels), blocks)
        if text is not None:
            arrays["text"] = _write_array(file, "text", len(text), [text.astype(np.float32)])
        provenance = replace(provenance, created=datetime.now(UTC).isoformat(timespec="seconds"))
        header = _HEADER.dump_json(Header(ids, names, backbone, provenance, arrays))
        file["header"] = np.bytes_(header)
        file.attrs["format"] = np.bytes_(FORMAT)
        file.attrs["format_version"] = VERSION
        file.attrs["header_sha256"] = np.bytes_(hashlib.sha256(header).hexdigest())


def _write_array(file: h5py.File, name: str, rows: int, blocks: Iterable[NDArray[Any]]) -> ArrayRecord:
    digest, written = hashlib.sha256(), 0
    for block in blocks:
        array = file.require_dataset(name, (rows, *block.shape[1:]), block.dtype, exact=True)
        array[written : written + len(block)] = block
        digest.update(np.ascontiguousarray(block).data)
        written += len(block)
    if written != rows:
        raise ValueError(f"{name} was given {written} of its {rows} rows")
    return ArrayRecord(array.shape, array.dtype.name, digest.hexdigest())


def read_header(path: Path) -> Header:
    """Describe a cache without reading its arrays."""
    with _open(path) as file:
        return _read_header(file)


def read_cache(path: Path) -> Cache:
    """Read a cache, and verify every byte of its contents."""
    with _open(path) as file:
        header = _read_header(file)
        arrays = {name: _read_array(file, name, record) for name, record in header.arrays.items()}
        classes = header.ids, header.names, arrays.get("text"), header.backbone
        train = Embeddings(arrays["train/features"], arrays["train/labels"], *classes)
        test = Embeddings(arrays["test/features"], arrays["test/labels"], *classes)
    check_splits(train, test)
    return Cache(path, header.sha256, train, test, header.provenance)


def check_replaceable(path: Path) -> None:
    """Refuse to write over anything but a cache of a version that this release understands."""
    if not path.exists():
        return
    try:
        read_header(path)
    except DamagedCacheError:
        return
    except RapfError as error:
        raise RapfError(
            f"{path} exists and is not a cache that this rapf can read, so it was left as it is. "
            "Choose another --out, or delete it first."
        ) from error


@contextmanager
def _open(path: Path) -> Iterator[h5py.File]:
    if not path.exists():
        raise RapfError(f"There is no cache at {path}. `rapf info` lists the caches, and `rapf extract` makes one.")
    foreign = f"{path} is not a rapf cache. Make one from images with `rapf extract`, or from .npz with `rapf import`."
    if not path.is_file() or not h5py.is_hdf5(path):
        raise RapfError(foreign)
    recognised = False
    try:
        with h5py.File(path, "r", locking=False) as file:  # a published file never changes
            if file.attrs.get("format") != FORMAT.encode():
                raise RapfError(foreign)
            if (version := int(file.attrs["format_version"])) > VERSION:
                raise RapfError(
                    f"{path} was written by a newer rapf: its format version is {version}, and this one reads "
                    f"up to {VERSION}. Upgrade rapf."
                )
            recognised = True
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        kind = DamagedCacheError if recognised else RapfError
        raise kind(f"{path} is damaged ({reason(error)}). Copy it again, or delete it and make it anew.") from error


def _read_header(file: h5py.File) -> Header:
    header = bytes(_plain_dataset(file, "header")[()])
    if hashlib.sha256(header).hexdigest().encode() != file.attrs["header_sha256"]:
        raise ValueError("its header does not match its checksum")
    return _HEADER.validate_json(header)


def _read_array(file: h5py.File, name: str, record: ArrayRecord) -> NDArray[Any]:
    dataset = _plain_dataset(file, name)
    if (dataset.shape, dataset.dtype) != (record.shape, np.dtype(record.dtype)):
        raise ValueError(f"{name} has changed its shape or type")
    array: NDArray[Any] = dataset[()]
    if hashlib.sha256(array.data).hexdigest() != record.sha256:
        raise ValueError(f"{name} does not match its checksum")
    return array


def _plain_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """Return a dataset that lies within this file. HDF5 can point at other files, or declare any size."""
    node = file
    for part in name.split("/"):
        if not isinstance(node, h5py.Group) or not isinstance(node.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} is missing or is a link")
        node = node[part]
    if (
        not isinstance(node, h5py.Dataset)
        or node.id.get_create_plist().get_layout() != h5py.h5d.CONTIGUOUS
        or node.external
        or node.dtype.kind not in "fiS"
        or node.nbytes > file.id.get_filesize()
    ):
        raise ValueError(f"{name} is not a plain array within the file")
    return node
