"""A dataset's images and labels before any encoding, and how one image is decoded."""

import hashlib
import io
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pillow_heif import register_heif_opener

from rapf.cache import limits
from rapf.errors import RapfError, reason
from rapf.files import PathLike, canonical, file_state, fingerprint, user_path

GivenImage = PathLike | Image.Image | bytes  # a file's path, PIL's image, or a file's bytes
IMAGE_TYPES = str, os.PathLike, Image.Image, bytes, bytearray, memoryview

_PLAIN_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "CMYK"

register_heif_opener()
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
            if item.key.lower().endswith((".heic", ".heif")):  # a cache from version 0.1 lacks these, so is out of date
                digest.update(b"decoded")
        return digest.hexdigest()

    def test_digest(self) -> str:
        """Return a hash of which images are tested on, the same for every copy of a split."""
        return fingerprint(sorted(item.key for item in self.test))


def as_item(image: GivenImage, key: str, label: int = 0) -> Item:
    """Hold an image as its file, or as a file's bytes, so that it is decoded and hashed alike however it is given."""
    if isinstance(image, str | os.PathLike):
        return Item(key, label, str(user_path(image)))
    if isinstance(image, Image.Image):
        stream = io.BytesIO()
        try:
            upright = ImageOps.exif_transpose(image)
            if _is_its_file(upright, path := os.fsdecode(getattr(image, "filename", ""))):
                return Item(key, label, path)
            upright.save(stream, "TIFF", compression="raw")  # TIFF takes any mode
        except Exception as error:  # Pillow raises many kinds
            raise RapfError(f"Could not read image {key}: {reason(error)}. Give its path, or open it again.") from error
        image = stream.getvalue()
    return Item(key, label, np.frombuffer(bytes(image), np.uint8))


def _is_its_file(image: Image.Image, path: str) -> bool:
    """PIL's image keeps the name of its file when either is changed."""
    with suppress(Exception):
        stored = decode(Item(path, 0, path), upright=True)
        return all(a == b for a, b in zip(_content(image), _content(stored), strict=True))
    return False


def _content(image: Image.Image) -> tuple[object, ...]:
    return image.mode, image.size, image.getpalette(), image.info.get("transparency"), image.tobytes()


def labelled_images(pairs: Iterable[tuple[GivenImage, Any]], dataset: str) -> ImageSet:
    """List (image, label) pairs as training images. A label is taken as the name of a class folder is."""
    items, labels = [], []
    for position, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], IMAGE_TYPES)):
            raise RapfError(
                f"Item {position} is not an image with a label. Give paths, PIL images or bytes, with labels=[...]. "
                "For rows of features, use rapf.Estimator or rapf.import_features."
            )
        items.append(as_item(pair[0], str(position)))
        labels.append(_class_id(pair[1], position))
    if not items:
        raise RapfError("There are no images in the list. Give at least one.")
    ids = tuple(sorted(set(labels)))
    limits.CLASSES.check(len(ids), dataset)
    numbers = {class_id: number for number, class_id in enumerate(ids)}
    train = [item._replace(label=numbers[label]) for item, label in zip(items, labels, strict=True)]
    return ImageSet(dataset, ids, ids, train, [], "none")


def _class_id(label: Any, position: int) -> str:
    if getattr(label, "ndim", None) == 0:  # NumPy's or torch's number
        label = label.item()
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, str | int) or not str(label).strip():
        raise RapfError(f"Image {position} has the label {label!r:.60}. Give each image a name or a whole number.")
    return canonical(" ".join(str(label).splitlines()).strip())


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
