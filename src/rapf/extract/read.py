"""The first stage: decoding images in batches. While the device encodes one, the next are decoded and sent to it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rapf.cache.embeddings import Floats
from rapf.errors import reason
from rapf.extract.images import Item, decode

Decoded = tuple[Tensor | None, list[str]]  # the readable images, stacked, and each image's fault or ""
T = TypeVar("T")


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
                cause = reason(error).replace(f" {where!r}", "").partition(" <_io.BytesIO")[0]
                faults.append(f"{where} ({cause})".encode(errors="backslashreplace").decode())
            else:
                images.append(self.transform(image))
                faults.append("")
        return torch.stack(images) if images else None, faults


def readable(item: Item, upright: bool) -> bool:
    return ImageBatches([item], lambda _: torch.empty(0), upright, 1)[0][0] is not None


def read_ahead(batches: ImageBatches, device: torch.device, decoders: int, threads: bool) -> Iterable[Decoded]:
    """Decode the batches in order, in `decoders` processes or threads."""
    cuda = device.type == "cuda"
    decoders = min(decoders, len(batches)) if len(batches) > 1 else 0  # one batch is not worth a process
    decoded: Iterable[Decoded]
    if threads and decoders:
        decoded = _ahead(batches.__getitem__, range(len(batches)), decoders)
    elif cuda:
        decoded = DataLoader(batches, batch_size=None, num_workers=decoders, pin_memory=True)
    else:  # tensors would travel through shared memory, of which a container has little. Arrays go through a pipe
        piped = DataLoader(batches, batch_size=None, num_workers=decoders, collate_fn=_array)
        decoded = ((None if images is None else torch.from_numpy(images), faults) for images, faults in piped)
    return _ahead(partial(_upload, torch.cuda.Stream(device)), decoded, 1) if cuda else decoded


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
