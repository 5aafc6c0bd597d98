"""Labelling images and rows of features with a model, and counting how often it is right."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rapf.cache.container import has_format
from rapf.cache.embeddings import Cache, Floats, Integers, check_finite
from rapf.cache.hdf5 import CACHE, read_cache
from rapf.classifier.encoders import check_features, check_images, check_width
from rapf.classifier.familiarity import Familiarity
from rapf.classifier.layers import model_layers
from rapf.classifier.learners import log_confidences, restored_trainer
from rapf.classifier.model import KnownClass, Model
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.outcomes import ClassScore, Prediction, Score
from rapf.classifier.sources import TrainingData, match
from rapf.errors import RapfError, reason, some
from rapf.extract.folders import folder_items
from rapf.extract.images import IMAGE_TYPES, GivenImage, Item, as_item
from rapf.extract.imports.stored import as_array
from rapf.extract.options import Wanted
from rapf.extract.pipeline import encode_batches
from rapf.files import user_path
from rapf.incremental.trainer import Trainer
from rapf.terminal import log

_COMMONEST_MISTAKES = 3


class Predictor:
    """A model with its live learner, which is restored once however often it is asked."""

    def __init__(self, model: Model, options: ClassifierOptions) -> None:
        self.model, self._options = model, options

    @cached_property
    def _trainer(self) -> Trainer:
        return restored_trainer(self.model, self._options)

    @cached_property
    def _familiarity(self) -> Familiarity | None:
        return Familiarity.of(self.model, self._trainer.learner)

    def predict(self, inputs: Any, top: int, reject: float) -> list[Prediction]:
        if top < 1:
            raise RapfError(f"Cannot give the best {top} classes. Give --top 1 or more.")
        self._check_rejection(reject)
        return [
            replace(p, rejected=True) if p.familiarity is not None and p.familiarity < reject else p
            for p in self._predict_any(inputs, top)
        ]

    def score(self, data: TrainingData) -> Score:
        """Score a cache's test rows, or all the images, against all the model's classes."""
        header, rows = self.model.header, data.test if data.cache else data.train
        check_features(header, data.backbone, rows.features)
        numbers = {c.id: number for number, c in enumerate(header.classes)}
        classes = match(header.classes, data.classes)
        truth = np.array([numbers.get(c.id, -1) for c in classes])[rows.labels]
        unknown = Counter(classes[label].label for label in np.sort(rows.labels[truth < 0]))
        rows, truth = rows[truth >= 0], truth[truth >= 0]
        if not len(truth):
            raise RapfError(
                f"The model knows none of these classes: {some(unknown)}. Name them as `rapf info` lists the model's."
            )
        if unknown:
            log.warning("The model does not know these classes, so they are left out: %s.", some(unknown))
        if learned := int((self.model.find(rows.digests) >= 0).sum()):
            log.warning("The model has learned %s of these images or rows, so expect less on new ones.", f"{learned:,}")
        answers = self._trainer.predict(rows.features, model_layers(header, rows))
        scores = class_scores(header.classes, truth, answers.cpu().numpy())
        return Score(tuple(scores.values()), dict(unknown), learned, data.unreadable)

    def _check_rejection(self, fraction: float) -> None:
        if not 0 <= fraction < 1:
            raise RapfError(f"--reject cannot be {fraction:g}. Give a fraction from 0 to below 1, such as 0.05 for 5%.")
        if not fraction:
            return
        if self._familiarity is None:
            remedy = "Make it anew" if len(self.model.seen) else "Teach it some"
            raise RapfError(
                f"The model has no record of what its classes' images are like. {remedy}, or drop --reject."
            )
        if (held_out := self._familiarity.held_out_rows) < (needed := math.ceil(1 / fraction) - 1):
            log.warning(
                "The model has scores of %s held-out images, and --reject %g needs %s, so the fraction that is "
                "rejected may be far off. Teach it more images.",
                *(held_out, fraction, needed),
            )

    def _predict_any(self, inputs: Any, top: int) -> Iterator[Prediction]:
        if isinstance(inputs, Cache):
            return self._predict_rows(inputs, top)
        if hasattr(inputs, "__array__") and (rows := as_array(inputs)).dtype.kind not in "OUS":
            return self._predict_rows(rows, top)
        given: list[Any] = (
            list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, IMAGE_TYPES) else [inputs]
        )
        if not all(isinstance(source, IMAGE_TYPES) for source in given):
            raise RapfError(
                "Cannot label these inputs. Give paths, PIL images, bytes, a cache, or one array of features."
            )
        return self._predict_sources([user_path(s) if isinstance(s, str | os.PathLike) else s for s in given], top)

    def _predict_sources(self, sources: Iterable[GivenImage], top: int) -> Iterator[Prediction]:
        """Label images, folders of images, .npy files of rows, and the test rows of caches, in the order given."""
        for file, group in groupby(enumerate(sources), lambda numbered: _file_of_features(numbered[1])):
            if file is not None:
                rows = _read_array(file) if file.suffix.lower() == ".npy" else read_cache(file)
                for _ in group:
                    yield from self._predict_rows(rows, top, f"{file}:")
            elif items := [item for position, source in group for item in _list_images(source, position)]:
                keys, header = iter(item.key for item in items), self.model.header
                for batch in encode_batches(items, self._options.loader.checked(header), Wanted(header.layer_names)):
                    answers = self._answers(batch.features, batch.layers, top)
                    for fault, key in zip(batch.faults, keys, strict=False):
                        yield Prediction(key, error=fault) if fault else replace(next(answers), source=key)

    def _predict_rows(self, rows: Cache | Floats, top: int, prefix: str = "") -> Iterator[Prediction]:
        header, layers = self.model.header, None
        if isinstance(rows, Cache):
            check_images(header, rows.test.backbone)
            layers, rows = model_layers(header, rows.test), rows.test.features
        elif header.layer_names:
            raise RapfError(
                f"The model reads the layers {','.join(header.layer_names)}, which rows of features lack. "
                "Give images, or a cache whose test rows have those layers."
            )
        if rows.ndim not in (1, 2) or rows.dtype.kind not in "fiu":
            raise RapfError(f"Cannot label {rows.dtype} values of the shape {rows.shape}. Give rows of features.")
        with np.errstate(over="ignore"):
            features = np.atleast_2d(rows).astype(np.float32, copy=False)
        check_finite(features, "features")
        for row, answer in enumerate(self._answers(features, layers, top)):
            yield replace(answer, source=f"{prefix}{row}")

    def _answers(self, rows: Floats, layers: Floats | None, top: int) -> Iterator[Prediction]:
        """Yield a prediction, with no source, for each row."""
        if not len(rows):
            return
        check_width(self.model.header, rows)
        classes, start = self.model.header.classes, 0
        for block in log_confidences(self._trainer, rows, layers):
            best, x = block.topk(min(top, len(classes))), torch.tensor(rows[start : start + len(block)]).float()
            familiarities = self._familiarity(x, block.exp()) if self._familiarity else best.values[:, 0].exp()
            start += len(block)
            for numbers, confidences, familiarity in zip(
                _first_of_equals(block, best.indices).tolist(),
                best.values.exp().tolist(),
                familiarities.tolist(),
                strict=True,
            ):
                labels = tuple(classes[number].label for number in numbers)
                yield Prediction("", labels, tuple(confidences), familiarity=familiarity)


def _first_of_equals(scores: Tensor, best: Tensor) -> Tensor:
    """Of classes that tie for the best place, give it to the oldest, as a run and `evaluate` do and topk may not."""
    first = scores.argmax(dim=1, keepdim=True)
    return torch.cat([first, best.where(best != first, best[:, :1])[:, 1:]], dim=1)


def class_scores(classes: Sequence[KnownClass], truth: Integers, answers: Integers) -> dict[int, ClassScore]:
    """Count the answers that the rows of each class in `truth` got."""
    given: dict[int, Counter[str]] = defaultdict(Counter)
    for number, answer in zip(truth.tolist(), answers.tolist(), strict=True):
        given[number][classes[answer].label] += 1
    scores = {}
    for number, labels in sorted(given.items()):
        own = classes[number].label
        rows, correct = labels.total(), labels.pop(own, 0)
        scores[number] = ClassScore(own, rows, correct, dict(labels.most_common(_COMMONEST_MISTAKES)))
    return scores


def _list_images(source: GivenImage, position: int) -> list[Item]:
    """List a folder's images at any depth, or take a path for an image whatever its ending."""
    if not isinstance(source, Path):
        return [as_item(source, str(position))]
    if not source.is_dir():
        return [Item(str(source), 0, str(source))]
    if not (items := [item._replace(key=str(item.source)) for item in folder_items(source)]):
        log.warning("%s holds no images.", source)
    return items


def _file_of_features(source: GivenImage) -> Path | None:
    if isinstance(source, Path) and (source.suffix.lower() == ".npy" or has_format(source, CACHE)):
        return source
    return None


def _read_array(path: Path) -> Floats:
    try:
        rows: Floats = np.lib.format.open_memmap(path, mode="r")  # no pickle, and no more than the file holds
    except (OSError, ValueError, EOFError) as error:
        raise RapfError(f"Could not read {path}: {reason(error)}. Save rows of numbers with numpy.save.") from error
    return rows
