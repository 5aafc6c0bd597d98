"""A model: its header, its record of learned images, what undoes its last change, and its file."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, NonNegativeInt, PositiveInt, TypeAdapter, with_config

from rapf import files, upgrade
from rapf.cache import container, limits
from rapf.cache.container import ArrayRecord, Format
from rapf.cache.embeddings import Backbone, Floats, Integers
from rapf.errors import RapfError
from rapf.extract.options import EncoderOptions

MODEL = Format(
    "model",
    version=4,
    if_absent="Check the path, or make one with `rapf learn`.",
    if_foreign="It was left as it is. Name a file that `rapf learn` made, or a new one for it to make.",
)
_LEAST_HELD_OUT = 20

# An image's entry in the record: the digests of its file and of its row, its class, and its task's place in the
# history. The margin is its resemblance while held out, less its class's usual one. It is infinite if there is none.
ENTRY = np.dtype([("digests", "<i8", 2), ("class", "<i4"), ("task", "<i4"), ("margin", "<f4")])
UNKNOWN_TASK = -1

Seen = NDArray[np.void]  # [images] of ENTRY, in the order in which they were learned
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class KnownClass:
    id: str  # by which a later folder or cache is matched to it
    name: str  # in its prompt; may repeat
    label: str  # in predictions; unique
    rows: NonNegativeInt = 0
    renamed: bool = False  # then sources may still give its id with its old name
    by_name: bool = False  # it was added by its name alone, so it stays when it loses its rows


@dataclass(frozen=True)
class LastChange:
    what: str
    before: "ModelHeader"


@with_config(ConfigDict(ser_json_inf_nan="constants"))
@dataclass(frozen=True, kw_only=True)
class ModelHeader:
    """All of a model but its arrays."""

    method: str
    method_version: int
    method_source: str | None = None  # how a user's own class was named. It is shown, and never imported
    method_code: str | None = None
    params: dict[str, Any]
    seed: NonNegativeInt
    keeps_rows: bool
    backbone: Backbone
    width: PositiveInt
    text_width: PositiveInt | None  # None if the method does without text
    encoder: EncoderOptions | None  # None for imported features
    layer_names: tuple[str, ...] = ()  # the inner layers that it reads
    layer_width: PositiveInt | None = None
    run: str | None = None  # the dataset and scenario, if it began as a run's model
    run_cache: str | None = None  # the hash of that run's cache, until the model changes
    classes: tuple[KnownClass, ...] = ()
    history: tuple[dict[str, int | float], ...] = ()
    created: str = ""
    updated: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    layout: dict[str, Any] | None = None  # how the arrays make up a user's learner. A built-in one needs none
    last_change: LastChange | None = None
    arrays: dict[str, ArrayRecord] = field(default_factory=dict)

    def now(self) -> "ModelHeader":
        """Return the header of a model that has just changed."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        versions = {name: version(name) for name in ("rapf", "torch")}
        created = self.created or time
        return replace(self, created=created, updated=time, versions=versions, last_change=None, run_cache=None)

    @property
    def calibrated(self) -> bool:
        """Whether the method records enough `held_out_rows`, from every class, to have fitted its confidences on."""
        rows = [c.rows for c in self.classes]
        if min(rows, default=0) < 2:
            return False
        held_out = sum(metrics.get("held_out_rows", 0) for metrics in self.history)
        opposed = min(sum(rows), 2 * (sum(rows) - max(rows)))  # a class's rows count only against as many of others
        return min(held_out, opposed) >= _LEAST_HELD_OUT


_HEADER = TypeAdapter(ModelHeader)


