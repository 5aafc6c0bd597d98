"""Encoding on a cluster's workers. They read the images and the model; the features come back to this process."""

import platform
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock

import numpy as np
import torch

from rapf.errors import RapfError
from rapf.extract.encode import Encoders, Watch
from rapf.extract.encoders.encoder import ImageEncoder
from rapf.extract.images import Item
from rapf.extract.options import EncoderOptions
from rapf.extract.read import readable
from rapf.extract.shards import Shard, Shards, States, image_states, join
from rapf.parallel import Pool

_BATCHES_A_TASK_ON_A_CPU = 4  # some seconds' work
_BATCHES_A_TASK_ON_A_GPU = 64
_SHARE = "Put the images on a file system that every worker has at the same path."

_loading = Lock()  # a worker's threads share one model


class RemoteEncoders(Encoders):
    """Encodes text on this machine's CPU. The device, precision and batch size become those that a worker chooses."""

    def __init__(self, options: EncoderOptions, cluster: Pool, upright: bool) -> None:
        super().__init__(replace(options, device="cpu", precision="float32"), upright=upright)
        self._cluster, self._asked = cluster, options

    def choose_precision(self, samples: list[Item]) -> None:
        self.backbone(with_text=self.has_text)  # loads both encoders while the device is still this machine's
        choose = partial(_choose, self._asked, self.image.identity, self.upright, samples)
        self.device, self.precision, self.batch_size = self._cluster.call(choose)

    def encode_missing(self, items: list[Item], shards: Shards, watch: Watch) -> Iterator[tuple[int, Shard]]:
        # Whole batches, so that each image is encoded in the same company as in one process.
        size = self.batch_size * (_BATCHES_A_TASK_ON_A_CPU if self.device.type == "cpu" else _BATCHES_A_TASK_ON_A_GPU)
        parts = [slice(start, min(start + size, gap.stop)) for gap in shards.gaps() for start in gap[::size]]
        options = replace(self._asked, precision=self.precision, batch_size=self.batch_size)
        encode = partial(_encode, options, self.image.identity, self.upright)
        for number, shard in self._cluster.map([partial(encode, items[part], shards.states[part]) for part in parts]):
            for item, fault in zip(items[parts[number]], shard.faults, strict=True):
                if fault and readable(item, self.upright):
                    raise RapfError(f"A worker could not read the image {fault}, which this machine can. {_SHARE}")
            yield parts[number].start, watch(shard)


# The rest runs on workers.


def _choose(
    options: EncoderOptions, identity: object, upright: bool, samples: list[Item]
) -> tuple[torch.device, str, int]:
    encoders = _encoders(options, identity, upright)
    encoders.choose_precision(samples)
    return encoders.device, encoders.precision, encoders.batch_size


def _encode(options: EncoderOptions, identity: object, upright: bool, items: list[Item], states: States) -> Shard:
    if len(other := np.flatnonzero(image_states(items) != states)):
        raise RapfError(f"A worker on {platform.node()} does not see the image {items[other[0]].source}. {_SHARE}")
    return join(list(_encoders(options, identity, upright).encode(items)))


def _encoders(options: EncoderOptions, identity: object, upright: bool) -> Encoders:
    encoders = Encoders(options, upright=upright, threads=True)  # Dask's workers are daemons, which start no processes
    with _loading:
        encoders.image = _load(EncoderOptions(options.model, options.weights, device=options.device), identity)
    return encoders


@lru_cache(maxsize=1)
def _load(options: EncoderOptions, identity: object) -> ImageEncoder:
    try:
        encoder = Encoders(options).image
    except RapfError as error:
        raise RapfError(f"A worker on {platform.node()} could not load the model. {error}") from error
    if encoder.identity != identity:
        raise RapfError(
            f"A worker on {platform.node()} has other weights or settings for {encoder.name} than this machine. "
            "Give --model or --weights a path that every worker shares."
        )
    return encoder
