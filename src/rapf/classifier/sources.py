"""What a model learns from: rows of images or of a cache, and which of their classes it knows.

Each row has digests, by which a repeat is known.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache import limits
from rapf.cache.container import has_format
from rapf.cache.embeddings import Backbone, Cache, Embeddings, Floats, Integers
from rapf.cache.extras import Extra
from rapf.cache.hdf5 import CACHE, read_cache
from rapf.classifier.layers import made_up_rows, usual_layers
from rapf.classifier.learners import check_mergeable, first_trainer, method_of, uses_text
from rapf.classifier.model import ENTRY, KnownClass, Model, ModelHeader, Seen
from rapf.classifier.options import ClassifierOptions
from rapf.errors import RapfError, some
from rapf.extract.encode import Encoder, Shard
from rapf.extract.folders import read_folder
from rapf.extract.image_lists import TABLE_ENDINGS, WORKBOOK_ENDINGS, read_table
from rapf.extract.images import IMAGE_TYPES, GivenImage, ImageSet, Item, digests, labelled_images
from rapf.extract.options import DESCRIPTION, EncoderOptions, Wanted
from rapf.extract.pipeline import encode_to_memory
from rapf.extract.recorded import recorded_options
from rapf.extract.text_tables import read_class_names
from rapf.files import PathLike, fingerprint, user_path
from rapf.terminal import log

Source = PathLike | Cache | Iterable[GivenImage] | Iterable[tuple[GivenImage, Any]]

_HOW_MATCHED = "To be one class, they need the same folder name or, if imported, the same entry in `names`."


@dataclass(frozen=True)
class HashedRows:
    features: Floats  # [rows, width]
    labels: Integers  # [rows], positions in the data's classes
    digests: Integers  # [rows, 2]: of the image's file, and of the row. Imported rows have the second twice
    extras: Mapping[str, Extra] = field(default_factory=dict)  # their views and layers, if they have any
    layer_names: tuple[str, ...] = ()

    @property
    def layers(self) -> Floats | None:
        return self.extras["layers"].read() if "layers" in self.extras else None

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "HashedRows":
        extras = {name: extra.take(np.flatnonzero(chosen)) for name, extra in self.extras.items()}
        return HashedRows(self.features[chosen], self.labels[chosen], self.digests[chosen], extras, self.layer_names)

    def with_layers(self, names: tuple[str, ...], layers: Floats | None) -> "HashedRows":
        """Return the rows with these layers in place of their own."""
        extras = {name: extra for name, extra in self.extras.items() if name != "layers"}
        if layers is not None:
            extras["layers"] = Extra.of(layers)
        return replace(self, extras=extras, layer_names=names)

    def embeddings(self, classes: Sequence[KnownClass], backbone: Backbone) -> Embeddings:
        """Return them as a learner takes them, as yet without text."""
        ids, names = tuple(c.id for c in classes), tuple(c.name for c in classes)
        return Embeddings(self.features, self.labels, ids, names, None, backbone, self.extras, self.layer_names)

    def entries(self, tasks: Integers | int) -> Seen:
        """Return them as a model records them, once their labels are its numbers."""
        new = np.empty(len(self.labels), ENTRY)
        new["digests"], new["class"], new["task"], new["margin"] = self.digests, self.labels, tasks, np.inf
        return new


def no_rows(header: ModelHeader) -> HashedRows:
    features, layers = made_up_rows(header, 0)
    rows = HashedRows(features, np.empty(0, np.int64), np.empty((0, 2), np.int64))
    return rows.with_layers(header.layer_names, layers)


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    classes: tuple[KnownClass, ...]
    train: HashedRows
    test: HashedRows
    backbone: Backbone | None  # None if no image had to be encoded
    encoder: EncoderOptions | None  # None for imported features
    cache: Cache | None = None  # None for images
    skipped: list[tuple[int, int]] = field(default_factory=list)  # (digest, label) of images known before encoding
    unreadable: tuple[str, ...] = ()


def read_source(source: Source, labels: Iterable[Any] | None = None) -> ImageSet | Cache:
    """Read a cache, or list the images of a folder, of a table, or of a list, with `labels` or as pairs."""
    if labels is not None:
        if isinstance(source, (*IMAGE_TYPES, Cache)) or isinstance(labels, str) or not isinstance(labels, Iterable):
            raise RapfError("Labels go with a list of images. Give two lists, or a folder, table or cache alone.")
        images, labels = list(source), list(labels)
        if len(images) != len(labels):
            raise RapfError(f"There are {len(images):,} images and {len(labels):,} labels. Give one for each image.")
        return labelled_images(zip(images, labels, strict=True), "The list")  # type: ignore[arg-type]
    if isinstance(source, Cache):
        return source.identified()
    if not isinstance(source, str | os.PathLike):
        return labelled_images(source if isinstance(source, Iterable) else [source], "The list")  # type: ignore[arg-type]
    path = user_path(source)
    if path.is_dir():
        return read_folder(path, adding=True)
    if _is_table(path):
        return read_table(path)
    if not path.exists():
        raise RapfError(f"There is no folder or cache at {path}. Check the path.")
    return read_cache(path)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (*TABLE_ENDINGS, *WORKBOOK_ENDINGS) and not has_format(path, CACHE)


def read_unlabelled(source: Source | GivenImage) -> ImageSet | Cache:
    """Read a source whose labels do not matter, which may then be one image, or a list of images alone."""
    if isinstance(source, Cache):
        return read_source(source)
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if not path.is_file() or _is_table(path) or has_format(path, CACHE):
            return read_source(path)
    given = [source] if isinstance(source, IMAGE_TYPES) or not isinstance(source, Iterable) else source
    pairs: list[Any] = [(each, "image") if isinstance(each, IMAGE_TYPES) else each for each in given]
    return labelled_images(pairs, "The list")


def training_data(
    read: ImageSet | Cache,
    model: Model | None,
    options: ClassifierOptions,
    class_file: PathLike | None = None,
    *,
    only_new: bool = False,
    scratch: Path | None = None,
) -> TrainingData:
    """Take a cache's rows, or encode images: all, or `only_new` ones. An encoding resumes from `scratch`."""
    if not isinstance(read, Cache):
        return _from_images(read, class_file, model, options, scratch, only_new)
    if class_file:
        raise RapfError("A cache has its own class names. Leave out --class-file.")
    return TrainingData(
        classes=cache_classes(read),
        train=hashed_rows(read.train),
        test=hashed_rows(read.test),
        backbone=read.train.backbone,
        encoder=recorded_options(read),
        cache=read,
    )


