"""From a model and its next task to the next model. Nothing here writes a file."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, check_told_apart
from rapf.cache.extras import Extra, lacks
from rapf.classifier.corrections import without
from rapf.classifier.encoders import check_features, check_text
from rapf.classifier.estimates import (
    class_numbers,
    evaluate,
    evaluate_a_copy,
    rivals_of,
    warn_if_unlearned,
    warn_of_harms,
)
from rapf.classifier.familiarity import sample_old_rows, with_familiarity
from rapf.classifier.layers import model_layers, named_layers
from rapf.classifier.learners import (
    able_methods,
    blank_trainer,
    check_mergeable,
    first_model,
    first_trainer,
    given_text,
    method_of,
    restored_trainer,
    saved_model,
    uses_text,
)
from rapf.classifier.model import KnownClass, Model, ModelHeader
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.outcomes import ClassLesson, ClassScore, Estimate, Lesson
from rapf.classifier.sources import (
    HashedRows,
    Source,
    TrainingData,
    first_layers,
    identify,
    match,
    no_rows,
    read_source,
    training_data,
    warn_of_additions,
)
from rapf.errors import RapfError, some
from rapf.extract.encode import Encoder
from rapf.extract.images import as_item
from rapf.extract.options import Wanted
from rapf.files import PathLike, canonical
from rapf.incremental.trainer import Trainer
from rapf.terminal import log

Names = str | Iterable[str] | Mapping[str, Any]  # a mapping gives each name's text feature

_ON_A_COPY = "on a fifth of the new images, held out from a trial copy; the model itself learns them all"
_NEARLY_EQUAL = 0.9999  # a cosine


def read_task(
    model: Model | None,
    options: ClassifierOptions,
    source: Source | None,
    labels: Iterable[Any] | None,
    names: Names | None,
    class_file: PathLike | None,
    relabel: bool,
    scratch: Path | None = None,
) -> TrainingData | Names:
    """Do the slow part of learning, which needs no lock: read a cache, or encode the images."""
    if model is None:
        first_trainer(options)  # wrong options are refused before any image is encoded
    else:
        blank_trainer(model.header, options)
        _check_templates(model.header, options)
    if names is not None:
        if source is not None or labels is not None or class_file or relabel:
            raise RapfError("--class adds a class by its name alone. Give the images in a task of their own.")
        return names
    if source is None:
        raise RapfError("There is nothing to learn. Give a folder, a table or a cache, or a name with --class.")
    return training_data(read_source(source, labels), model, options, class_file, only_new=not relabel, scratch=scratch)


def learn_task(
    model: Model | None, task: TrainingData | Names, options: ClassifierOptions, relabel: bool
) -> tuple[Model, Lesson]:
    """Return the next model, which is `model` itself if nothing changes."""
    if isinstance(task, TrainingData):
        model, lesson = _learn_rows(model or _first_model(task, options), task, options, relabel)
    else:
        model, lesson = _learn_names(model, task, options)
    labels = tuple(c.label for c in model.header.classes)
    return model, replace(lesson, method=model.header.method, labels=labels, calibrated=model.header.calibrated)


def _check_templates(header: ModelHeader, options: ClassifierOptions) -> None:
    given = options.encoder.get("templates")
    if header.encoder and given and set(given) != set(header.encoder.templates):
        raise RapfError(
            f"The model's prompts come from the template {some(map(repr, header.encoder.templates))}, and that cannot "
            "change. Leave out --template, or learn into a new file."
        )


def _first_model(data: TrainingData, options: ClassifierOptions) -> Model:
    if data.backbone is None or not len(data.train.labels):
        raise RapfError("The model was deleted while the images were read. Run the command again.")
    rows = data.train
    if options.layers is not None:
        rows = rows.with_layers(options.layers, named_layers(rows, options.layers) if options.layers else None)
    method, task = method_of(None, options).name, rows.embeddings(data.classes, data.backbone)
    if uses_text(options, data.backbone.aligned, bool(data.cache) or "text_model" in options.encoder):
        text = data.cache.train.text if data.cache else options.loader.get(None).encode_names(task.names)
        task = replace(task, text=text)
    elif "text_model" in options.encoder:
        log.warning("The method %s makes no use of a separate text model, so --text-model has no effect.", method)
    trainer = first_trainer(options, task)
    if trainer.learner.inputs == "layers" and not task.has("layers"):
        raise RapfError(f"The method {method} reads layers, and the cache {lacks('layers')}")
    return first_model(trainer, task, data.encoder)


def _learn_rows(model: Model, data: TrainingData, options: ClassifierOptions, relabel: bool) -> tuple[Model, Lesson]:
    header = model.header
    _check_templates(header, options)  # another writer may have made the model since the images were read
    check_features(header, data.backbone, data.train.features)
    names_encoder = options.encoder.keys() & {"model", "weights", "text_model", "templates"}
    if names_encoder and (moved := options.loader.checked(header).options.stored()) != header.encoder:
        model = replace(model, header=replace(header, encoder=moved))
    if len(data.train.labels) and blank_trainer(header, options).reads_layers:  # those that it began with, or none
        train, test = (
            rows.with_layers(header.layer_names, model_layers(header, rows)) for rows in (data.train, data.test)
        )
        data = replace(data, train=train, test=test)
    before, classes, relabelled = model, match(header.classes, data.classes), 0
    if relabel:
        model, relabelled = _without_mislabelled(model, data.train, classes, options)
        left = {c.id: c for c in model.header.classes}
        classes = [left.get(c.id, replace(c, rows=0)) for c in classes]

    data, lesson = _without_repeats(model, data, classes)
    if not len(data.train.labels):
        return model, lesson
    model, lesson = _train(model, data, classes, options, lesson)

    change = f"learning {sum(c.rows for c in lesson.classes):,} images of {some(c.label for c in lesson.classes)}"
    if relabelled:
        lesson = _as_relabelling(lesson, relabelled, header, model.header)
        change += f", {relabelled:,} of them relabelled"
    if header.classes and header.encoder is None:
        log.info("Imported features do not say what made them, so only their width could be checked.")
    warn_of_harms(lesson.harms or ())
    if header.keeps_rows:
        log.warning("The method %s keeps features of single images in the model.", header.method)
    return model.with_undo(before, change) if header.classes else model, lesson


def _without_mislabelled(
    model: Model, rows: HashedRows, classes: Sequence[KnownClass], options: ClassifierOptions
) -> tuple[Model, int]:
    """Forget the rows that the model knows under another class than the one given, and count them.

    A task with such a row is forgotten whole if all its rows are here, as it can then be learned anew.
    A row that is also given under its known class is left as it is.
    """
    numbers = {c.id: number for number, c in enumerate(model.header.classes)}
    found, seen = model.find(rows.digests), model.seen
    given = np.array([numbers.get(c.id, -1) for c in classes])[rows.labels[found >= 0]]
    places, rows = found[found >= 0], rows[found >= 0]
    agrees = seen["class"][places] == given
    wrong = np.setdiff1d(places[~agrees], places[agrees])
    if not len(wrong):
        return model, 0
    given_one_way = np.setxor1d(places[~agrees], places[agrees])
    tasks_in_part = np.delete(seen["task"], given_one_way)
    whole = np.setdiff1d(seen["task"][wrong], tasks_in_part)
    again = np.isin(places, wrong) | np.isin(seen["task"][places], whole)
    return without(model, places[again], rows[again], (), options), len(wrong)


def _as_relabelling(lesson: Lesson, relabelled: int, before: ModelHeader, after: ModelHeader) -> Lesson:
    old_labels, labels = [c.label for c in before.classes], {c.label for c in after.classes}
    if emptied := [label for label in old_labels if label not in labels]:
        log.warning("These classes are left with no image, and are removed: %s.", some(emptied))
    classes = tuple(replace(c, new=c.label not in old_labels) for c in lesson.classes)
    return replace(lesson, classes=classes, relabelled=relabelled)


def _without_repeats(model: Model, data: TrainingData, classes: Sequence[KnownClass]) -> tuple[TrainingData, Lesson]:
    """Leave out the rows that the model has learned, or that come twice. The lesson counts them."""
    old = model.header.classes
    learned = zip(model.seen["digests"].tolist(), model.seen["class"].tolist(), strict=True)
    known = {digest: old[number].id for digests, number in learned for digest in digests}
    if any(digest not in known for digest, _ in data.skipped):
        raise RapfError("The model was replaced by another while the images were encoded. Run the command again.")
    is_new, repeats = np.ones(len(data.train.labels), bool), []
    for row, (digests, label) in enumerate(zip(data.train.digests.tolist(), data.train.labels.tolist(), strict=True)):
        if (met := next((digest for digest in digests if digest in known), None)) is None:
            known.update(dict.fromkeys(digests, classes[label].id))
        else:
            is_new[row] = False
            repeats.append((met, label))
    repeats += data.skipped
    conflicts = _warn_of_conflicts(repeats, known, classes, old)
    is_learned = np.isin(data.test.digests, list(known)).sum(axis=1) > 0
    if is_new.any() and is_learned.any():
        log.warning("%s test images or rows have been learned, so the estimate leaves them out.", is_learned.sum())
    data = replace(data, train=data.train[is_new], test=data.test[~is_learned])
    return data, Lesson((), None, len(repeats), data.unreadable, conflicts)


def _train(
    model: Model, data: TrainingData, classes: Sequence[KnownClass], options: ClassifierOptions, lesson: Lesson
) -> tuple[Model, Lesson]:
    """Learn the data's training rows, whose labels are positions in `classes`, and add to the lesson how it went."""
    header = model.header
    present: list[int] = np.unique(data.train.labels).tolist()
    _check_classes(header, data, classes, present, options)
    task, test = (rows.embeddings(classes, header.backbone).select(present) for rows in (data.train, data.test))
    if header.text_width is not None:
        task = _with_text(task, header, data, present, options)
    if method_of(header, options).load().uses_text == "always":  # the other methods tell classes apart by their rows
        _check_told_from_old(model, task)
    after = _with_rows(header.classes, [classes[c] for c in present], task.counts().tolist())

    trial = None if len(test.labels) else evaluate_a_copy(model, after, task, options)
    trainer = restored_trainer(model, options)
    old_rows = sample_old_rows(model, trainer, task)
    trainer.learn(task)
    for warning in trainer.diagnosis().warnings.values():
        log.warning("%s", warning)
    own_scores, own_confidences = evaluate(trainer, after, task)
    warn_if_unlearned(own_scores.values(), header.method)
    scores, confidences = trial or evaluate(trainer, after, test)
    tested_on = "the cache's test rows" if data.cache else "the images in the test folder"
    how = _ON_A_COPY if trial else f"on {tested_on}, which are not learned"

    taught = []
    for place, (number, rows) in enumerate(zip(class_numbers(trainer, task.ids), task.counts().tolist(), strict=True)):
        score = scores.get(number, ClassScore(after[number].label, 0, 0, {}))
        rivals = rivals_of((confidences if score.rows else own_confidences)[place], number, header.classes)
        taught.append(ClassLesson(score.label, number >= len(header.classes), rows, score.rows, score.correct, rivals))
    if scores and len(after) > 1:  # with one class, every answer is right
        estimate = Estimate(sum(c.correct for c in taught), sum(c.tested for c in taught), how)
        lesson = replace(lesson, estimate=estimate)
    if len(model.seen):
        lesson = replace(lesson, harms=old_rows.harms(trainer, [c.label for c in after]) if old_rows else None)
    learned = replace(data.train, labels=np.array(class_numbers(trainer, [c.id for c in classes]))[data.train.labels])
    return _next_model(model, trainer, after, learned), replace(lesson, classes=tuple(taught))


