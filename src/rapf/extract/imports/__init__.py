"""Embeddings made by other tools, into a cache. Only a .pt or a safetensors file brings torch in."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from rapf.cache.catalog import cache_name, source_name
from rapf.cache.copies import originals, without_test_rows
from rapf.cache.embeddings import (
    Backbone,
    Cache,
    Embeddings,
    Floats,
    Provenance,
    check_finite,
    check_splits,
    splits_hash,
)
from rapf.cache.hdf5 import Rows, check_replaceable, write_cache
from rapf.cache.sources import stamp
from rapf.errors import RapfError, some
from rapf.extract.imports.features import is_transposed, read_features, read_text_features, zero_shot_accuracy
from rapf.extract.imports.fit import describe_misfit
from rapf.extract.imports.labels import Labels, find_classes, read_labels, read_names, same_kind
from rapf.extract.imports.roles import find_arrays, is_tip_adapter
from rapf.extract.imports.stored import StoredArray, memory_entry
from rapf.files import file_hash, fingerprint
from rapf.terminal import log


def import_arrays(
    source: Path,
    folder: Path,
    out: Path | None,
    aligned: bool | None,
    keys: Mapping[str, str],
    test_fraction: float | None,
) -> Path:
    """Return the path of a cache of `source`: `out`, or else a name in `folder` that is these contents' own.

    Unless `aligned` says, whether text shares the images' space is measured.
    """
    if out is not None:
        check_replaceable(out)
    arrays = find_arrays(source, keys)
    _check_fraction(source, "x" in arrays, test_fraction)
    train, test, provenance = _checked_splits(arrays, source, aligned, test_fraction)

    path = Path(source_name(source))
    is_one_of_several = any(entry.file != source for entry in arrays.values())  # Tip-Adapter's keys stand for a folder
    dataset = path.name if source.is_dir() else path.parent.name if is_one_of_several else path.stem
    places = sorted({entry.file for entry in arrays.values() if entry.file})
    if out is None:
        hashes = [file_hash(file) for place in places for file in sorted(place.glob("*.npy")) or [place]]
        out = folder / cache_name(dataset, fingerprint([hashes, aligned, dict(keys), test_fraction])[:8])
        check_replaceable(out)
    split = "as imported" if test_fraction is None else f"{test_fraction:.0%} of each class held out"
    files = {source_name(place): stamp(place) for place in places}
    provenance = replace(provenance, dataset=dataset, split=split, source=str(path), files=files)
    splits = {name: Rows(rows.labels, [rows.features]) for name, rows in (("train", train), ("test", test))}
    write_cache(out, splits, train.ids, train.names, train.text, train.backbone, provenance)
    return out


def import_values(values: Mapping[str, object], aligned: bool | None, dataset: str) -> Cache:
    """Return a cache in memory of copies of these arrays, by role. Its hash is that of an imported file of them."""
    arrays = {role: memory_entry(role, value) for role, value in values.items()}
    train, test, provenance = _checked_splits(arrays, dataset, aligned, None)
    train, test = (replace(split, features=split.features.copy()) for split in (train, test))
    return Cache(Path("(in memory)"), splits_hash(train, test), train, test, provenance, in_memory=True)


def _checked_splits(
    arrays: dict[str, StoredArray], source: object, aligned: bool | None, test_fraction: float | None
) -> tuple[Embeddings, Embeddings, Provenance]:
    train, test = _read_splits(arrays, test_fraction)
    if train.text is None:
        log.warning("%s has no text features, so only methods that need none will run.", source)
    backbone = Backbone("imported", aligned=bool(aligned) and train.text is not None)
    check_splits(replace(train, backbone=backbone), test)
    given, train = len(train.labels), without_test_rows(train, test)
    caveats = {}
    if misfit := describe_misfit(train, test):
        log.warning("%s", misfit)
        caveats["test labels"] = misfit
    provenance = Provenance(
        str(source),
        split="as given",
        caveats=caveats,
        versions={"rapf": version("rapf")},
        copies_left_out=given - len(train.labels),
    )
    if untested := [test.names[c] for c in np.flatnonzero(test.counts() == 0)]:
        log.warning("These classes have no test rows, so no accuracy will count them: %s.", some(untested))
    text = _upright_text(train)
    if aligned is None:
        backbone = Backbone("imported", aligned=_looks_aligned(train, text))
    if text is not None:
        text = np.array(text, np.float32, order="C")
    return replace(train, text=text, backbone=backbone), replace(test, text=text, backbone=backbone), provenance


def _check_fraction(source: Path, unsplit: bool, test_fraction: float | None) -> None:
    if unsplit and test_fraction is None:
        raise RapfError(
            f"{source} has one set of features and labels, with no test split. Hold out a share of each class with "
            "--test-fraction 0.2, or give the folder that holds both splits' files, such as train.npz and test.npz."
        )
    if not unsplit and test_fraction is not None:
        raise RapfError(f"{source} is split already. Leave out --test-fraction.")
    if test_fraction is not None and not 0 < test_fraction < 1:
        raise RapfError(f"The test fraction cannot be {test_fraction}. Give a share between 0 and 1, such as 0.2.")


def _read_splits(arrays: dict[str, StoredArray], test_fraction: float | None) -> tuple[Embeddings, Embeddings]:
    """Labels come first, so that every limit is checked before the features are read."""
    prefixes = {"train": ""} if "x" in arrays else {"train": "train_", "test": "test_"}
    labels = {split: read_labels(arrays[f"{prefix}y"]) for split, prefix in prefixes.items()}
    names, numbers = read_names(arrays["names"], labels["train"]) if "names" in arrays else (None, None)
    labels = same_kind(labels, names)
    stored = {split: arrays[f"{prefix}x"] for split, prefix in prefixes.items()}
    turned = {split: is_transposed(entry, len(labels[split])) for split, entry in stored.items()}
    for split, entry in stored.items():
        if turned[split] is None:  # a square lies as the other split does
            turned[split] = is_tip_adapter(entry) or (any(turned.values()) and not is_tip_adapter(stored["train"]))

    text = None
    if "text" in arrays:
        width = int(np.prod(stored["train"].shape)) // len(labels["train"])
        listed = len(names) if names is not None else len(np.unique(np.concatenate(list(labels.values()))))
        text = read_text_features(arrays["text"], listed, width)
        if names is not None and len(text) != len(names):
            raise RapfError(
                f"The text features have the shape {text.shape}, but there are {len(names)} classes by their names. "
                "Give one row a class."
            )
    classes = find_classes(labels, names, numbers, None if text is None else len(text))
    shared = classes.ids, classes.names, None if text is None else text[classes.rows], Backbone("imported")
    splits = [
        Embeddings(
            read_features(entry, len(labels[split]), bool(turned[split])), classes.number(labels[split]), *shared
        )
        for split, entry in stored.items()
    ]
    if test_fraction is None:
        return splits[0], splits[1]
    check_finite(splits[0].features, "features")
    distinct, group = np.unique(originals(splits[0].features, splits[0].features), return_inverse=True)
    held_out, everyone = _held_out(splits[0].labels[distinct], test_fraction)[group], range(len(classes.ids))
    if not held_out.any():
        raise RapfError(
            "Every class has a single row, or only copies of one, so none is left to test on. "
            "Check that these are the features and the labels."
        )
    return splits[0].select(everyone, ~held_out), splits[0].select(everyone, held_out)


def _held_out(labels: Labels, fraction: float) -> Labels:
    """Mark a share of each class's rows, always the same ones. A class of two rows or more is on both sides."""
    shuffled = np.random.RandomState(0).permutation(len(labels))  # the generator that NumPy never changes
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.empty(len(labels), np.int64)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    marked: Labels = rank < np.minimum(np.maximum(np.round(fraction * counts), 1), counts - 1)[labels]
    return marked


