"""Images that are the same picture, so that no test image is trained on."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rapf.cache.copies import close_pairs
from rapf.cache.embeddings import Floats
from rapf.errors import RapfError, some
from rapf.extract.images import ImageSet, Item, decode
from rapf.parallel import cores
from rapf.terminal import log

_LOSSY = ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".heic", ".heif", ".jp2"
_BRIGHTNESS_CHANGE = 6  # of 255: the most that compression changes the mean brightness of 8 x 8 pixels
_COLOUR_CHANGE = 6  # and the mean colour of a quarter of the picture
_DETAIL_CHANGE = 0.25  # and single pixels, as a fraction of the picture's contrast


def first_of_same_bytes(items: list[Item]) -> dict[str, str]:
    """Map each key to the first key of an image with the same bytes. Few files need to be read to tell."""
    alike = sorted(items, key=lambda item: item.key)
    for mark in _size, partial(_hash, most=2**14), _hash:
        marked = [(mark(item), item) for item in alike]
        times = Counter(its for its, _ in marked)
        marked = [(its, item) for its, item in marked if its and times[its] > 1]
        alike = [item for _, item in marked]
    first = {its: item.key for its, item in reversed(marked)}
    return {item.key: item.key for item in items} | {item.key: first[its] for its, item in marked}


def without_test_images(images: ImageSet) -> ImageSet:
    """Leave out the training images that are a test image, be it saved again or resized, and say how many."""
    (train, train_sketches), (test, test_sketches) = map(_sketches, (images.train, images.test))
    copies: dict[str, str] = {}
    if train and test:
        for row, other in zip(*close_pairs(train_sketches, test_sketches, _BRIGHTNESS_CHANGE), strict=True):
            if train[row].key not in copies and _is_same_picture(train[row], test[other]):
                copies[train[row].key] = test[other].key
    kept = [item for item in images.train if item.key not in copies]
    if emptied := sorted({item.label for item in images.train} - {item.label for item in kept}):
        raise RapfError(
            f"Every training image of {some(images.ids[c] for c in emptied)} is a copy of a test image, which leaves "
            "none to learn from. Add other training images, or remove the copies."
        )
    if copies:
        counts, pairs = (f"{len(copies):,}", f"{len(images.train):,}"), map(" is ".join, copies.items())
        log.info("Left out %s of the %s training images: copies of test images (%s).", *counts, some(pairs, 3))
    return replace(images, train=kept)


def _sketches(items: list[Item]) -> tuple[list[Item], Floats]:
    """Return the readable images, and a few numbers for each that saving it again hardly changes."""
    with ThreadPoolExecutor(cores()) as threads:
        readable = [(item, its) for item, its in zip(items, threads.map(_sketch, items), strict=True) if its]
    return [item for item, _ in readable], np.array([its for _, its in readable])


def _sketch(item: Item) -> list[float] | None:
    with suppress(Exception):  # Pillow raises many kinds, and encoding will name an unreadable image
        picture = decode(item, upright=True)
        brightness = picture.resize((32, 32), reducing_gap=3).convert("F").reduce(8)
        tie_break = zlib.crc32(picture.tobytes()) / 2**36  # so that equal pixels are nearest of all
        return [*np.asarray(brightness).ravel().tolist(), tie_break]
    return None


def _is_same_picture(*pair: Item) -> bool:
    """Say whether two images have equal pixels, or differ only as lossy compression or resizing makes them."""
    small, large = sorted((decode(item, upright=True) for item in pair), key=lambda picture: picture.size)
    if np.array_equal(np.asarray(small), np.asarray(large)):
        return True
    if small.size == large.size and not any(item.key.lower().endswith(_LOSSY) for item in pair):
        return False
    greys = [picture.convert("F").resize(small.size) for picture in (small, large)]
    pixels, blocks = np.array(greys), np.array([grey.reduce(8) for grey in greys])
    colours = np.array([picture.resize((2, 2)) for picture in (small, large)], float)
    return bool(
        np.abs(blocks[0] - blocks[1]).max() <= _BRIGHTNESS_CHANGE
        and np.abs(colours[0] - colours[1]).max() <= _COLOUR_CHANGE
        and np.sqrt(np.mean((pixels[0] - pixels[1]) ** 2)) < _DETAIL_CHANGE * pixels[0].std()
    )


def _size(item: Item) -> Hashable:
    with suppress(OSError):  # decoding will name an unreadable image
        return Path(item.source).stat().st_size if isinstance(item.source, str) else item.source.size
    return None


def _hash(item: Item, most: int = -1) -> Hashable:
    if not isinstance(item.source, str):
        return hashlib.sha256(bytes(item.source.data)).digest()
    with suppress(OSError), Path(item.source).open("rb") as file:
        return hashlib.sha256(file.read(most)).digest()
    return None
