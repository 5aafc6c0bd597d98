"""Adding classes by their names alone. Nothing here writes a file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rapf.cache.embeddings import Embeddings, Floats, check_finite
from rapf.classifier.class_matching import identify, match, warn_of_additions
from rapf.classifier.compatibility import check_text
from rapf.classifier.encoders import EncoderLoader
from rapf.classifier.familiarity import with_familiarity
from rapf.classifier.learners import first_header, method_of, restored_trainer, with_learned
from rapf.classifier.model import Model, ModelHeader, blank_model
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.outcomes import ClassLesson, Lesson
from rapf.classifier.undo import with_undo
from rapf.errors import RapfError, some
from rapf.extract.imports.stored import as_array
from rapf.files import canonical
from rapf.incremental.methods import METHODS, find_method
from rapf.terminal import log

Names = str | Iterable[str] | Mapping[str, Any]  # a mapping gives each name's text feature


def add_names(
    model: Model | None, given: Names, options: ClassifierOptions, loader: EncoderLoader
) -> tuple[Model, Lesson]:
    """Return the next model. It is `model` itself if it has all these classes."""
    if isinstance(given, Mapping):
        features = {canonical(str(name).strip()): feature for name, feature in given.items()}
    else:
        features = dict.fromkeys(
            canonical(str(name).strip()) for name in ([given] if isinstance(given, str) else given)
        )
    if not features or not all(features):
        raise RapfError("A class cannot be added without a name. Give words that describe its images.")
    _check_method(model, options)
    model = model or _first_model(options, loader)
    header = model.header
    if not header.backbone.aligned or header.text_width is None:
        raise RapfError(_NOT_ALIGNED)

    classes = match(header.classes, identify(list(features), list(features), folders=True))
    if known := [c.label for c in classes if c in header.classes]:
        log.warning("The model already has these classes: %s.", some(known))
    if not (added := [replace(c, by_name=True) for c in classes if c not in header.classes]):
        return model, Lesson((), None, 0, ())
    warn_of_additions(header.classes, added)

    ids, names = tuple(c.id for c in added), tuple(c.name for c in added)
    is_given = isinstance(given, Mapping)
    text = _checked(header, [features[name] for name in names]) if is_given else _encoded(header, names, loader)
    rows, labels = np.empty((0, header.width), np.float32), np.empty(0, np.int64)
    trainer = restored_trainer(model, options)
    trainer.learn(Embeddings(rows, labels, ids, names, text, header.backbone))
    learned, state = with_learned(header, trainer)
    after = Model(replace(learned, classes=(*header.classes, *added)), dict(state), model.seen)
    after = with_familiarity(after, model, trainer.learner, rows, labels)
    if header.classes:
        after = with_undo(after, model, f"adding {some(c.label for c in added)} by name")
    return after, Lesson(tuple(ClassLesson(c.label, True, 0, 0, 0, {}) for c in added), None, 0, ())


_NOT_ALIGNED = (
    "A class can be added by its name only where images and text share one space, as with a CLIP model. "
    "Give images of the class."
)


def _check_method(model: Model | None, options: ClassifierOptions) -> None:
    if not (method := method_of(model.header if model else None, options)).load().takes_names:
        able = ", ".join(name for name in METHODS if find_method(name).load().takes_names)
        raise RapfError(
            f"The method {method} cannot add a class by its name alone. "
            f"Give images of it, or make a model with a method that can: {able}."
        )


def _first_model(options: ClassifierOptions, loader: EncoderLoader) -> Model:
    encoders = loader.get(None)
    if not encoders.backbone().aligned:
        raise RapfError(_NOT_ALIGNED)
    width = encoders.encode_names(("thing",)).shape[1]
    return blank_model(
        first_header(options, encoders.backbone(with_text=True), encoders.options.stored(), width, width)
    )


def _encoded(header: ModelHeader, names: tuple[str, ...], loader: EncoderLoader) -> Floats:
    if header.encoder is None:
        raise RapfError(
            "The model is made of imported features, so it has no encoder for a name. "
            "Give the name's text feature in Python, with classes={name: feature}."
        )
    encoders = loader.checked(header)
    return check_text(header, encoders.backbone(with_text=True), encoders.encode_names(names))


def _checked(header: ModelHeader, features: list[Any]) -> Floats:
    rows = [as_array(feature) for feature in features]
    if any(row.shape != (header.width,) or row.dtype.kind not in "fiu" or not row.any() for row in rows):
        raise RapfError(f"The model's text features are {header.width} numbers, not all 0. Give each name such a row.")
    text = np.array(rows, np.float32)
    check_finite(text, "text features")
    return text
