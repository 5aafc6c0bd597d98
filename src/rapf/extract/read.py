"""The first stage: decoding images in batches. While the device encodes one, the next are decoded and sent to it."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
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
from rapf.parallel import free_shared_memory, serve_parent
from rapf.terminal import log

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
    """Decode the batches in order, in `decoders` processes, or in as many `threads`."""
    cuda = device.type == "cuda"
    decoders = min(decoders, len(batches)) if len(batches) > 1 else 0  # one batch is not worth a process
    decoded: Iterable[Decoded]
    if not decoders:
        decoded = map(batches.__getitem__, range(len(batches)))
    elif threads or not _can_fork_decoders():
        decoded = _ahead(batches.__getitem__, range(len(batches)), decoders)
    else:
        decoded = _in_processes(batches, decoders, device)
    return _ahead(partial(_upload, torch.cuda.Stream(device)), decoded, 1) if cuda else decoded


def _can_fork_decoders() -> bool:
    """Any other start than a fork runs the user's script again. The processes' queues need a little shared memory."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon and free_shared_memory() > 2**20


def _in_processes(batches: ImageBatches, decoders: int, device: torch.device) -> Iterator[Decoded]:
    cuda = device.type == "cuda"
    if cuda and free_shared_memory() < 2**30:
        log.info("Shared memory is small, which may keep the GPU waiting. In Docker, add --shm-size 4g.")
    parent = os.getpid()
    loader = DataLoader(
        batches,
        batch_size=None,
        num_workers=decoders,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: serve_parent(parent),
        collate_fn=partial(_for_sending, decoders, cuda),
        pin_memory=cuda,
    )
    with torch.cuda.device(device) if cuda and device.index is not None else nullcontext():
        started = iter(loader)  # it pins memory on the card that is current now
    for images, faults in started:
        yield None if images is None else torch.as_tensor(images), faults


def _for_sending(decoders: int, cuda: bool, batch: Any) -> tuple[Tensor | Floats | None, list[str]]:
    """An array goes through a pipe. A tensor goes faster, through shared memory, but is lost if that is full."""
    images, faults = batch
    if images is None:
        return None, faults
    if cuda and free_shared_memory() > (decoders + 1) * images.nbytes:  # each decoder may be here at once
        with suppress(RuntimeError):  # another program has filled it meanwhile
            return images.share_memory_(), faults
    return images.numpy(), faults


def _upload(stream: torch.cuda.Stream, batch: Decoded) -> Decoded:
    """Copy a batch to the GPU on a stream of its own, beside the encoder's work, and wait until it is there."""
    images, faults = batch
    # A new thread starts on card 0. A batch that does not fit goes in parts, later.
    with suppress(torch.OutOfMemoryError), torch.cuda.device(stream.device), torch.cuda.stream(stream):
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
