"""From other tools' labels to classes numbered from 0. Where two readings are possible, neither is taken."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache import limits
from rapf.cache.embeddings import Integers
from rapf.errors import RapfError, some
from rapf.extract.imports.pickles import as_text
from rapf.extract.imports.stored import CLASS_FILE_ENDINGS, StoredArray
from rapf.extract.text_tables import read_rows
from rapf.terminal import log

Labels = NDArray[Any]  # [rows], whole numbers or strings


@dataclass(frozen=True)
class Classes:
    values: Labels  # [classes], each one's label in the source
    rows: Integers  # [classes], each one's place among the names and the text features
    ids: tuple[str, ...]
    names: tuple[str, ...]

    def number(self, labels: Labels) -> Integers:
        order = np.argsort(self.values)
        return order[np.searchsorted(self.values, labels, sorter=order)].astype(np.int64)


def read_labels(entry: StoredArray) -> Labels:
    """Return one label a row, from a vector, a column, or one-hot rows."""
    array = entry.array
    if array.ndim == 2 and min(array.shape) > 1 and array.dtype.kind in "fiub":
        if len(bad := np.flatnonzero((np.count_nonzero(array, axis=1) != 1) | (array.max(axis=1) != 1))):
            raise RapfError(
                f"{entry.name} has the shape {array.shape} but is not one-hot, in row {some(bad)} (counting from 0). "
                "Give one label a row."
            )
        return np.asarray(array.argmax(axis=1), np.int64)
    if not array.size or array.size != max(array.shape, default=0):
        raise RapfError(f"{entry.name} has the shape {array.shape}. Give one label a row.")
    array = array.reshape(-1)
    if array.dtype.kind in "SU":
        return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    if array.dtype.kind not in "fiub" or not (abs(array.astype(float)) < 2**53).all() or (array % 1).any():
        raise RapfError(f"{entry.name} must hold whole numbers or class names, and no missing values. Correct it.")
    if array.min() < 0:
        raise RapfError(
            f"{entry.name} holds the label {int(array.min())}, which often means no label. "
            "Remove such rows, or number the classes from 0."
        )
    return array.astype(np.int64)


def read_names(entry: StoredArray, labels: Labels) -> tuple[list[str], list[int] | None]:
    """Return the class names, and the label of each if they came as a mapping."""
    if entry.file and entry.file.suffix.lower() in CLASS_FILE_ENDINGS:
        rows = read_rows(entry.file, tuple(label for label in map(str, np.unique(labels)) if label.isdecimal()))
        if not all(len(row) == 1 or (len(row) == 2 and row[0].isdecimal()) for row in rows):
            raise RapfError(f"Not every line of {entry.file} is `number<tab>name`, or a name alone. Write them so.")
        log.info("Names from %s: %s.", entry.file, some((f"'{row[-1]}'" for row in rows), 3))
        return _in_order(rows) if len(rows[0]) == 2 else ([name for (name,) in rows], None)
    limits.CLASSES.check(max(entry.shape, default=0), entry.name)
    array = entry.array
    if array.shape[1:] == (2,) and all(str(label).isdecimal() for label in array[:, 0]):
        return _in_order(array.tolist())
    if array.size != max(array.shape, default=1) or array.dtype.kind not in "SUiu":
        raise RapfError(f"{entry.name} holds {array.dtype} in the shape {array.shape}. Give one name a class.")
    return [as_text(name) for name in array.flat], None


def _in_order(rows: list[list[Any]]) -> tuple[list[str], list[int]]:
    table = sorted((int(label), as_text(name)) for label, name in rows)
    return [name for _, name in table], [label for label, _ in table]


def same_kind(labels: dict[str, Labels], names: list[str] | None) -> dict[str, Labels]:
    """Read labels such as '7' as numbers, unless they are the class names."""
    words = {str(word) for part in labels.values() if part.dtype.kind == "U" for word in np.unique(part)}
    if all(word.isdecimal() and len(word) < 16 for word in words) and not (words and words <= set(names or ())):
        return {split: part.astype(np.int64) for split, part in labels.items()}
    if any(part.dtype.kind != "U" for part in labels.values()):
        raise RapfError("One split is labelled with names and the other with numbers. Label both in one way.")
    return labels


def find_classes(
    labels: dict[str, Labels], names: list[str] | None, numbers: list[int] | None, texts: int | None
) -> Classes:
    """Match the labels to `names`, which `numbers` may number, or else to the `texts` rows of text features."""
    trained, values = np.unique(labels["train"]), np.unique(np.concatenate(list(labels.values())))
    limits.CLASSES.check(len(values), "The list of labels")
    count = len(names) if names is not None else texts
    if values.dtype.kind == "U":
        rows = _by_name(values, names, texts)
    elif numbers is not None:
        rows = _look_up(values, numbers)
    elif len(trained) < len(values) and count in (None, len(trained)):
        rows = np.arange(len(values))  # refused below
        names = None
    else:
        rows = _by_number(values, count, {len(part) for part in labels.values()})
    order = np.argsort(rows)
    values, rows = values[order], rows[order]
    ids = tuple(map(str, rows if values.dtype.kind == "U" and names else values))
    classes = Classes(values, rows, ids, tuple(names[row] for row in rows) if names else ids)
    if untrained := [classes.names[c] for c in np.flatnonzero(~np.isin(values, trained))]:
        raise RapfError(
            f"These classes have no training rows: {some(untrained)}. "
            "Check that both splits are labelled in one way; then add rows, or remove the classes."
        )
    if spoilt := [
        label for label, name in zip(ids, classes.names, strict=True) if not name.strip() or "\ufffd" in name
    ]:
        log.warning("These classes' names are empty, or are bytes that are not UTF-8: %s.", some(spoilt))
    if count is not None and (absent := np.setdiff1d(np.arange(count), rows).tolist()):
        log.warning("These classes have no rows and are left out: %s.", some(names[c] if names else c for c in absent))
    if values.dtype.kind != "U" and not np.array_equal(values, np.arange(len(values))):
        log.info("The labels %s become the classes 0 to %d, in that order.", some(values), len(values) - 1)
    return classes


def _by_name(values: Labels, names: list[str] | None, texts: int | None) -> Integers:
    if names is None and texts is not None:
        raise RapfError(
            "The labels are strings, so nothing says which row of the text features is which class's. "
            "Add an array `names` in the order of those rows."
        )
    return np.arange(len(values)) if names is None else _look_up(values, names)


def _look_up(values: Labels, listed: list[Any]) -> Integers:
    rows = {key: row for row, key in enumerate(listed)}
    if repeated := {key for row, key in enumerate(listed) if rows[key] != row}:
        raise RapfError(
            f"The names repeat {some(sorted(repeated))}, so labels cannot be matched. List each class once."
        )
    if unknown := [value for value in values.tolist() if value not in rows]:
        raise RapfError(
            f"These labels are not among the names: {some(unknown)}. "
            "Give each row its class's name as it is listed, or its position in that list."
        )
    return np.array([rows[value] for value in values.tolist()])


def _by_number(values: Integers, count: int | None, split_rows: set[int]) -> Integers:
    """With as many labels as classes, they correspond in order. With gaps from 0 on, labels are positions."""
    if count is None or count == len(values):
        return np.arange(len(values))
    has_gaps = values[-1] >= len(values)
    if values[0] == 0 and has_gaps and values[-1] < count and count not in (*split_rows, sum(split_rows)):
        return values
    raise RapfError(
        f"There are {len(values):,} different labels, from {values[0]} to {values[-1]}, but names or text features "
        f"for {count:,} classes, so it is not clear which is whose. Keep one for each label, in the labels' order."
    )
