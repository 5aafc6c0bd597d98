"""Reading a cache a block at a time, so that its size makes no difference to memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache.container import opened, plain_dataset
from rapf.cache.hdf5 import CACHE, Rows, read_header

_BYTES_A_BLOCK = 2**23


def verify_cache(path: Path) -> None:
    """Check every byte of a cache against its checksums."""
    for name in read_header(path).arrays:
        for _ in _blocks(path, name):
            pass


def read_rows(path: Path, split: str) -> Rows:
    """Return a split whose features are read, and verified, only as they are used."""
    return Rows(np.concatenate([*_blocks(path, f"{split}/labels")]), _blocks(path, f"{split}/features"))


def _blocks(path: Path, name: str) -> Iterator[NDArray[Any]]:
    with opened(path, CACHE) as file:
        record, dataset, digest = read_header(path).arrays[name], plain_dataset(file, name, "if"), hashlib.sha256()
        if (dataset.shape, dataset.dtype.name) != (record.shape, record.dtype):
            raise ValueError(f"{name} has changed its shape or type")
        rows = max(1, _BYTES_A_BLOCK * len(dataset) // max(dataset.nbytes, 1))
        for start in range(0, len(dataset), rows):
            block = np.asarray(dataset[start : start + rows], record.dtype)
            digest.update(block.data)
            yield block
        if digest.hexdigest() != record.sha256:
            raise ValueError(f"{name} does not match its checksum")
