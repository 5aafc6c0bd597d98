"""Read, encode, write: how `extract`, `learn` and `predict` turn images into features."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from rapf.errors import RapfError
from rapf.extract.encode import Encoders
from rapf.extract.images import Item, warn_of_low_bits
from rapf.extract.read import readable
from rapf.extract.shards import Shard, Shards, image_states, join, partial_folder
from rapf.files import fingerprint
from rapf.terminal import log, progress

_SAMPLES = 4  # images on which an automatic choice of half precision is tried
_WORTH_RESUMING = 500  # images


def samples(items: list[Item]) -> list[Item]:
    return items[:: -(-len(items) // _SAMPLES)]


def encode_batches(items: list[Item], encoders: Encoders) -> Iterator[Shard]:
    """Yield the features a batch at a time, and write nothing."""
    warn_of_low_bits(items)
    encoders.choose_precision(samples(items))
    with progress("Encoding", len(items), "images") as advance:
        for batch in encoders.encode(items):
            yield _watch(True, advance, batch)


@contextmanager
def encode_to_shards(items: list[Item], encoders: Encoders, folder: Path, job: str, may_skip: bool) -> Iterator[Shards]:
    """Yield the features on disk, within `folder`. Unless the block succeeds they stay, and the same `job` resumes."""
    warn_of_low_bits(items)
    image, upright = encoders.image, encoders.upright
    with partial_folder(folder, fingerprint([job, image.weights_sha256])) as place:
        key = fingerprint([(*image.identity, encoders.precision), upright])
        shards = Shards(place, key, image_states(items), lambda n: may_skip and not readable(items[n], upright))
        how = f"with {image.name} on {encoders.device} in {encoders.precision}"
        log.info("Encoding %s images %s.", f"{len(items):,}", how)
        if done := len(items) - sum(map(len, shards.gaps())):
            log.info("Resuming: %s were encoded before.", f"{done:,}")
        with progress("Encoding", len(items), "images", done) as advance:
            shards.add_all(encoders.encode_missing(items, shards, partial(_watch, may_skip, advance)))
        yield shards


def encode_to_memory(items: list[Item], encoders: Encoders, folder: Path | None) -> Shard:
    """Return all the features. Given a `folder` to work in, a long job resumes after an interruption."""
    if folder is None or len(items) < _WORTH_RESUMING:
        return join(list(encode_batches(items, encoders)))
    encoders.choose_precision(samples(items))
    with encode_to_shards(items, encoders, folder, ascii(items[0].source), may_skip=True) as shards:
        features = np.concatenate(list(shards.features(0, len(items))) or [np.empty((0, 0), np.float32)])
        return Shard(features, [shards.faults.get(image, "") for image in range(len(items))])


def _watch(may_skip: bool, advance: Callable[[int], None], batch: Shard) -> Shard:
    for fault in filter(None, batch.faults):
        if not may_skip:
            raise RapfError(
                f"Could not read the image {fault}. Replace it, or go on without it with --skip-unreadable. "
                "The finished work is kept."
            )
        log.warning("Could not read the image %s, so it is left out.", fault)
    advance(len(batch.faults))
    return batch