def cache_classes(cache: Cache) -> tuple[KnownClass, ...]:
    train, is_imported = cache.train, cache.train.backbone.weights_sha256 is None
    of_folders = cache.provenance.source is not None
    return identify(train.ids, train.names, cache.sha256 if is_imported else None, folders=of_folders)


def hashed_rows(split: Embeddings) -> HashedRows:
    of_rows = _row_digests(split.features)
    of_files = _as_numbers(split.extras["digests"].read()) if split.has("digests") else of_rows
    extras = {name: split.extras[name] for name in ("views", "layers") if split.has(name)}
    return HashedRows(split.features, split.labels, np.stack([of_files, of_rows], axis=1), extras, split.layer_names)


def _from_images(
    images: ImageSet,
    class_file: PathLike | None,
    model: Model | None,
    options: ClassifierOptions,
    scratch: Path | None,
    only_new: bool,
) -> TrainingData:
    """Whatever can be refused is refused before the encoding."""
    encoders = options.loader.get(model.header if model else None)
    names = read_class_names(user_path(class_file), images.ids, spare=True) if class_file else images.names
    classes = identify(images.ids, names, folders=True)
    seen = set(model.seen["digests"].ravel().tolist() if model and only_new else ())
    hashed = _hashed(images.train)
    new = [(item, digest) for item, digest in hashed if digest not in seen]
    skipped = [(digest, item.label) for item, digest in hashed if digest in seen]
    both = [*new, *_hashed(images.test)] if new else []

    backbone, encoded = None, Shard(np.empty((0, 0), np.float32), [])
    layer_names = model.header.layer_names if model else first_layers(encoders, options)
    if new and model:
        matched = match(model.header.classes, classes)
        if only_new:
            _check_no_descriptions(model.header)
            present = sorted({item.label for item, _ in new})
            check_mergeable(method_of(model.header, options), (matched[c] for c in present))
        backbone = options.loader.checked(model.header).backbone()
    elif new:
        with_text = uses_text(options, encoders.backbone().aligned, "text_model" in options.encoder)
        backbone = encoders.backbone(with_text=with_text)
    if new:
        encoded = encode_to_memory([item for item, _ in both], encoders, scratch, Wanted(layers=layer_names))

    read = [pair for pair, fault in zip(both, encoded.faults, strict=True) if not fault]
    labels = np.array([item.label for item, _ in read], np.int64)
    file_digests = np.array([digest for _, digest in read], np.int64)
    rows = HashedRows(encoded.features, labels, np.stack([file_digests, _row_digests(encoded.features)], axis=1))
    rows = rows.with_layers(layer_names, encoded.layers)
    is_train = np.arange(len(read)) < encoded.faults[: len(new)].count("")
    if not is_train.any() and not skipped:
        raise RapfError("No image could be read. Check their paths, or replace those images.")
    return TrainingData(
        classes=classes,
        train=rows[is_train],
        test=rows[~is_train],
        backbone=backbone,
        encoder=encoders.options.stored(),
        skipped=skipped,
        unreadable=tuple(filter(None, encoded.faults)),
    )


