"""Features in memory: an embedding space, labelled rows in it, and a whole cache."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache.container import ArrayRecord
from rapf.cache.extras import CLASS_EXTRAS, IMAGE_EXTRAS, ROW_EXTRAS, Extra, unpacked_keys
from rapf.cache.on_disk import RowsOnDisk
from rapf.errors import RapfError, some
from rapf.files import fingerprint

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.int64]

# The arrays that `Embeddings` always holds in memory. extras.py lists the others.
ROW_ARRAYS = ("features", "labels")  # an entry for each row, stored as train/NAME and test/NAME
CLASS_ARRAYS = ("text",)  # an entry for each class, stored once as NAME

_CHANGED = " (changed in memory)"
_ROUNDING = 1e-5  # the most by which one prompt's unit feature differs from batch to batch, in any dimension


@dataclass(frozen=True)
class Backbone:
    """What identifies an embedding space. A fact that is not known is None."""

    model: str
    weights_sha256: str | None = None
    activation: str | None = None
    preprocessing: str | None = None
    precision: str | None = None
    text_model: str | None = None
    text_weights_sha256: str | None = None
    aligned: bool = False  # image and text features share one space


@dataclass(frozen=True)
class Place:
    """Where a dataset's images were when they were encoded."""

    path: str  # the user's folder, or the --root of a named dataset
    from_cache: str  # the same, relative to the cache's folder
    benchmark: str | None = None


@dataclass(frozen=True)
class Provenance:
    """Where a cache's rows came from."""

    dataset: str
    benchmark: str | None = None  # which of the paper's datasets, if read as one
    split: str | None = None  # how rows were divided into train and test
    test_images_sha256: str | None = None  # of the test images' names: equal splits have equal hashes
    templates: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()  # images left out
    caveats: dict[str, str] = field(default_factory=dict)  # how the data differ from the paper's, by topic
    images_key: str | None = None  # equal keys mean equal image features
    request_key: str | None = None  # equal keys mean that the same extraction was asked for
    created: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    source: str | None = None  # the user's folder of images, or the imported file; None for a named dataset
    folder_state: str | None = None  # a hash of the names, sizes and times of the images in `source`
    files: dict[str, str] = field(default_factory=dict)  # a stamp of each class, split or imported file, by path
    parts: tuple[tuple[str, int], ...] = ()  # of a concatenation: each dataset's name, and its number of classes
    copies_left_out: int | None = None  # training rows that were copies of test rows; None if they were not looked for
    model: str | None = None  # --model and --weights, with their paths in full, by which the encoder is found again
    weights: str | None = None
    text_model: str | None = None  # likewise, if the text is another model's
    view_seed: int | None = None  # of the views, if they were extracted
    descriptions: str | None = None  # the name of the file whose sentences fill {description} in the templates
    text_key: str | None = None  # equal keys mean equal text features and prompts
    places: tuple[Place, ...] = ()  # of its images, if it has their keys: one for each dataset
    folder_listing: str | None = None  # as `folder_state`, of names and sizes
    folder_content: str | None = None  # and of names and bytes, so that every copy has the same
    images_state: str | None = None  # a hash of the listed images' labels, paths, sizes and times
    images_content: str | None = None  # and of their labels, keys and bytes


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Rows of some classes. A split is one, and so is a task."""

    features: Floats  # [rows, image width], not normalised
    labels: Integers  # [rows], positions in `ids`
    ids: tuple[str, ...]  # [classes], unique
    names: tuple[str, ...]  # [classes], may repeat
    text: Floats | None  # [classes, text width]
    backbone: Backbone
    extras: Mapping[str, Extra] = field(default_factory=dict, repr=False)  # the properties below read these
    layer_names: tuple[str, ...] = ()  # such as cls10 and mean8
    lost_prompts: bool = False  # `text` is a mean of prompts that the cache did not keep

    @property
    def views(self) -> Floats | None:
        """[rows, views, image width]: the features of augmented images. Only training rows have them."""
        return self.extra("views")

    @property
    def layers(self) -> Floats | None:
        """[rows, layers, inner width]: tokens from within the image model."""
        return self.extra("layers")

    @property
    def prompts(self) -> Floats | None:
        """[classes, prompts, text width]: the unit features that `text` averages, padded with rows of zeros."""
        return self.extra("prompts")

    @property
    def images(self) -> list[str] | None:
        """[rows]: each image's path below the dataset's root, or its place in an archive."""
        return unpacked_keys(self.extras["images"].read()) if self.has("images") else None

    def has(self, name: str) -> bool:
        return name in self.extras

    def extra(self, name: str) -> NDArray[Any] | None:
        return self.extras[name].read() if self.has(name) else None

    def without(self, *names: str) -> "Embeddings":
        """Return the same rows without these extras."""
        kept = {name: extra for name, extra in self.extras.items() if name not in names}
        return replace(self, extras=kept, layer_names=self.layer_names if "layers" in kept else ())

    def take(self, rows: Integers) -> "Embeddings":
        """Return a copy of these rows, in the order given. The classes stay as they are."""
        arrays = {name: array[rows] for name, array in self.arrays(ROW_ARRAYS).items()}
        extras = {name: extra.take(rows) if name in ROW_EXTRAS else extra for name, extra in self.extras.items()}
        return replace(self, extras=extras, **arrays)

    def select(self, classes: Sequence[int], among: NDArray[np.bool_] | bool = True) -> "Embeddings":
        """Return a copy of these classes' rows `among` those marked, renumbered from 0 in the order given."""
        chosen = list(classes)
        position = np.full(len(self.ids), -1)
        position[chosen] = np.arange(len(chosen))
        labels = np.where(among, position[self.labels], -1)
        rows = replace(self, labels=labels).take(np.flatnonzero(labels >= 0))
        arrays = {name: array[chosen] for name, array in self.arrays(CLASS_ARRAYS).items()}
        extras = {name: extra.take(chosen) if name in CLASS_EXTRAS else extra for name, extra in rows.extras.items()}
        ids, names = tuple(self.ids[c] for c in chosen), tuple(self.names[c] for c in chosen)
        return replace(rows, ids=ids, names=names, extras=extras, **arrays)

    def arrays(self, names: Sequence[str]) -> dict[str, Any]:
        """Return those of the named arrays that are present."""
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def counts(self) -> Integers:
        """Return each class's number of rows."""
        return np.bincount(self.labels, minlength=len(self.ids))