@dataclass(frozen=True, eq=False)
class Model:
    """A model in memory. It never changes: learning makes another."""

    header: ModelHeader
    state: Arrays  # the learner's
    seen: Seen
    sums: Floats | None = None  # [classes, width]: of the unit rows, for familiarity, unless the learner has its own
    previous: "Model | Callable[[], Model] | None" = None  # before the last change. A file's is rebuilt on demand

    def arrays(self) -> Arrays:
        """Return its arrays by their names in the file."""
        arrays: Arrays = {"seen": self.seen.view(np.uint8).reshape(len(self.seen), ENTRY.itemsize)}
        if self.sums is not None:
            arrays["sums"] = self.sums
        return arrays | {f"state/{name}": array for name, array in self.state.items()}

    def find(self, digests: Integers) -> Integers:
        """Return the place in `seen` of each of [rows, 2] digests, or -1 for a row that has not been learned."""
        places = {digest: place for place, pair in enumerate(self.seen["digests"].tolist()) for digest in pair}
        return np.array([places.get(file, places.get(row, -1)) for file, row in digests.tolist()], np.int64)

    def with_undo(self, before: "Model", change: str) -> "Model":
        """Return the model, able to go back to `before`. `change` says what led from one to the other."""
        before = before.without_undo()
        return replace(
            self, header=replace(self.header, last_change=LastChange(change, before.header)), previous=before
        )

    def without_undo(self) -> "Model":
        return replace(self, header=replace(self.header, last_change=None), previous=None)

    def undone(self) -> "Model":
        """Return the model from before its last change, bit for bit. It keeps the place of an encoder that moved."""
        if self.previous is None:
            raise RapfError(
                "There is nothing to undo. A model keeps only its last change, and none from its first task, from an "
                "undo or from rapf 0.1. Use `rapf forget`, or make the model anew."
            )
        before = self.previous() if callable(self.previous) else self.previous
        return replace(before, header=replace(before.header, encoder=self.header.encoder))


def blank_model(header: ModelHeader) -> Model:
    """Return a model with these settings that has learned nothing."""
    header = replace(header, classes=(), history=(), layout=None, last_change=None, run=None)
    return Model(header, {}, np.empty(0, ENTRY))


def read_header(path: Path) -> ModelHeader:
    with container.opened(path, MODEL) as file:
        return _HEADER.validate_json(container.verified_header(file))


def read_model(path: Path) -> Model:
    """Read a model of any version, and verify every byte of its contents."""
    with container.opened(path, MODEL) as file:
        text, stored_as = container.verified_header(file), int(file.attrs["format_version"])
        header = _HEADER.validate_json(text)
        limits.CLASSES.check(len(header.classes), path)
        limits.WIDTH.check(max(header.width, header.text_width or 0, header.layer_width or 0), path)
        arrays = container.verified_arrays(file, header.arrays)
        try:
            model = _model_of(header, arrays, stored_as)
        except IndexError as error:
            raise ValueError("its arrays do not fit each other") from error
    if header.last_change is None:
        return model
    return replace(model, previous=partial(_rebuilt, header.last_change.before, arrays, stored_as))


def _model_of(header: ModelHeader, arrays: Arrays, stored_as: int) -> Model:
    """Put a model together from a file's contents. Checksums show that those are as written, not that they fit."""
    if stored_as < MODEL.version:
        fields, arrays = upgrade.model(json.loads(_HEADER.dump_json(header)), arrays, stored_as)
        header = _HEADER.validate_json(json.dumps(fields))
    state = {name.removeprefix("state/"): array for name, array in arrays.items() if name.startswith("state/")}
    classes, sums = header.classes, arrays.get("sums")
    if not classes or not len(classes) == len({c.id for c in classes}) == len({c.label for c in classes}):
        raise ValueError("its classes are missing or repeated")
    if arrays["seen"].dtype != np.uint8 or arrays["seen"].shape[1:] != (ENTRY.itemsize,):
        raise ValueError("its record of learned images has the wrong shape")
    seen = arrays["seen"].view(ENTRY)[:, 0]
    if not np.isin(seen["class"], range(len(classes))).all():
        raise ValueError("its record of learned images does not fit its classes")
    if not np.isin(seen["task"], range(UNKNOWN_TASK, len(header.history))).all():
        raise ValueError("its record of learned images does not fit its history")
    if sums is not None and (sums.dtype.name, *sums.shape) != ("float32", len(classes), header.width):
        raise ValueError("its sums of rows do not fit its classes")
    if any(np.isnan(array).any() for array in state.values()):
        raise ValueError("it holds NaN")
    return Model(header, state, seen, sums)


