"""An extraction from start to finish, doing no work that an earlier one has done."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from rapf.cache.catalog import cache_name, list_caches
from rapf.cache.embeddings import Backbone, Cache, Provenance
from rapf.cache.hdf5 import Header, Rows, check_replaceable, read_cache, read_header, write_cache
from rapf.devices import pick_device
from rapf.errors import RapfError, some
from rapf.extract.encode import Hardware, encode_images, encode_names, gather
from rapf.extract.encoders.encoder import ImageEncoder
from rapf.extract.encoders.spec import load_encoders
from rapf.extract.images import ImageSet
from rapf.extract.request import EncodingRequest
from rapf.extract.shards import Shard, Shards, open_shards
from rapf.files import fingerprint
from rapf.terminal import log, progress

_LIBRARIES = "rapf", "torch", "torchvision", "open_clip_torch", "timm", "pillow"


def extract(images: ImageSet, request: EncodingRequest, folder: Path, out: Path | None) -> Path:
    """Return the path of a cache of these images: `out`, or else a name in `folder` that is this request's own."""
    images_digest = images.digest()
    request_key = fingerprint([images_digest, images.ids, images.names, images.benchmark, request.digest()])
    if out is None:
        out = folder / cache_name(images.dataset, Path(request.model).name, request_key[:8])
    else:
        check_replaceable(out)
    if _first_whole([out], lambda header: header.provenance.request_key == request_key):
        log.info("%s is up to date, so there is nothing to encode.", out)
        return out

    device = pick_device(request.device, prefer_mps=True)
    hardware = Hardware.choose(device, request.precision, request.batch_size, request.decoders)
    encoder, text_encoder = load_encoders(request.model, request.weights, request.text_model, device)
    image_space = encoder.weights_sha256, encoder.activation, encoder.preprocessing, hardware.precision
    backbone = Backbone(
        encoder.name, *image_space, text_encoder.name, text_encoder.weights_sha256, text_encoder is encoder.text
    )
    text = encode_names(images.names, request.templates, text_encoder)
    write = partial(write_cache, out, ids=images.ids, names=images.names, text=text, backbone=backbone)

    may_skip = request.skip_unreadable or images.benchmark is None
    images_key = fingerprint([images_digest, image_space, may_skip])
    provenance = Provenance(
        images.dataset,
        images.benchmark,
        images.split,
        images.test_digest(),
        request.templates,
        caveats=images.caveats,
        images_key=images_key,
        request_key=request_key,
        versions={name: version(name) for name in _LIBRARIES},
        source=images.source,
    )
    others = [out, *list_caches(out.parent), *list_caches(folder)]
    if donor := _first_whole(others, lambda header: header.provenance.images_key == images_key):
        log.info("The image features in %s are reused, so only text was encoded.", donor.path)
        splits = {
            name: Rows(split.labels, [split.features]) for name, split in (("train", donor.train), ("test", donor.test))
        }
        write(splits, provenance=_with_unreadable(provenance, donor.provenance.unreadable))
        return out

    with open_shards(out.parent, images_key) as shards:
        _encode_rest(images, encoder, hardware, shards, may_skip)
        write(_splits(images, shards), provenance=_with_unreadable(provenance, tuple(filter(None, shards.faults))))
    return out


def _first_whole(paths: list[Path], wanted: Callable[[Header], bool]) -> Cache | None:
    for path in paths:
        try:
            if wanted(read_header(path)):
                return read_cache(path)
        except RapfError:  # absent or damaged, so of no use
            continue
    return None


def _encode_rest(images: ImageSet, encoder: ImageEncoder, hardware: Hardware, shards: Shards, may_skip: bool) -> None:
    items, done = [*images.train, *images.test], len(shards.faults)
    log.info(
        "Encoding %s images with %s on %s in %s.", f"{len(items):,}", encoder.name, hardware.device, hardware.precision
    )
    if done:
        log.info("Resuming: %s were encoded before.", f"{done:,}")

    def watched(advance: Callable[[int], None]) -> Iterator[Shard]:
        # The paper's loaders ignore EXIF rotation, so it is applied to users' folders alone.
        for batch in encode_images(items[done:], encoder, hardware, upright=images.benchmark is None):
            for fault in filter(None, batch.faults):
                if not may_skip:
                    raise RapfError(
                        f"Could not read the image {fault}. Replace it, or go on without it with --skip-unreadable."
                    )
                log.warning("Could not read the image %s, so it is left out.", fault)
            advance(len(batch.faults))
            yield batch

    with progress("Encoding", len(items), "images", done) as advance:
        for shard in gather(watched(advance)):
            shards.append(shard)


def _splits(images: ImageSet, shards: Shards) -> dict[str, Rows]:
    splits, start = {}, 0
    for name, items in ("train", images.train), ("test", images.test):
        stop = start + len(items)
        labels = [item.label for item, fault in zip(items, shards.faults[start:stop], strict=True) if not fault]
        splits[name] = Rows(np.array(labels, dtype=np.int64), shards.features(start, stop))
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
