"""A model at work: its encoders and its learner, loaded once. `Classifier` is the public face of this."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL.Image import Image

from rapf.cache.container import has_format
from rapf.cache.embeddings import Backbone, Cache, Floats, check_finite
from rapf.cache.hdf5 import CACHE, read_cache
from rapf.classifier import spaces
from rapf.classifier.identity import identify, match
from rapf.classifier.images import Encoders, list_classes, list_images
from rapf.classifier.learners import (
    blank_learner,
    log_confidences,
    method_of,
    restored_learner,
    saved_parameters,
    uses_text,
)
from rapf.classifier.material import Material, encoded_rows, file_digest, from_cache
from rapf.classifier.model import EncoderOptions, Header, Model
from rapf.classifier.options import DEFAULT_ENCODER, Options
from rapf.classifier.outcomes import Lesson, Prediction
from rapf.classifier.teaching import check_mergeable, teach
from rapf.errors import RapfError, reason
from rapf.incremental.learner import Learner
from rapf.terminal import log


class Engine:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._loaded: Encoders | None = None
        self._live: tuple[Model, Learner] | None = None

    def gather(
        self, model: Model | None, source: Path | Cache, class_file: Path | None, scratch: Path | None
    ) -> Material:
        """Do the slow part of a lesson, which needs no lock: read a cache, or encode the images that are new."""
        header = model.header if model else None
        self._check_options(header)
        if isinstance(source, Path) and source.is_dir():
            return self._from_folder(model, source, class_file, scratch)
        if isinstance(source, Path) and not source.exists():
            raise RapfError(f"There is no folder or cache at {source}. Check the path.")
        if class_file is not None:
            raise RapfError("A cache has its own class names. Leave out --class-file.")
        return from_cache(source if isinstance(source, Cache) else read_cache(source))

    def learn(self, model: Model | None, material: Material) -> tuple[Model, Lesson]:
        """Return the next model. It is `model` itself if nothing changes."""
        model = model or Model(self._first_header(material), {}, np.empty((0, 2), np.int64))
        header = model.header
        self._check_options(header)
        if material.backbone is not None:
            spaces.check_images(header, material.backbone)
        if len(material.train.labels):
            spaces.check_width(header, material.train.features)
        if self._options.names_encoder and (where := self._checked_encoders(header).where) != header.encoder:
            model = replace(model, header=replace(header, encoder=where))

        def text(positions: list[int], names: tuple[str, ...]) -> Floats | None:
            if header.text_width is None:
                return None
            if material.is_cache:
                return self._cache_text(header, material)[positions]
            encoders = self._checked_encoders(header)
            features = encoders.encode_names(names)
            spaces.check_text(header, encoders.text_space(header.backbone), features)
            return features

        model, lesson = teach(model, material, text, self._options)
        if lesson.classes and header.classes and header.encoder is None:
            log.info("Imported features do not say what made them, so only their width could be checked.")
        if lesson.classes and header.keeps_rows:
            log.warning("The method %s keeps features of single images in the model.", header.method)
        return model, lesson

    def predict_sources(self, model: Model, sources: Iterable[Path | Image], top: int) -> Iterator[Prediction]:
        """Label images, folders of images, .npy files of rows, and the test rows of caches, in the order given."""
        for file, group in groupby(enumerate(sources), lambda numbered: _file_of_features(numbered[1])):
            if file is not None:
                rows = _read_array(file) if file.suffix.lower() == ".npy" else read_cache(file)
                for _ in group:
                    yield from self.predict_rows(model, rows, top, f"{file}:")
            elif items := [item for position, source in group for item in list_images(source, position)]:
                keys = iter(item.key for item in items)
                for batch in self._checked_encoders(model.header).encode(items):
                    answers = self._answers(model, batch.features, top)
                    for fault, key in zip(batch.faults, keys, strict=False):
                        yield Prediction(key, error=fault) if fault else Prediction(key, *next(answers))

    def predict_rows(self, model: Model, rows: Cache | Floats, top: int, prefix: str = "") -> Iterator[Prediction]:
        if isinstance(rows, Cache):
            spaces.check_images(model.header, rows.test.backbone)
            rows = rows.test.features
        if rows.ndim not in (1, 2) or rows.dtype.kind not in "fiu":
            raise RapfError(f"Cannot label {rows.dtype} values of the shape {rows.shape}. Give rows of features.")
        with np.errstate(over="ignore"):
            features = np.atleast_2d(rows).astype(np.float32, copy=False)
        check_finite(features, "features")
        for row, answer in enumerate(self._answers(model, features, top)):
            yield Prediction(f"{prefix}{row}", *answer)

    def _answers(self, model: Model, rows: Floats, top: int) -> Iterator[tuple[tuple[str, ...], tuple[float, ...]]]:
        if not len(rows):
            return
        spaces.check_width(model.header, rows)
        if self._live is None or self._live[0] is not model:
            self._live = model, restored_learner(model, self._options)
        classes = model.header.classes
        for block in log_confidences(self._live[1], rows):
            best = block.topk(min(top, len(classes)))
            for numbers, confidences in zip(best.indices.tolist(), best.values.exp().tolist(), strict=True):
                yield tuple(classes[number].label for number in numbers), tuple(confidences)

    def _check_options(self, header: Header | None) -> None:
        blank_learner(header, self._options)
        if header and header.encoder:
            self._options.check_templates(header.encoder)

    def _encoders(self, known: EncoderOptions | None) -> Encoders:
        if known is None:
            raise RapfError(
                "The model is made of imported features, so it has no encoder and cannot read images or take model "
                "options. Give it features made the same way: a cache from `rapf import`, or for predict an .npy file."
            )
        where = self._options.encoder(known)
        if self._loaded is None or self._loaded.where != where:
            self._loaded = Encoders(where, self._options)
        return self._loaded

    def _checked_encoders(self, header: Header) -> Encoders:
        encoders = self._encoders(header.encoder)
        spaces.check_images(header, encoders.image_space())
        if header.text_width is not None and self._options.text_model is not None:
            spaces.check_text(header, encoders.text_space(header.backbone), encoders.encode_names(("thing",)))
        return encoders

    def _from_folder(
        self, model: Model | None, folder: Path, class_file: Path | None, scratch: Path | None
    ) -> Material:
        header = model.header if model else None
        encoders = self._encoders(header.encoder if header else DEFAULT_ENCODER)
        images = list_classes(folder, class_file)
        classes = identify(images.ids, images.names, folders=True)
        seen = set(model.seen[:, 0].tolist() if model else ())
        digests = [file_digest(item) for item in images.train]
        new = [(item, digest) for item, digest in zip(images.train, digests, strict=True) if digest not in seen]
        tests = [(item, file_digest(item)) for item in images.test] if new else []

        backbone = None
        if new and header:  # whatever can be refused is refused before the encoding
            matched = match(header.classes, classes)
            check_mergeable(header.method, (matched[c] for c in sorted({item.label for item, _ in new})))
            backbone = self._checked_encoders(header).image_space()
        elif new:
            backbone = encoders.image_space()
            if uses_text(method_of(None, self._options), backbone.aligned):
                backbone = encoders.text_space(backbone)

        both, encode = [*new, *tests], partial(encoders.encode_resumably, scratch=scratch)
        rows, faults = encoded_rows([item for item, _ in both], [digest for _, digest in both], encode)
        is_train = np.arange(len(rows.labels)) < faults[: len(new)].count("")
        skipped = [(digest, item.label) for item, digest in zip(images.train, digests, strict=True) if digest in seen]
        if not is_train.any() and not skipped:
            raise RapfError(f"No image to learn in {folder} could be read. Replace those images.")
        return Material(
            classes=classes,
            train=rows[is_train],
            test=rows[~is_train],
            tested_on="the images in the test folder",
            backbone=backbone,
            encoder=encoders.where,
            skipped=skipped,
            unreadable=tuple(filter(None, faults)),
        )

    def _first_header(self, material: Material) -> Header:
        backbone: Backbone | None = material.backbone
        if backbone is None or not len(material.train.labels):
            raise RapfError("The model was deleted while the images were read. Run the command again.")
        method, learner = method_of(None, self._options), blank_learner(None, self._options)
        text = None
        if uses_text(method, backbone.aligned):
            text = material.text if material.is_cache else self._encoders(material.encoder).encode_names(("thing",))
        elif self._options.text_model is not None:
            log.warning("The method %s makes no use of a separate text model, so --text-model has no effect.", method)
        return Header(
            method=method,
            method_version=learner.version,
            params=saved_parameters(learner),
            seed=learner.seed,
            keeps_rows=learner.keeps_rows,
            backbone=backbone,
            width=material.train.features.shape[1],
            text_width=None if text is None else text.shape[1],
            encoder=material.encoder,
        )

    @staticmethod
    def _cache_text(header: Header, material: Material) -> Floats:
        backbone = material.backbone or header.backbone
        text = spaces.check_text(header, backbone, material.text)
        if header.encoder and material.encoder and set(header.encoder.templates) != set(material.encoder.templates):
            raise RapfError(
                "The cache's prompts come from other templates than the model's, which would favour some classes. "
                "Extract it again with the templates that `rapf info` shows for the model."
            )
        if header.backbone.aligned and not backbone.aligned:
            log.warning("This cache's text does not fit its images as the model's does. Check that one CLIP made both.")
        return text


def _file_of_features(source: Path | Image) -> Path | None:
    if isinstance(source, Path) and (source.suffix.lower() == ".npy" or has_format(source, CACHE)):
        return source
    return None


def _read_array(path: Path) -> Floats:
    try:
        rows: Floats = np.lib.format.open_memmap(path, mode="r")  # no pickle, and no more than the file holds
    except (OSError, ValueError, EOFError) as error:
        raise RapfError(f"Could not read {path}: {reason(error)}. Save rows of numbers with numpy.save.") from error
    return rows
