"""Rows that are copies of others, so that no test row is trained on."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rapf.cache.catalog import SAMPLE
from rapf.cache.embeddings import Cache, Embeddings, Floats, Integers, splits_hash
from rapf.errors import RapfError, some
from rapf.terminal import log

_ROUNDING = 0.005  # the most that bfloat16, the coarsest usual type, moves a unit row
_FLOAT32_ROUNDING = 1e-6
_LEAST_WIDTH = 8  # narrower rows point the same way by chance, so only equal ones are copies
_SKETCH_WIDTH = 16
_BLOCK = 4096
_POINTS_AT_ONCE = 256


def close_pairs(points: Floats, others: Floats, radius: float) -> tuple[Integers, Integers]:
    """Pair each point with its few nearest `others` that differ by less than `radius` in every coordinate.

    Both are sorted by their first coordinate, so a block of points need only meet a slice of the others. SciPy's trees
    would do, but their import would add half a second to every run on a cache that was never searched.
    """
    distinct, first = np.unique(others.astype(np.float64), axis=0, return_index=True)
    pairs = []
    for rows in np.array_split(points[:, 0].argsort(), len(points) // _POINTS_AT_ONCE + 1):
        block = points[rows].astype(np.float64)
        start, stop = distinct[:, 0].searchsorted([block[0, 0] - radius, block[-1, 0] + radius])
        near = distinct[start:stop]
        squares = (block**2).sum(axis=1, keepdims=True) + (near**2).sum(axis=1) - 2 * block @ near.T
        hits = np.flatnonzero(squares.min(axis=1, initial=np.inf) < block.shape[1] * radius**2)
        nearest = squares[hits].argsort(axis=1)[:, :4]
        hit, rank = np.nonzero((np.abs(block[hits, None] - near[nearest]) < radius).all(axis=2))
        pairs.append([rows[hits[hit]], first[start + nearest[hit, rank]]])
    found = np.concatenate(pairs, axis=1)
    found = found[:, found[0].argsort(kind="stable")]
    return found[0], found[1]


def originals(rows: Floats, others: Floats) -> Integers:
    """Return, for each row, the first of `others` that it equals but for length and rounding, or else len(others)."""
    width, tolerance = rows.shape[1], _tolerance(others)
    directions = np.random.default_rng(0).standard_normal((width, _SKETCH_WIDTH)) / width**0.5
    sketches = (
        np.concatenate([comparable(part[at : at + _BLOCK]) @ directions for at in range(0, len(part), _BLOCK)])
        for part in (rows, others)
    )
    reach = 5 * tolerance / width**0.5  # five deviations of what a difference within the tolerance projects to
    pairs = np.stack(close_pairs(next(sketches), next(sketches), reach + _FLOAT32_ROUNDING))
    found = np.full(len(rows), len(others))
    for at in range(0, pairs.shape[1], _BLOCK):
        row, other = pairs[:, at : at + _BLOCK]
        same = np.linalg.norm(comparable(rows[row]) - comparable(others[other]), axis=1) <= tolerance
        np.minimum.at(found, row[same], other[same])
    return found


def comparable(rows: Floats) -> Floats:
    """Return the rows in float64, and at unit length unless they are narrow."""
    rows = rows.astype(np.float64)
    if rows.shape[1] >= _LEAST_WIDTH:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return rows


def _tolerance(rows: Floats) -> float:
    """Return the distance within which a row is a copy: rounding's, or less if different rows lie close together."""
    if rows.shape[1] < _LEAST_WIDTH:
        return 0
    sample = comparable(np.unique(rows[np.random.default_rng(0).permutation(len(rows))[:256]], axis=0))
    squares = (sample**2).sum(axis=1)
    distances = np.sqrt(np.sort(np.abs(squares[:, None] + squares - 2 * sample @ sample.T)))
    spacing = np.median(distances[:, 3]) if len(sample) > 3 else np.inf  # past a row's own copies
    return float(np.clip(spacing / 20, _FLOAT32_ROUNDING, _ROUNDING))


def rows_to_keep(train: Embeddings, is_copy: NDArray[np.bool_]) -> Embeddings:
    """Return the training rows that are not marked as copies, and say how many were."""
    if not is_copy.any():
        return train
    kept = train.select(range(len(train.ids)), among=~is_copy)
    if emptied := [train.names[c] for c in np.flatnonzero(kept.counts() == 0)]:
        raise RapfError(
            f"Every training row of {some(emptied)} is a copy of a test row, which leaves none to learn from. "
            "Give training and test rows of different images."
        )
    log.info("Left out %s of the %s training rows: copies of test rows.", f"{is_copy.sum():,}", f"{len(is_copy):,}")
    return kept


def without_test_rows(train: Embeddings, test: Embeddings) -> Embeddings:
    """Return the training rows that are no copy of a test row, whatever its label."""
    return rows_to_keep(train, originals(train.features, test.features) < len(test.labels))


def without_copies(cache: Cache) -> Cache:
    """Return the cache to train on. If its copies were not left out when it was made, that is done in memory."""
    if cache.provenance.copies_left_out is not None or is_published(cache):
        return cache
    train = without_test_rows(cache.train, cache.test)
    if train is cache.train:
        return cache
    provenance = replace(cache.provenance, copies_left_out=len(cache.train.labels) - len(train.labels))
    return replace(cache, sha256=splits_hash(train, cache.test), train=train, provenance=provenance, in_memory=True)


def is_published(cache: Cache) -> bool:
    """Say whether this is a named dataset, whose split stays as it is."""
    return cache.provenance.benchmark is not None or cache.path == SAMPLE