def _check_classes(
    header: ModelHeader,
    data: TrainingData,
    classes: Sequence[KnownClass],
    present: list[int],
    options: ClassifierOptions,
) -> None:
    """Refuse, or warn of, what the data's classes would do to the model's. Those at `present` have new rows."""
    check_mergeable(method_of(header, options), (classes[c] for c in present))
    old_ids = {c.id for c in header.classes}
    warn_of_additions(header.classes, [classes[c] for c in present if classes[c].id not in old_ids])
    for own, given in ((classes[c], data.classes[c]) for c in present):
        if given.name not in (own.name, given.id):
            log.warning("%s is known as %s, and does not become '%s'.", given.id, own.label, given.name)
    if absent := sorted({c for c, its in enumerate(classes) if its.id not in old_ids} - set(present)):
        log.warning("These classes have no new image and are not added: %s.", some(classes[c].label for c in absent))


def _with_text(
    task: Embeddings, header: ModelHeader, data: TrainingData, positions: list[int], options: ClassifierOptions
) -> Embeddings:
    """Give the task its text features and prompts. Its classes are the data's at these positions."""
    if data.cache is None:
        return _with_encoded_names(task, header, options)
    backbone = data.cache.train.backbone
    text = check_text(header, backbone, data.cache.train.text)
    if header.encoder and data.encoder and set(header.encoder.templates) != set(data.encoder.templates):
        raise RapfError(
            "The cache's prompts come from other templates than the model's, which would favour some classes. "
            "Extract it again with the templates that `rapf info` shows for the model."
        )
    if header.backbone.aligned and not backbone.aligned:
        log.warning("This cache's text does not fit its images as the model's does. Check that one CLIP made both.")
    prompts = {name: extra.take(positions) for name, extra in data.cache.train.extras.items() if name == "prompts"}
    return replace(task, text=text[positions], extras={**task.extras, **prompts})


