"""Features on disk in shards, which an interrupted job leaves behind and resumes from."""

import hashlib
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import Timeout
from numpy.typing import NDArray

from rapf import files
from rapf.cache.embeddings import Floats
from rapf.errors import RapfError
from rapf.extract.images import DECODER_VERSION, Item
from rapf.terminal import log

_SECONDS_A_SHARD = 5  # the most work that a crash loses
_BYTES_A_SHARD = 2**23
_SECONDS_TO_WAIT = 10  # for a run that is ending

States = NDArray[np.bytes_]  # [images]


@dataclass(frozen=True)
class Shard:
    """The outcome for a run of consecutive images."""

    features: Floats  # [images that could be read, width]
    faults: list[str]  # [images]: why each could not be read, or ""


def image_states(items: list[Item]) -> States:
    return np.fromiter((hashlib.sha256(item.state()).digest() for item in items), "S16", len(items))


def join(batches: list[Shard]) -> Shard:
    features = [batch.features for batch in batches if len(batch.features)] or [batches[0].features]
    return Shard(np.concatenate(features), [fault for batch in batches for fault in batch.faults])


class Shards:
    """A folder of .npz files, each named by its first image. The zip format checksums them.

    Each is keyed by the encoder, the decoder and its own images' states, so a change to one image costs one shard.
    A shard that left images out is kept only if they would be left out again.
    """

    def __init__(self, folder: Path, key: str, states: States, still_skipped: Callable[[int], bool]) -> None:
        self._folder, self._shared_key, self.states = folder, key, states
        self._stops: dict[int, int] = {}  # by each shard's first image
        self.faults: dict[int, str] = {}  # by image
        covered = 0
        for path in sorted(folder.glob("*.npz")):
            try:
                start, (shard, its_key) = int(path.stem), self._read(path)
            except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
                log.warning("%s is damaged, so its images are encoded again.", path)
                continue
            stop = start + len(shard.faults)
            if (
                start >= covered
                and its_key == self._key(start, shard)
                and all(still_skipped(image) for image, fault in enumerate(shard.faults, start) if fault)
            ):
                self._note(start, shard)
                covered = stop

    def gaps(self) -> list[range]:
        """Return the runs of images that no shard holds."""
        starts = sorted(self._stops)
        gaps = map(range, [0, *(self._stops[start] for start in starts)], [*starts, len(self.states)])
        return [gap for gap in gaps if gap]

    def add(self, start: int, shard: Shard) -> None:
        with files.publish(self._path(start)) as temporary, temporary.open("wb") as file:
            np.savez(file, features=shard.features, faults=shard.faults, key=self._key(start, shard))
        self._note(start, shard)

    def add_batches(self, start: int, batches: Iterator[Shard]) -> None:
        """Write a shard every few seconds. After an error or Ctrl-C, the finished batches are written too."""
        waiting: list[Shard] = []
        since = time.monotonic()
        try:
            for batch in batches:
                waiting.append(batch)
                size = len(waiting) * batch.features.nbytes
                if time.monotonic() - since > _SECONDS_A_SHARD or size >= _BYTES_A_SHARD:
                    self.add(start, join(waiting))
                    start, waiting, since = self._stops[start], [], time.monotonic()
        finally:
            if waiting:
                self.add(start, join(waiting))

    def features(self, start: int, stop: int) -> Iterator[Floats]:
        """Yield the features of the readable images from `start` up to `stop`, a shard at a time."""
        for first, end in sorted(self._stops.items()):
            if first < stop and end > start:
                shard, _ = self._read(self._path(first))
                images = first + np.flatnonzero([not fault for fault in shard.faults])
                if len(rows := shard.features[(start <= images) & (images < stop)]):
                    yield rows

    def _note(self, start: int, shard: Shard) -> None:
        self._stops[start] = start + len(shard.faults)
        self.faults |= {image: fault for image, fault in enumerate(shard.faults, start) if fault}

    def _key(self, start: int, shard: Shard) -> str:
        states = self.states[start : start + len(shard.faults)]
        return hashlib.sha256(f"{self._shared_key} {DECODER_VERSION}".encode() + states.tobytes()).hexdigest()

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:09}.npz"

    @staticmethod
    def _read(path: Path) -> tuple[Shard, str]:
        with np.load(path, allow_pickle=False) as file:
            return Shard(file["features"], file["faults"].tolist()), str(file["key"])


@contextmanager
def partial_folder(parent: Path, key: str) -> Iterator[Path]:
    """Yield the folder of shards for this key, to this process alone. It stays only if it holds unfinished work."""
    folder = parent / f".partial-{key[:32]}"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = files.acquire(folder / "lock", "encoding these images", _SECONDS_TO_WAIT)
    except Timeout as error:
        raise RapfError(
            "Another command is encoding these images with this model now. Wait for it to finish, or stop it."
        ) from error
    finished = False
    try:
        with lock:
            yield folder
        finished = True
    except KeyboardInterrupt:
        log.info("Interrupted. The finished work is kept, and the same command resumes from it.")
        raise
    finally:
        if finished or not any(folder.glob("*.npz")):
            shutil.rmtree(folder, ignore_errors=True)
