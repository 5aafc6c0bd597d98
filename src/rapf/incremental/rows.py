"""Which training rows a run trains on, and with which labels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rapf.cache.embeddings import Integers
from rapf.errors import RapfError


class DividedRows(NamedTuple):
    labels: Integers  # [rows]: what each is learned as. A held-out row keeps its true label
    learned: NDArray[np.bool_]  # [rows]
    held_out: NDArray[np.bool_]  # [rows]
    kept: Integers  # [classes]: the rows that the protocol allows


def divide_rows(
    labels: Integers, kept: Integers, validation: float, order: tuple[int, ...], label_noise: float, seed: int
) -> DividedRows:
    """Choose `kept[c]` rows of each class c to learn, and a fraction of each class for validation.

    Validation takes the rows that are not kept first, so a few-shot class is left its shots if it has rows to spare.
    """
    held = held_out_rows(labels, validation, order)
    learned = (ranks_in_class(labels, np.random.default_rng(order)) >= (np.bincount(labels) - kept)[labels]) & ~held
    noisy = labels.copy()
    noisy[learned] = noisy_labels(labels[learned], label_noise, seed)
    return DividedRows(noisy, learned, held, kept)


def held_out_rows(labels: Integers, fraction: float, order: tuple[int, ...]) -> NDArray[np.bool_]:
    """Mark a fraction of each class for validation: at least one row, and never all.

    The choice depends on the class order alone. So settings are compared on the same rows, and more orders
    bring more rows.
    """
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(np.rint(fraction * counts), fraction > 0), counts - 1)
    held: NDArray[np.bool_] = ranks_in_class(labels, np.random.default_rng(order)) < wanted[labels]
    return held


def noisy_labels(labels: Integers, fraction: float, seed: int) -> Integers:
    """Give a fraction of the rows another class's label, chosen evenly. Every class keeps a row of its own."""
    random, classes, count = np.random.default_rng([seed, *b"noise"]), labels.max() + 1, round(fraction * len(labels))
    spare = np.flatnonzero(ranks_in_class(labels, random) > 0)
    if count and (count > len(spare) or classes < 2):
        raise RapfError(f"There are too few rows or classes to mislabel {fraction:.0%} of them. Lower --label-noise.")
    wrong, noisy = random.choice(spare, count, replace=False), labels.copy()
    noisy[wrong] = (labels[wrong] + 1 + random.integers(max(classes - 1, 1), size=count)) % classes
    return noisy


def ranks_in_class(labels: Integers, random: np.random.Generator | None) -> Integers:
    """Number the rows of each class from 0, in a random order or, with no generator, as they lie."""
    shuffled = random.permutation(len(labels)) if random else np.arange(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    counts = np.bincount(labels)
    ranks = np.empty_like(labels)
    ranks[by_class] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks
