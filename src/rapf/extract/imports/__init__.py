"""Embeddings made by other tools, into a cache. Only a .pt or a safetensors file brings torch in."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapf.cache.catalog import cache_name
from rapf.cache.copies import comparable, originals, without_test_rows
from rapf.cache.embeddings import (
    Backbone,
    Cache,
    Embeddings,
    Floats,
    Integers,
    Provenance,
    check_finite,
    check_splits,
    check_told_apart,
    splits_hash,
)
from rapf.cache.hdf5 import Rows, check_replaceable, write_cache
from rapf.cache.places import source_name
from rapf.cache.sources import stamp
from rapf.errors import RapfError, some
from rapf.extract.imports.roles import find_arrays, read_splits, unit_rows
from rapf.extract.imports.stored import StoredArray
from rapf.files import file_hash, fingerprint
from rapf.terminal import log

_MOST_SCORES = 5_000_000  # of rows against classes, for each split
_DEVIATIONS = 4.5  # among thousands of classes, luck gives none such a gap


def import_arrays(
    source: Path,
    folder: Path,
    out: Path | None,
    aligned: bool | None,
    keys: Mapping[str, str],
    test_fraction: float | None,
) -> Path:
    """Return the path of a cache of `source`: `out`, or else a file in `folder` named by the contents' hash.

    If `aligned` is None, it is measured whether the text shares the images' space.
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
    splits, classes = {"train": Rows.of(train), "test": Rows.of(test)}, (train.ids, train.names, train.text)
    write_cache(out, splits, *classes, train.backbone, provenance, train.prompts, train.layer_names)
    return out


def import_values(values: Mapping[str, object], aligned: bool | None, dataset: str) -> Cache:
    """Return a cache in memory of copies of these arrays, by role. Its hash is that of an imported file of them."""
    arrays = {role: StoredArray(role, None, partial(values.get, role)) for role in values}
    train, test, provenance = _checked_splits(arrays, dataset, aligned, None)
    train, test = (replace(split, features=split.features.copy()) for split in (train, test))
    return Cache(Path("(in memory)"), splits_hash(train, test), train, test, provenance, in_memory=True)


def _checked_splits(
    arrays: dict[str, StoredArray], source: object, aligned: bool | None, test_fraction: float | None
) -> tuple[Embeddings, Embeddings, Provenance]:
    splits = read_splits(arrays)
    train, test = splits if test_fraction is None else _hold_out(splits[0], test_fraction)
    if train.text is None:
        log.warning("%s has no text features, so only methods that need none will run.", source)
    backbone = Backbone("imported", aligned=bool(aligned) and train.text is not None)
    check_splits(replace(train, backbone=backbone), test)
    given, train = len(train.labels), without_test_rows(train, test)
    caveats = {}
    if misfit := _describe_misfit(train, test):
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
    text = train.text if train.has("prompts") else _oriented_text(train)
    if aligned is None:
        backbone = Backbone("imported", aligned=looks_aligned(train, text))
    if text is not None:
        text = np.array(text, np.float32, order="C")
        if "names" in arrays:
            remedy = "Encode their names again, with the model's own tokenizer."
            check_told_apart(train.names, unit_rows(text), f"The text encoder of {source}", remedy)
    return replace(train, text=text, backbone=backbone), replace(test, text=text, backbone=backbone), provenance


def _check_fraction(source: Path, unsplit: bool, test_fraction: float | None) -> None:
    if unsplit and test_fraction is None:
        raise RapfError(
            f"{source} has one set of features and labels, with no test split. Hold out a fraction of each class with "
            "--test-fraction 0.2, or give the folder that holds both splits' files, such as train.npz and test.npz."
        )
    if not unsplit and test_fraction is not None:
        raise RapfError(f"{source} is split already. Leave out --test-fraction.")
    if test_fraction is not None and not 0 < test_fraction < 1:
        raise RapfError(f"The test fraction cannot be {test_fraction}. Give a number between 0 and 1, such as 0.2.")


def _hold_out(rows: Embeddings, fraction: float) -> tuple[Embeddings, Embeddings]:
    """Split each class, always in the same way. Copies of a row stay on one side, and no class loses all its rows."""
    check_finite(rows.features, "features")
    distinct, group = np.unique(originals(rows.features, rows.features), return_inverse=True)
    labels = rows.labels[distinct]
    shuffled = np.random.RandomState(0).permutation(len(labels))  # the generator that NumPy never changes
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.empty(len(labels), np.int64)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    held_out = (rank < np.minimum(np.maximum(np.round(fraction * counts), 1), counts - 1)[labels])[group]
    if not held_out.any():
        raise RapfError(
            "Every class has a single row, or only copies of one, so none is left to test on. "
            "Check that these are the features and the labels."
        )
    return rows.select(range(len(rows.ids)), ~held_out), rows.without("views").select(range(len(rows.ids)), held_out)


