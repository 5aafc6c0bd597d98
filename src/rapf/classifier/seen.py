"""A model's record of the images and rows that it has learned."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rapf.cache.embeddings import Integers

# The digests of an image's file and of its row, its class's position, and its lesson's place in the history.
# The margin is how much more than usual it resembled the classes while it was held out, or infinite if it never was.
ENTRY = np.dtype([("digests", "<i8", 2), ("class", "<i4"), ("lesson", "<i4"), ("margin", "<f4")])
UNKNOWN_LESSON = -1

Seen = NDArray[np.void]  # [images] of ENTRY, in the order in which they were learned


def entries(digests: Integers, classes: Integers, lesson: int | Integers) -> Seen:
    seen = np.empty(len(digests), ENTRY)
    seen["digests"], seen["class"], seen["lesson"], seen["margin"] = digests, classes, lesson, np.inf
    return seen


def find(seen: Seen, digests: Integers) -> Integers:
    """Return the place in the record of each of [rows, 2] digests, or -1 for a row that has not been learned."""
    places = {digest: place for place, pair in enumerate(seen["digests"].tolist()) for digest in pair}
    return np.array([places.get(of_file, places.get(of_row, -1)) for of_file, of_row in digests.tolist()], np.int64)


def as_bytes(seen: Seen) -> NDArray[np.uint8]:
    return seen.view(np.uint8).reshape(len(seen), ENTRY.itemsize)


def from_bytes(stored: NDArray[np.uint8]) -> Seen:
    if stored.dtype != np.uint8 or stored.shape[1:] != (ENTRY.itemsize,):
        raise ValueError("its record of learned images has the wrong shape")
    return stored.view(ENTRY)[:, 0]


def from_version_2(stored: Integers, rows: list[int], history: Sequence[Mapping[str, float]]) -> Seen:
    """Convert [digests, 2] digests and classes, in which an image has two in a row, and a cache's row has one.

    `rows` counts each class's. In a class of both kinds, pairs cannot be told, so each digest gets an entry.
    """
    digests, classes = stored.T
    is_paired = (np.bincount(classes, minlength=len(rows)) == 2 * np.array(rows))[classes]
    first = np.flatnonzero(~is_paired | (is_paired.cumsum() % 2 == 1))
    pairs = np.stack([digests[first], digests[first + is_paired[first]]], axis=1)
    return entries(pairs, classes[first], _lessons(len(first), history))


def _lessons(images: int, history: Sequence[Mapping[str, float]]) -> Integers:
    """Tell each image's lesson, as far as the history can: `auto` held out all of a lesson's rows, up to a limit."""
    held_out = [int(figures.get("held_out_rows", 0)) for figures in history]
    if sum(held_out) == images:
        return np.repeat(np.arange(len(history)), held_out)
    in_last = sum(held_out[-1:]) if len(history) > 1 else images
    return np.where(np.arange(images) >= images - in_last, len(history) - 1, UNKNOWN_LESSON)
