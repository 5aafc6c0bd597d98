"""Running the encoders: workers decode images, the device encodes them, and shards go to disk."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, Dataset

from rapf.cache.embeddings import Floats
from rapf.devices import check_precision
from rapf.errors import RapfError, reason
from rapf.extract.encoders.encoder import ImageEncoder, TextEncoder
from rapf.extract.images import Item, decode
from rapf.extract.prompts import check_prompts
from rapf.extract.shards import Shard

_SECONDS_A_SHARD = 5  # the most work that an interruption loses
_ROWS_A_SHARD = 16_384
_PROMPTS_AT_ONCE = 256

Decoded = tuple[Tensor | None, list[str]]  # the readable images, stacked, and each image's fault or ""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    batch_size: int
    workers: int

    @classmethod
    def choose(cls, device: torch.device, precision: str, batch_size: int | None, workers: int | None) -> "Hardware":
        """Fill in what was left open: mixed precision on CUDA, and more workers where the encoder is fast."""
        if precision == "auto":
            precision = "float16" if device.type == "cuda" else "float32"
        check_precision(precision, device)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        usual = max(1, cores // 8) if device.type == "cpu" else min(cores, 16)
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


def encode_images(items: list[Item], encoder: ImageEncoder, hardware: Hardware, upright: bool) -> Iterator[Shard]:
    """Yield each batch's features: float32, or float16 where they were computed in half precision."""
    batches = ImageBatches(items, encoder.transform, upright, hardware.batch_size)
    device, mixed = hardware.device, hardware.precision != "float32"
    for images, faults in DataLoader(
        batches, batch_size=None, num_workers=hardware.workers, pin_memory=device.type == "cuda"
    ):
        if images is None:
            yield Shard(np.empty((0, 0), np.float32), faults)
            continue
        try:
            with (
                torch.inference_mode(),
                torch.autocast(device.type, getattr(torch, hardware.precision) if mixed else None, enabled=mixed),
            ):
                features = encoder.encode(images.to(device, non_blocking=True))
        except torch.OutOfMemoryError as error:
            raise RapfError(
                f"The device ran out of memory. Run again with a --batch-size below {hardware.batch_size}."
            ) from error
        features = features.to("cpu", torch.float16 if mixed else torch.float32)
        if not features.isfinite().all():
            remedy = "Run again with --precision float32." if mixed else "Its weights are damaged: fetch them again."
            raise RapfError(f"{encoder.name} gave NaN or infinite features in {hardware.precision}. {remedy}")
        yield Shard(features.numpy(), faults)


def gather(batches: Iterator[Shard]) -> Iterator[Shard]:
    """Join batches into shards of a few seconds' work."""
    waiting: list[Shard] = []
    since = time.monotonic()
    for batch in batches:
        waiting.append(batch)
        if time.monotonic() - since > _SECONDS_A_SHARD or len(waiting) * len(batch.faults) >= _ROWS_A_SHARD:
            yield _join(waiting)
            waiting, since = [], time.monotonic()
    if waiting:
        yield _join(waiting)


def _join(batches: list[Shard]) -> Shard:
    features = [batch.features for batch in batches if len(batch.features)] or [batches[0].features]
    return Shard(np.concatenate(features), [fault for batch in batches for fault in batch.faults])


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
