"""One lesson: from a model and some material to the next model. Nothing here touches a file."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np

from rapf.cache import limits
from rapf.cache.embeddings import Embeddings, Floats
from rapf.classifier.identity import look_alikes, match
from rapf.classifier.learners import restored_learner, with_learned
from rapf.classifier.material import Material, Rows, sift
from rapf.classifier.model import KnownClass, Model
from rapf.classifier.options import DEFAULT_METHOD, Options
from rapf.classifier.outcomes import ClassLesson, Estimate, Lesson
from rapf.classifier.review import Marks, mark, rivals
from rapf.errors import RapfError, some
from rapf.incremental.methods import METHODS
from rapf.incremental.rows import held_out_rows
from rapf.terminal import log

_HELD_OUT = 0.2
_HOW_MATCHED = "To be one class, they need the same folder name or, if imported, the same entry in `names`."

Text = Callable[[list[int], tuple[str, ...]], Floats | None]  # of the material's classes at these positions and names


def check_mergeable(method: str, classes: Iterable[KnownClass]) -> None:
    """Refuse more rows of known classes if the method cannot take them."""
    if not METHODS[method].merges and (known := [c.label for c in classes if c.rows]):
        raise RapfError(
            f"The method {method} cannot add images to classes that it knows: {some(known)}. Nothing was learned. "
            "Leave those classes out, or make a model with a method that can: "
            f"{', '.join(name for name, kind in METHODS.items() if kind.merges)}."
        )


def teach(model: Model, material: Material, text: Text, options: Options) -> tuple[Model, Lesson]:
    """Return the model that has also learned the material's new rows, or the same model if there are none."""
    header = model.header
    classes = match(header.classes, material.classes)
    known = {digest: header.classes[number].id for digest, number in model.seen.tolist()}
    if any(digest not in known for digest, _ in material.skipped):
        raise RapfError("The model was replaced by another while the images were encoded. Run the command again.")
    fresh, repeats = sift(material.train, known, [c.id for c in classes])
    repeats += material.skipped
    _warn_of_conflicts(repeats, known, classes, header.classes)
    train = material.train[fresh]
    if not len(train.labels):
        return model, Lesson((), None, len(repeats), material.unreadable)

    taught: list[int] = np.unique(train.labels).tolist()
    check_mergeable(header.method, (classes[c] for c in taught))
    added = [classes[c] for c in taught if not classes[c].rows]
    limits.CLASSES.check(len(header.classes) + len(added), "With these, the model")
    for label, other in look_alikes(header.classes, added):
        log.warning("%s is added as a class of its own, beside %s. %s", label, other, _HOW_MATCHED)
    for own, given in ((classes[c], material.classes[c]) for c in taught):
        if given.name not in (own.name, given.id):
            log.warning("%s is known as %s, and does not become '%s'.", given.id, own.label, given.name)
    absent = sorted({c for c, its in enumerate(classes) if not its.rows} - set(taught))
    if absent:
        log.warning("These classes have no new image and are not added: %s.", some(classes[c].label for c in absent))

    def embeddings(rows: Rows, chosen: list[int]) -> Embeddings:
        ids, names = tuple(c.id for c in classes), tuple(c.name for c in classes)
        return Embeddings(rows.features, rows.labels, ids, names, None, header.backbone).select(chosen)

    task = embeddings(train, taught)
    task = replace(task, text=text(taught, task.names))
    unseen = np.isin(material.test.digests, list(known)).sum(axis=1) == 0
    if not unseen.all():
        log.warning("%s test images or rows have been learned, so the estimate leaves them out.", (~unseen).sum())
    test = embeddings(material.test[unseen], taught)
    marks, how = None, f"on {material.tested_on}, which are not learned"
    if not len(test.labels):
        marks = _rehearse(model, task, options)
        how = "on a fifth of the new images, held out from a trial copy; the model itself learns them all"

    learner = restored_learner(model, options)
    learner.learn(task)
    for warning in learner.warnings().values():
        log.warning("%s", warning)
    marks, on_own_rows = marks or mark(learner, test), mark(learner, task)
    _warn_if_unlearned(on_own_rows, header.method)
    estimate = Estimate(int(marks.correct.sum()), int(marks.rows.sum()), how)

    numbers = {class_id: number for number, class_id in enumerate(learner.ids)}
    old_labels, counts = [c.label for c in header.classes], task.counts().tolist()
    lessons = tuple(
        ClassLesson(
            c.label,
            not c.rows,
            counts[i],
            int(marks.rows[i]),
            int(marks.correct[i]),
            rivals((marks if marks.rows[i] else on_own_rows).confidence[i], numbers[c.id], old_labels),
        )
        for i, c in enumerate(classes[position] for position in taught)
    )
    more = dict(zip(task.ids, counts, strict=True))
    now = datetime.now(UTC).isoformat(timespec="seconds")
    header, state = with_learned(header, learner)
    header = replace(
        header,
        classes=tuple(replace(c, rows=c.rows + more.get(c.id, 0)) for c in (*header.classes, *added)),
        created=header.created or now,
        updated=now,
        versions={name: version(name) for name in ("rapf", "torch")},
    )
    seen = np.array([(digest, numbers[class_id]) for digest, class_id in known.items()], np.int64)
    useful = estimate.rows and len(numbers) > 1  # with one class, every answer is right
    lesson = Lesson(lessons, estimate if useful else None, len(repeats), material.unreadable)
    return Model(header, dict(state), seen), lesson


def _rehearse(model: Model, task: Embeddings, options: Options) -> Marks | None:
    """Teach a copy all but a share of each class, and mark it on that share. A class of one row lends none."""
    held, classes = held_out_rows(task.labels, _HELD_OUT, (model.header.seed,)), range(len(task.ids))
    if not held.any():
        return None
    copy = restored_learner(model, options)
    copy.learn(task.select(classes, among=~held))
    return mark(copy, task.select(classes, among=held))


def _warn_if_unlearned(marks: Marks, method: str) -> None:
    """A method that trains by steps takes too few of them on a small lesson."""
    correct, rows = int(marks.correct.sum()), int(marks.rows.sum())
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
