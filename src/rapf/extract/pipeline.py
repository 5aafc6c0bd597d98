"""Encoding many images, here or on workers. Features go to disk in shards, from which an interrupted job resumes."""

import hashlib
import platform
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from filelock import Timeout
from numpy.typing import NDArray

from rapf.cache.embeddings import Floats
from rapf.errors import RapfError
from rapf.extract.encode import Encoder, Shard
from rapf.extract.encoders import ImageEncoder
from rapf.extract.images import DECODER_VERSION, Item, is_readable, warn_of_low_bits
from rapf.extract.options import PLAIN, EncoderOptions, Wanted
from rapf.files import acquire, fingerprint, publish
from rapf.parallel import Pool
from rapf.terminal import log, progress

_SECONDS_A_SHARD = 5  # the most work that a crash loses
_BYTES_A_SHARD = 2**23
_SECONDS_TO_WAIT = 10  # for a run that is ending
_SAMPLES = 4  # images on which an automatic choice of precision is tried
_WORTH_RESUMING = 500  # images
_BATCHES_A_CALL_ON_A_CPU = 4  # some seconds' work for a worker
_BATCHES_A_CALL_ON_A_GPU = 64
_REMEDY = "Put the images on a file system that every worker has at the same path."

_loading = Lock()  # a worker's threads share one model

States = NDArray[np.bytes_]  # [images]


def image_states(items: list[Item]) -> States:
    return np.fromiter((hashlib.sha256(item.state()).digest() for item in items), "S16", len(items))


def join(batches: list[Shard]) -> Shard:
    read = [batch for batch in batches if len(batch.features)] or batches[:1]
    layers = [batch.layers for batch in read if batch.layers is not None]
    faults = [fault for batch in batches for fault in batch.faults]
    return Shard(np.concatenate([batch.features for batch in read]), faults, np.concatenate(layers) if layers else None)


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
        with publish(self._path(start)) as temporary, temporary.open("wb") as file:
            np.savez(file, key=self._key(start, shard), **{k: v for k, v in vars(shard).items() if v is not None})
        self._note(start, shard)

    def add_batches(self, start: int, batches: Iterator[Shard]) -> None:
        """Write a shard every few seconds. After an error or Ctrl-C, the finished batches are written too."""
        waiting: list[Shard] = []
        since = time.monotonic()
        try:
            for batch in batches:
                waiting.append(batch)
                size = len(waiting) * (batch.features.nbytes + (0 if batch.layers is None else batch.layers.nbytes))
                if time.monotonic() - since > _SECONDS_A_SHARD or size >= _BYTES_A_SHARD:
                    self.add(start, join(waiting))
                    start, waiting, since = self._stops[start], [], time.monotonic()
        finally:
            if waiting:
                self.add(start, join(waiting))

    def rows(self, start: int, stop: int, name: str = "features") -> Iterator[Floats]:
        """Yield the "features" or "layers" of the readable images from `start` up to `stop`, a shard at a time."""
        for first, end in sorted(self._stops.items()):
            kept = [start <= image < stop for image in range(first, end) if image not in self.faults]
            if any(kept):
                with np.load(self._path(first), allow_pickle=False) as file:
                    yield file[name][kept]

    def joined(self) -> Shard:
        return join([self._read(self._path(start))[0] for start in sorted(self._stops)])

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
            return Shard(file["features"], file["faults"].tolist(), file.get("layers")), str(file["key"])


@contextmanager
def _partial_folder(parent: Path, key: str) -> Iterator[Path]:
    """Yield the folder of shards for this key, to this process alone. It stays only if it holds unfinished work."""
    folder = parent / f".partial-{key[:32]}"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquire(folder / "lock", "encoding these images", _SECONDS_TO_WAIT)
    except Timeout as error:
        raise RapfError(
            "Another command is encoding these images with this model now. Wait for it to finish, or stop it."
        ) from error
    finished = False
    try:
        with lock:
            yield folder
        finished = True
    finally:
        if finished or not any(folder.glob("*.npz")):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.info("Interrupted. The finished work is kept, and the same command resumes from it.")
        raise