def _check_told_from_old(model: Model, task: Embeddings) -> None:
    """Refuse a new class with an old one's text feature, if the learner saves those. A renamed class frees its text."""
    old, old_text = model.header.classes, model.state.get("text")
    if old_text is None or task.text is None or old_text.shape != (len(old), task.text.shape[1]):
        return
    old_ids, text = {c.id for c in old}, normalize(torch.tensor(task.text, dtype=torch.float32)).numpy()
    for new, known in np.argwhere(text @ old_text.T > _NEARLY_EQUAL).tolist():
        if task.ids[new] not in old_ids and not old[known].renamed:
            names, pair = (old[known].name, task.names[new]), np.stack([old_text[known], text[new]])
            check_told_apart(names, pair, "The model", f"Give {names[1]} a name in other words.")


def _with_rows(old: Sequence[KnownClass], taught: Sequence[KnownClass], rows: list[int]) -> tuple[KnownClass, ...]:
    """Return the model's classes once each of those taught has so many more rows. New ones come last."""
    more = {c.id: replace(c, rows=c.rows + added) for c, added in zip(taught, rows, strict=True)}
    return tuple(({c.id: c for c in old} | more).values())


def _next_model(model: Model, trainer: Trainer, classes: tuple[KnownClass, ...], rows: HashedRows) -> Model:
    """Return the model of a trainer that has just learned these rows, whose labels are its own numbers."""
    after = saved_model(model, trainer, classes, np.concatenate([model.seen, rows.entries(len(model.header.history))]))
    return with_familiarity(after, model, trainer.learner, rows.features, rows.labels)