def write_model(path: Path, model: Model) -> bytes:
    """Replace the file at `path` atomically, and return its revision."""
    header, arrays = model.header, model.arrays()
    if header.last_change:
        before = model.undone()
        records = {name: ArrayRecord.of(array) for name, array in before.arrays().items()}
        header = replace(header, last_change=replace(header.last_change, before=replace(before.header, arrays=records)))
        arrays |= _undo_arrays(before.arrays(), arrays)
    with container.create(path, MODEL) as file:
        records = {name: container.write_array(file, name, array) for name, array in arrays.items()}
        container.write_header(file, text := _HEADER.dump_json(replace(header, arrays=records)))
    return text


def _undo_arrays(before: Arrays, after: Arrays) -> Arrays:
    """Return what a file keeps of the model from before: only the rows that the change replaced."""
    kept: Arrays = {}
    for name, old in before.items():
        in_old, in_new = _common_rows(old, after.get(name))
        if in_old.any():
            kept |= {f"undo/rows/{name}": old[~in_old], f"undo/in_old/{name}": in_old, f"undo/in_new/{name}": in_new}
        else:
            kept[f"undo/rows/{name}"] = old
    return kept


def _common_rows(old: NDArray[Any], new: NDArray[Any] | None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Mark rows of each array such that old[in_old] is new[in_new]."""
    none = np.zeros(0, bool), np.zeros(0, bool)
    if new is None or min(old.ndim, new.ndim) < 2 or (old.dtype, old.shape[1:]) != (new.dtype, new.shape[1:]):
        return none
    old_keys, new_keys = ([hash(row.tobytes()) for row in array] for array in (old, new))
    once_in_old, once_in_new = ([key for key, n in Counter(keys).items() if n == 1] for keys in (old_keys, new_keys))
    common = np.intersect1d(np.array(once_in_old, np.int64), np.array(once_in_new, np.int64))
    in_old, in_new = np.isin(old_keys, common), np.isin(new_keys, common)
    return (in_old, in_new) if old[in_old].tobytes() == new[in_new].tobytes() else none


def _rebuilt(header: ModelHeader, stored: Arrays, stored_as: int) -> Model:
    """Return the model from before a file's last change, given that model's header and the file's arrays."""
    arrays = {}
    try:
        for name, record in header.arrays.items():
            old = stored[f"undo/rows/{name}"]
            if (in_old := stored.get(f"undo/in_old/{name}")) is not None:
                both = np.concatenate([old, stored[name][stored[f"undo/in_new/{name}"]]])
                old = np.empty_like(both)
                old[in_old.argsort(kind="stable")] = both
            if ArrayRecord.of(old) != record:
                raise ValueError(name)
            arrays[name] = old
        return _model_of(header, arrays, stored_as)
    except (LookupError, ValueError, TypeError) as error:
        raise RapfError("The model's record of its last change is damaged. Copy the model again.") from error


def stored_revision(path: Path) -> bytes | None:
    """Return the file's header, which changes with every update, or None if there is no file. Refuse a non-model."""
    if not path.exists():
        return None
    with container.opened(path, MODEL) as file:
        return container.verified_header(file)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def check_writable(path: Path) -> None:
    """Refuse, before any work is done, a place that a model could not be saved to."""
    target = real_path(path)
    folder = next(parent for parent in target.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)) or (target.exists() and not os.access(target, os.W_OK)):
        raise RapfError(f"{path} cannot be written. Make it and its folder writable, or use a copy elsewhere.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other writers of this model waiting, by whichever link they name it. Readers need no lock."""
    target = real_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.acquire(target.with_name(f".{target.name[:60]}.lock"), f"updating {path}"):
        yield