def first_layers(encoders: Encoder, options: ClassifierOptions) -> tuple[str, ...]:
    """Return the layers that a new model takes from its encoder: those that were asked for, or else the usual ones."""
    trainer = first_trainer(options)
    if options.layers is not None or not trainer.reads_layers:
        return options.layers or ()
    if names := usual_layers(encoders.image):
        log.info("%s reads the layers %s. Choose others with --layers.", trainer.method, ",".join(names))
    elif trainer.learner.inputs == "layers":
        raise RapfError(
            f"The method {trainer.method} reads the layers of a vision transformer (ViT), and {encoders.image.name} "
            "is none. Choose a ViT with --model, or another --method."
        )
    return names


def _check_no_descriptions(header: ModelHeader) -> None:
    if header.text_width and header.encoder and any(DESCRIPTION in each for each in header.encoder.templates):
        raise RapfError(
            "The model's text comes from descriptions of its classes, and images bring none. Make a cache of them with "
            "`rapf extract --descriptions` and the templates that `rapf info` shows for the model, and learn that."
        )


def _hashed(items: list[Item]) -> list[tuple[Item, int]]:
    return list(zip(items, _as_numbers(digests(items)).tolist(), strict=True))


def _as_numbers(file_digests: NDArray[np.uint8]) -> Integers:
    return np.ascontiguousarray(file_digests).view("<i8").ravel()


def _row_digests(features: Floats) -> Integers:
    """Return 64 bits of the SHA-256 of each row in float32."""
    return np.frombuffer(
        b"".join(hashlib.sha256(row.astype("<f4", order="C").data).digest()[:8] for row in features), "<i8"
    )


def identify(
    ids: Sequence[str], names: Sequence[str], imported: str | None = None, *, folders: bool = False
) -> tuple[KnownClass, ...]:
    """Give a source's classes ids that mean the same in any other source. `imported` is an imported cache's hash.

    A user's `folders` keep their names as ids, even in digits. Numeric labels mean nothing elsewhere, so those classes
    go by their names. A name that repeats matches only in sources with the same list of names, and an imported class
    with no name only in its own cache.
    """
    if imported is not None and _only_number(ids, names):
        ids = [f"{imported[:16]}/{position}" for position in range(len(names))]
    elif imported is not None or (not folders and all(class_id.isdecimal() for class_id in ids)):
        times, scope = Counter(names), fingerprint(list(names))[:16]
        ids = [name if times[name] == 1 else f"{scope}/{position}" for position, name in enumerate(names)]
    return tuple(KnownClass(class_id, name, name) for class_id, name in zip(ids, names, strict=True))


def _only_number(ids: Sequence[str], names: Sequence[str]) -> bool:
    """Say whether names just repeat the numeric labels, or count from 0 or 1. Others, such as years, are real."""
    if not all(re.fullmatch(r"-?\d+(\.0*)?", name) for name in names):
        return False
    numbers = [name.partition(".")[0] for name in names]
    counts = ({str(start + n) for n in range(len(names))} for start in (0, 1))
    return numbers == list(ids) or set(numbers) in counts


def match(known: Sequence[KnownClass], given: Sequence[KnownClass]) -> list[KnownClass]:
    """Return the known class that each given one is, or else the given one with a label that is not taken.

    Classes match by id. A class whose id is just its name also matches the only class of that name.
    A known id that class files have named in two ways is refused.
    """
    by_id, given_ids = {c.id: c for c in known}, {c.id for c in given}
    known_times, given_times = Counter(c.name for c in known), Counter(c.name for c in given)
    by_name = {c.name: c for c in known if known_times[c.name] == given_times[c.name] == 1 and c.id not in given_ids}
    _check_names([(by_id[new.id], new) for new in given if new.id in by_id])
    labels, reserved = {c.label for c in known}, {c.name for c in given}
    matched = []
    for new in given:
        namesake = by_name.get(new.name) if new.id == new.name or "/" not in new.id else None  # not if nameless
        if new.id in by_id:
            matched.append(by_id[new.id])
        elif namesake is not None and new.name in (new.id, namesake.id):
            matched.append(namesake)
        else:
            label, number = new.name, 1
            while label in labels or (number > 1 and label in reserved):
                label = f"{new.name} ({(number := number + 1)})"
            labels.add(label)
            matched.append(replace(new, label=label))
    return matched


def _check_names(pairs: list[tuple[KnownClass, KnownClass]]) -> None:
    named = [(old, new) for old, new in pairs if old.id not in (old.name, new.name) and not old.renamed]
    if renamed := [f"{a.id} was '{a.name}' and is now '{b.name}'" for a, b in named if _key(a.name) != _key(b.name)]:
        raise RapfError(
            f"The model knows these folders as other classes: {some(renamed, 3)}. Nothing was changed. "
            "Give a new class a folder name of its own, and a known class the name that it had."
        )


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def warn_of_additions(known: Sequence[KnownClass], added: Sequence[KnownClass]) -> None:
    """Refuse too many classes, and warn of separate ones whose names differ at most in case and punctuation."""
    limits.CLASSES.check(len(known) + len(added), "With these, the model")
    first = {_key(c.name): c.label for c in reversed(known)}
    for c in added:
        if other := first.get(_key(c.name)):
            log.warning("%s is added as a class of its own, beside %s. %s", c.label, other, _HOW_MATCHED)
