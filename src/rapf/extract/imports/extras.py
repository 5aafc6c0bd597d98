"""Imported views, layers and prompts. Their axes cannot be told apart by size, so each has one accepted shape."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rapf.cache import limits
from rapf.cache.embeddings import Embeddings, Floats, check_finite
from rapf.cache.extras import Extra
from rapf.errors import RapfError, some
from rapf.extract.imports.stored import StoredArray, as_text

EXTRA_ROLES = "train_views", "train_layers", "test_layers", "layers", "prompts"


def with_row_extras(splits: list[Embeddings], arrays: Mapping[str, StoredArray]) -> list[Embeddings]:
    """Give the training and test rows, or the one set of rows, their views and layers."""
    extras = [dict(split.extras) for split in splits]
    if "train_views" in arrays:
        rows, width = splits[0].features.shape
        views = read_stack(arrays["train_views"], f"[{rows} training rows, views, {width}]", rows, width)
        if len(zero := np.flatnonzero((np.count_nonzero(views, axis=2) == 0).any(axis=1))):
            raise RapfError(
                f"{arrays['train_views'].name} has a view of zeros in row {some(zero)} (counting from 0). "
                "Give every row the same number of views."
            )
        extras[0]["views"] = Extra.of(views)
    names: tuple[str, ...] = ()
    roles = ["train_layers", "test_layers"][: len(splits)]
    if arrays.keys() & {*roles, "layers"}:
        if missing := [role for role in roles if role not in arrays]:
            raise RapfError(f"There are layers without {some(missing)}. Give them for both splits, or for neither.")
        layers = [
            read_stack(arrays[role], f"[{len(split.labels)} rows, layers, width]", len(split.labels))
            for role, split in zip(roles, splits, strict=True)
        ]
        if layers[0].shape[1:] != layers[-1].shape[1:]:
            raise RapfError(
                f"The training layers have the shape {layers[0].shape}, and the test layers {layers[-1].shape}. "
                "Take the same layers of one model for both."
            )
        names = _layer_names(arrays.get("layers"), layers[0].shape[1])
        for its, array in zip(extras, layers, strict=True):
            its["layers"] = Extra.of(array)
    return [replace(split, extras=its, layer_names=names) for split, its in zip(splits, extras, strict=True)]


def read_stack(entry: StoredArray, shape: str, count: int | None = None, width: int | None = None) -> Floats:
    """Return a copy of an array of three axes, in float16 or float32. `shape` names them in errors."""
    array = entry.array
    if array.dtype.kind not in "fiu":
        raise RapfError(f"{entry.name} holds {array.dtype} values. Give features, as real numbers: {shape}.")
    if array.ndim != 3 or 0 in array.shape or count not in (None, len(array)) or width not in (None, array.shape[2]):
        raise RapfError(f"{entry.name} has the shape {array.shape}. Give it as {shape}.")
    limits.WIDTH.check(max(array.shape[1:]), entry.name)
    with np.errstate(over="ignore"):  # an overflow is refused next, with its row
        stack: Floats = np.array(array, np.float16 if array.dtype.name == "float16" else np.float32, order="C")
    check_finite(stack, f"values of {entry.name}")
    stack.flags.writeable = False
    return stack


def _layer_names(entry: StoredArray | None, count: int) -> tuple[str, ...]:
    if entry is None:
        return tuple(f"layer{number}" for number in range(1, count + 1))
    names = tuple(as_text(name) for name in entry.array.flat) if entry.array.size <= 2 * count else ()
    if entry.array.dtype.kind not in "SUiu" or len(set(names)) != len(names) or len(names) != count:
        raise RapfError(f"{entry.name} does not name each of the {count} layers once. Give names such as cls12, mean8.")
    return names