@dataclass(frozen=True, eq=False)
class Cache:
    """Training and test rows: a verified file's, or a user's own."""

    path: Path
    sha256: str  # of the arrays, classes and backbone, so copies made at different times agree
    train: Embeddings = field(repr=False)
    test: Embeddings = field(repr=False)
    provenance: Provenance = field(repr=False)
    in_memory: bool = False  # no file holds these features

    def read_extras(self, names: Sequence[str]) -> None:
        """Read those of these arrays that it has, so that workers need not."""
        for split in self.train, self.test:
            for name in filter(split.has, names):
                split.extras[name].whole.read()

    def identified(self) -> "Cache":
        """Return this cache, or a copy under its true hash if it has been changed since it was hashed.

        The copy has no extras, since nothing says that they still belong to its rows and its text.
        """
        if splits_hash(self.train, self.test) == self.sha256:
            return self
        train, test = (split.without(*split.extras) for split in (self.train, self.test))
        check_splits(train, test)
        caveat = "The cache was changed in memory, after it was made."
        if lost := [name for name in self.train.extras if name not in IMAGE_EXTRAS]:
            caveat += f" So its {' and '.join(lost)} are left out: rapf.cache_from_arrays takes new ones."
        provenance = replace(
            self.provenance,
            dataset=self.provenance.dataset.removesuffix(_CHANGED) + _CHANGED,
            caveats=self.provenance.caveats | {"changed": caveat},
            copies_left_out=None,
        )
        return Cache(self.path, splits_hash(train, test), train, test, provenance, in_memory=True)


