"""The arrays of a cache that few methods need. Each is read from its file only when it is first used."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache.container import ArrayRecord

ROW_EXTRAS = ("views", "layers", "images", "digests")  # an entry for each row, stored as train/NAME and test/NAME
CLASS_EXTRAS = ("prompts",)  # an entry for each class, stored once as NAME
# These say which image a row is of. No result depends on them, so they are no part of a cache's identity.
IMAGE_EXTRAS = ("images", "digests")

_HOW_TO_ADD = {
    "views": ("augmented views", "`rapf extract --views 4`, or import them as train_views"),
    "layers": ("inner layers", "`rapf extract --layers cls10,cls12,mean8,mean11`, or import them as train_layers"),
    "prompts": ("features of single prompts", "`rapf prompts`, or `rapf extract` with --template or --descriptions"),
    "images": ("keys of its images", "`rapf extract` on the images again, which reuses the features where it can"),
}


def lacks(name: str) -> str:
    """Finish a sentence whose subject is a cache without this array, and say how to add it."""
    what, command = _HOW_TO_ADD[name]
    return f"has no {what}. Add them with {command}."


class Whole:
    """One array, which all selections from it share. Once it is read, it also goes with them to workers."""

    def __init__(self, source: Callable[[], NDArray[Any]] | NDArray[Any], record: ArrayRecord | None = None) -> None:
        self._source, self.record = source, record

    def read(self) -> NDArray[Any]:
        if callable(self._source):
            self._source = self._source()
            self._source.flags.writeable = False  # so that it stays what its record says
        return self._source


@dataclass(frozen=True, eq=False)
class Extra:
    """Some entries of an array that may not have been read yet."""

    whole: Whole
    entries: NDArray[np.int64] | None = None  # None is all of them

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Extra":
        return cls(Whole(array))

    def take(self, entries: Sequence[int] | NDArray[np.int64]) -> "Extra":
        entries = np.asarray(entries, np.int64)
        return replace(self, entries=entries if self.entries is None else self.entries[entries])

    def read(self) -> NDArray[Any]:
        return self.whole.read() if self.entries is None else self.whole.read()[self.entries]

    @property
    def record(self) -> ArrayRecord:
        if self.entries is None and self.whole.record:
            return self.whole.record
        return ArrayRecord.of(self.read())


def packed_keys(keys: Iterable[str]) -> NDArray[np.uint8]:
    """Return [keys, longest] bytes: each image's key, padded with zeros."""
    strings = np.array([key.encode(errors="surrogateescape") for key in keys], np.bytes_)
    return strings.view(np.uint8).reshape(len(strings), strings.itemsize)


def unpacked_keys(packed: NDArray[np.uint8]) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode(errors="surrogateescape") for row in packed]


def part_of(key: str, datasets: int) -> tuple[int, str]:
    """Return which of a cache's datasets an image is of, from 0, and its key there. Joined caches count from 1."""
    number, _, own_key = key.partition(":") if datasets > 1 else ("1", "", key)
    return int(number) - 1, own_key
