"""A dataset's images and labels before any encoding, and how one image is decoded."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from pillow_heif import register_heif_opener

from rapf.cache import limits
from rapf.cache.sources import DIGEST_BYTES, file_digest
from rapf.errors import RapfError, reason
from rapf.files import PathLike, canonical, file_state, fingerprint, user_path
from rapf.parallel import cores
from rapf.terminal import log

GivenImage = PathLike | Image.Image | bytes  # a file's path, PIL's image, or a file's bytes
IMAGE_TYPES = str, os.PathLike, Image.Image, bytes, bytearray, memoryview

# Raise it when a file decodes to another picture or other views, so that no stale features are reused.
DECODER_VERSION = 2

_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")  # Pillow keeps only the high byte of these
_IMAGES_LOOKED_AT = 32
_READ_AT_ONCE = 256

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = limits.TEXT_FILE.most  # a profile can pass its 1 MB
register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow refuses at twice this, which by default is below some phones' photos
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS.most // 2)


@dataclass(frozen=True, slots=True)
class Member:
    """A file within an uncompressed archive, which is read where it lies."""

    archive: Path
    offset: int
    size: int

    @property
    def data(self) -> bytes:
        limits.IMAGE_FILE.check(self.size, "it")
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


class Item(NamedTuple):
    key: str  # `<class id>/<file>`: names the image wherever the dataset lies
    label: int
    source: str | Member | NDArray[np.uint8]  # a file's path, its place in an archive, its bytes as a vector, or pixels

    def digest(self) -> bytes:
        """Return what is the same for every copy of the image's file."""
        if isinstance(self.source, str):
            return file_digest(self.source)
        with suppress(OSError, RapfError):  # decoding will name it as unreadable
            return hashlib.sha256(bytes(self.source.data)).digest()[:DIGEST_BYTES]
        return bytes(DIGEST_BYTES)

    def state(self) -> bytes:
        """Return what changes when the image does: a file's path, size and times, or else its content."""
        if isinstance(self.source, np.ndarray):
            return self.source.tobytes()
        path = self.source.archive if isinstance(self.source, Member) else Path(self.source)
        try:
            return repr((self.source, file_state(path))).encode()
        except OSError:  # decoding will name it as unreadable
            return b"absent"


def digests(items: list[Item]) -> NDArray[np.uint8]:
    """Return [images, DIGEST_BYTES]. Threads read side by side, which a network's disk needs."""
    batches = [items[start : start + _READ_AT_ONCE] for start in range(0, len(items), _READ_AT_ONCE)]
    with ThreadPoolExecutor(cores()) as threads:
        joined = b"".join(threads.map(lambda batch: b"".join(item.digest() for item in batch), batches))
    return np.frombuffer(joined, np.uint8).reshape(-1, DIGEST_BYTES)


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
    folder_state: str | None = None  # of that folder, from before it was listed
    files: dict[str, str] = field(default_factory=dict)  # a stamp of each class file and split file, by path
    folder: Path | None = None  # the one that all its files lie below, if there is one
    root: str | None = field(default=None, compare=False)  # where a named dataset was looked for

    def key_of(self, item: Item) -> str:
        """Return what a cache calls the image: its path below the dataset's folder, or its place in an archive."""
        if self.folder is None or not isinstance(item.source, str):
            return item.key
        return canonical(item.source.removeprefix(f"{self.folder}{os.sep}")).replace(os.sep, "/")

    def digest(self) -> str:
        """Return a hash that changes when any image, label or side of the split does."""
        digest = hashlib.sha256(repr((len(self.train), self.benchmark is None)).encode())
        for item in *self.train, *self.test:
            digest.update(repr((item.key, item.label)).encode() + item.state())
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
            upright = upright.convert("RGBA") if upright.has_transparency_data else upright
            upright.save(stream, "TIFF", compression="raw")  # TIFF takes any mode
        except Exception as error:  # Pillow raises many kinds
            raise RapfError(f"Could not read image {key}: {reason(error)}. Give its path, or open it again.") from error
        image = stream.getvalue()
    return Item(key, label, np.frombuffer(bytes(image), np.uint8))


def _is_its_file(image: Image.Image, path: str) -> bool:
    """A PIL image keeps its file's name even after it or the file has changed, so compare the pixels."""
    with suppress(Exception):
        return np.array_equal(np.asarray(_rgb(image)), np.asarray(decode(Item(path, 0, path), upright=True)))
    return False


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
    name = " ".join(str(label).splitlines()).strip()
    return canonical(os.fsdecode(name.encode(errors="surrogateescape")))  # as a folder's name, in any locale


