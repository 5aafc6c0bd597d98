"""A dataset's images and labels before any encoding, and how one image is decoded."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rapf.files import fingerprint, stamp


class Item(NamedTuple):
    key: str  # `<class id>/<file>`: names the image wherever the dataset lies
    label: int
    source: str | NDArray[np.uint8]  # a file, or pixels


@dataclass(frozen=True)
class ImageSet:
    dataset: str
    ids: tuple[str, ...]
    names: tuple[str, ...]
    train: list[Item]
    test: list[Item]
    split: str  # how the images were divided
    benchmark: str | None = None  # which of the paper's datasets this is
    caveats: dict[str, str] = field(default_factory=dict)  # how it differs from the paper's, by topic
    source: str | None = None  # the user's folder, if it is not a named dataset

    def digest(self) -> str:
        """Return a hash that changes when any image, label or side of the split does."""
        digest = hashlib.sha256(repr((len(self.train), self.benchmark is None)).encode())
        for key, label, source in (*self.train, *self.test):
            digest.update(repr((key, label)).encode())
            digest.update(_file_state(source) if isinstance(source, str) else source.tobytes())
        return digest.hexdigest()

    def test_digest(self) -> str:
        """Return a hash of which images are tested on, the same for every copy of a split."""
        return fingerprint(sorted(item.key for item in self.test))


def _file_state(source: str) -> bytes:
    try:
        return repr((source, stamp(Path(source)))).encode()
    except OSError:  # decoding will name it as unreadable
        return b"absent"


def decode(item: Item, upright: bool) -> Image.Image:
    """Return the image in its own colour mode, turned as its EXIF says if `upright`."""
    if not isinstance(item.source, str):
        return Image.fromarray(item.source)
    with Image.open(item.source) as file:
        file.load()
        image = ImageOps.exif_transpose(file) if upright else file
    if image.mode.startswith("I;16"):  # conversion to RGB would clip it to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image
