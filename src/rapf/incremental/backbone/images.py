"""What `task.x` is for a method on images: some of a cache's rows, decoded on demand."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

from rapf.cache.embeddings import Floats, Integers
from rapf.errors import RapfError
from rapf.extract.encoders import ImageEncoder
from rapf.extract.images import Item, try_decode
from rapf.extract.views import random_crop
from rapf.parallel import cores

_SCORED_AT_ONCE = {"cpu": 16}  # large batches slow a CPU down. Other devices take 128
_BATCHES_AHEAD = 2


def input_shape(encoder: ImageEncoder) -> torch.Size:
    """Return the [3, height, width] of the pixels that the encoder takes."""
    return encoder.transform(Image.new("RGB", (64, 64))).shape


class ImageSource:
    """The images of one split of a cache. A saved state names it, as it names a class, and holds nothing of it."""

    # Without a `__dict__`, its arrays do not count as a learner's state.
    __slots__ = (
        *("__name__", "__qualname__", "device", "encoder", "features", "items", "on_batch", "remembered", "shape"),
        "upright",
    )

    def __init__(
        self,
        split: str,
        items: Sequence[Item] | Mapping[int, Item],  # by row of the split
        features: Floats,  # [rows of the split, width]
        encoder: ImageEncoder,
        upright: Callable[[Item], bool],  # whether to turn an image as its EXIF says
        device: torch.device,
        on_batch: Callable[[int, bool], None] = lambda images, is_training: None,  # called when a batch has been used
    ) -> None:
        self.__name__ = self.__qualname__ = f"{split} images"
        self.items, self.features, self.encoder, self.upright = items, features, encoder, upright
        self.device, self.on_batch, self.shape = device, on_batch, input_shape(encoder)
        # The sums of a network's weights, and the features that it gave with those, by row.
        self.remembered: WeakKeyDictionary[nn.Module, tuple[list[float], dict[int, Tensor]]] = WeakKeyDictionary()

    def picture(self, row: int) -> Image.Image:
        if isinstance(picture := try_decode(self.items[row], self.upright(self.items[row])), str):
            raise RapfError(f"Could not read the image {picture}. Put it back, and run the same command to go on.")
        return picture

    def pixels(self, row: int) -> Tensor:
        return self.encoder.transform(self.picture(row))


class Images(Dataset[Tensor]):
    """A task's images, or exemplars. They give access to no other image.

    `x[i]` is one image's [3, height, width] pixels, as the cache's features were made from them. A slice, a mask or
    a list of positions gives those `Images`, and `a + b` joins two.
    """

    def __init__(self, source: ImageSource, rows: Integers) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index.numpy(force=True) if isinstance(index, Tensor) else index]
        return Images(self._source, rows.copy()) if rows.ndim else self._source.pixels(int(rows))

    def __add__(self, other: "Images") -> "Images":  # type: ignore[override]
        return Images(self._source, np.concatenate([self._rows, other._rows]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._source.shape

    @property
    def features(self) -> Tensor:
        """[images, width], from the cache: what the pretrained backbone gives for them."""
        return torch.tensor(self._source.features[self._rows], dtype=torch.float32, device=self._source.device)

    def features_by(self, network: nn.Module) -> Tensor:
        """Return `self.map(network)`. A frozen network sees each image only once, unless its weights change."""
        if any(weight.requires_grad for weight in network.parameters()):
            return self.map(network)
        sums = [float(each.sum()) for each in network.state_dict().values()]
        earlier, known = self._source.remembered.get(network, (sums, {}))
        known = known if earlier == sums else {}  # it has been trained since, and frozen again
        self._source.remembered[network] = sums, known
        if new := [row for row in dict.fromkeys(self._rows.tolist()) if row not in known]:
            known.update(zip(new, Images(self._source, np.array(new)).map(network).cpu(), strict=True))
        return torch.stack([known[row] for row in self._rows.tolist()]).to(self._source.device)

    @torch.no_grad()
    def map(self, function: Callable[..., Tensor], *beside: Tensor) -> Tensor:
        """Join the function's results for batches of unaugmented pixels, each with its rows of the tensors `beside`."""
        size = _SCORED_AT_ONCE.get(self._source.device.type, 128)
        batches = [self._rows[start : start + size] for start in range(0, len(self), size)]
        decoded = self._decoded(self._source.pixels, [[(row,) for row in rows.tolist()] for rows in batches], False)
        rest = [tensor.split(size) for tensor in beside]
        return torch.cat([function(*arguments) for arguments in zip(decoded, *rest, strict=True)])

    def batches(
        self, y: Tensor, size: int, random: np.random.Generator, least_area: float = 0.05, drop_last: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one shuffled epoch of (pixels, their rows of `y`). Each image is cropped at random, and may be flipped.

        A crop has at least `least_area` of its image. `drop_last` leaves out an incomplete batch, unless it is alone.
        """
        source = self._source
        order, seeds = random.permutation(len(self)), random.integers(2**63, size=len(self))
        count = len(self) // size * size if drop_last and len(self) > size else len(self)
        jobs = list(zip(self._rows[order].tolist(), seeds.tolist(), strict=True))
        mean, std = (255 * torch.tensor(rgb, device=source.device) for rgb in (source.encoder.mean, source.encoder.std))

        def augmented(row: int, seed: int) -> Tensor:
            crop = random_crop(source.picture(row), least_area, np.random.default_rng(seed))
            crop = crop.resize((source.shape[2], source.shape[1]), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(crop)).permute(2, 0, 1)  # in 8 bits until it is on the device

        decoded = self._decoded(augmented, [jobs[start : start + size] for start in range(0, count, size)], True)
        for pixels, labels in zip(decoded, y[torch.as_tensor(order[:count], device=y.device)].split(size), strict=True):
            yield pixels.contiguous().float().sub_(mean[:, None, None]).div_(std[:, None, None]), labels

    def _decoded(self, decode: Callable[..., Tensor], batches: list[list[Any]], is_training: bool) -> Iterator[Tensor]:
        """Yield each batch on the device, while threads decode the next ones. Pillow releases the GIL."""
        device, threads = self._source.device, torch.get_num_threads()
        decoders = max(1, threads // 8) if device.type == "cpu" else min(cores(), 16)
        # Each decoder gets one of torch's threads, or its small operations would compete with the model's.
        pool = ThreadPoolExecutor(decoders, initializer=torch.set_num_threads, initargs=(1,))
        pending: deque[list[Future[Tensor]]] = deque()
        try:
            for number in range(len(batches)):
                for batch in batches[number + len(pending) : number + 1 + _BATCHES_AHEAD]:
                    pending.append([pool.submit(decode, *job) for job in batch])
                pixels = torch.stack([future.result() for future in pending.popleft()])
                yield pixels.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else pixels.to(device)
                self._source.on_batch(len(pixels), is_training)
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)  # the decoders' setting would be the default of later threads
