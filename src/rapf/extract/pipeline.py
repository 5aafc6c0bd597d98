"""How `extract`, `learn` and `predict` encode many images: with progress, resumably, and here or on workers."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock

import numpy as np
import torch

from rapf.errors import RapfError
from rapf.extract.encode import Encoder
from rapf.extract.encoders.encoder import ImageEncoder
from rapf.extract.images import Item, is_readable, warn_of_low_bits
from rapf.extract.options import EncoderOptions
from rapf.extract.shards import Shard, Shards, States, image_states, join, partial_folder
from rapf.files import fingerprint
from rapf.parallel import Pool
from rapf.terminal import log, progress

_SAMPLES = 4  # images on which an automatic choice of half precision is tried
_WORTH_RESUMING = 500  # images
_BATCHES_A_CALL_ON_A_CPU = 4  # some seconds' work for a worker
_BATCHES_A_CALL_ON_A_GPU = 64
_REMEDY = "Put the images on a file system that every worker has at the same path."

_loading = Lock()  # a worker's threads share one model


def samples(items: list[Item]) -> list[Item]:
    return items[:: -(-len(items) // _SAMPLES)]


def encode_batches(items: list[Item], encoder: Encoder) -> Iterator[Shard]:
    """Yield the features a batch at a time, and write nothing."""
    warn_of_low_bits(items)
    encoder.choose_precision(samples(items))
    with progress("Encoding", len(items), "images") as advance:
        for batch in encoder.encode(items):
            yield _report(True, advance, batch)


def encode_to_memory(items: list[Item], encoder: Encoder, folder: Path | None) -> Shard:
    """Return all the features. Given a `folder` to work in, a long job resumes after an interruption."""
    if folder is None or len(items) < _WORTH_RESUMING:
        return join(list(encode_batches(items, encoder)))
    encoder.choose_precision(samples(items))
    with encode_to_shards(items, encoder, folder, ascii(items[0].source), may_skip=True) as shards:
        features = np.concatenate(list(shards.features(0, len(items))) or [np.empty((0, 0), np.float32)])
        return Shard(features, [shards.faults.get(image, "") for image in range(len(items))])


@contextmanager
def encode_to_shards(
    items: list[Item], encoder: Encoder, folder: Path, job: str, may_skip: bool, workers: Pool | None = None
) -> Iterator[Shards]:
    """Yield the features on disk, within `folder`. Unless the block succeeds they stay, and the same `job` resumes."""
    warn_of_low_bits(items)
    image, upright = encoder.image, encoder.upright
    with partial_folder(folder, fingerprint([job, image.weights_sha256])) as place:
        key = fingerprint([(*image.identity, encoder.precision), upright])
        shards = Shards(place, key, image_states(items), lambda n: may_skip and not is_readable(items[n], upright))
        how = f"with {image.name} on {encoder.device} in {encoder.precision}"
        log.info("Encoding %s images %s.", f"{len(items):,}", how)
        if done := len(items) - sum(map(len, shards.gaps())):
            log.info("Resuming: %s were encoded before.", f"{done:,}")
        with progress("Encoding", len(items), "images", done) as advance:
            report = partial(_report, may_skip, advance)
            if workers is None:
                for gap in shards.gaps():
                    shards.add_batches(gap.start, map(report, encoder.encode(items[gap.start : gap.stop])))
            else:
                for start, shard in _encode_on(workers, items, encoder, shards):
                    shards.add(start, report(shard))
        yield shards


def _report(may_skip: bool, advance: Callable[[int], None], batch: Shard) -> Shard:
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


def choose_precision_on(workers: Pool, items: list[Item], encoder: Encoder, options: EncoderOptions) -> None:
    """Let a worker settle the `options`, and give `encoder` the device, precision and batch size that it chose."""
    choose = partial(_choose, options, encoder.image.identity, encoder.upright, samples(items))
    encoder.device, encoder.precision, encoder.batch_size = workers.call(choose)
    encoder.options = replace(options, precision=encoder.precision, batch_size=encoder.batch_size)


def _encode_on(workers: Pool, items: list[Item], encoder: Encoder, shards: Shards) -> Iterator[tuple[int, Shard]]:
    """Yield each missing shard with the number of its first image. The workers read the images and the model."""
    # Whole batches, so that each image is in the same batch as it would be in one process.
    size = encoder.batch_size * (_BATCHES_A_CALL_ON_A_CPU if encoder.device.type == "cpu" else _BATCHES_A_CALL_ON_A_GPU)
    parts = [slice(start, min(start + size, gap.stop)) for gap in shards.gaps() for start in gap[::size]]
    encode = partial(_encode, encoder.options, encoder.image.identity, encoder.upright)
    for number, shard in workers.map([partial(encode, items[part], shards.states[part]) for part in parts]):
        for item, fault in zip(items[parts[number]], shard.faults, strict=True):
            if fault and is_readable(item, encoder.upright):
                raise RapfError(f"A worker could not read the image {fault}, which this machine can. {_REMEDY}")
        yield parts[number].start, shard


# The rest runs on workers.


def _choose(
    options: EncoderOptions, identity: object, upright: bool, samples: list[Item]
) -> tuple[torch.device, str, int]:
    encoder = _worker_encoder(options, identity, upright)
    encoder.choose_precision(samples)
    return encoder.device, encoder.precision, encoder.batch_size


def _encode(options: EncoderOptions, identity: object, upright: bool, items: list[Item], states: States) -> Shard:
    if len(other := np.flatnonzero(image_states(items) != states)):
        raise RapfError(f"A worker on {platform.node()} does not see the image {items[other[0]].source}. {_REMEDY}")
    return join(list(_worker_encoder(options, identity, upright).encode(items)))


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
