"""Image and text features in the shapes that other tools leave them in."""

import numpy as np

from rapf.cache import limits
from rapf.cache.embeddings import Floats, Integers, check_finite
from rapf.errors import RapfError, some
from rapf.extract.imports.stored import StoredArray
from rapf.terminal import log


def is_transposed(entry: StoredArray, rows: int) -> bool | None:
    """Say whether the features have a column for each of the `rows` labels. Of a square it cannot be said."""
    shape = _matrix_shape(entry.shape, rows)
    if len(shape) == 2 and rows in shape:
        limits.WIDTH.check(shape[shape[0] == rows], entry.name)
        return None if shape[0] == shape[1] else shape[0] != rows
    if len(shape) == 2:
        raise RapfError(f"{entry.name} has {shape[0]:,} rows, but there are {rows:,} labels. Give one label a row.")
    raise RapfError(
        f"{entry.name} has the shape {entry.shape}. Give a matrix with a row for each image: "
        "join batches into one, and pool over tokens, crops or positions."
    )


def _matrix_shape(shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """Drop the axes of length 1 that a batch of one, or pooling, leaves behind."""
    kept = tuple(length for length in shape if length != 1)
    return shape if len(shape) <= 2 else (1, *kept) if rows == 1 else kept


def read_features(entry: StoredArray, rows: int, transposed: bool) -> Floats:
    """Return [rows, width] features."""
    array = _floats(entry).reshape(_matrix_shape(entry.shape, rows))
    array = array.T if transposed else array
    if array.size and len(zero := np.flatnonzero(~array.any(axis=1))):
        raise RapfError(
            f"{entry.name} is all zeros in row {some(zero)} (counting from 0), as if it was never filled in. "
            "Compute those rows again, or remove them."
        )
    return array


def read_text_features(entry: StoredArray, classes: int, image_width: int) -> Floats:
    """Return [classes or more, text width] features. Those of several prompts a class are averaged."""
    shape = _matrix_shape(entry.shape, classes)
    if len(shape) == 3 and shape[:2].count(classes) == 1:
        limits.WIDTH.check(shape[2], entry.name)
        prompts = np.moveaxis(_floats(entry).reshape(shape), shape.index(classes), 0)
        check_finite(prompts.reshape(classes, -1), "text features")
        log.info("The %d prompts of each class are averaged.", prompts.shape[1])
        return _unit(_unit(prompts).mean(axis=1))
    if len(shape) != 2:
        raise RapfError(
            f"The text features have the shape {shape}, and there are {classes} classes. Give one row a class."
        )
    transposed = shape[0] != classes and (shape[1] == classes or shape[0] == image_width != shape[1])
    limits.WIDTH.check(shape[not transposed], entry.name)
    text = _floats(entry).reshape(shape)
    return text.T if transposed else text


def _floats(entry: StoredArray) -> Floats:
    array = entry.array
    if array.dtype.kind not in "fiu":
        hint = " NumPy saves bfloat16 as raw bytes, so convert it to float32." if array.dtype.kind == "V" else ""
        raise RapfError(f"{entry.name} holds {array.dtype} values. Features must be real numbers.{hint}")
    half = array.dtype.kind == "f" and array.dtype.itemsize == 2
    with np.errstate(over="ignore"):  # an overflow is refused later, with its row
        return array.astype(np.float16 if half else np.float32, copy=False)


def _unit(vectors: Floats) -> Floats:
    vectors = vectors.astype(np.float32)
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    return unit


def zero_shot_accuracy(features: Floats, labels: Integers, text: Floats) -> float:
    """Return the share of a sample of the rows whose own class's text lies nearest."""
    rows = np.random.default_rng(0).permutation(len(labels))[: min(10_000, 50_000_000 // len(text))]
    scores = features[rows].astype(np.float32) @ _unit(text).T
    return float(np.mean(scores.argmax(axis=1) == labels[rows]))
