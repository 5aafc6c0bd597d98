"""The checksummed HDF5 file that holds a cache or a model: a JSON header, and the plain arrays that it lists."""

import hashlib
import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rapf.errors import RapfError, reason
from rapf.files import publish, remove_leftovers

_BYTES_A_BLOCK = 2**23
_FAULTS = OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError  # what h5py raises for a damaged file


@dataclass(frozen=True)
class Format:
    """A kind of file, with what to tell a user who names one that is absent or of another kind."""

    noun: str
    version: int
    if_absent: str
    if_foreign: str

    @property
    def tag(self) -> bytes:
        return f"rapf-{self.noun}".encode()


@dataclass(frozen=True)
class ArrayRecord:
    shape: tuple[int, ...]
    dtype: str
    sha256: str

    @classmethod
    def of(cls, array: NDArray[Any]) -> "ArrayRecord":
        return cls(array.shape, array.dtype.name, hashlib.sha256(array.ravel().data).hexdigest())


@contextmanager
def create(path: Path, kind: Format) -> Iterator[h5py.File]:
    """Yield a new file that replaces `path` atomically. A link at `path` is followed, and permissions are kept."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    remove_leftovers(target.parent)
    # HDF5 writes through a Python file, so that a full disk is an OSError and never a crash.
    with publish(target) as temporary, temporary.open("wb+") as stream:
        if target.exists():
            with suppress(OSError, AttributeError):  # not every user, disk or system can set a group
                os.chown(temporary, -1, target.stat().st_gid)
            shutil.copymode(target, temporary)
        with _ctrl_c_deferred(), h5py.File(stream, "w", libver="v108") as file:  # 1.8 checksums its own structures
            file.attrs["format"] = np.bytes_(kind.tag)
            file.attrs["format_version"] = kind.version
            yield file


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Let the block end before Ctrl-C acts. An interrupted h5py prints tracebacks, and may swallow the interrupt."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def write_header(file: h5py.File, header: bytes) -> None:
    file["header"] = np.bytes_(header)
    file.attrs["header_sha256"] = np.bytes_(hashlib.sha256(header).hexdigest())


def write_array(file: h5py.File, name: str, array: NDArray[Any]) -> ArrayRecord:
    file.create_dataset(name, data=array)
    return ArrayRecord.of(array)


def write_blocks(file: h5py.File, name: str, rows: int, blocks: Iterable[NDArray[Any]]) -> ArrayRecord:
    """Write an array that comes in blocks of rows, so that it need not all be in memory."""
    digest, written = hashlib.sha256(), 0
    for block in blocks:
        array = file.require_dataset(name, (rows, *block.shape[1:]), block.dtype, exact=True)
        array[written : written + len(block)] = block
        digest.update(block.ravel().data)
        written += len(block)
    if written != rows:
        raise ValueError(f"{name} was given {written} of its {rows} rows")
    return ArrayRecord(array.shape, array.dtype.name, digest.hexdigest())


@contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    """Open any HDF5 file through a Python file. HDF5 then takes no lock, so it may be open elsewhere."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def has_format(path: Path, kind: Format) -> bool:
    """Say whether the file calls itself one of this kind. Nothing is verified."""
    with suppress(*_FAULTS):
        if path.is_file():
            with reading(path) as file:
                return bool(_attribute(file, "format") == kind.tag)
    return False


@contextmanager
def opened(path: Path, kind: Format) -> Iterator[h5py.File]:
    """Yield a file of this kind to read. A fault in the block is reported as damage to the file."""
    if not path.exists():
        raise RapfError(f"There is no {kind.noun} at {path}. {kind.if_absent}")
    foreign = f"{path} is not a rapf {kind.noun}. {kind.if_foreign}"
    if not path.is_file():
        raise RapfError(foreign)
    if not os.access(path, os.R_OK):
        raise RapfError(f"You have no permission to read {path}. Ask its owner for it.")
    try:
        if not h5py.is_hdf5(path):
            raise RapfError(foreign)
        with reading(path) as file:
            if _attribute(file, "format") != kind.tag:
                raise RapfError(foreign)
            if (version := int(_attribute(file, "format_version"))) > kind.version:
                raise RapfError(
                    f"{path} was written by a newer rapf: its format version is {version}, and this one reads "
                    f"up to {kind.version}. Upgrade rapf."
                )
            yield file
    except _FAULTS as error:
        remedy = "Close any program that is writing to it. Or copy it again, or delete it and make it anew."
        raise RapfError(f"{path} is damaged ({reason(error)}). {remedy}") from error


def verified_header(file: h5py.File) -> bytes:
    header = bytes(_plain_dataset(file, "header", "S")[()])
    if hashlib.sha256(header).hexdigest().encode() != _attribute(file, "header_sha256"):
        raise ValueError("its header does not match its checksum")
    return header


def verified_arrays(file: h5py.File, records: Mapping[str, ArrayRecord]) -> dict[str, NDArray[Any]]:
    """Read the listed arrays. Together they take no more memory than the file takes disk."""
    datasets = {name: _listed_dataset(file, name, record) for name, record in records.items()}
    if sum(dataset.nbytes for dataset in datasets.values()) > file.id.get_filesize():
        raise ValueError("its arrays claim more bytes than it has")
    arrays = {}
    for name, dataset in datasets.items():
        arrays[name] = np.asarray(dataset[()], records[name].dtype)
        if ArrayRecord.of(arrays[name]) != records[name]:
            raise ValueError(f"{name} does not match its checksum")
    return arrays


def verified_blocks(file: h5py.File, name: str, record: ArrayRecord) -> Iterator[NDArray[Any]]:
    """Read an array a block of rows at a time, so that its size makes no difference to memory."""
    dataset, digest = _listed_dataset(file, name, record), hashlib.sha256()
    rows = max(1, _BYTES_A_BLOCK * len(dataset) // max(dataset.nbytes, 1))
    for start in range(0, len(dataset), rows):
        block = np.asarray(dataset[start : start + rows], record.dtype)
        digest.update(block.data)
        yield block
    if digest.hexdigest() != record.sha256:
        raise ValueError(f"{name} does not match its checksum")


def _listed_dataset(file: h5py.File, name: str, record: ArrayRecord) -> h5py.Dataset:
    dataset = _plain_dataset(file, name, "biuf")
    if (dataset.shape, dataset.dtype.name) != (record.shape, record.dtype):
        raise ValueError(f"{name} has changed its shape or type")
    return dataset


def _attribute(file: h5py.File, name: str) -> Any:
    """Return an attribute that is one number or one string of fixed length, and None for any other."""
    if name not in file.attrs:
        return None
    stored = file.attrs.get_id(name)
    return file.attrs[name] if stored.shape == () and stored.dtype.kind in "iS" else None


def _plain_dataset(file: h5py.File, name: str, kinds: str) -> h5py.Dataset:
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
        or node.dtype.kind not in kinds
        or node.nbytes > file.id.get_filesize()
    ):
        raise ValueError(f"{name} is not a plain array within the file")
    return node