def decode(item: Item, upright: bool) -> Image.Image:
    """Return the RGB picture that every encoder sees, turned as its EXIF says if `upright`."""
    if isinstance(item.source, np.ndarray) and item.source.ndim > 1:
        return Image.fromarray(item.source)
    with _opened(item) as image:
        is_deep_colour = _DEEP_COLOUR.search(str(image.tile))
        image.load()
        if upright:
            with suppress(Exception):  # a damaged EXIF block does not spoil the picture
                ImageOps.exif_transpose(image, in_place=True)
        picture = _rgb(image)
    if is_deep_colour and np.asarray(picture).max() < 16:
        raise ValueError("it has 16 bits a colour and uses only the low ones, so it looks black; save it with 8")
    return picture


def try_decode(item: Item, upright: bool) -> Image.Image | str:
    """Return the picture, or else the image's name and why it cannot be read."""
    try:
        return decode(item, upright)
    except Exception as error:  # Pillow's decoders raise many kinds
        where = item.source if isinstance(item.source, str) else item.key
        cause = reason(error).replace(f" {where!r}", "").partition(" <_io.BytesIO")[0]
        return f"{where} ({cause})".encode(errors="backslashreplace").decode()


def is_readable(item: Item, upright: bool) -> bool:
    return not isinstance(try_decode(item, upright), str)


@contextmanager
def _pillow_quiet() -> Iterator[None]:
    """Hide warnings of damaged metadata, and of sizes that are checked here.

    Threads that overlap in `catch_warnings` restore each other's filters, so each adds and removes its own.
    """
    filters: Any = warnings.filters
    quiet = "ignore", None, Warning, re.compile(r"PIL\b|pillow_heif\b|rapf\.extract\.images"), 0
    filters.insert(0, quiet)
    try:
        yield
    finally:
        with suppress(ValueError):  # the program has reset its filters meanwhile
            filters.remove(quiet)


@contextmanager
def _opened(item: Item) -> Iterator[ImageFile.ImageFile]:
    """Yield the image with only its header read, if it is within the limits."""
    if isinstance(item.source, str):
        if Path(item.source).exists() and not Path(item.source).is_file():  # opening a pipe would never return
            raise ValueError("it is not a plain file")
        limits.IMAGE_FILE.check(Path(item.source).stat().st_size, "it")
    with (
        _pillow_quiet(),
        Image.open(item.source if isinstance(item.source, str) else io.BytesIO(item.source.data)) as image,
    ):
        if image.format == "EPS":  # Pillow would run Ghostscript on it
            raise ValueError("it is PostScript")
        limits.PIXELS.check(image.width * image.height, "it")
        limits.ASPECT.check(max(image.size) // min(image.size), "it")
        yield image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        return _without_transparency(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _without_transparency(image: Image.Image) -> Image.Image:
    """Lay the image over white, or over black if it is itself white."""
    if image.getchannel("A").getbbox() is None:  # some programs write an alpha channel and leave it at zero
        return image.convert("RGB")
    for background in "white", "black":
        picture = Image.new("RGB", image.size, background)
        picture.paste(image, mask=image)
        if np.asarray(picture).min() < 224:
            break
    return picture


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white or to black."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65_535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values leave the range 0 to {white:,}, so white is not known; save it with 8 or 16 bits")
    if image.mode == "F":
        return Image.fromarray(np.rint(values * 255).astype(np.uint8))
    bits = next(bits for bits in (8, 10, 12, 16) if int(values.max()) < 2**bits)  # many cameras fill only the low ones
    grey = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def warn_of_low_bits(items: list[Item]) -> None:
    """Look among a few of the images for 16-bit greys that leave their high bits unused, whose white is a guess."""
    for item in items[:: 1 + len(items) // _IMAGES_LOOKED_AT]:
        with suppress(Exception), _opened(item) as image:  # decoding will name an unreadable image
            if image.mode.startswith("I") and (brightest := np.asarray(image).max()) < 2**14:
                log.warning(
                    "%s is a 16-bit grey image whose values reach only %s of 65,535. One that would look black is "
                    "brightened as if it had 8, 10 or 12 bits, each by its own values. To keep one scale for all, "
                    "save them at full range.",
                    item.key,
                    f"{brightest:,}",
                )
                return
