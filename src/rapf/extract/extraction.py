"""From a dataset's images to a cache, doing no work that an earlier extraction has done."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rapf.cache import limits
from rapf.cache.catalog import cache_name, list_caches
from rapf.cache.embeddings import Floats, Provenance
from rapf.cache.extras import IMAGE_EXTRAS
from rapf.cache.hdf5 import Rows, check_replaceable, read_rows, replace_provenance, write_cache
from rapf.devices import has_bfloat16
from rapf.errors import RapfError, some
from rapf.extract.descriptions import read_descriptions
from rapf.extract.encode import Encoder, Text
from rapf.extract.identity import Identity
from rapf.extract.images import DECODER_VERSION, ImageSet, Item, is_readable
from rapf.extract.layers import check_layers
from rapf.extract.options import Request, Wanted
from rapf.extract.overlap import without_test_images
from rapf.extract.pipeline import Shards, choose_precision_on, encode_to_shards, samples
from rapf.extract.prompts import make_prompts
from rapf.extract.reuse import Donor, Earlier, side_by_side
from rapf.files import fingerprint
from rapf.parallel import Pool
from rapf.terminal import log

_LIBRARIES = "rapf", "torch", "torchvision", "open_clip_torch", "timm", "pillow"


class _Plain(NamedTuple):
    """The features and layers of the images as they are."""

    splits: dict[str, Rows]
    trained_on: list[Item]  # the image of each training row
    unreadable: tuple[str, ...]


class Extraction:
    """The cache of these images that a request asks for. Without an `out`, its `path` holds the request's hash."""

    def __init__(self, images: ImageSet, request: Request, workers: Pool | None = None) -> None:
        self._images, self._request, self._workers = images, request, workers
        options, out, given = request.options, request.out, request.descriptions
        self._descriptions = None if given is None else read_descriptions(given, images.ids, images.names)
        self._sentences = self._descriptions.sentences if self._descriptions else None
        self._may_skip = request.skip_unreadable or images.benchmark is None
        if out:
            check_replaceable(out)
        others = [*([out, *list_caches(out.parent)] if out else []), *list_caches(request.folder)]
        self._earlier = Earlier(others)
        known = [header.layer_names for _, header in self._earlier.caches if header.provenance.model == options.model]
        if set(request.layers).difference(*known):  # before any image is read, and without the model if it is known
            check_layers(self._encoder.image, request.layers)
        self._identity = Identity(images, (header.provenance for _, header in self._earlier.caches))
        dataset = self._identity.content, DECODER_VERSION, images.ids, images.names, images.benchmark
        self._key = fingerprint([*dataset, request.digest(), self._sentences])
        self.path = out or request.folder / cache_name(images.dataset, Path(options.model).name, self._key[:8])

    def check(self) -> None:
        """Refuse a model, a layer or a prompt that `run` would refuse, and encode nothing."""
        if self._finished() is None:
            check_layers(self._encoder.image, self._request.layers)
            _check_size(*self._numbers(), "float16")
            if self._has_text:
                make_prompts(
                    self._images.names, self._request.options.templates, self._descriptions, self._encoder.text
                )

    def run(self) -> Path:
        if finished := self._finished():
            log.info("%s is up to date, so there is nothing to encode.", self.path)
            made = finished.header.provenance
            with suppress(OSError, RapfError):  # someone else's cache is still of use
                os.utime(self.path)  # commands default to the newest cache
                if (now := self._identity.recorded_in(made, self.path)) != made:  # the images were moved or touched
                    replace_provenance(self.path, now)
            return self.path

        request, encoder, listed = self._request, self._encoder, self._images
        numbers = self._numbers()
        _check_size(*numbers, "float16")  # before any work, with the least that it can be
        text, items = self._text(), [*listed.train, *listed.test]
        if self._workers:
            choose_precision_on(self._workers, items, encoder, request.options, request.layers)
        else:
            encoder.choose_precision(samples(items), request.layers)
        images = listed if listed.benchmark else without_test_images(listed)  # a named split stays as published
        donor, images_key = self._donor(images)
        _check_size(*numbers, encoder.precision)
        with ExitStack() as work:  # its shards stay on disk until the cache is written
            splits, trained_on, unreadable = self._reused(images, donor) if donor else self._encoded(images, work)
            if request.views:
                views = self._views(trained_on, images_key, work)
                splits["train"] = replace(splits["train"], extras={**splits["train"].extras, "views": views})
            origin, backbone = self._provenance(images, images_key, unreadable), encoder.backbone(with_text=bool(text))
            mean, prompts = text or (None, None)
            write_cache(self.path, splits, images.ids, images.names, mean, backbone, origin, prompts, request.layers)
        return self.path

    def _donor(self, images: ImageSet) -> tuple[Donor | None, str]:
        """Return any cache that holds the features, and their key.

        `auto` also takes a cache in a more exact precision, and the encoder then keeps to that for the views.
        """
        encoder, keys_of = self._encoder, {}
        precisions = [encoder.precision]
        if self._request.options.precision == "auto":
            can_use_bfloat16 = encoder.precision == "int8" and not self._workers and has_bfloat16(encoder.device)
            precisions += ["float32", "bfloat16"] if can_use_bfloat16 else ["float32"]
        contents = self._identity.content, images.digest()  # version 1 knew images by their paths and times
        for precision in precisions:
            features_of = (*encoder.image.identity, precision), self._may_skip, DECODER_VERSION
            keys_of[precision] = [fingerprint([content, *features_of]) for content in contents]
            if donor := self._earlier.with_features(keys_of[precision], self._request.layers):
                encoder.precision, encoder.options = precision, replace(encoder.options, precision=precision)
                return donor, keys_of[precision][0]
        return None, keys_of[encoder.precision][0]

    def _finished(self) -> Donor | None:
        return self._earlier.first(lambda it: it.path == self.path and it.header.provenance.request_key == self._key)

    @cached_property
    def _encoder(self) -> Encoder:
        """With workers, this machine loads the models on its CPU, to encode the text and to describe the features."""
        options = self._request.options
        upright = self._images.benchmark is None  # the paper's loaders ignore EXIF rotation
        return Encoder(
            replace(options, device="cpu", precision="float32") if self._workers else options, upright=upright
        )

    @property
    def _has_text(self) -> bool:
        return self._encoder.has_text or self._descriptions is not None  # which are refused without a text model

    @cached_property
    def _text_key(self) -> str:
        models = self._request.options.digest(skip_unreadable=False), self._encoder.text.weights_sha256
        return fingerprint([models, self._images.names, self._sentences])

    def _text(self) -> Text | None:
        if self._has_text:
            return self._earlier.text(self._text_key) or self._encoder.encode_text(
                self._images.names, self._descriptions
            )
        log.warning(
            "%s encodes only images, so the cache will have no text features. Methods such as auto need none. "
            "For rapf or proof, add --text-model sentence-transformers/all-MiniLM-L6-v2; image features are reused.",
            self._encoder.image.name,
        )
        return None

    def _numbers(self) -> tuple[int, int]:
        """Count the numbers in the views and the features, and those in the layers, if there are views or layers."""
        request, train = self._request, len(self._images.train)
        width, inner = self._encoder.widths(request.layers) if request.views or request.layers else (0, 0)
        rows = train + len(self._images.test)
        return (rows + train * request.views) * width, rows * len(request.layers) * inner

    def _shards(self, items: list[Item], wanted: Wanted, may_skip: bool, work: ExitStack) -> Shards:
        job, folder = self._images.source or self._images.dataset, self.path.parent
        return work.enter_context(encode_to_shards(items, self._encoder, folder, job, may_skip, self._workers, wanted))

    def _encoded(self, images: ImageSet, work: ExitStack) -> _Plain:
        layers = self._request.layers
        shards = self._shards([*images.train, *images.test], Wanted(layers), self._may_skip, work)
        splits, kept = {}, {}
        for name, items, start in ("train", images.train, 0), ("test", images.test, len(images.train)):
            stop = start + len(items)
            kept[name] = [item for image, item in enumerate(items, start) if image not in shards.faults]
            labels = np.array([item.label for item in kept[name]], dtype=np.int64)
            inner = {"layers": shards.rows(start, stop, "layers")} if layers else {}
            splits[name] = Rows(labels, shards.rows(start, stop), {**inner, **self._identity.extras(kept[name])})
        if lost := np.setdiff1d(np.arange(len(images.ids)), splits["train"].labels).tolist():
            raise RapfError(
                f"No training image of {some(images.ids[c] for c in lost)} could be read. "
                "Replace those images, or remove the class."
            )
        if not kept["test"]:
            raise RapfError("No test image could be read. Replace those images.")
        return _Plain(splits, kept["train"], tuple(fault for _, fault in sorted(shards.faults.items())))

    def _reused(self, images: ImageSet, donor: Donor) -> _Plain:
        places = [donor.header.layer_names.index(name) for name in self._request.layers]
        log.info("The image features%s in %s are reused.", " and layers" if places else "", donor.path)
        splits, kept, unreadable = {}, {}, donor.header.provenance.unreadable
        for name, items in ("train", images.train), ("test", images.test):
            rows = read_rows(donor.path, name)
            extras = {extra: blocks for extra, blocks in rows.extras.items() if extra in IMAGE_EXTRAS}
            if not unreadable:
                kept[name] = items
            elif extras:
                keys = donor.keys(name)
                kept[name] = [item for item in items if images.key_of(item) in keys]
            else:  # version 1 has no keys
                kept[name] = [item for item in items if is_readable(item, self._encoder.upright)]
            inner = {"layers": donor.columns(name, "layers", places)} if places else {}
            splits[name] = replace(rows, extras={**inner, **(extras or self._identity.extras(kept[name]))})
        return _Plain(splits, kept["train"], unreadable)

    def _views(self, items: list[Item], images_key: str, work: ExitStack) -> Iterable[Floats]:
        """View n is the same however many are asked for, so only those that no cache holds are encoded."""
        count, seed = self._request.views, self._request.view_seed
        donor = self._earlier.with_views(images_key, seed, map(self._images.key_of, items))
        held = min(count, donor.views) if donor else 0
        parts = []
        if donor:
            log.info("The views in %s are reused: %s of %s.", donor.path, held, count)
            parts.append(donor.columns("train", "views", range(held)))
        if held < count:
            shards = self._shards(items, Wanted(views=range(held, count), seed=seed), False, work)
            parts.append(shards.rows(0, len(items)))
        return side_by_side(*parts) if len(parts) > 1 else parts[0]

    def _provenance(self, images: ImageSet, images_key: str, unreadable: tuple[str, ...]) -> Provenance:
        request, caveats = self._request, dict(images.caveats)
        if unreadable and images.benchmark:
            caveats["unreadable"] = (
                f"Unreadable images were left out ({len(unreadable):,} in all), so it is not the paper's set."
            )
        origin = Provenance(
            images.dataset,
            images.benchmark,
            images.split,
            images.test_digest(),
            request.options.templates if self._has_text else (),
            unreadable=unreadable,
            caveats=caveats,
            images_key=images_key,
            request_key=self._key,
            versions={name: version(name) for name in _LIBRARIES},
            copies_left_out=None if images.benchmark else len(self._images.train) - len(images.train),
            model=request.options.model,
            weights=request.options.weights,
            text_model=request.options.text_model,
            view_seed=request.view_seed if request.views else None,
            descriptions=self._descriptions.source if self._descriptions else None,
            text_key=self._text_key if self._has_text else None,
        )
        return self._identity.recorded_in(origin, self.path)


def _check_size(features: int, layers: int, precision: str) -> None:
    """Refuse to make a cache that would be too large to open."""
    size = features * (4 if precision == "float32" else 2) + layers * 4
    replace(limits.DATA_FILE, remedy="Ask for fewer --views or --layers").check(size, "The cache asked for")
