"""From a dataset's images to a cache, doing no work that an earlier extraction has done."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from rapf.cache.catalog import cache_name, list_caches
from rapf.cache.embeddings import Provenance
from rapf.cache.hdf5 import (
    CacheHeader,
    Rows,
    check_replaceable,
    read_header,
    read_rows,
    replace_provenance,
    verify_cache,
    write_cache,
)
from rapf.errors import RapfError, some
from rapf.extract.encode import Encoder
from rapf.extract.identity import Identity, identify
from rapf.extract.images import DECODER_VERSION, ImageSet, is_readable
from rapf.extract.options import EncoderOptions
from rapf.extract.overlap import without_test_images
from rapf.extract.pipeline import Shards, choose_precision_on, encode_to_shards, samples
from rapf.files import fingerprint
from rapf.parallel import Pool
from rapf.terminal import log

_LIBRARIES = "rapf", "torch", "torchvision", "open_clip_torch", "timm", "pillow"


def extract(
    images: ImageSet,
    options: EncoderOptions,
    folder: Path,
    out: Path | None,
    skip_unreadable: bool,
    workers: Pool | None,
) -> Path:
    """Return the path of a cache of these images: `out`, or else a file in `folder` named by the request's hash."""
    others = [*([out, *list_caches(out.parent)] if out else []), *list_caches(folder)]
    identity = identify(images, others)
    request_key = fingerprint(
        [identity.content, DECODER_VERSION, images.ids, images.names, images.benchmark, options.digest(skip_unreadable)]
    )
    if out is None:
        out = folder / cache_name(images.dataset, Path(options.model).name, request_key[:8])
    else:
        check_replaceable(out)

    if _first_intact([out], lambda header: header.provenance.request_key == request_key):
        log.info("%s is up to date, so there is nothing to encode.", out)
        made = read_header(out).provenance
        with suppress(OSError, RapfError):  # someone else's cache is still of use
            os.utime(out)  # commands default to the newest cache
            if (now := identity.recorded_in(made, out)) != made:  # the images were moved, copied or touched
                replace_provenance(out, now)
        return out

    copies = None
    if images.benchmark is None:  # a named dataset's split stays as published
        listed, images = images, without_test_images(images)
        copies = len(listed.train) - len(images.train)
    items = [*images.train, *images.test]
    upright = images.benchmark is None  # the paper's loaders ignore EXIF rotation, so it is for users' folders alone
    # With workers, this machine loads the models on its CPU, to encode the text and to describe the features.
    encoder = Encoder(replace(options, device="cpu", precision="float32") if workers else options, upright=upright)
    text = encoder.encode_names(images.names) if encoder.has_text else None
    if text is None:
        log.warning(
            "%s encodes only images, so the cache will have no text features. Methods such as auto need none. "
            "For rapf or proof, add --text-model sentence-transformers/all-MiniLM-L6-v2; image features are reused.",
            encoder.image.name,
        )
    if workers:
        choose_precision_on(workers, items, encoder, options)
    else:
        encoder.choose_precision(samples(items))
    backbone = encoder.backbone(with_text=encoder.has_text)
    write = partial(write_cache, out, ids=images.ids, names=images.names, text=text, backbone=backbone)

    may_skip = skip_unreadable or images.benchmark is None
    features_of = (*encoder.image.identity, encoder.precision), may_skip, DECODER_VERSION
    images_key = fingerprint([identity.content, *features_of])
    provenance = Provenance(
        images.dataset,
        images.benchmark,
        images.split,
        images.test_digest(),
        options.templates if encoder.has_text else (),
        caveats=images.caveats,
        images_key=images_key,
        request_key=request_key,
        versions={name: version(name) for name in _LIBRARIES},
        copies_left_out=copies,
        model=options.model,
        weights=options.weights,
    )
    provenance = identity.recorded_in(provenance, out)
    # Caches of version 1 knew their images by paths and times, and so only where they were.
    keys = images_key, fingerprint([images.digest(), *features_of])
    if donor := _first_intact(others, lambda header: header.provenance.images_key in keys):
        log.info("The image features in %s are reused, so only text was encoded.", donor)
        splits = {name: read_rows(donor, name) for name in ("train", "test")}
        unreadable = read_header(donor).provenance.unreadable
        for name, its in ("train", images.train), ("test", images.test):
            if "images" not in splits[name].extras:
                kept = [item for item in its if is_readable(item, upright)] if unreadable else its
                splits[name] = replace(splits[name], extras=identity.extras(kept))
        write(splits, provenance=_with_unreadable(provenance, unreadable))
        return out

    with encode_to_shards(items, encoder, out.parent, images.source or images.dataset, may_skip, workers) as shards:
        unreadable = tuple(fault for _, fault in sorted(shards.faults.items()))
        write(_splits(images, identity, shards), provenance=_with_unreadable(provenance, unreadable))
    return out


def _first_intact(paths: list[Path], wanted: Callable[[CacheHeader], bool]) -> Path | None:
    for path in paths:
        with suppress(RapfError):  # absent or damaged, so of no use
            if wanted(read_header(path)):
                verify_cache(path)
                return path
    return None


def _splits(images: ImageSet, identity: Identity, shards: Shards) -> dict[str, Rows]:
    splits, start = {}, 0
    for name, items in ("train", images.train), ("test", images.test):
        stop = start + len(items)
        kept = [item for image, item in enumerate(items, start) if image not in shards.faults]
        labels = np.array([item.label for item in kept], dtype=np.int64)
        splits[name] = Rows(labels, shards.rows(start, stop), identity.extras(kept))
        start = stop
    if lost := np.setdiff1d(np.arange(len(images.ids)), splits["train"].labels).tolist():
        raise RapfError(
            f"No training image of {some(images.ids[c] for c in lost)} could be read. "
            "Replace those images, or remove the class."
        )
    if not len(splits["test"].labels):
        raise RapfError("No test image could be read. Replace those images.")
    return splits


def _with_unreadable(provenance: Provenance, unreadable: tuple[str, ...]) -> Provenance:
    caveats = dict(provenance.caveats)
    if unreadable and provenance.benchmark:
        caveats["unreadable"] = (
            f"Unreadable images were left out ({len(unreadable):,} in all), so it is not the paper's set."
        )
    return replace(provenance, unreadable=unreadable, caveats=caveats)