def content_hash(
    arrays: Mapping[str, ArrayRecord],
    ids: Sequence[str],
    names: Sequence[str],
    backbone: Backbone,
    layer_names: Sequence[str] = (),
) -> str:
    """Return a cache's identity. Stored results refer to it, so it must never change for a given file."""
    records = {name: [a.shape, a.dtype, a.sha256] for name, a in arrays.items() if _counts(name)}
    known = {name: fact for name, fact in asdict(backbone).items() if fact is not None}
    return fingerprint([records, list(map(str, ids)), list(map(str, names)), known, *layer_names])


def _counts(name: str) -> bool:
    return name.rpartition("/")[2] not in IMAGE_EXTRAS


def splits_hash(train: Embeddings, test: Embeddings) -> str:
    """Return the identity that a file of these splits would have."""
    arrays: dict[str, ArrayRecord] = {}
    for name, split in ("train", train), ("test", test):
        arrays |= {f"{name}/{key}": _record(array, f"{name}.{key}") for key, array in split.arrays(ROW_ARRAYS).items()}
        arrays |= {f"{name}/{key}": split.extras[key].record for key in ROW_EXTRAS if split.has(key) and _counts(key)}
    hashes = []
    for split in train, test:  # a file holds the classes once, but in memory each split has its own
        classes = {key: _record(array, key) for key, array in split.arrays(CLASS_ARRAYS).items()}
        classes |= {key: split.extras[key].record for key in CLASS_EXTRAS if split.has(key)}
        hashes.append(content_hash(arrays | classes, split.ids, split.names, split.backbone, split.layer_names))
    return hashes[0] if hashes[0] == hashes[1] else fingerprint(hashes)


def _record(array: object, name: str) -> ArrayRecord:
    if isinstance(array, RowsOnDisk):
        return array.record
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise RapfError(
            f"The cache's {name} is not a NumPy array of numbers. Make a cache of your own with rapf.cache_from_arrays."
        )
    return ArrayRecord.of(array)


def check_finite(rows: Floats, what: str) -> None:
    """Refuse NaN and infinity, naming the rows that hold them."""
    block = 16_384  # keeps the mask small
    bad = [
        start + row
        for start in range(0, len(rows), block)
        for row in np.flatnonzero(~np.isfinite(rows[start : start + block]).all(axis=tuple(range(1, rows.ndim))))
    ]
    if bad:
        raise RapfError(
            f"The {what} hold NaN or infinite values, in row {some(bad)} (counting from 0). "
            "Remove those rows, or compute the features again in float32."
        )


def check_splits(train: Embeddings, test: Embeddings) -> None:
    """Refuse splits that no method could learn from and be scored on."""
    classes = len(train.ids)
    for name, split in (("training", train), ("test", test)):
        if split.features.ndim != 2 or 0 in split.features.shape:
            raise RapfError(
                f"The {name} features have the shape {split.features.shape}. Give a matrix with a row for each image."
            )
        if split.labels.shape != (len(split.features),):
            raise RapfError(
                f"There are {len(split.features):,} {name} rows, but the labels have the shape "
                f"{split.labels.shape}. Give one label a row."
            )
        if split.labels.min() < 0 or split.labels.max() >= classes:
            raise RapfError(
                f"The {name} labels run from {split.labels.min()} to {split.labels.max()}, but there are "
                f"{classes} classes. Number them from 0 to {classes - 1}."
            )
        check_finite(split.features, f"{name} features")
    if train.features.shape[1] != test.features.shape[1]:
        raise RapfError(
            f"Training features are {train.features.shape[1]} wide and test features {test.features.shape[1]}. "
            "Compute both with one model."
        )
    if empty := [train.names[c] for c in np.flatnonzero(train.counts() == 0)]:
        raise RapfError(f"These classes have no training rows: {some(empty)}. Add rows, or remove the classes.")
    if train.text is not None:
        _check_text(train, train.text)


