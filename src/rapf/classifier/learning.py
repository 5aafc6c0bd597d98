"""From a model and training data to the next model. Nothing here writes a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np

from rapf.cache import limits
from rapf.cache.embeddings import Embeddings, Floats
from rapf.classifier.class_matching import look_alikes, match
from rapf.classifier.compatibility import check_images, check_text, check_width
from rapf.classifier.encoders import EncoderLoader
from rapf.classifier.evaluation import Evaluation, evaluate, rivals
from rapf.classifier.learners import (
    blank_trainer,
    check_mergeable,
    method_of,
    restored_trainer,
    saved_parameters,
    uses_text,
    with_learned,
)
from rapf.classifier.model import KnownClass, Model, ModelHeader
from rapf.classifier.options import DEFAULT_METHOD, ClassifierOptions
from rapf.classifier.outcomes import ClassLesson, Estimate, Lesson
from rapf.classifier.training_data import HashedRows, TrainingData, find_repeats
from rapf.errors import RapfError, some
from rapf.incremental.rows import held_out_rows
from rapf.terminal import log

_HELD_OUT = 0.2
_HOW_MATCHED = "To be one class, they need the same folder name or, if imported, the same entry in `names`."


def check_options(model: Model | None, options: ClassifierOptions) -> None:
    """Refuse options that are wrong, or that contradict what the model remembers."""
    blank_trainer(model.header if model else None, options)
    remembered, given = model.header.encoder if model else None, options.encoder.get("templates")
    if remembered and given and set(given) != set(remembered.templates):
        raise RapfError(
            f"The model's prompts come from the template {some(map(repr, remembered.templates))}, and that cannot "
            "change. Leave out --template, or learn into a new file."
        )


def update(
    model: Model | None, data: TrainingData, options: ClassifierOptions, loader: EncoderLoader
) -> tuple[Model, Lesson]:
    """Return the next model. It is `model` itself if nothing changes."""
    model = model or Model(_first_header(data, options, loader), {}, np.empty((0, 2), np.int64))
    header = model.header
    check_options(model, options)
    if data.backbone is not None:
        check_images(header, data.backbone)
    if len(data.train.labels):
        check_width(header, data.train.features)
    names_encoder = options.encoder.keys() & {"model", "weights", "text_model", "templates"}
    if names_encoder and (moved := loader.checked(header).options.stored()) != header.encoder:
        model = replace(model, header=replace(header, encoder=moved))
    model, lesson = _learn_new_rows(model, data, options, loader)
    if lesson.classes and header.classes and header.encoder is None:
        log.info("Imported features do not say what made them, so only their width could be checked.")
    if lesson.classes and header.keeps_rows:
        log.warning("The method %s keeps features of single images in the model.", header.method)
    return model, lesson


def _first_header(data: TrainingData, options: ClassifierOptions, loader: EncoderLoader) -> ModelHeader:
    if data.backbone is None or not len(data.train.labels):
        raise RapfError("The model was deleted while the images were read. Run the command again.")
    trainer = blank_trainer(None, options)
    method = trainer.method.name
    text = None
    if uses_text(options, data.backbone.aligned, bool(data.cache) or "text_model" in options.encoder):
        text = data.cache.train.text if data.cache else loader.get(None).encode_names(("thing",))
    elif "text_model" in options.encoder:
        log.warning("The method %s makes no use of a separate text model, so --text-model has no effect.", method)
    return ModelHeader(
        method=method,
        method_version=trainer.learner.version,
        method_source=trainer.method.source,
        params=saved_parameters(trainer),
        seed=trainer.seed,
        keeps_rows=trainer.learner.keeps_rows,
        backbone=data.backbone,
        width=data.train.features.shape[1],
        text_width=None if text is None else text.shape[1],
        encoder=data.encoder,
    )


def _text_features(
    header: ModelHeader, data: TrainingData, positions: list[int], names: tuple[str, ...], loader: EncoderLoader
) -> Floats:
    """Return those of the data's classes at these positions, which the model knows by these names."""
    if data.cache is None:
        encoders = loader.checked(header)
        return check_text(header, encoders.backbone(with_text=True), encoders.encode_names(names))
    backbone = data.cache.train.backbone
    text = check_text(header, backbone, data.cache.train.text)
    if header.encoder and data.encoder and set(header.encoder.templates) != set(data.encoder.templates):
        raise RapfError(
            "The cache's prompts come from other templates than the model's, which would favour some classes. "
            "Extract it again with the templates that `rapf info` shows for the model."
        )
    if header.backbone.aligned and not backbone.aligned:
        log.warning("This cache's text does not fit its images as the model's does. Check that one CLIP made both.")
    return text[positions]


