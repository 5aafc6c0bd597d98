"""The arrays in other tools' files, by name. No file can run code, or claim memory that it does not hold."""

import io
import json
import math
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache import limits
from rapf.errors import RapfError, reason
from rapf.files import read_text

PICKLE_FAULTS = pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, RecursionError

_REMEDY = "Copy it again, or save plain arrays of numbers or strings with numpy.savez, torch.save or safetensors."
_DEEPEST = 3  # dicts within dicts
_MOST_ARRAYS = 10_000

Loaders = Iterator[tuple[str, Callable[[], Any]]]  # each array's name in its file, and a function that reads it


@dataclass(frozen=True)
class StoredArray:
    """An array that is read only once it is wanted."""

    name: str
    file: Path | None  # None for a value in memory
    load: Callable[[], Any]

    @cached_property
    def array(self) -> NDArray[Any]:
        remedy = _REMEDY if self.file else "Give a NumPy array, a tensor or a list."
        with _reading(f"{self.name} in {self.file}" if self.file else self.name, remedy):
            return _to_array(self.load(), self.file)


def entries(file: Path, prefix: str = "") -> list[StoredArray]:
    """List a file's arrays. Those within a dict or a pair are named like `train/features` and `train/0`."""
    limits.DATA_FILE.check_file(file)
    if file.suffix.lower() not in READERS:
        raise RapfError(f"{file} is not a whole .npz, .npy, .pt or .safetensors file. If it is, give it that ending.")
    found = []
    with _reading(file, _REMEDY):
        for name, load in READERS[file.suffix.lower()](file):
            found.append(StoredArray("/".join(filter(None, [prefix, name])) or file.stem, file, load))
            if len(found) > _MOST_ARRAYS:
                raise RapfError(f"{file} holds over {_MOST_ARRAYS:,} arrays. Stack the rows of each split into one.")
    return found


