"""Running the encoders. While the device encodes one batch, the next ones are decoded and sent to it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize
from torch.utils.data import DataLoader, Dataset

from rapf.cache.embeddings import Floats
from rapf.cluster import cores
from rapf.devices import check_precision, has_bfloat16
from rapf.errors import RapfError, reason
from rapf.extract.encoders.encoder import ImageEncoder, TextEncoder
from rapf.extract.images import Item, decode
from rapf.extract.prompts import check_prompts
from rapf.extract.shards import Shard
from rapf.terminal import log

LEAST_COSINE = 0.999  # between features in half precision and in float32

_PROMPTS_AT_ONCE = 256

Decoded = tuple[Tensor | None, list[str]]  # the readable images, stacked, and each image's fault or ""
T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    batch_size: int
    workers: int  # that decode images
    threads: bool = False  # they are threads, not processes

    @classmethod
    def choose(cls, device: torch.device, precision: str, batch_size: int | None, workers: int | None) -> "Hardware":
        """Fill in what was left open: half precision where it is native, and more workers for a fast encoder."""
        if precision == "auto":
            precision = "float16" if device.type == "cuda" else "bfloat16" if has_bfloat16(device) else "float32"
        check_precision(precision, device)
        usual = max(1, cores() // 8) if device.type == "cpu" else min(cores(), 16)
        batch_size = batch_size or (16 if device.type == "cpu" else 128)  # large batches slow a CPU down
        return cls(device, precision, batch_size, usual if workers is None else workers)


@dataclass(frozen=True)
class ImageBatches(Dataset[Decoded]):
    """Decoded, transformed batches. An image that cannot be read is reported in its place."""

    items: list[Item]
    transform: Callable[[Image], Tensor]
    upright: bool
    batch_size: int

    def __len__(self) -> int:
        return -(-len(self.items) // self.batch_size)

    def __getitem__(self, index: int) -> Decoded:
        images, faults = [], []
        for item in self.items[index * self.batch_size : (index + 1) * self.batch_size]:
            try:
                image = decode(item, self.upright)
            except Exception as error:  # Pillow's decoders raise many kinds
                where = item.source if isinstance(item.source, str) else item.key
                faults.append(
                    f"{where} ({reason(error).replace(f' {where!r}', '')})".encode(errors="backslashreplace").decode()
                )
            else:
                images.append(self.transform(image))
                faults.append("")
        return torch.stack(images) if images else None, faults


def readable(item: Item, upright: bool) -> bool:
    return ImageBatches([item], lambda _: torch.empty(0), upright, 1)[0][0] is not None


def encode_images(items: list[Item], encoder: ImageEncoder, hardware: Hardware, upright: bool) -> Iterator[Shard]:
    """Yield each batch's features: float32, or float16 where they were computed in half precision."""
    size = hardware.batch_size
    # Autocast keeps the weights that it has cast until its outermost block ends, so they are cast only once.
    with torch.autocast(hardware.device.type, enabled=False):
        for images, faults in _decoded(ImageBatches(items, encoder.transform, upright, size), hardware):
            if images is None:
                yield Shard(np.empty((0, 0), np.float32), faults)
                continue
            while (features := _features(images, encoder, hardware, size)) is None:
                if (size := min(size, len(images)) // 2) == 0:
                    raise RapfError(
                        f"The device '{hardware.device}' has too little memory for {encoder.name} to encode one image. "
                        "Free some, or choose another --device or a smaller --model."
                    )
                log.warning("Memory ran out, so the batch size is halved to %s.", size)
            if not features.isfinite().all():
                mixed = hardware.precision != "float32"
                remedy = (
                    "Run again with --precision float32." if mixed else "Its weights are damaged: fetch them again."
                )
                raise RapfError(f"{encoder.name} gave NaN or infinite features in {hardware.precision}. {remedy}")
            yield Shard(features.numpy(), faults)


def faithful(hardware: Hardware, samples: list[Item], encoder: ImageEncoder) -> Hardware:
    """Return the hardware, set to float32 if half precision would change this model's features of these images."""
    if hardware.precision == "float32" or not samples:
        return hardware
    exact = replace(hardware, precision="float32")
    images, _ = ImageBatches(samples, encoder.transform, False, len(samples))[0]
    half, full = (None if images is None else _features(images, encoder, its, 1) for its in (hardware, exact))
    if half is None or full is None or (cosine := cosine_similarity(half.float(), full).min()) >= LEAST_COSINE:
        return hardware
    log.info("%s is inexact in %s (cosine %.4f), so it runs in float32.", encoder.name, hardware.precision, cosine)
    return exact


def _features(images: Tensor, encoder: ImageEncoder, hardware: Hardware, size: int) -> Tensor | None:
    """Return [images, width] on the CPU, encoded `size` at a time, or None if memory ran out."""
    device, mixed = hardware.device, hardware.precision != "float32"
    dtype = getattr(torch, hardware.precision) if mixed else None
    try:
        # Not inference_mode, under which autocast keeps no weights.
        with torch.no_grad(), torch.autocast(device.type, dtype, enabled=mixed):
            parts = [encoder.encode(part.to(device)) for part in images.split(size)]
        return torch.cat(parts).to("cpu", torch.float16 if mixed else torch.float32)
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an exception of its own. The rest are the CPU's, MPS's, cuBLAS's and C++'s words.
        words = "can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "bad_alloc"
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words):
            return None
        raise


