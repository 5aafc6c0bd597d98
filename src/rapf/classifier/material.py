"""What a model is taught from: rows of a folder or a cache, each with the digests by which a repeat is known."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapf.cache.embeddings import Backbone, Cache, Embeddings, Floats, Integers
from rapf.classifier.identity import identify
from rapf.classifier.model import EncoderOptions, KnownClass
from rapf.classifier.options import DEFAULT_ENCODER, UNPLACED
from rapf.extract.images import Item
from rapf.extract.shards import Shard
from rapf.files import file_hash


@dataclass(frozen=True)
class Rows:
    features: Floats  # [rows, width]
    labels: Integers  # [rows], positions in the material's classes
    digests: Integers  # [rows, 2]: of the image's file, and of the row. A cache's rows have the second twice

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Rows":
        return Rows(self.features[chosen], self.labels[chosen], self.digests[chosen])


@dataclass(frozen=True, kw_only=True)
class Material:
    classes: tuple[KnownClass, ...]
    train: Rows
    test: Rows
    tested_on: str  # what the test rows are
    backbone: Backbone | None  # None if no image had to be encoded
    encoder: EncoderOptions | None  # None for imported features
    is_cache: bool = False
    text: Floats | None = None  # a cache's. A folder's names are encoded once its classes are matched
    skipped: list[tuple[int, int]] = field(default_factory=list)  # (digest, label) of images known before encoding
    unreadable: tuple[str, ...] = ()


def from_cache(cache: Cache) -> Material:
    cache = cache.identified()
    train, backbone = cache.train, cache.train.backbone
    imported = backbone.weights_sha256 is None
    of_folders = cache.provenance.source is not None
    templates = cache.provenance.templates or DEFAULT_ENCODER.templates
    # A cache names an encoder from this disk by its folder alone, or as `NAME from FILE`.
    is_local = " from " in backbone.model or not re.search("[:/]", backbone.model)
    model = UNPLACED + backbone.model if is_local else backbone.model
    encoder = EncoderOptions(model, None, None if backbone.aligned else backbone.text_model, templates)

    def rows(split: Embeddings) -> Rows:
        return Rows(split.features, split.labels, np.stack([row_digests(split.features)] * 2, axis=1))

    return Material(
        classes=identify(train.ids, train.names, cache.sha256 if imported else None, folders=of_folders),
        train=rows(train),
        test=rows(cache.test),
        tested_on="the cache's test rows",
        backbone=backbone,
        encoder=None if imported else encoder,
        is_cache=True,
        text=train.text,
    )


def encoded_rows(
    items: list[Item], digests: list[int], encode: Callable[[list[Item]], Iterable[Shard]]
) -> tuple[Rows, list[str]]:
    """Return the rows of the images that can be read, and each image's fault or an empty text."""
    batches = list(encode(items)) if items else []
    faults = [fault for batch in batches for fault in batch.faults]
    features = np.concatenate([batch.features for batch in batches if len(batch.features)] or [np.empty((0, 0))])
    read = np.array([not fault for fault in faults], bool)
    labels, of_files = (np.array(values, np.int64)[read] for values in ([item.label for item in items], digests))
    return Rows(features, labels, np.stack([of_files, row_digests(features)], axis=1)), faults


def file_digest(item: Item) -> int:
    """Return 64 bits of the SHA-256 of an image's bytes, or 0 if it cannot be read, which decoding will report."""
    with suppress(OSError):
        if (path := Path(str(item.source))).is_file():
            return int.from_bytes(bytes.fromhex(file_hash(path))[:8], "little", signed=True)
    return 0


def row_digests(features: Floats) -> Integers:
    """Return 64 bits of the SHA-256 of each row in float32."""
    return np.frombuffer(
        b"".join(hashlib.sha256(row.astype("<f4", order="C").data).digest()[:8] for row in features), "<i8"
    )


def sift(rows: Rows, known: dict[int, str], ids: list[str]) -> tuple[NDArray[np.bool_], list[tuple[int, int]]]:
    """Mark the rows that are new, and add their digests' class ids to `known`. List the others' (digest, label)."""
    fresh, repeats = np.ones(len(rows.labels), bool), []
    for row, (digests, label) in enumerate(zip(rows.digests.tolist(), rows.labels.tolist(), strict=True)):
        if (met := next((digest for digest in digests if digest in known), None)) is None:
            known.update(dict.fromkeys(digests, ids[label]))
        else:
            fresh[row] = False
            repeats.append((met, label))
    return fresh, repeats