def _zero_shot_accuracy(train: Embeddings, text: Floats) -> float:
    """Return the fraction of a sample of the rows whose own class's text lies nearest."""
    rows = np.random.default_rng(0).permutation(len(train.labels))[: min(10_000, 50_000_000 // len(text))]
    scores = train.features[rows].astype(np.float32) @ unit_rows(text).T
    return float(np.mean(scores.argmax(axis=1) == train.labels[rows]))


def _oriented_text(train: Embeddings) -> Floats | None:
    """With as many classes as dimensions, only the images can show that the text has a column for each class."""
    text = train.text
    if text is None or text.shape != (train.features.shape[1],) * 2:
        return text
    as_rows, as_columns = (_zero_shot_accuracy(train, way) for way in (text, text.T))
    if _clearly_above(as_columns, max(as_rows, 1 / len(text))) and as_rows < 0.5:
        log.info("The text features fit the images with a column for each class, and are read that way.")
        return text.T
    return text


def _clearly_above(accuracy: float, other: float) -> bool:
    return accuracy >= other + 0.1 * (1 - other)


def looks_aligned(train: Embeddings, text: Floats | None) -> bool:
    """Equal widths prove nothing, so see whether text picks training rows' classes clearly better than chance."""
    if text is None or text.shape[1] != train.features.shape[1]:
        return False
    accuracy = _zero_shot_accuracy(train, text)
    aligned = _clearly_above(accuracy, 1 / len(text))
    log.info(
        "Text features label %.1f%% of training rows rightly (chance is %.1f%%), so image and text are taken %s. "
        "--aligned or --no-aligned overrides this.",
        100 * accuracy,
        100 / len(text),
        "to share a space" if aligned else "to be in different spaces",
    )
    return aligned


def _describe_misfit(train: Embeddings, test: Embeddings) -> str | None:
    """Return a warning if the nearest class mean labels test rows far worse than training rows (leave-one-out).

    A hard set is as hard in both parts, and a few rows prove nothing, so neither is reported.
    """
    classes, counts = len(train.ids), train.counts()
    sums = np.zeros((classes, train.features.shape[1]))
    for label, rows in enumerate(np.split(np.argsort(train.labels, kind="stable"), counts.cumsum()[:-1])):
        sums[label] = comparable(train.features[rows]).sum(axis=0)
    means, tallies = sums / counts[:, None], []
    for split in train, test:
        usable = np.flatnonzero(counts[split.labels] > (split is train))
        chosen = np.random.default_rng(0).permutation(usable)[: min(10_000, _MOST_SCORES // classes)]
        features, labels = comparable(split.features[chosen]), split.labels[chosen]
        distances = (features**2).sum(axis=1, keepdims=True) + (means**2).sum(axis=1) - 2 * features @ means.T
        if split is train:
            distances[np.arange(len(labels)), labels] *= (counts[labels] / (counts[labels] - 1)) ** 2
        right = labels[distances.argmin(axis=1) == labels]
        tallies += [np.bincount(part, minlength=classes) for part in (right, labels)]
    by_class = np.array(tallies)
    whole = by_class.sum(axis=1)
    if _is_far_worse(*whole):
        which, shown = "", whole
    elif len(misfits := np.flatnonzero(_is_far_worse(*by_class))):
        which, shown = f" of {some(train.names[c] for c in misfits)}", by_class[:, misfits].sum(axis=1)
    else:
        return None
    return (
        f"The test rows{which} do not fit their labels: the nearest class mean labels {shown[2] / shown[3]:.0%} of "
        f"them rightly, and {shown[0] / shown[1]:.0%} of held-out training rows. Check that both parts number the "
        "classes alike (as text, 10 sorts before 2), keep labels in the rows' order, and come from one encoder."
    )


def _is_far_worse(train_right: Integers, train_rows: Integers, right: Integers, rows: Integers) -> NDArray[np.bool_]:
    """Compare two accuracies by their ratio, and by the z-test of two proportions."""
    with np.errstate(divide="ignore", invalid="ignore"):  # with no rows, the answer is no
        expected, found, pooled = train_right / train_rows, right / rows, (train_right + right) / (train_rows + rows)
        deviation = np.sqrt(pooled * (1 - pooled) * (1 / train_rows + 1 / rows))
        worse: NDArray[np.bool_] = (found < expected / 4) & (expected - found > _DEVIATIONS * deviation)
    return worse
