"""The model file, as docs/formats.md describes it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, NonNegativeInt, PositiveInt, TypeAdapter, with_config

from rapf import files
from rapf.cache import container, limits
from rapf.cache.container import ArrayRecord, Format
from rapf.cache.embeddings import Backbone, Floats
from rapf.classifier.seen import ENTRY, UNKNOWN_LESSON, Seen, as_bytes, from_bytes, from_version_2
from rapf.errors import RapfError
from rapf.extract.options import EncoderOptions

MODEL = Format(
    "model",
    version=3,
    if_absent="Check the path, or make one with `rapf learn`.",
    if_foreign="It was left as it is. Name a file that `rapf learn` made, or a new one for it to make.",
)
CALIBRATED_METHOD = "auto"  # the others' scores are not fitted to be probabilities
_LEAST_HELD_OUT = 20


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
    exact_patches: bool = False  # an open_clip ViT embeds them in float32. Older models go on as they began
    classes: tuple[KnownClass, ...] = ()
    history: tuple[dict[str, int | float], ...] = ()
    created: str = ""
    updated: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    layout: dict[str, Any] | None = None  # how the arrays make up the learner. Version 1 has none
    last_change: LastChange | None = None
    arrays: dict[str, ArrayRecord] = field(default_factory=dict)

    def now(self) -> "ModelHeader":
        """Return the header of a model that has just changed."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        versions = {name: version(name) for name in ("rapf", "torch")}
        return replace(self, created=self.created or time, updated=time, versions=versions, last_change=None)

    @property
    def calibrated(self) -> bool:
        """Whether the confidences were fitted on enough held-out rows, to which every class could lend."""
        rows = [c.rows for c in self.classes]
        if self.method != CALIBRATED_METHOD or min(rows, default=0) < 2:
            return False
        held_out = sum(figures.get("held_out_rows", 0) for figures in self.history)
        opposed = min(sum(rows), 2 * (sum(rows) - max(rows)))  # a class's rows count only against as many of others
        return min(held_out, opposed) >= _LEAST_HELD_OUT


_HEADER = TypeAdapter(ModelHeader)


@dataclass(frozen=True, eq=False)
class Model:
    """A model in memory. It never changes: learning makes another."""

    header: ModelHeader
    state: dict[str, NDArray[Any]]  # the learner's
    seen: Seen
    sums: Floats | None = None  # [classes, width]: of the unit rows, for familiarity, unless the learner has its own
    undo: dict[str, NDArray[Any]] = field(default_factory=dict)  # what it takes to go back over the last change

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return all but those of `undo`, by their names in the file."""
        own: dict[str, NDArray[Any]] = {"seen": as_bytes(self.seen)} | (
            {} if self.sums is None else {"sums": self.sums}
        )
        return own | {f"state/{name}": array for name, array in self.state.items()}


def blank_model(header: ModelHeader) -> Model:
    """Return a model with these settings that has learned nothing."""
    return Model(replace(header, classes=(), history=(), layout=None, last_change=None), {}, np.empty(0, ENTRY))


def read_header(path: Path) -> ModelHeader:
    """Describe a model without reading its arrays."""
    with container.opened(path, MODEL) as file:
        return _HEADER.validate_json(container.verified_header(file))


def read_model(path: Path) -> Model:
    """Read a model, and verify every byte of its contents."""
    with container.opened(path, MODEL) as file:
        header = _HEADER.validate_json(container.verified_header(file))
        limits.CLASSES.check(len(header.classes), path)
        limits.WIDTH.check(max(header.width, header.text_width or 0), path)
        return model_of(header, container.verified_arrays(file, header.arrays))


def model_of(header: ModelHeader, arrays: dict[str, NDArray[Any]]) -> Model:
    """Put a model together from the arrays of a file of any version."""

    def under(prefix: str) -> dict[str, NDArray[Any]]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    stored, rows = arrays["seen"], [c.rows for c in header.classes]
    is_older = stored.dtype == np.int64 and stored.shape[1:] == (2,) and np.isin(stored[:, 1], range(len(rows))).all()
    seen = from_version_2(stored, rows, header.history) if is_older else from_bytes(stored)
    _check_consistent(model := Model(header, under("state/"), seen, arrays.get("sums"), under("undo/")))
    return model


def _check_consistent(model: Model) -> None:
    """Checksums show that a file is as it was written, not that rapf wrote it."""
    classes, seen, sums = model.header.classes, model.seen, model.sums
    if not classes or not len(classes) == len({c.id for c in classes}) == len({c.label for c in classes}):
        raise ValueError("its classes are missing or repeated")
    if not np.isin(seen["class"], range(len(classes))).all():
        raise ValueError("its record of learned images does not fit its classes")
    if not np.isin(seen["lesson"], range(UNKNOWN_LESSON, len(model.header.history))).all():
        raise ValueError("its record of learned images does not fit its lessons")
    if sums is not None and (sums.dtype.name, *sums.shape) != ("float32", len(classes), model.header.width):
        raise ValueError("its sums of rows do not fit its classes")
    if any(np.isnan(array).any() for array in model.state.values()):
        raise ValueError("it holds NaN")


def write_model(path: Path, model: Model) -> str:
    """Replace the file at `path` atomically, and return its revision."""
    arrays = model.arrays() | {f"undo/{name}": array for name, array in model.undo.items()}
    with container.create(path, MODEL) as file:
        records = {name: container.write_array(file, name, array) for name, array in arrays.items()}
        container.write_header(file, _HEADER.dump_json(header := replace(model.header, arrays=records)))
    return revision(header)


def revision(header: ModelHeader) -> str:
    """Return a text that differs between any two saved models that differ."""
    return _HEADER.dump_json(header).decode()


def stored_revision(path: Path) -> str | None:
    """Return the revision of the model at `path`, or None if nothing is there. Anything else is refused."""
    return revision(read_header(path)) if path.exists() else None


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
