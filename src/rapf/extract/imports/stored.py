"""The arrays in other tools' files, by name. Their sizes are known before any is read."""

import json
import math
import mmap
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache import limits
from rapf.errors import RapfError, reason
from rapf.extract.imports.pickles import NUMPY_STAND_INS, as_text, unpickle, unwrap
from rapf.extract.text_tables import read_rows
from rapf.files import read_text

ENDINGS = ".npz", ".npy", ".pt", ".pth", ".bin", ".safetensors", ".txt", ".json"
CLASS_FILE_ENDINGS = ".txt", ".csv", ".tsv"

_REMEDY = "Copy it again, or save plain arrays of numbers or strings with numpy.savez, torch.save or safetensors."
_PLAIN = "Give a NumPy array, a tensor or a list."
_DEEPEST = 3  # dicts within dicts
_MOST_ARRAYS = 10_000


@dataclass(frozen=True)
class StoredArray:
    """An array that is read only once it is wanted."""

    name: str
    file: Path | None  # None for a value in memory
    declared: tuple[int, ...]  # its shape; empty if only reading will tell
    size: int  # in bytes, once read
    load: Callable[[], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.declared or self.array.shape

    @cached_property
    def array(self) -> NDArray[Any]:
        limits.check_declared(self.size, self.file)
        with _reading(f"{self.name} in {self.file}") if self.file else _reading(self.name, _PLAIN):
            return self.load()


def entries(file: Path, prefix: str = "") -> list[StoredArray]:
    """List a file's arrays. Those within a dict or a tuple are named like `train/features` and `train/0`."""
    limits.DATA_FILE.check_file(file)
    found = []
    with _reading(file):
        is_list = prefix and file.suffix.lower() in (".txt", ".json")  # names, beside the arrays in a folder
        for stored in (_text if is_list else _reader(file))(file):
            found.append(replace(stored, name="/".join(filter(None, [prefix, stored.name])) or file.stem))
            if len(found) > _MOST_ARRAYS:
                raise RapfError(f"{file} holds over {_MOST_ARRAYS:,} arrays. Stack the rows of each split into one.")
    return found


def memory_entry(name: str, value: Any) -> StoredArray:
    """Return an array, a tensor, a list, or a dict of class names, to be read as it would be from a file."""
    with _reading(name, _PLAIN):
        found = list(_within(name, value if isinstance(value, list | tuple | dict) else as_array(value), None))
    if [stored.name for stored in found] != [name]:
        raise RapfError(f"{name} is empty, or is not one array. {_PLAIN}")
    return found[0]


def class_file_entry(file: Path, name: str) -> StoredArray:
    """Return a class file as a list of names, or as (label, name) rows."""
    return StoredArray(name, file, (), 0, lambda: np.array(read_rows(file), object).squeeze())


def parts_entry(folder: Path, name: str) -> list[StoredArray]:
    """List the array, if there is one, that is saved as NAME/NAME_0.npy, NAME_1.npy and so on."""
    numbered = [file for file in folder.glob("*.npy") if re.fullmatch(rf"{re.escape(folder.name)}_\d+", file.stem)]
    parts = sorted(numbered, key=lambda file: int(file.stem.rpartition("_")[2]))
    joined = StoredArray(name, folder, (), 0, lambda: np.concatenate([entries(file)[0].array for file in parts]))
    return [joined] if parts else []


@contextmanager
def _reading(what: object, remedy: str = _REMEDY) -> Iterator[None]:
    try:
        yield
    except RapfError:
        raise
    except Exception as error:  # a damaged file makes these libraries raise many kinds
        raise RapfError(f"Could not read {what}: {reason(error)}. {remedy}") from error


def _reader(file: Path) -> Callable[[Path], Iterator[StoredArray]]:
    """Go by the first bytes, since endings are a matter of habit."""
    with file.open("rb") as stream:
        start = stream.read(16)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                return _npz
            limits.check_declared(sum(member.file_size for member in archive.infolist()), file)
            for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
                _check_pickle(archive.read(name))
        return _torch
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return lambda file: _npy("", file, partial(file.open, "rb"), file.stat().st_size)
    if b"l\xfc\x9cF\xf9 j\xa8P\x19" in start:  # torch.save before version 1.6
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            _check_pickle(content)
        return _torch
    if start[7:9] == b"\0{":
        return _safetensors
    raise RapfError(f"{file} is not a whole .npz, .npy, .pt or safetensors file. {_REMEDY}")


def _check_pickle(content: bytes | mmap.mmap) -> None:
    """torch's weights-only loader lets a file call bytearray, with any size."""
    if content.find(b"\nbytearray\n") >= 0:
        raise ValueError("it asks for bytearray, and rapf runs no code from a file")


def _npz(file: Path) -> Iterator[StoredArray]:
    @contextmanager
    def member(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(file) as archive, archive.open(name) as stream:
            yield stream

    with zipfile.ZipFile(file) as archive:
        sizes = {info.filename: info.file_size for info in archive.infolist() if info.filename.endswith(".npy")}
    for name, size in sizes.items():
        yield from _npy(name.removesuffix(".npy"), file, partial(member, name), size)


def _npy(name: str, file: Path, opener: Callable[[], Any], size: int) -> Iterator[StoredArray]:
    def header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        return (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(stream)

    def objects() -> Any:
        limits.TEXT_FILE.check(size, f"The pickled array {name} in {file}")
        with opener() as stream:
            header(stream)
            return unpickle(stream.read())

    def numbers() -> NDArray[Any]:
        with opener() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    with opener() as stream:
        shape, _, dtype = header(stream)
    if not dtype.hasobject:
        yield StoredArray(name, file, shape, math.prod(shape) * max(dtype.itemsize, 1), numbers)
    elif shape:
        yield StoredArray(name, file, (), size, lambda: _stack(objects().reshape(-1).tolist(), file, shape))
    else:  # NumPy wraps a dict in an array of no dimensions
        yield from _within(name, objects().item(), file)


def _torch(file: Path) -> Iterator[StoredArray]:
    import torch

    stand_ins: list[Any] = [(stand_in, name) for name, stand_in in NUMPY_STAND_INS.items()]
    try:
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if "weights_only" not in str(error):
            raise
        asked = re.search(r"GLOBAL ([\w.]+)", str(error))  # torch's message advises turning the safeguard off
        cause = f"it asks for {asked[1]}" if asked else "it holds more than tensors, lists and dicts"
        raise ValueError(f"{cause}, and rapf runs no code from a file") from error
    yield from _within("", content, file)


def _safetensors(file: Path) -> Iterator[StoredArray]:
    from safetensors import safe_open

    def load(name: str) -> NDArray[Any]:
        with safe_open(file, "pt") as tensors:  # NumPy has no bfloat16
            return as_array(tensors.get_tensor(name))

    with safe_open(file, "np") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
            shape = tuple(tensors.get_slice(name).get_shape())
            yield StoredArray(name, file, shape, math.prod(shape), partial(load, name))
        for name, text in (tensors.metadata() or {}).items():  # the format's only place for strings
            if re.match(r'\[\s*"|\{\s*"', text):
                yield from _within(name, json.loads(text), file)


def _text(file: Path) -> Iterator[StoredArray]:
    limits.TEXT_FILE.check_file(file)
    text = read_text(file, "list")
    if file.suffix.lower() == ".json":
        yield from _within("", json.loads(text), file)
    else:
        yield from _within("", [line.strip() for line in text.splitlines() if line.strip()], file)


def _within(name: str, value: Any, file: Path | None, depth: int = 0) -> Iterator[StoredArray]:
    """Yield the arrays in a Python value: itself, or those in a dict or a short tuple of them."""
    value = unwrap(value)
    if isinstance(value, dict) and (table := _table(value)):
        yield StoredArray(
            name, file, (len(table), 2), 0, partial(_stack, [c for row in table for c in row], file, (-1, 2))
        )
    elif isinstance(value, dict) or _is_group(value):
        for key, inner in (value.items() if isinstance(value, dict) else enumerate(value)) if depth < _DEEPEST else ():
            yield from _within(f"{name}/{as_text(key)}" if name else as_text(key), inner, file, depth + 1)
    elif isinstance(value, list | tuple):
        yield from [_listed(name, value, file)] if value else ()
    elif isinstance(value, np.ndarray) and value.dtype == object and value.shape:
        yield StoredArray(name, file, (), 0, partial(_stack, value.reshape(-1).tolist(), file, value.shape))
    elif shape := _shape(value):
        yield StoredArray(name, file, shape, math.prod(shape) * value.dtype.itemsize, partial(as_array, value))


def _listed(name: str, items: Any, file: Path | None) -> StoredArray:
    """A list of matrices, or of vectors of whole numbers, is a loader's batches. Any other is a list of rows."""
    first = unwrap(items[0])
    is_batch = len(_shape(first)) > 1 or (len(_shape(first)) == 1 and "int" in str(getattr(first, "dtype", "")))
    return StoredArray(name, file, (), 0, partial(_stack, items, file, None if is_batch else (len(items),)))


def _table(mapping: dict[Any, Any]) -> list[tuple[int, str]]:
    """Return the (label, name) rows of a dict like class_to_idx, whichever way round it is."""
    for rows in mapping.items(), [(value, key) for key, value in mapping.items()]:
        if all(isinstance(label, int | str) and str(label).isdecimal() and isinstance(n, str) for label, n in rows):
            return [(int(label), name) for label, name in rows]
    return []


def _is_group(value: Any) -> bool:
    """A pair such as (features, labels) holds different things. A list of rows or of batches holds one."""
    if not isinstance(value, list | tuple) or not 2 <= len(value) <= 6:
        return False
    kinds = {(len(_shape(part)), str(getattr(unwrap(part), "dtype", type(part)))) for part in value}
    return len(kinds) > 1 and all(_shape(part) for part in value)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(unwrap(value), "shape", ()))


def _stack(items: Any, file: Path | None, shape: tuple[int, ...] | None) -> NDArray[Any]:
    """Arrange numbers, strings or rows in `shape`, or else join batches. A pickle may repeat one item at no cost."""
    items = [as_text(item) if isinstance(item, bytes) else unwrap(item) for item in items]
    if any(isinstance(item, str) for item in items):
        if not all(isinstance(item, str | int) for item in items):
            raise ValueError("it mixes strings with missing values or other objects")
        limits.check_declared(4 * len(items) * max(len(str(item)) for item in items), file)
        return np.array(items, str).reshape(shape or -1)
    limits.check_declared(8 * sum(math.prod(_shape(item)) for item in items), file)
    cells = (cell for item in items for cell in (item if isinstance(item, list | tuple) else [item]))
    if not all(isinstance(cell, int | float) for cell in cells) and not all(hasattr(item, "shape") for item in items):
        raise ValueError("it holds objects that are not numbers, strings or arrays")
    arrays = [as_array(item) for item in items]
    return np.concatenate(arrays) if shape is None else np.stack(arrays).reshape(*shape, *arrays[0].shape)


def as_array(value: Any) -> NDArray[Any]:
    """Return an array of anything like one, such as a tensor with a gradient, in bfloat16 or on a GPU."""
    if hasattr(value, "detach"):
        wide = value.is_floating_point() and str(value.dtype) not in ("torch.float16", "torch.float64")
        value = (value.detach().float() if wide else value.detach()).cpu().numpy()
    return np.asarray(value)
