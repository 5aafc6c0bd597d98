"""What a method on images is given in place of a cache's features: the images, and the pretrained backbone."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rapf.cache.embeddings import Backbone, Cache, Embeddings, Integers, image_difference
from rapf.errors import RapfError
from rapf.extract.encode import load_image_encoder
from rapf.extract.encoders import ImageEncoder
from rapf.extract.images import Item
from rapf.extract.locate import find_images, is_upright
from rapf.extract.options import parse_model
from rapf.extract.recorded import check_recorded, recorded_options
from rapf.files import PathLike
from rapf.incremental.backbone.images import Images, ImageSource
from rapf.incremental.backbone.model import CosineHead, LinearHead, Model
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.workload import TRAINING_PASS

_TIMED_IMAGES = 4
_TIMED_SECONDS = 0.2

OnBatch = Callable[[int, bool], None]  # is told of each batch that has been used: its size, and if it was trained on


class ImageInputs:
    """The images of a cache's splits, for one run."""

    def __init__(
        self,
        splits: dict[str, tuple[Embeddings, Sequence[Item]]],
        encoder: ImageEncoder,  # on the CPU
        upright: Callable[[Item], bool],
        device: torch.device,
        on_batch: OnBatch = lambda *_: None,
    ) -> None:
        self.pretrained = Network(encoder)
        self._sources = {
            name: ImageSource(name, items, rows.features, encoder, upright, device, on_batch)
            for name, (rows, items) in splits.items()
        }
        self._splits = {name: rows for name, (rows, _) in splits.items()}

    @classmethod
    def of(
        cls, cache: Cache, root: PathLike | None, device: torch.device, on_batch: OnBatch = lambda *_: None
    ) -> "ImageInputs":
        """Find the images and load the backbone, and refuse either unless the cache was made with it."""
        splits = {name: (getattr(cache, name), find_images(cache, name, root=root)) for name in ("train", "test")}
        return cls(dict(splits), _encoder_of(cache), partial(is_upright, cache), device, on_batch)

    def images(self, rows: Embeddings) -> Images:
        """Return the images of rows that were taken from one of the splits."""
        whole = rows.extras["images"].whole
        name, split = next(each for each in self._splits.items() if each[1].extras["images"].whole is whole)
        entries = _entries(split)
        order = entries.argsort()
        return Images(self._sources[name], order[entries.searchsorted(_entries(rows), sorter=order)])

    def nameable(self) -> dict[str, Any]:
        """Return what a saved state may name: the backbone's parts, heads, and training images by their rows."""
        train = self._sources["train"]
        shared = {kind.__name__: kind for kind in (Images, Model, LinearHead, CosineHead)}
        return self.pretrained.nameable() | shared | {train.__name__: train}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def seconds_a_pass(self, precision: str) -> float:
        """Time a few steps of training on the CPU, and return the seconds of one image's forward pass."""
        network, source = self.pretrained.fresh(torch.device("cpu")), self._sources["train"]
        network.precision, pixels = precision, source.pixels(0).expand(_TIMED_IMAGES, -1, -1, -1)
        network(pixels[:1]).sum().backward()  # the first step also allocates
        start, images = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
            network(pixels).sum().backward()
            images += len(pixels)
        return seconds / images / TRAINING_PASS


def _entries(rows: Embeddings) -> Integers:
    """Return where these rows' keys lie in the array that all selections from their split share."""
    entries = rows.extras["images"].entries
    return np.arange(len(rows.labels)) if entries is None else entries


def _encoder_of(cache: Cache) -> ImageEncoder:
    backbone, options = cache.train.backbone, recorded_options(cache)
    if options is None:
        raise RapfError(f"{cache.path} holds imported features, so it has no backbone. Make it with `rapf extract`.")
    check_recorded(options.model, "`rapf extract --model`", "cache")
    try:
        encoder = load_image_encoder(parse_model(options.model, options.weights), torch.device("cpu"), backbone)
    except RapfError as error:
        raise RapfError(f"The backbone of {cache.path} does not load as `rapf extract` loaded it. {error}") from error
    if difference := image_difference(backbone, Backbone(encoder.name, *encoder.identity)):
        raise RapfError(
            f"The backbone has changed since {cache.path} was made. It is now {difference}. "
            "Put the old one back, or extract the cache again."
        )
    return encoder
