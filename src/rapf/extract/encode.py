"""The second stage: running the encoders."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from rapf.cache.embeddings import Backbone, Floats
from rapf.devices import check_precision, has_bfloat16, pick_device
from rapf.errors import RapfError, is_out_of_memory
from rapf.extract.encoders.encoder import ImageEncoder, TextEncoder, check_repeatable
from rapf.extract.encoders.loading import load_image_encoder, load_text_encoder
from rapf.extract.images import Item
from rapf.extract.options import EncoderOptions
from rapf.extract.read import ImageBatches, read_ahead
from rapf.extract.shards import Shard, Shards, gather
from rapf.extract.text import encode_names
from rapf.parallel import cores
from rapf.terminal import log

LEAST_COSINE = 0.999  # between features in half precision and in float32

Watch = Callable[[Shard], Shard]  # sees images' outcomes before they are kept, and may raise

_cudnn_flags = Lock()  # they are the whole process's, and a worker encodes on several threads


class Encoders:
    """The image and text encoders on this machine's device, each loaded when it is first needed."""

    def __init__(self, options: EncoderOptions, *, upright: bool = True, threads: bool = False) -> None:
        """`upright` turns each image as its EXIF says. With `threads`, the decoders are not processes."""
        self.options, self.upright, self._threads = options, upright, threads
        self.device = pick_device(options.device, prefer_mps=True)
        self.precision = options.precision
        if self.precision == "auto":
            half = "float16" if self.device.type == "cuda" else "bfloat16" if has_bfloat16(self.device) else None
            self.precision = half or "float32"
        check_precision(self.precision, self.device)
        on_cpu = self.device.type == "cpu"
        self.batch_size = options.batch_size or (16 if on_cpu else 128)  # large batches slow a CPU down
        usual_decoders = max(1, cores() // 8) if on_cpu else min(cores(), 16)
        self._decoders = usual_decoders if options.decoders is None else options.decoders
        self._is_repeatable = False

    @cached_property
    def image(self) -> ImageEncoder:
        return self._load_image()

    def _load_image(self, preprocessing: str | None = None) -> ImageEncoder:
        weights = self.options.weights
        return load_image_encoder(self.options.model, Path(weights) if weights else None, self.device, preprocessing)

    @cached_property
    def text(self) -> TextEncoder:
        """The text model, or else the image encoder's own text tower."""
        if self.options.text_model is not None:
            return load_text_encoder(self.options.text_model, self.device)
        if self.image.text is None:
            raise RapfError(
                f"{self.image.name} encodes only images, and text features of the class names are needed too. "
                "Add --text-model sentence-transformers/all-MiniLM-L6-v2, or use a method that needs none, as auto."
            )
        return self.image.text

    @property
    def has_text(self) -> bool:
        return self.options.text_model is not None or self.image.text is not None

    def backbone(self, *, with_text: bool = False) -> Backbone:
        """Describe the features. The text model is loaded only `with_text`."""
        aligned = self.image.text is not None and self.options.text_model is None
        backbone = Backbone(self.image.name, *self.image.identity, self.precision, aligned=aligned)
        if with_text:
            return replace(backbone, text_model=self.text.name, text_weights_sha256=self.text.weights_sha256)
        return backbone

    def encode_names(self, names: tuple[str, ...]) -> Floats:
        with _without_tf32(self.device):
            return encode_names(names, self.options.templates, self.text)

    def choose_precision(self, samples: list[Item]) -> None:
        """Turn from an automatic half precision to float32, if it would change the features of these images.

        A model that gives one of them other features each time is refused.
        """
        self._check_repeatable(samples)
        if self.options.precision != "auto" or self.precision == "float32":
            return
        images, _ = ImageBatches(samples, self.image.transform, self.upright, len(samples))[0]
        if images is None:
            return
        half, full = self._features(images, self.precision, 1), self._features(images, "float32", 1)
        if half is None or full is None or (cosine := cosine_similarity(half.float(), full).min()) >= LEAST_COSINE:
            return
        log.info("%s is inexact in %s (cosine %.4f), so it runs in float32.", self.image.name, self.precision, cosine)
        self.precision = "float32"

    def encode(self, items: list[Item]) -> Iterator[Shard]:
        """Yield each batch's features: float32, or float16 where they were computed in half precision."""
        name, size = self.image.name, self.batch_size
        batches = ImageBatches(items, self.image.transform, self.upright, size)
        # Autocast keeps the weights that it has cast until its outermost block ends, so they are cast only once.
        with torch.autocast(self.device.type, enabled=False):
            for images, faults in read_ahead(batches, self.device, self._decoders, self._threads):
                if images is None:
                    yield Shard(np.empty((0, 0), np.float32), faults)
                    continue
                while (features := self._features(images, self.precision, size)) is None:
                    if (size := min(size, len(images)) // 2) == 0:
                        raise RapfError(
                            f"The device '{self.device}' has too little memory for {name} to encode one image. "
                            "Free some, or choose another --device or a smaller --model."
                        )
                    log.warning("Memory ran out, so the batch size is halved to %s.", size)
                if not features.isfinite().all():
                    cause = f"{name} gave NaN or infinite features in {self.precision}."
                    if self.precision == "float32":
                        raise RapfError(f"{cause} Its weights are damaged: fetch them again.")
                    raise RapfError(f"{cause} Run again with --precision float32.")
                yield Shard(features.numpy(), faults)

    def encode_missing(self, items: list[Item], shards: Shards, watch: Watch) -> Iterator[tuple[int, Shard]]:
        """Yield the shards that are missing, each after the number of its first image."""
        for gap in shards.gaps():
            start = gap.start
            for shard in gather(map(watch, self.encode(items[gap.start : gap.stop]))):
                yield start, shard
                start += len(shard.faults)

    def _check_repeatable(self, samples: list[Item]) -> None:
        singly = ImageBatches(samples, self.image.transform, self.upright, 1)
        for number in range(len(singly)):
            if self._is_repeatable:
                return
            twice = (singly[number][0] for _ in range(2))
            first, second = (None if image is None else self._features(image, "float32", 1) for image in twice)
            if first is not None and second is not None:
                check_repeatable(self.image.name, "image", first, second)
                self._is_repeatable = True

    def _features(self, images: Tensor, precision: str, size: int) -> Tensor | None:
        """Return [images, width] on the CPU, encoded `size` at a time, or None if memory ran out."""
        mixed, encode = precision != "float32", self.image.encode
        dtype = getattr(torch, precision) if mixed else None
        try:
            # Not inference_mode, under which autocast keeps no weights.
            with torch.no_grad(), _without_tf32(self.device), torch.autocast(self.device.type, dtype, enabled=mixed):
                parts = [encode(part.to(self.device)) for part in images.split(size)]
            return torch.cat(parts).to("cpu", torch.float16 if mixed else torch.float32)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return None
            raise


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """By default, CUDA rounds a float32 convolution's inputs to TF32, which has no more digits than float16."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_cudnn_flags)
            with suppress(RuntimeError):  # the user's program has made its own choice, with `fp32_precision`
                stack.enter_context(torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False))
        yield
