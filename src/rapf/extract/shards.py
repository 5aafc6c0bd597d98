"""Features on their way to a cache. An interrupted extraction leaves these behind, and resumes from them."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from rapf.cache.embeddings import Floats
from rapf.errors import RapfError
from rapf.files import publish
from rapf.terminal import log


@dataclass(frozen=True)
class Shard:
    """The outcome for a run of consecutive images."""

    features: Floats  # [images that could be read, width]
    faults: list[str]  # [images]: why each could not be read, or ""


class Shards:
    """A folder of .npz files, each named by its first image. The zip format checksums them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._starts: list[int] = []
        self.faults: list[str] = []  # for every image done so far
        while (path := self._path(len(self.faults))).exists():
            try:
                self._note(self._read(path))
            except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
                log.warning("%s is damaged, so encoding resumes from there.", path)
                break

    def append(self, shard: Shard) -> None:
        with publish(self._path(len(self.faults))) as temporary, temporary.open("wb") as file:
            np.savez(file, features=shard.features, faults=shard.faults)
        self._note(shard)

    def features(self, start: int, stop: int) -> Iterator[Floats]:
        """Yield the features of the readable images from `start` up to `stop`, a shard at a time."""
        for first, end in zip(self._starts, [*self._starts[1:], len(self.faults)], strict=True):
            if first < stop and end > start:
                shard = self._read(self._path(first))
                images = first + np.flatnonzero([not fault for fault in shard.faults])
                if len(rows := shard.features[(start <= images) & (images < stop)]):
                    yield rows

    def _note(self, shard: Shard) -> None:
        self._starts.append(len(self.faults))
        self.faults += shard.faults

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:09}.npz"

    @staticmethod
    def _read(path: Path) -> Shard:
        with np.load(path, allow_pickle=False) as file:
            return Shard(file["features"], file["faults"].tolist())


@contextmanager
def open_shards(parent: Path, images_key: str) -> Iterator[Shards]:
    """Yield the shards made so far under this key, for this process alone. They are deleted on success."""
    folder = parent / f".partial-{images_key[:32]}"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=10):  # a killed run's workers hold it for a few seconds
            yield Shards(folder)
    except Timeout as error:
        raise RapfError(
            "Another `rapf extract` is encoding these images now. Wait for it to finish, or stop it."
        ) from error
    shutil.rmtree(folder, ignore_errors=True)
