"""All that a classifier needs from extraction: listing images, and encoding them and class names."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from rapf.cache.class_file import read_class_names
from rapf.cache.embeddings import Backbone, Floats
from rapf.classifier.model import EncoderOptions
from rapf.classifier.options import Options, check_remembered
from rapf.devices import pick_device
from rapf.errors import RapfError, reason
from rapf.extract.encode import Hardware, encode_images, encode_names, faithful
from rapf.extract.encoders.encoder import ImageEncoder, TextEncoder
from rapf.extract.encoders.spec import load_image_encoder
from rapf.extract.folders import folder_items, read_folder
from rapf.extract.images import ImageSet, Item
from rapf.extract.request import local_path
from rapf.extract.shards import Shard, Shards, gather, image_states, partial_folder
from rapf.files import fingerprint
from rapf.terminal import log, progress

_SAMPLES = 4  # images on which an automatic choice of half precision is tried
_WORTH_RESUMING = 500  # images


def list_classes(folder: Path, class_file: Path | None) -> ImageSet:
    """List a lesson's folder. One class file may serve for many lessons."""
    images = read_folder(folder, lesson=True)
    return replace(images, names=read_class_names(class_file, images.ids, spare=True)) if class_file else images


def list_images(source: Path | Image.Image, position: int) -> list[Item]:
    """List a folder's images at any depth, or take a path for an image whatever its ending."""
    if isinstance(source, Image.Image):
        return [_in_memory(source, str(position))]
    if not source.is_dir():
        return [Item(str(source), 0, str(source))]
    if not (items := [item._replace(key=str(item.source)) for item in folder_items(source)]):
        log.warning("%s holds no images.", source)
    return items


def _in_memory(image: Image.Image, key: str) -> Item:
    """Hold an image as the bytes of a file, so that it is decoded as its file would be. TIFF takes any mode."""
    stream = io.BytesIO()
    try:
        ImageOps.exif_transpose(image).save(stream, "TIFF", compression="raw")
    except Exception as error:  # Pillow raises many kinds
        raise RapfError(f"Could not read image {key}: {reason(error)}. Give its path, or open it again.") from error
    return Item(key, 0, np.frombuffer(stream.getvalue(), np.uint8))


class Encoders:
    """A model's image and text encoders, each loaded when it is first needed."""

    def __init__(self, where: EncoderOptions, options: Options) -> None:
        self.where, self._options = where, options
        self._device = pick_device(options.device, prefer_mps=True)
        self._hardware = Hardware.choose(self._device, options.precision, options.batch_size, options.decoders)

    @cached_property
    def _image(self) -> ImageEncoder:
        model, weights = self.where.model, self.where.weights
        if self._options.model is None:
            check_remembered(model, "--model")
        if weights is not None and not (Path(weights).is_file() or Path(weights).is_dir()):
            raise RapfError(f"There are no weights at {weights}. Say where they are with --weights.")
        return load_image_encoder(model, Path(weights) if weights else None, self._device)

    @cached_property
    def _text(self) -> TextEncoder | None:
        if (model := self.where.text_model) is None:
            return self._image.text
        if self._options.text_model is None:
            check_remembered(model, "--text-model")
        from rapf.extract.encoders.hugging_face import load_text_model

        return load_text_model(str(local_path(model) or model), self._device)

    def image_space(self) -> Backbone:
        """Describe the image features, and say whether the text features would be aligned with them."""
        image = self._image
        facts = image.weights_sha256, image.activation, image.preprocessing, self._hardware.precision
        return Backbone(image.name, *facts, aligned=image.text is not None and self.where.text_model is None)

    def text_space(self, space: Backbone) -> Backbone:
        """Add the text model to a description of the image features."""
        text = self._needed_text()
        return replace(space, text_model=text.name, text_weights_sha256=text.weights_sha256)

    def encode_names(self, names: tuple[str, ...]) -> Floats:
        return encode_names(names, self.where.templates, self._needed_text())

    def _needed_text(self) -> TextEncoder:
        if self._text is None:
            raise RapfError(
                f"{self._image.name} encodes only images, and this method needs text features of the class names. "
                "Add --text-model sentence-transformers/all-MiniLM-L6-v2, or use --method auto."
            )
        return self._text

    def encode(self, items: list[Item]) -> Iterator[Shard]:
        """Yield the features a batch at a time, and warn of each image that cannot be read."""
        encoder, hardware = self._image, self._hardware
        if self._options.precision == "auto":
            hardware = faithful(hardware, items[:: -(-len(items) // _SAMPLES)], encoder)
        if len(items) <= hardware.batch_size:  # one batch is not worth a process
            hardware = replace(hardware, workers=0)
        with progress("Encoding", len(items), "images") as advance:
            for batch in encode_images(items, encoder, hardware, upright=True):
                for fault in filter(None, batch.faults):
                    log.warning("Could not read the image %s, so it is left out.", fault)
                advance(len(batch.faults))
                yield batch

    def encode_resumably(self, items: list[Item], scratch: Path | None) -> Iterable[Shard]:
        """Encode, keeping a long job's finished part in the folder `scratch` until it is all done."""
        if scratch is None or len(items) < _WORTH_RESUMING:
            return self.encode(items)
        space = fingerprint(asdict(self.image_space()))
        with partial_folder(scratch, fingerprint([space, str(items[0].source)])) as place:
            shards = Shards(place, space, image_states(items), lambda _: False)
            if done := len(items) - sum(map(len, shards.gaps())):
                log.info("Resuming: %s images were encoded before.", f"{done:,}")
            for gap in shards.gaps():
                start = gap.start
                for shard in gather(self.encode(items[gap.start : gap.stop])):
                    shards.add(start, shard)
                    start += len(shard.faults)
            features = np.concatenate(list(shards.features(0, len(items))) or [np.empty((0, 0), np.float32)])
            return [Shard(features, [shards.faults.get(image, "") for image in range(len(items))])]