def check_told_apart(names: tuple[str, ...], text: Floats, encoder: str, remedy: str) -> None:
    """Refuse one unit feature for two names. Classes may share a name, in any case: ImageNet has two cardigans."""
    from scipy.spatial import KDTree  # slow to import

    rows = list({" ".join(name.casefold().replace("_", " ").split()): row for row, name in enumerate(names)}.values())
    distances, _ = KDTree(text[rows]).query(text[rows], k=[2], p=np.inf, distance_upper_bound=_ROUNDING)
    if alike := [names[row] for row, distance in zip(rows, distances[:, 0], strict=True) if distance < _ROUNDING]:
        raise RapfError(
            f"{encoder} cannot tell these classes apart, since each gets the same text feature as another: "
            f"{some(alike)}. {remedy}"
        )


def _check_text(split: Embeddings, text: Floats) -> None:
    if text.ndim != 2 or len(text) != len(split.ids):
        raise RapfError(
            f"The text features have the shape {text.shape}, but there are {len(split.ids)} classes. "
            "Give one row a class."
        )
    check_finite(text, "text features")
    if zero := [split.names[c] for c in np.flatnonzero(~text.any(axis=1))]:
        raise RapfError(f"The text features of {some(zero)} are all zeros. Encode those names again.")
    if split.backbone.aligned and text.shape[1] != split.features.shape[1]:
        raise RapfError(
            f"Image features {split.features.shape[1]} wide and text features {text.shape[1]} wide "
            "cannot share a space. Leave out --aligned."
        )


def encoder_name(backbone: Backbone) -> str:
    if backbone.weights_sha256 is None:
        return "imported features"
    return f"{backbone.model} (sha256 {backbone.weights_sha256[:12]})"


def activation(backbone: Backbone) -> str | None:
    """A timm model records an activation only where it is not the one that its name builds."""
    return "QuickGELU" if re.match(r"timm/\w+_quickgelu_", backbone.model) else backbone.activation


def image_difference(own: Backbone, other: Backbone) -> str | None:
    """Name the other image encoder and how it differs, if it does. Imported features match only their like."""
    if own.weights_sha256 != other.weights_sha256:
        difference = "" if None in (own.weights_sha256, other.weights_sha256) else ": the weights differ"
    elif activation(own) != activation(other):
        difference = f": the activation is {activation(other) or 'GELU'}, not {activation(own) or 'GELU'}"
    elif not _same_preprocessing(own.preprocessing, other.preprocessing):
        difference = ": the preprocessing differs"
    else:
        return None
    return encoder_name(other) + difference


def _same_preprocessing(own: str | None, other: str | None) -> bool:
    """Compare the settings that both have, since a library's next release may record more of them."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        first, second = json.loads(own or ""), json.loads(other or "")
        if shared := first.keys() & second.keys():
            return all(first[key] == second[key] for key in shared)
    return own == other


def check_same_encoders(first: Cache, other: Cache) -> None:
    """Refuse two caches whose rows or text features could not stand side by side."""
    ours, theirs = first.test, other.test
    if difference := image_difference(ours.backbone, theirs.backbone):
        fault = f"one is of {encoder_name(ours.backbone)}, and the other of {difference}"
    elif ours.features.shape[1] != theirs.features.shape[1]:
        fault = f"their image features are {ours.features.shape[1]} and {theirs.features.shape[1]} wide"
    elif _text_encoder(ours) != _text_encoder(theirs):
        fault = (
            "only one has text features" if (ours.text is None) != (theirs.text is None) else "their text models differ"
        )
    elif ours.backbone.weights_sha256 is None and not 1 / 3 < _length(ours) / _length(theirs) < 3:
        fault = f"their rows are about {_length(ours):.3g} and {_length(theirs):.3g} long"  # all that imports show
    else:
        return
    raise RapfError(
        f"{first.path} and {other.path} come from different encoders: {fault}. Compute both in the same way."
    )


def _text_encoder(rows: Embeddings) -> tuple[str | None, int] | None:
    return None if rows.text is None else (rows.backbone.text_weights_sha256, rows.text.shape[1])


def _length(rows: Embeddings) -> float:
    return float(np.linalg.norm(rows.features[:1000].astype(np.float32), axis=1).mean()) or 1.0