def samples(items: list[Item]) -> list[Item]:
    return items[:: -(-len(items) // _SAMPLES)]


def encode_batches(items: list[Item], encoder: Encoder, wanted: Wanted = PLAIN) -> Iterator[Shard]:
    """Yield the features a batch at a time, and write nothing."""
    warn_of_low_bits(items)
    encoder.choose_precision(samples(items), wanted.layers)
    with progress("Encoding", len(items), "images") as advance:
        for batch in encoder.encode(items, wanted):
            yield _report(batch, advance, may_skip=True)


def encode_to_memory(items: list[Item], encoder: Encoder, folder: Path | None, wanted: Wanted = PLAIN) -> Shard:
    """Return all the features. Given a `folder` to work in, a long job resumes after an interruption."""
    if folder is None or len(items) < _WORTH_RESUMING:
        return join(list(encode_batches(items, encoder, wanted)))
    encoder.choose_precision(samples(items), wanted.layers)
    with encode_to_shards(items, encoder, folder, ascii(items[0].source), may_skip=True, wanted=wanted) as shards:
        return shards.joined()


@contextmanager
def encode_to_shards(
    items: list[Item],
    encoder: Encoder,
    folder: Path,
    job: str,
    may_skip: bool,
    workers: Pool | None = None,
    wanted: Wanted = PLAIN,
) -> Iterator[Shards]:
    """Yield the features on disk, within `folder`. Unless the block succeeds they stay, and the same `job` resumes."""
    warn_of_low_bits(items)
    image, upright = encoder.image, encoder.upright
    asked: list[object] = list(wanted.layers)
    if wanted.views:  # a pass of its own, beside that of the plain images
        job, asked = f"views of {job}", [list(wanted.views), wanted.seed, [item.key for item in items]]
    with _partial_folder(folder, fingerprint([job, image.weights_sha256])) as place:
        key = fingerprint([(*image.identity, encoder.precision), upright, *asked])
        shards = Shards(place, key, image_states(items), lambda n: may_skip and not is_readable(items[n], upright))
        how = f"with {image.name} on {encoder.device} in {encoder.precision}"
        views = f"{len(wanted.views)} view{'s' if len(wanted.views) > 1 else ''} of each of " if wanted.views else ""
        log.info("Encoding %s%s images %s.", views, f"{len(items):,}", how)
        if done := len(items) - sum(map(len, shards.gaps())):
            log.info("Resuming: %s were encoded before.", f"{done:,}")
        with _resumable(), progress("Encoding", len(items), "images", done) as advance:
            report = partial(_report, advance=advance, may_skip=may_skip)
            if workers is None:
                for gap in shards.gaps():
                    shards.add_batches(gap.start, map(report, encoder.encode(items[gap.start : gap.stop], wanted)))
            else:
                for start, shard in _encode_on(workers, items, encoder, wanted, shards):
                    shards.add(start, report(shard))
        yield shards


def _report(batch: Shard, advance: Callable[[int], None], may_skip: bool) -> Shard:
    """Count a batch as done, and warn of its unreadable images, or stop at the first."""
    for fault in filter(None, batch.faults):
        if not may_skip:
            raise RapfError(
                f"Could not read the image {fault}. Replace it, or go on without it with --skip-unreadable. "
                "The finished work is kept."
            )
        log.warning("Could not read the image %s, so it is left out.", fault)
    advance(len(batch.faults))
    return batch


def choose_precision_on(
    workers: Pool, items: list[Item], encoder: Encoder, options: EncoderOptions, layers: tuple[str, ...] = ()
) -> None:
    """Let a worker settle the `options`, and give `encoder` the device, precision and batch size that it chose."""
    choose = partial(_choose, options, encoder.image.identity, encoder.upright, samples(items), layers)
    encoder.device, encoder.precision, encoder.batch_size = workers.call(choose)
    encoder.options = replace(options, precision=encoder.precision, batch_size=encoder.batch_size)


def _encode_on(
    workers: Pool, items: list[Item], encoder: Encoder, wanted: Wanted, shards: Shards
) -> Iterator[tuple[int, Shard]]:
    """Yield each missing shard with the number of its first image. The workers read the images and the model."""
    # Whole batches, so that each image is in the same batch as it would be in one process.
    batches = _BATCHES_A_CALL_ON_A_CPU if encoder.device.type == "cpu" else _BATCHES_A_CALL_ON_A_GPU
    size = batches * encoder.images_a_batch(wanted)
    parts = [slice(start, min(start + size, gap.stop)) for gap in shards.gaps() for start in gap[::size]]
    encode = partial(_encode, encoder.options, encoder.image.identity, encoder.upright, wanted)
    for number, shard in workers.map([partial(encode, items[part], shards.states[part]) for part in parts]):
        for item, fault in zip(items[parts[number]], shard.faults, strict=True):
            if fault and is_readable(item, encoder.upright):
                raise RapfError(f"A worker could not read the image {fault}, which this machine can. {_REMEDY}")
        yield parts[number].start, shard


# The rest runs on workers.


def _choose(
    options: EncoderOptions, identity: object, upright: bool, samples: list[Item], layers: tuple[str, ...]
) -> tuple[torch.device, str, int]:
    encoder = _worker_encoder(options, identity, upright)
    encoder.choose_precision(samples, layers)
    return encoder.device, encoder.precision, encoder.batch_size


def _encode(
    options: EncoderOptions, identity: object, upright: bool, wanted: Wanted, items: list[Item], states: States
) -> Shard:
    if len(other := np.flatnonzero(image_states(items) != states)):
        raise RapfError(f"A worker on {platform.node()} does not see the image {items[other[0]].source}. {_REMEDY}")
    return join(list(_worker_encoder(options, identity, upright).encode(items, wanted)))


def _worker_encoder(options: EncoderOptions, identity: object, upright: bool) -> Encoder:
    encoder = Encoder(options, upright=upright)
    with _loading:
        encoder.image = _load(EncoderOptions(options.model, options.weights, device=options.device), identity)
    return encoder


@lru_cache(maxsize=1)
def _load(options: EncoderOptions, identity: object) -> ImageEncoder:
    try:
        encoder = Encoder(options).image
    except RapfError as error:
        raise RapfError(f"A worker on {platform.node()} could not load the model. {error}") from error
    if encoder.identity != identity:
        raise RapfError(
            f"A worker on {platform.node()} has other weights or settings for {encoder.name} than this machine. "
            "Give --model or --weights a path that every worker shares."
        )
    return encoder
