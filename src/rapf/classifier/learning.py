"""From a model and training data to the next model. Nothing here writes a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rapf.cache.embeddings import Embeddings, Floats
from rapf.classifier.class_matching import match, warn_of_additions
from rapf.classifier.compatibility import check_features, check_text
from rapf.classifier.corrections import without
from rapf.classifier.encoders import EncoderLoader
from rapf.classifier.evaluation import Evaluation, evaluate, rivals
from rapf.classifier.familiarity import with_familiarity
from rapf.classifier.harm import stand_ins
from rapf.classifier.learners import (
    blank_trainer,
    check_mergeable,
    first_header,
    method_of,
    restored_trainer,
    uses_text,
    with_learned,
)
from rapf.classifier.model import KnownClass, Model, ModelHeader, blank_model
from rapf.classifier.options import DEFAULT_METHOD, ClassifierOptions
from rapf.classifier.outcomes import ClassLesson, Estimate, Harm, Lesson
from rapf.classifier.seen import entries, find
from rapf.classifier.training_data import HashedRows, TrainingData, find_repeats
from rapf.classifier.undo import with_undo
from rapf.errors import RapfError, some
from rapf.incremental.rows import held_out_rows
from rapf.terminal import log

_HELD_OUT = 0.2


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
    model: Model | None, data: TrainingData, options: ClassifierOptions, loader: EncoderLoader, relabel: bool = False
) -> tuple[Model, Lesson]:
    """Return the next model. It is `model` itself if nothing changes."""
    model = model or blank_model(_first_header(data, options, loader))
    header = model.header
    check_options(model, options)
    check_features(header, data.backbone, data.train.features)
    names_encoder = options.encoder.keys() & {"model", "weights", "text_model", "templates"}
    if names_encoder and (moved := loader.checked(header).options.stored()) != header.encoder:
        model = replace(model, header=replace(header, encoder=moved))
    before, classes, relabelled = model, match(header.classes, data.classes), 0
    if relabel:
        model, relabelled = _without_mislabelled(model, data.train, classes, options)
        left = {c.id: c for c in model.header.classes}
        classes = [left.get(c.id, replace(c, rows=0)) for c in classes]
    model, lesson = _learn_new_rows(model, data, classes, options, loader)
    if relabelled:
        lesson = _as_relabelling(lesson, relabelled, header, model.header)
    if lesson.classes and header.classes:
        learned = f"learning {sum(c.rows for c in lesson.classes):,} images of {some(c.label for c in lesson.classes)}"
        model = with_undo(model, before, learned + f", {relabelled:,} of them relabelled" * bool(relabelled))
    if lesson.classes and header.classes and header.encoder is None:
        log.info("Imported features do not say what made them, so only their width could be checked.")
    _warn_of_harms(lesson.harms or ())
    if lesson.classes and header.keeps_rows:
        log.warning("The method %s keeps features of single images in the model.", header.method)
    return model, lesson


def _without_mislabelled(
    model: Model, rows: HashedRows, classes: Sequence[KnownClass], options: ClassifierOptions
) -> tuple[Model, int]:
    """Forget the rows that the model knows under another class than the one given, and count them.

    A lesson with such a row is forgotten whole if all its rows are here, as it can then be learned afresh.
    A row that is also given under its known class is left as it is.
    """
    numbers = {c.id: number for number, c in enumerate(model.header.classes)}
    found, seen = find(model.seen, rows.digests), model.seen
    given = np.array([numbers.get(c.id, -1) for c in classes])[rows.labels[found >= 0]]
    places, features = found[found >= 0], rows.features[found >= 0]
    agrees = seen["class"][places] == given
    wrong = np.setdiff1d(places[~agrees], places[agrees])
    if not len(wrong):
        return model, 0
    given_one_way = np.setxor1d(places[~agrees], places[agrees])
    lessons_in_part = np.delete(seen["lesson"], given_one_way)
    whole = np.setdiff1d(seen["lesson"][wrong], lessons_in_part)
    again = np.isin(places, wrong) | np.isin(seen["lesson"][places], whole)
    return without(model, places[again], features[again], (), options), len(wrong)


def _as_relabelling(lesson: Lesson, relabelled: int, before: ModelHeader, after: ModelHeader) -> Lesson:
    old_labels, labels = [c.label for c in before.classes], {c.label for c in after.classes}
    if emptied := [label for label in old_labels if label not in labels]:
        log.warning("These classes are left with no image, and are removed: %s.", some(emptied))
    classes = tuple(replace(c, new=c.label not in old_labels) for c in lesson.classes)
    return replace(lesson, classes=classes, relabelled=relabelled)


def _first_header(data: TrainingData, options: ClassifierOptions, loader: EncoderLoader) -> ModelHeader:
    if data.backbone is None or not len(data.train.labels):
        raise RapfError("The model was deleted while the images were read. Run the command again.")
    method, text = method_of(None, options).name, None
    ids, names = tuple(c.id for c in data.classes), tuple(c.name for c in data.classes)
    if uses_text(options, data.backbone.aligned, bool(data.cache) or "text_model" in options.encoder):
        text = data.cache.train.text if data.cache else loader.get(None).encode_names(names)
    elif "text_model" in options.encoder:
        log.warning("The method %s makes no use of a separate text model, so --text-model has no effect.", method)
    task = Embeddings(data.train.features, data.train.labels, ids, names, text, data.backbone)
    text_width = None if text is None else text.shape[1]
    return first_header(options, data.backbone, data.encoder, data.train.features.shape[1], text_width, task)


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
    model: Model, data: TrainingData, classes: Sequence[KnownClass], options: ClassifierOptions, loader: EncoderLoader
) -> tuple[Model, Lesson]:
    header = model.header
    learned = zip(model.seen["digests"].tolist(), model.seen["class"].tolist(), strict=True)
    known = {digest: header.classes[number].id for digests, number in learned for digest in digests}
    if any(digest not in known for digest, _ in data.skipped):
        raise RapfError("The model was replaced by another while the images were encoded. Run the command again.")
    fresh, repeats = find_repeats(data.train, known, [c.id for c in classes])
    repeats += data.skipped
    conflicts = _warn_of_conflicts(repeats, known, classes, header.classes)
    train = data.train[fresh]
    if not len(train.labels):
        return model, Lesson((), None, len(repeats), data.unreadable, conflicts)

    present: list[int] = np.unique(train.labels).tolist()
    check_mergeable(method_of(header, options), (classes[c] for c in present))
    old_ids = {c.id for c in header.classes}
    added = [classes[c] for c in present if classes[c].id not in old_ids]
    warn_of_additions(header.classes, added)
    for own, given in ((classes[c], data.classes[c]) for c in present):
        if given.name not in (own.name, given.id):
            log.warning("%s is known as %s, and does not become '%s'.", given.id, own.label, given.name)
    absent = sorted({c for c, its in enumerate(classes) if its.id not in old_ids} - set(present))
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
    old_rows = stand_ins(model, trainer, task)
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
            c.id not in old_ids,
            counts[i],
            int(scores.rows[i]),
            int(scores.correct[i]),
            rivals((scores if scores.rows[i] else on_own_rows).confidence[i], numbers[c.id], old_labels),
        )
        for i, c in enumerate(classes[position] for position in present)
    )
    more = dict(zip(task.ids, counts, strict=True))
    given_numbers = np.array([numbers.get(c.id, -1) for c in classes])
    seen = np.concatenate([model.seen, entries(train.digests, given_numbers[train.labels], len(header.history))])
    header, state = with_learned(header, trainer)
    counted = tuple(replace(c, rows=c.rows + more.get(c.id, 0)) for c in (*header.classes, *added))
    header = replace(header, classes=counted)
    harms = old_rows.harms(trainer, [c.label for c in counted]) if old_rows else None if len(model.seen) else ()
    useful = estimate.rows and len(numbers) > 1  # with one class, every answer is right
    lesson = Lesson(lessons, estimate if useful else None, len(repeats), data.unreadable, conflicts, harms=harms)
    after = Model(header, dict(state), seen)
    return with_familiarity(after, model, trainer.learner, train.features, given_numbers[train.labels]), lesson


def _evaluate_a_copy(model: Model, task: Embeddings, options: ClassifierOptions) -> Evaluation | None:
    """Train a copy on all but a share of each class, and evaluate it on that share. A class of one row lends none."""
    held, classes = held_out_rows(task.labels, _HELD_OUT, (model.header.seed,)), range(len(task.ids))
    if not held.any():
        return None
    copy = restored_trainer(model, options)
    copy.learn(task.select(classes, among=~held))
    return evaluate(copy, task.select(classes, among=held))


def _warn_of_harms(harms: Sequence[Harm]) -> None:
    if falls := [f"{h.label} from {h.before:.0f}% to {h.after:.0f}% (mostly to {h.lost_to})" for h in harms]:
        log.warning(
            "This lesson harms old classes. By an estimate on made-up rows, recall falls for %s. Check its labels, "
            "and measure with `rapf evaluate`. `rapf undo` takes a lesson back, and `rapf rename` merges classes.",
            some(falls),
        )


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
