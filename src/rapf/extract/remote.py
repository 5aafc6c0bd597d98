"""Encoding on a cluster's workers. They read the images and the model; the features come back to this process."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock

import numpy as np

from rapf.cluster import Cluster
from rapf.devices import pick_device
from rapf.errors import RapfError
from rapf.extract.encode import Hardware, encode_images, faithful, readable
from rapf.extract.encoders.encoder import ImageEncoder
from rapf.extract.encoders.spec import load_encoders
from rapf.extract.images import Item
from rapf.extract.request import EncodingRequest, local_path
from rapf.extract.shards import Shard, Shards, States, image_states, join

_BATCHES_A_TASK = {"cpu": 4}  # some seconds' work
_BATCHES_A_TASK_ON_A_GPU = 64
_SHARE = "Put the images on a file system that every worker has at the same path."

_loading = Lock()  # a worker's threads share one model


@dataclass(frozen=True)
class _Model:
    """Where a worker finds the encoder, and what it must turn out to be."""

    model: str
    weights: Path | None
    text_model: str | None
    device: str
    identity: tuple[str | None, ...]


class RemoteEncoder:
    """The workers' copies of an encoder, and the hardware that they run it on."""

    def __init__(self, cluster: Cluster, request: EncodingRequest, encoder: ImageEncoder, samples: list[Item]) -> None:
        model, text_model = (name and str(local_path(name) or name) for name in (request.model, request.text_model))
        weights = request.weights and request.weights.absolute()
        self._model = _Model(str(model), weights, text_model, request.device, _identity(encoder))
        self._cluster, self._decoders = cluster, request.decoders
        self.hardware = cluster.call(partial(_settle, self._model, request.precision, request.batch_size, samples))

    def encode(
        self, items: list[Item], upright: bool, shards: Shards, watch: Callable[[Shard], Shard]
    ) -> Iterator[tuple[int, Shard]]:
        """Yield the shards that are missing, each after the number of its first image, as they finish."""
        hardware = self.hardware
        # Whole batches, so that each image is encoded in the same company as in one process.
        size = hardware.batch_size * _BATCHES_A_TASK.get(hardware.device.type, _BATCHES_A_TASK_ON_A_GPU)
        parts = [slice(start, min(start + size, gap.stop)) for gap in shards.gaps() for start in gap[::size]]
        encode = partial(_encode, self._model, hardware.precision, hardware.batch_size, self._decoders, upright)
        for number, shard in self._cluster.map(partial(encode, items[part], shards.states[part]) for part in parts):
            for item, fault in zip(items[parts[number]], shard.faults, strict=True):
                if fault and readable(item, upright):
                    raise RapfError(f"A worker could not read the image {fault}, which this machine can. {_SHARE}")
            yield parts[number].start, watch(shard)


def _identity(encoder: ImageEncoder) -> tuple[str | None, ...]:
    return encoder.weights_sha256, encoder.activation, encoder.preprocessing


# The rest runs on workers.


def _settle(model: _Model, precision: str, batch_size: int | None, samples: list[Item]) -> Hardware:
    hardware = Hardware.choose(pick_device(model.device, prefer_mps=True), precision, batch_size, None)
    with _loading:
        encoder = _load(model)
    return faithful(hardware, samples, encoder)


def _encode(
    model: _Model,
    precision: str,
    batch_size: int,
    decoders: int | None,
    upright: bool,
    items: list[Item],
    states: States,
) -> Shard:
    if len(other := np.flatnonzero(image_states(items) != states)):
        raise RapfError(f"A worker on {platform.node()} does not see the image {items[other[0]].source}. {_SHARE}")
    hardware = Hardware.choose(pick_device(model.device, prefer_mps=True), precision, batch_size, decoders)
    with _loading:
        encoder = _load(model)
    # Dask's workers are daemons, and a daemon can start no processes.
    return join(list(encode_images(items, encoder, replace(hardware, threads=True), upright)))


@lru_cache(maxsize=1)
def _load(model: _Model) -> ImageEncoder:
    device = pick_device(model.device, prefer_mps=True)
    try:
        encoder, _ = load_encoders(model.model, model.weights, model.text_model, device)
    except RapfError as error:
        raise RapfError(f"A worker on {platform.node()} could not load the model. {error}") from error
    if _identity(encoder) != model.identity:
        raise RapfError(
            f"A worker on {platform.node()} has other weights or settings for {encoder.name} than this machine. "
            "Give --model or --weights a path that every worker shares."
        )
    return encoder
