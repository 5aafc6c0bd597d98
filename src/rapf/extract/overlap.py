"""Images that are in both the training and the test part."""

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path

from rapf.errors import some
from rapf.extract.images import ImageSet, Item


def describe_overlap(images: ImageSet) -> str | None:
    """Name the test images that have the same bytes as a training image. Few files need to be read to tell."""
    train, test = images.train, images.test
    for mark in _size, partial(_hash, most=2**14), _hash:
        tested, trained = ([(mark(item), item) for item in items] for items in (test, train))
        shared = {its for its, _ in tested if its} & {its for its, _ in trained}
        test, train = ([item for its, item in marked if its in shared] for marked in (tested, trained))
    if not test:
        return None
    original = {its: item.key for its, item in trained}
    pairs = [f"{item.key} (as {original[its]})" for its, item in tested if its in shared]
    return (
        f"Images are in both the training and the test part, which makes accuracy look higher than it is: "
        f"{len(test):,} of the {len(images.test):,} test images are duplicates, such as {some(pairs, 3)}. "
        "Remove them from one part."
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