@contextmanager
def _reading(what: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except RapfError:
        raise
    except Exception as error:  # a damaged file makes these libraries raise many kinds
        raise RapfError(f"Could not read {what}: {reason(error)}. {remedy}") from error


def _npy(file: Path) -> Loaders:
    yield "", lambda: _load_npy(file.open("rb"), file)


def _npz(file: Path) -> Loaders:
    def load(member: str) -> Any:
        with zipfile.ZipFile(file) as archive:
            return _load_npy(archive.open(member), file)

    with zipfile.ZipFile(file) as archive:
        yield from ((member.removesuffix(".npy"), partial(load, member)) for member in archive.namelist())


def _load_npy(stream: IO[bytes], file: Path) -> Any:
    """`np.load` alone would allocate whatever size the header declares, and refuse the strings that pandas saves."""
    with stream:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        limits.check_declared(math.prod(shape) * max(dtype.itemsize, 1), file)
        if dtype.hasobject:
            content = stream.read(limits.TEXT_FILE.most + 1)
            limits.TEXT_FILE.check(len(content), f"A pickled array in {file}")
            return unpickle(content)
        stream.seek(0)
        return np.load(stream, allow_pickle=False)


def _torch(file: Path) -> Loaders:
    import torch

    if is_zip := zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            limits.check_declared(sum(member.file_size for member in archive.infolist()), file)
            pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    if b"\nbytearray\n" in (pickled if is_zip else file.read_bytes()):  # torch lets a file call it, with any size
        raise ValueError("it asks for bytearray, and rapf runs no code from a file")
    try:
        with torch.serialization.safe_globals([(build, name) for name, build in _SAFE_NUMPY.items()]):
            content = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        asked = re.search(r"GLOBAL ([\w.]+)", str(error))  # torch's message advises turning the safeguard off
        cause = f"it asks for {asked[1]}" if asked else "it holds more than tensors, lists and dicts"
        raise ValueError(f"{cause}, and rapf runs no code from a file") from error
    yield from _within("", content)


def _safetensors(file: Path) -> Loaders:
    from safetensors import safe_open

    tensors = safe_open(file, "pt")  # NumPy has no bfloat16
    yield from ((name, partial(tensors.get_tensor, name)) for name in tensors.keys())  # noqa: SIM118 (it is no dict)
    for name, text in (tensors.metadata() or {}).items():  # the format's only place for strings
        if re.match(r'\[\s*"|\{\s*"', text):
            yield name, partial(json.loads, text)


def _json(file: Path) -> Loaders:
    limits.TEXT_FILE.check_file(file)
    yield from _within("", json.loads(read_text(file, "list")))


READERS = {".npz": _npz, ".npy": _npy, ".safetensors": _safetensors, ".json": _json}
READERS |= dict.fromkeys((".pt", ".pth", ".bin"), _torch)


def _within(name: str, value: Any, depth: int = 0) -> Loaders:
    """Yield the arrays in a Python value: itself, or those in a dict or in a pair such as (features, labels)."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and len(_shape(value[0])) > len(_shape(value[1])) > 0
    if is_pair or (isinstance(value, dict) and not _label_table(value)):
        if depth < _DEEPEST:
            for key, inner in enumerate(value) if is_pair else value.items():
                yield from _within(f"{name}/{as_text(key)}" if name else as_text(key), inner, depth + 1)
    elif isinstance(value, dict) or _shape(value):
        yield name, lambda: value


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def _label_table(mapping: dict[Any, Any]) -> list[tuple[int, str]]:
    """Return the (label, name) rows of a dict like class_to_idx, whichever way round it is."""
    for rows in mapping.items(), [(value, key) for key, value in mapping.items()]:
        if all(isinstance(label, int | str) and str(label).isdecimal() and isinstance(n, str) for label, n in rows):
            return [(int(label), name) for label, name in rows]
    return []


def _to_array(value: Any, file: Path | None) -> NDArray[Any]:
    """Return a tensor, an array, a list or a dict of class names as an array of numbers or strings."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = np.squeeze(value).tolist()  # NumPy wraps a dict in an array of no dimensions
    if isinstance(value, dict):
        return _join([cell for row in _label_table(value) for cell in row], file).reshape(-1, 2)
    if isinstance(value, list | tuple):
        return _join(value, file)
    limits.check_declared(math.prod(_shape(value)) * getattr(value, "itemsize", 1), file)  # a tensor may be expanded
    array = as_array(value)
    if not array.shape:
        raise ValueError("it is not an array")
    return _join(array.tolist(), file) if array.dtype == object else array  # as pandas holds strings


def _join(items: Any, file: Path | None) -> NDArray[Any]:
    """Join numbers, strings, rows or a loader's batches. A pickle can repeat one item for free, so count first."""
    items = [as_text(item) if isinstance(item, bytes) else item for item in items]
    if not items:
        raise ValueError("it is empty")
    if any(isinstance(item, str) for item in items):
        if not all(isinstance(item, str | int) for item in items):
            raise ValueError("it mixes strings with missing values or other objects")
        limits.check_declared(4 * len(items) * max(len(str(item)) for item in items), file)
        return np.array(items, str)
    limits.check_declared(8 * sum(math.prod(_shape(item)) for item in items), file)
    cells = (cell for item in items for cell in (item if isinstance(item, list | tuple) else [item]))
    if not all(isinstance(cell, int | float) for cell in cells) and not all(hasattr(item, "shape") for item in items):
        raise ValueError("it holds objects that are not numbers, strings or arrays")
    arrays = [as_array(item) for item in items]
    are_batches = arrays[0].ndim > 1 or (arrays[0].ndim == 1 and "int" in str(getattr(items[0], "dtype", "")))
    return np.concatenate(arrays) if are_batches else np.stack(arrays)


def as_array(value: Any) -> NDArray[Any]:
    """Return an array of anything like one, such as a tensor with a gradient, in bfloat16 or on a GPU."""
    if hasattr(value, "detach"):
        wide = value.is_floating_point() and str(value.dtype) not in ("torch.float16", "torch.float64")
        value = (value.detach().float() if wide else value.detach()).cpu().numpy()
    return np.asarray(value)


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


# A pickle gets these in place of NumPy's constructors, which would allocate any size and build any dtype.


class _PickledDtype:
    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.code, self.order = as_text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = as_text(state[1])

    def build(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[<>=|][biufSUO]\d+", self.order + self.code):
            raise ValueError(f"it holds an array of the type {self.code}")
        return np.dtype(object if self.code.startswith("O") else self.order + self.code)


class _PickledArray(np.ndarray[Any, Any]):
    """Starts empty, whatever size the pickle declares, and is filled once from the bytes or the list that follow."""

    def __new__(cls, *declared: object) -> "_PickledArray":
        return super().__new__(cls, 0)

    def __setstate__(self, state: Any) -> None:
        shape, dtype, fortran, content = state[-4:]
        dtype = dtype.build()
        if self.size or len(content) != math.prod(map(int, shape)) * (1 if dtype.hasobject else dtype.itemsize):
            raise ValueError("an array in it does not have the size that it declares")
        super().__setstate__((1, shape, dtype, fortran, content))


def _scalar(dtype: _PickledDtype, content: bytes) -> Any:
    return np.frombuffer(content, dtype.build()).item() if content else ""


_SAFE_NUMPY: dict[str, Any] = {"numpy.ndarray": _PickledArray, "numpy.dtype": _PickledDtype}
for _module in "numpy.core.multiarray", "numpy._core.multiarray":
    _SAFE_NUMPY |= {f"{_module}._reconstruct": lambda *declared: _PickledArray(), f"{_module}.scalar": _scalar}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _SAFE_NUMPY | {"_codecs.encode": lambda text, _: text.encode("latin-1")}
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and rapf runs no code from a file")
        return allowed[f"{module}.{name}"]


def unpickle(content: bytes) -> Any:
    """Return a pickle's plain data and NumPy arrays, or raise one of PICKLE_FAULTS."""
    for opcode, argument, _ in pickletools.genops(content):  # this also checks every declared length
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):  # pickle makes a table of that size
            raise pickle.UnpicklingError("it declares more objects than it has bytes")
    return _Unpickler(io.BytesIO(content), encoding="bytes").load()