def _upright_text(train: Embeddings) -> Floats | None:
    """With as many classes as dimensions, only the images can show that the text has a column for each class."""
    text = train.text
    if text is None or text.shape != (train.features.shape[1],) * 2:
        return text
    as_rows, as_columns = (zero_shot_accuracy(train.features, train.labels, way) for way in (text, text.T))
    if _clearly_above(as_columns, max(as_rows, 1 / len(text))) and as_rows < 0.5:
        log.info("The text features fit the images with a column for each class, and are read that way.")
        return text.T
    return text


def _clearly_above(accuracy: float, other: float) -> bool:
    return accuracy >= other + 0.1 * (1 - other)


def _looks_aligned(train: Embeddings, text: Floats | None) -> bool:
    """Equal widths prove nothing, so see whether text picks training rows' classes clearly better than chance."""
    if text is None or text.shape[1] != train.features.shape[1]:
        return False
    accuracy = zero_shot_accuracy(train.features, train.labels, text)
    aligned = _clearly_above(accuracy, 1 / len(text))
    log.info(
        "Text features label %.1f%% of training rows rightly (chance is %.1f%%), so image and text are taken %s. "
        "--aligned or --no-aligned overrides this.",
        100 * accuracy,
        100 / len(text),
        "to share a space" if aligned else "to be in different spaces",
    )
    return aligned
