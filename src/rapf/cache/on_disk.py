"""Training features that stay in their file, since a run needs only one task's rows at a time."""

import weakref
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rapf.cache import container
from rapf.cache.container import ArrayRecord
from rapf.errors import RapfError, reason

_BYTES_AT_ONCE = 2**26  # of the file, that count as this process's memory


class RowsOnDisk:
    """Stands in for a matrix whose rows are read by a slice, by their numbers or by a mask.

    The whole is verified first, and each row is checked again when it is read. The file stays open, so it may be
    deleted, or replaced as rapf replaces files.
    """

    def __init__(self, path: Path, name: str, record: ArrayRecord) -> None:
        self.record, self._path, self._stream = record, path, path.open("rb")
        weakref.finalize(self, self._stream.close)
        with h5py.File(self._stream, "r") as file:
            self._sums = np.concatenate([_sums(block) for block in container.verified_blocks(file, name, record)])
            self._offset, self._stored, self.nbytes = file[name].id.get_offset(), file[name].dtype, file[name].nbytes
        self.shape, self.ndim, self.dtype = record.shape, 2, np.dtype(record.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: slice | NDArray[Any]) -> NDArray[Any]:
        numbers = np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else np.arange(len(self))[chosen]
        row_bytes = self.nbytes // len(self)
        rows, size = np.empty((len(numbers), self.shape[1]), self.dtype), max(1, _BYTES_AT_ONCE // row_bytes)
        windows = numbers // size
        for window in np.unique(windows).tolist():
            first, places = window * size, np.flatnonzero(windows == window)
            shape = min(size, len(self) - first), self.shape[1]
            try:
                mapped = np.memmap(self._stream, self._stored, "r", self._offset + first * row_bytes, shape)
            except ValueError as error:  # it has been cut short
                raise self._changed() from error
            except OSError as error:
                remedy = "Copy it to a local disk, or give rapf.run the whole of it from rapf.load_cache."
                raise RapfError(f"Could not map {self._path} into memory: {reason(error)}. {remedy}") from error
            rows[places] = mapped[numbers[places] - first]
        if not np.array_equal(_sums(rows), self._sums[numbers]):
            raise self._changed()
        return rows

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker may not see the file, so it is sent the rows."""
        return np.asarray, (self[:],)

    def _changed(self) -> RapfError:
        return RapfError(f"{self._path} was overwritten while a run was reading it. Run the command again.")


def _sums(rows: NDArray[Any]) -> NDArray[np.uint32]:
    """Return a quick checksum of each row."""
    sums: NDArray[np.uint32] = rows.view(np.uint16).sum(axis=1, dtype=np.uint32)
    return sums
