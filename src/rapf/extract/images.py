"""A dataset's images and labels before any encoding, and how one image is decoded."""

import hashlib
import io
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rapf.cache import limits
from rapf.files import file_state, fingerprint

_PLAIN_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "CMYK"

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow refuses at twice this, which by default is below some phones' photos
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS.most // 2)


class Item(NamedTuple):
    key: str  # `<class id>/<file>`: names the image wherever the dataset lies
    label: int
    source: str | NDArray[np.uint8]  # a file's path, its bytes as a vector, or pixels

    def state(self) -> bytes:
        """Return what changes when the image does: a file's path, size and times, or else its content."""
        if not isinstance(self.source, str):
            return self.source.tobytes()
        try:
            return repr((self.source, file_state(Path(self.source)))).encode()
        except OSError:  # decoding will name it as unreadable
            return b"absent"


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
        for item in *self.train, *self.test:
            digest.update(repr((item.key, item.label)).encode() + item.state())
        return digest.hexdigest()

    def test_digest(self) -> str:
        """Return a hash of which images are tested on, the same for every copy of a split."""
        return fingerprint(sorted(item.key for item in self.test))


def decode(item: Item, upright: bool) -> Image.Image:
    """Return the image with 8 bits a channel, in its own colour mode, turned as its EXIF says if `upright`."""
    if isinstance(item.source, str):
        if Path(item.source).exists() and not Path(item.source).is_file():  # opening a pipe would never return
            raise ValueError("it is not a plain file")
        limits.IMAGE_FILE.check(Path(item.source).stat().st_size, "it")
    elif item.source.ndim > 1:
        return Image.fromarray(item.source)
    with (
        warnings.catch_warnings(action="ignore"),  # of damaged metadata, and of sizes that are checked here
        Image.open(item.source if isinstance(item.source, str) else io.BytesIO(item.source.data)) as image,
    ):
        if image.format == "EPS":  # Pillow would run Ghostscript on it
            raise ValueError("it is PostScript")
        limits.PIXELS.check(image.width * image.height, "it")
        limits.ASPECT.check(max(image.size) // min(image.size), "it")
        image.load()
        if upright:
            with suppress(Exception):  # a damaged EXIF block does not spoil the picture
                ImageOps.exif_transpose(image, in_place=True)
    return image if image.mode in _PLAIN_MODES else _eight_bits(image)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white or to black."""
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGB")
    values, white = np.asarray(image), 1 if image.mode == "F" else 65_535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values leave the range 0 to {white:,}, so white is not known; save it with 8 or 16 bits")
    return Image.fromarray((np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8))