def _learn_new_rows(
    model: Model, data: TrainingData, options: ClassifierOptions, loader: EncoderLoader
) -> tuple[Model, Lesson]:
    header = model.header
    classes = match(header.classes, data.classes)
    known = {digest: header.classes[number].id for digest, number in model.seen.tolist()}
    if any(digest not in known for digest, _ in data.skipped):
        raise RapfError("The model was replaced by another while the images were encoded. Run the command again.")
    fresh, repeats = find_repeats(data.train, known, [c.id for c in classes])
    repeats += data.skipped
    _warn_of_conflicts(repeats, known, classes, header.classes)
    train = data.train[fresh]
    if not len(train.labels):
        return model, Lesson((), None, len(repeats), data.unreadable)

    present: list[int] = np.unique(train.labels).tolist()
    check_mergeable(method_of(header, options), (classes[c] for c in present))
    added = [classes[c] for c in present if not classes[c].rows]
    limits.CLASSES.check(len(header.classes) + len(added), "With these, the model")
    for label, other in look_alikes(header.classes, added):
        log.warning("%s is added as a class of its own, beside %s. %s", label, other, _HOW_MATCHED)
    for own, given in ((classes[c], data.classes[c]) for c in present):
        if given.name not in (own.name, given.id):
            log.warning("%s is known as %s, and does not become '%s'.", given.id, own.label, given.name)
    absent = sorted({c for c, its in enumerate(classes) if not its.rows} - set(present))
    if absent:
        log.warning("These classes have no new image and are not added: %s.", some(classes[c].label for c in absent))

    def embeddings(rows: HashedRows, chosen: list[int]) -> Embeddings:
        ids, names = tuple(c.id for c in classes), tuple(c.name for c in classes)
        return Embeddings(rows.features, rows.labels, ids, names, None, header.backbone).select(chosen)

    task = embeddings(train, present)
    if header.text_width is not None:
        task = replace(task, text=_text_features(header, data, present, task.names, loader))
    unseen = np.isin(data.test.digests, list(known)).sum(axis=1) == 0
    if not unseen.all():
        log.warning("%s test images or rows have been learned, so the estimate leaves them out.", (~unseen).sum())
    test = embeddings(data.test[unseen], present)
    tested_on = "the cache's test rows" if data.cache else "the images in the test folder"
    scores, how = None, f"on {tested_on}, which are not learned"
    if not len(test.labels):
        scores = _evaluate_a_copy(model, task, options)
        how = "on a fifth of the new images, held out from a trial copy; the model itself learns them all"

    trainer = restored_trainer(model, options)
    trainer.learn(task)
    for warning in trainer.diagnosis().warnings.values():
        log.warning("%s", warning)
    scores, on_own_rows = scores or evaluate(trainer, test), evaluate(trainer, task)
    _warn_if_unlearned(on_own_rows, header.method)
    estimate = Estimate(int(scores.correct.sum()), int(scores.rows.sum()), how)

    numbers = {class_id: number for number, class_id in enumerate(trainer.ids)}
    old_labels, counts = [c.label for c in header.classes], task.counts().tolist()
    lessons = tuple(
        ClassLesson(
            c.label,
            not c.rows,
            counts[i],
            int(scores.rows[i]),
            int(scores.correct[i]),
            rivals((scores if scores.rows[i] else on_own_rows).confidence[i], numbers[c.id], old_labels),
        )
        for i, c in enumerate(classes[position] for position in present)
    )
    more = dict(zip(task.ids, counts, strict=True))
    now = datetime.now(UTC).isoformat(timespec="seconds")
    header, state = with_learned(header, trainer)
    header = replace(
        header,
        classes=tuple(replace(c, rows=c.rows + more.get(c.id, 0)) for c in (*header.classes, *added)),
        created=header.created or now,
        updated=now,
        versions={name: version(name) for name in ("rapf", "torch")},
    )
    seen = np.array([(digest, numbers[class_id]) for digest, class_id in known.items()], np.int64)
    useful = estimate.rows and len(numbers) > 1  # with one class, every answer is right
    lesson = Lesson(lessons, estimate if useful else None, len(repeats), data.unreadable)
    return Model(header, dict(state), seen), lesson


def _evaluate_a_copy(model: Model, task: Embeddings, options: ClassifierOptions) -> Evaluation | None:
    """Train a copy on all but a share of each class, and evaluate it on that share. A class of one row lends none."""
    held, classes = held_out_rows(task.labels, _HELD_OUT, (model.header.seed,)), range(len(task.ids))
    if not held.any():
        return None
    copy = restored_trainer(model, options)
    copy.learn(task.select(classes, among=~held))
    return evaluate(copy, task.select(classes, among=held))


def _warn_if_unlearned(scores: Evaluation, method: str) -> None:
    """A method that trains by steps takes too few of them on few images."""
    correct, rows = int(scores.correct.sum()), int(scores.rows.sum())
    if 2 * correct <= rows:
        remedy = (
            "Check that the classes differ and that their labels are right, or make a model with a stronger encoder."
            if method == DEFAULT_METHOD
            else f"Make a new model with --method {DEFAULT_METHOD}, which needs few images, or with many more a class."
        )
        log.warning(
            "The model labels only %s of the %s images that it has just learned rightly. %s", correct, rows, remedy
        )


def _warn_of_conflicts(
    repeats: list[tuple[int, int]], known: dict[int, str], classes: Sequence[KnownClass], old: Sequence[KnownClass]
) -> None:
    labels = {c.id: c.label for c in (*old, *classes)}
    pairs = Counter((classes[label].label, labels[known[digest]]) for digest, label in repeats)
    if conflicts := [f"{n:,} of {given} as {first}" for (given, first), n in pairs.items() if given != first]:
        log.warning("Some images or rows are learned under another class, and stay there: %s.", some(conflicts))