def _decoded(batches: ImageBatches, hardware: Hardware) -> Iterable[Decoded]:
    cuda = hardware.device.type == "cuda"
    decoded: Iterable[Decoded]
    if hardware.threads and hardware.workers:
        decoded = _ahead(batches.__getitem__, range(len(batches)), hardware.workers)
    elif cuda:
        decoded = DataLoader(batches, batch_size=None, num_workers=min(hardware.workers, len(batches)), pin_memory=True)
    else:  # tensors would travel through shared memory, of which a container has little. Arrays go through a pipe
        piped = DataLoader(batches, batch_size=None, num_workers=min(hardware.workers, len(batches)), collate_fn=_array)
        decoded = ((None if images is None else torch.from_numpy(images), faults) for images, faults in piped)
    return _ahead(partial(_upload, torch.cuda.Stream(hardware.device)), decoded, 1) if cuda else decoded


def _array(batch: Any) -> tuple[Floats | None, list[str]]:
    images, faults = batch
    return None if images is None else images.numpy(), faults


def _upload(stream: torch.cuda.Stream, batch: Decoded) -> Decoded:
    """Copy a batch to the GPU on a stream of its own, beside the encoder's work, and wait until it is there."""
    images, faults = batch
    with suppress(torch.OutOfMemoryError), torch.cuda.stream(stream):  # a batch that does not fit goes in parts, later
        images = None if images is None else images.to(stream.device)
    return images, faults


def _ahead(make: Callable[[T], Decoded], inputs: Iterable[T], threads: int) -> Iterator[Decoded]:
    """Map in order, with each thread one input ahead of the caller and no further."""
    pending: deque[Future[Decoded]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for value in inputs:
            pending.append(pool.submit(make, value))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@torch.inference_mode()
def encode_names(names: tuple[str, ...], templates: tuple[str, ...], encoder: TextEncoder) -> Floats:
    """Return [classes, text width] unit features: the mean over templates of each prompt's unit feature."""
    check_prompts(names, templates, encoder)
    prompts = [template.replace("{}", name) for name in names for template in templates]
    parts = [
        encoder.encode(prompts[start : start + _PROMPTS_AT_ONCE]) for start in range(0, len(prompts), _PROMPTS_AT_ONCE)
    ]
    features = normalize(torch.cat(parts).float()).view(len(names), len(templates), -1)
    if not features.isfinite().all():
        raise RapfError(
            f"{encoder.name} gave NaN or infinite text features. Its weights are damaged: fetch them again."
        )
    return normalize(features.mean(dim=1)).cpu().numpy()
