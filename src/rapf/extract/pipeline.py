"""An extraction from start to finish, doing no work that an earlier one has done."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from rapf.cache.blocks import read_rows, verify_cache
from rapf.cache.catalog import cache_name, list_caches
from rapf.cache.embeddings import Backbone, Provenance
from rapf.cache.hdf5 import Header, Rows, check_replaceable, read_header, write_cache
from rapf.cluster import Cluster
from rapf.devices import pick_device
from rapf.errors import RapfError, some
from rapf.extract.encode import Hardware, encode_images, encode_names, faithful, readable
from rapf.extract.encoders.encoder import ImageEncoder
from rapf.extract.encoders.spec import load_encoders
from rapf.extract.images import ImageSet, Item
from rapf.extract.remote import RemoteEncoder
from rapf.extract.request import EncodingRequest
from rapf.extract.shards import Shard, Shards, gather, image_states, partial_folder
from rapf.files import fingerprint
from rapf.terminal import log, progress

_LIBRARIES = "rapf", "torch", "torchvision", "open_clip_torch", "timm", "pillow"
_SAMPLES = 4  # images on which an automatic choice of half precision is tried

Watch = Callable[[Shard], Shard]  # sees images' outcomes before they are kept, and may raise


def extract(
    images: ImageSet, request: EncodingRequest, folder: Path, out: Path | None, cluster: Cluster | None = None
) -> Path:
    """Return the path of a cache of these images: `out`, or else a name in `folder` that is this request's own."""
    images_digest = images.digest()
    request_key = fingerprint([images_digest, images.ids, images.names, images.benchmark, request.digest()])
    if out is None:
        out = folder / cache_name(images.dataset, Path(request.model).name, request_key[:8])
    else:
        check_replaceable(out)
    if _first_whole([out], lambda header: header.provenance.request_key == request_key):
        log.info("%s is up to date, so there is nothing to encode.", out)
        with suppress(OSError):  # someone else's cache is still of use
            os.utime(out)  # it is now the one made last
        return out

    items = [*images.train, *images.test]
    samples = items[:: -(-len(items) // _SAMPLES)] if request.precision == "auto" else []
    upright = images.benchmark is None  # the paper's loaders ignore EXIF rotation, so it is for users' folders alone
    if cluster is None:
        device = pick_device(request.device, prefer_mps=True)
        hardware = Hardware.choose(device, request.precision, request.batch_size, request.decoders)
        encoder, text_encoder = load_encoders(request.model, request.weights, request.text_model, device)
        hardware = faithful(hardware, samples, encoder)
        encode = partial(_encode_here, encoder, hardware, items, upright)
    else:
        cluster.connect()
        encoder, text_encoder = load_encoders(request.model, request.weights, request.text_model, pick_device("cpu"))
        remote = RemoteEncoder(cluster, request, encoder, samples)
        hardware, encode = remote.hardware, partial(remote.encode, items, upright)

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
        log.info("The image features in %s are reused, so only text was encoded.", donor)
        splits = {name: read_rows(donor, name) for name in ("train", "test")}
        write(splits, provenance=_with_unreadable(provenance, read_header(donor).provenance.unreadable))
        return out

    with partial_folder(out.parent, fingerprint([images.source or images.dataset, encoder.weights_sha256])) as place:
        states = image_states(items)
        space = fingerprint([image_space, upright])
        shards = Shards(place, space, states, lambda image: may_skip and not readable(items[image], upright))
        how = f"with {encoder.name} on {hardware.device} in {hardware.precision}"
        log.info("Encoding %s images %s.", f"{len(items):,}", how)
        if done := len(items) - sum(map(len, shards.gaps())):
            log.info("Resuming: %s were encoded before.", f"{done:,}")
        with progress("Encoding", len(items), "images", done) as advance:
            shards.add_all(encode(shards, partial(_watch, may_skip, advance)))
        unreadable = tuple(fault for _, fault in sorted(shards.faults.items()))
        write(_splits(images, shards), provenance=_with_unreadable(provenance, unreadable))
    return out


def _first_whole(paths: list[Path], wanted: Callable[[Header], bool]) -> Path | None:
    for path in paths:
        with suppress(RapfError):  # absent or damaged, so of no use
            if wanted(read_header(path)):
                verify_cache(path)
                return path
    return None


def _encode_here(
    encoder: ImageEncoder, hardware: Hardware, items: list[Item], upright: bool, shards: Shards, watch: Watch
) -> Iterator[tuple[int, Shard]]:
    """Yield the shards that are missing, each after the number of its first image."""
    for gap in shards.gaps():
        start = gap.start
        for shard in gather(map(watch, encode_images(items[gap.start : gap.stop], encoder, hardware, upright))):
            yield start, shard
            start += len(shard.faults)


def _watch(may_skip: bool, advance: Callable[[int], None], batch: Shard) -> Shard:
    for fault in filter(None, batch.faults):
        if not may_skip:
            raise RapfError(
                f"Could not read the image {fault}. Replace it, or go on without it with --skip-unreadable. "
                "The finished work is kept."
            )
        log.warning("Could not read the image %s, so it is left out.", fault)
    advance(len(batch.faults))
    return batch


def _splits(images: ImageSet, shards: Shards) -> dict[str, Rows]:
    splits, start = {}, 0
    for name, items in ("train", images.train), ("test", images.test):
        stop = start + len(items)
        labels = [item.label for image, item in enumerate(items, start) if image not in shards.faults]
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