def _warn_of_conflicts(
    repeats: list[tuple[int, int]], known: dict[int, str], classes: Sequence[KnownClass], old: Sequence[KnownClass]
) -> int:
    """Return how many of the repeats were given under another class than the one that they have."""
    labels = {c.id: c.label for c in (*old, *classes)}
    pairs = Counter((classes[label].label, labels[known[digest]]) for digest, label in repeats)
    if conflicts := [f"{n:,} of {given} as {first}" for (given, first), n in pairs.items() if given != first]:
        log.warning(
            "Some images or rows are learned under another class, and stay there: %s. "
            "To move them, give each under its right class alone, with --relabel.",
            some(conflicts),
        )
    return sum(n for (given, first), n in pairs.items() if given != first)


# Classes by their names alone.


def _learn_names(model: Model | None, given: Names, options: ClassifierOptions) -> tuple[Model, Lesson]:
    given = [given] if isinstance(given, str) else given
    pairs = given if isinstance(given, Mapping) else dict.fromkeys(given)
    features = {canonical(str(name).strip()): feature for name, feature in pairs.items()}
    if not features or not all(features):
        raise RapfError("A class cannot be added without a name. Give words that describe its images.")
    if not (method := method_of(model.header if model else None, options)).load().takes_names:
        raise RapfError(
            f"The method {method} cannot add a class by its name alone. "
            f"Give images of it, or make a model with a method that can: {able_methods(lambda m: m.takes_names)}."
        )
    if model is None and (encoders := options.loader.get(None)).backbone().aligned:
        model = _first_model_of_names(encoders, options)
    if model is None or not model.header.backbone.aligned or model.header.text_width is None:
        raise RapfError(
            "A class can be added by its name only where images and text share one space, as with a CLIP model. "
            "Give images of the class."
        )

    header = model.header
    classes = match(header.classes, identify(list(features), list(features), folders=True))
    if known := [c.label for c in classes if c in header.classes]:
        log.warning("The model already has these classes: %s.", some(known))
    if not (added := [replace(c, by_name=True) for c in classes if c not in header.classes]):
        return model, Lesson((), None, 0, ())
    warn_of_additions(header.classes, added)

    task = no_rows(header).embeddings(added, header.backbone)
    if isinstance(given, Mapping):
        task = replace(task, text=given_text({name: features[name] for name in task.names}, header.width))
    else:
        task = _with_encoded_names(task, header, options)
    _check_told_from_old(model, task)
    trainer = restored_trainer(model, options)
    trainer.learn(task)
    after = _next_model(model, trainer, (*header.classes, *added), no_rows(header))
    if header.classes:
        after = after.with_undo(model, f"adding {some(c.label for c in added)} by name")
    return after, Lesson(tuple(ClassLesson(c.label, True, 0, 0, 0, {}) for c in added), None, 0, ())


def _first_model_of_names(encoders: Encoder, options: ClassifierOptions) -> Model:
    """Return a model that will take images as one that began with them would."""
    text, backbone = encoders.encode_names(("thing",)), encoders.backbone(with_text=True)
    like = Embeddings(text[:0], np.empty(0, np.int64), ("thing",), ("thing",), text, backbone)
    if names := first_layers(encoders, options):
        blank = as_item(Image.new("RGB", (1, 1)), "blank")
        layers = next(encoders.encode([blank], Wanted(layers=names))).layers
        assert layers is not None
        like = replace(like, extras={"layers": Extra.of(layers[:0])}, layer_names=names)
    return first_model(first_trainer(options), like, encoders.options.stored())


def _with_encoded_names(task: Embeddings, header: ModelHeader, options: ClassifierOptions) -> Embeddings:
    if header.encoder is None:
        raise RapfError(
            "The model is made of imported features, so it has no encoder for a name. "
            "Give the name's text feature in Python, with classes={name: feature}."
        )
    encoders = options.loader.checked(header)
    text, prompts = encoders.encode_text(task.names)
    text = check_text(header, encoders.backbone(with_text=True), text)
    return replace(task, text=text, extras={**task.extras, "prompts": Extra.of(prompts)})
