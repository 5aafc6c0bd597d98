"""Embeddings made elsewhere, as a NumPy .npz file."""

import zipfile
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache.catalog import cache_name, source_name
from rapf.cache.embeddings import Backbone, Embeddings, Floats, Integers, Provenance, check_splits
from rapf.cache.hdf5 import Rows, check_replaceable, write_cache
from rapf.errors import RapfError, reason, some
from rapf.files import file_hash, fingerprint
from rapf.terminal import log

_REQUIRED = ("train_x", "train_y", "test_x", "test_y")
_LAYOUT = "Save train_x, train_y, test_x, test_y and optionally text and names with numpy.savez"


def import_npz(source: Path, folder: Path, out: Path | None, aligned: bool | None) -> Path:
    """Return the path of a cache of `source`: `out`, or else a name in `folder` that is these contents' own.

    Unless `aligned` says, whether text shares the images' space is measured.
    """
    arrays = _load(source)
    out = out or folder / cache_name(source.stem, fingerprint([file_hash(source), aligned])[:8])
    check_replaceable(out)
    features = {split: _features(arrays, f"{split}_x") for split in ("train", "test")}
    labels = {split: _labels(arrays, f"{split}_y") for split in ("train", "test")}
    text = _features(arrays, "text") if "text" in arrays else None
    if "names" in arrays:
        names = tuple(str(n, "utf-8", "replace") if isinstance(n, bytes) else str(n) for n in arrays["names"].flat)
    else:
        names = tuple(map(str, range(len(np.unique(labels["train"])))))
    ids = tuple(map(str, range(len(names))))
    if text is None:
        log.warning("%s has no array named text, so only methods that need no text features will run.", source)
    backbone = Backbone("imported", aligned=bool(aligned) and text is not None)
    train, test = (Embeddings(features[split], labels[split], ids, names, text, backbone) for split in features)
    check_splits(train, test)
    for name, split in ("training", train), ("test", test):
        if len(zero := np.flatnonzero(~split.features.any(axis=1))):
            raise RapfError(
                f"The {name} features are all zeros in row {some(zero)} (counting from 0), as if never filled in. "
                "Compute those rows again, or remove them."
            )
    if aligned is None:
        backbone = Backbone("imported", aligned=_looks_aligned(train))
    provenance = Provenance(
        source.stem, split="as imported", versions={"rapf": version("rapf")}, source=source_name(source)
    )
    splits = {split: Rows(labels[split], [features[split]]) for split in features}
    write_cache(out, splits, ids, names, text, backbone, provenance)
    return out


def _load(source: Path) -> dict[str, NDArray[Any]]:
    if not source.is_file():
        raise RapfError(f"There is no file at {source}. Check the path.")
    if not zipfile.is_zipfile(source):
        raise RapfError(f"{source} is not a whole .npz file. {_LAYOUT}.")
    try:
        with np.load(source, allow_pickle=False) as file:
            if missing := [name for name in _REQUIRED if name not in file]:
                raise RapfError(f"{source} lacks {some(missing)}; it holds {some(file) or 'nothing'}. {_LAYOUT}.")
            return {name: file[name] for name in (*_REQUIRED, "text", "names") if name in file}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RapfError(
            f"Could not read {source}: {reason(error)}. {_LAYOUT}, as arrays of numbers or strings, not objects."
        ) from error


def _features(arrays: dict[str, NDArray[Any]], name: str) -> Floats:
    array = arrays[name]
    if array.dtype.kind not in "fiu":
        raise RapfError(f"{name} holds {array.dtype} values. Features must be real numbers.")
    with np.errstate(over="ignore"):  # an overflow is refused later, with its row
        return array if array.dtype == np.float16 else array.astype(np.float32, copy=False)


def _labels(arrays: dict[str, NDArray[Any]], name: str) -> Integers:
    array = arrays[name]
    if array.dtype.kind not in "fiub" or not np.isfinite(array).all() or (array % 1).any():
        raise RapfError(f"{name} must hold whole numbers. Number the classes from 0, and put their names in names.")
    return (array[:, 0] if array.shape[1:] == (1,) else array).astype(np.int64)


def _looks_aligned(train: Embeddings) -> bool:
    """Equal widths prove nothing, so see whether text picks training rows' classes clearly better than chance."""
    if train.text is None or train.text.shape[1] != train.features.shape[1]:
        return False
    rows = np.random.default_rng(0).permutation(len(train.labels))[:10_000]
    text = train.text.astype(np.float32)
    scores = train.features[rows].astype(np.float32) @ (text / np.linalg.norm(text, axis=1, keepdims=True)).T
    accuracy, chance = float(np.mean(scores.argmax(axis=1) == train.labels[rows])), 1 / len(train.ids)
    aligned = accuracy >= chance + 0.1 * (1 - chance)
    log.info(
        "Text features label %.1f%% of training rows rightly (chance is %.1f%%), so image and text are taken %s. "
        "--aligned or --no-aligned overrides this.",
        100 * accuracy,
        100 * chance,
        "to share a space" if aligned else "to be in different spaces",
    )
    return aligned
