"""Reading pickled NumPy arrays without running anything that a pickle names.

Not even NumPy's own constructors are called: they would allocate any size, and build any dtype, that a file asks for.
"""

import io
import math
import pickle
import pickletools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

FAULTS = pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, RecursionError


class PickledDtype:
    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.code, self.order = as_text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = as_text(state[1])

    def build(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[<>=|][biufSUO]\d+", self.order + self.code):
            raise ValueError(f"it holds an array of the type {self.code}")
        return np.dtype(object if self.code.startswith("O") else self.order + self.code)


class PickledArray:
    """Stands where the pickle has an array, and gets it from the bytes or the list that follow."""

    array: NDArray[Any]

    def __init__(self, *declared: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, content = state[-4:]
        if isinstance(content, list) and len(content) == math.prod(shape):
            flat = np.fromiter(map(unwrap, content), object, len(content))
        else:
            flat = np.frombuffer(content, dtype.build())
        self.array = flat.reshape(shape, order="F" if fortran and flat.dtype != object else "C")


def _reconstruct(*declared: object) -> PickledArray:
    return PickledArray()


def _from_buffer(content: bytes, dtype: PickledDtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(content, dtype.build()).reshape(shape, order=order)


def _scalar(dtype: PickledDtype, content: bytes) -> Any:
    return np.frombuffer(content, dtype.build()).item() if content else ""


NUMPY_STAND_INS: dict[str, Any] = {"numpy.ndarray": PickledArray, "numpy.dtype": PickledDtype} | {
    f"numpy.{core}.{name}": stand_in
    for core in ("core", "_core")
    for name, stand_in in {
        "multiarray._reconstruct": _reconstruct,
        "multiarray.scalar": _scalar,
        "numeric._frombuffer": _from_buffer,
    }.items()
}
_STAND_INS = NUMPY_STAND_INS | {"_codecs.encode": lambda text, _: text.encode("latin-1")}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and rapf runs no code from a file")
        return _STAND_INS[f"{module}.{name}"]


def unpickle(content: bytes) -> Any:
    """Return a pickle's plain data, or raise one of FAULTS. Arrays inside a list or a dict still need `unwrap`."""
    for opcode, argument, _ in pickletools.genops(content):  # this also checks every declared length
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):  # pickle makes a table of that size
            raise pickle.UnpicklingError("it declares more objects than it has bytes")
    return unwrap(_Unpickler(io.BytesIO(content), encoding="bytes").load())


def unwrap(value: Any) -> Any:
    return value.array if isinstance(value, PickledArray) else value


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
