"""Going back one change. Of the model from before, only the rows of arrays that the change replaced are kept."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache.container import ArrayRecord
from rapf.classifier.model import LastChange, Model, model_of
from rapf.errors import RapfError


def with_undo(after: Model, before: Model, change: str) -> Model:
    """Return `after`, able to go back to `before`. `change` says what led from one to the other."""
    old_arrays, new_arrays = before.arrays(), after.arrays()
    kept: dict[str, NDArray[Any]] = {}
    for name, old in old_arrays.items():
        in_old, in_new = _common_rows(old, new_arrays.get(name))
        if in_old.any():
            kept |= {f"rows/{name}": old[~in_old], f"in_old/{name}": in_old, f"in_new/{name}": in_new}
        else:
            kept[f"rows/{name}"] = old
    records = {name: ArrayRecord.of(array) for name, array in old_arrays.items()}
    recorded = LastChange(change, replace(before.header, last_change=None, arrays=records))
    return replace(after, header=replace(after.header, last_change=recorded), undo=kept)


def without_undo(model: Model) -> Model:
    return replace(model, header=replace(model.header, last_change=None), undo={})


def last_change(model: Model) -> LastChange:
    if model.header.last_change is None:
        raise RapfError(
            "There is nothing to undo. A model keeps only its last change, and none from its first lesson, from an "
            "undo or from rapf 0.1. Use `rapf forget`, or make the model anew."
        )
    return model.header.last_change


def undone(model: Model) -> Model:
    """Return the model as it was before its last change, bit for bit. It keeps the place of an encoder that moved."""
    header, now, arrays = last_change(model).before, model.arrays(), {}
    try:
        for name, record in header.arrays.items():
            old = model.undo[f"rows/{name}"]
            if (in_old := model.undo.get(f"in_old/{name}")) is not None:
                both = np.concatenate([old, now[name][model.undo[f"in_new/{name}"]]])
                old = np.empty_like(both)
                old[in_old.argsort(kind="stable")] = both
            if ArrayRecord.of(old) != record:
                raise ValueError(name)
            arrays[name] = old
        return model_of(replace(header, encoder=model.header.encoder), arrays)
    except (LookupError, ValueError, TypeError) as error:
        raise RapfError("The model's record of its last change is damaged. Copy the model again.") from error


def _common_rows(old: NDArray[Any], new: NDArray[Any] | None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Mark rows of each array such that old[in_old] is new[in_new]."""
    none = np.zeros(0, bool), np.zeros(0, bool)
    if new is None or min(old.ndim, new.ndim) < 2 or (old.dtype, old.shape[1:]) != (new.dtype, new.shape[1:]):
        return none
    old_keys, new_keys = ([hash(row.tobytes()) for row in array] for array in (old, new))
    common = np.intersect1d(_unrepeated(old_keys), _unrepeated(new_keys))
    in_old, in_new = np.isin(old_keys, common), np.isin(new_keys, common)
    return (in_old, in_new) if old[in_old].tobytes() == new[in_new].tobytes() else none


def _unrepeated(keys: list[int]) -> NDArray[np.int64]:
    values, times = np.unique(np.array(keys, np.int64), return_counts=True)
    return np.extract(times == 1, values)
