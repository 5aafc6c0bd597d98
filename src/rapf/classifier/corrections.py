"""From a model to one that has forgotten, renamed or merged something. Nothing here writes a file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize

from rapf.cache.embeddings import Integers
from rapf.classifier.encoders import check_features
from rapf.classifier.familiarity import comparable_margins
from rapf.classifier.layers import made_up_rows, model_layers
from rapf.classifier.learners import able_methods, as_given, method_of, restored_trainer, saved_model
from rapf.classifier.model import (
    UNKNOWN_TASK,
    KnownClass,
    Model,
    ModelHeader,
    Seen,
    blank_model,
)
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.outcomes import Forgotten
from rapf.classifier.sources import HashedRows, TrainingData, no_rows
from rapf.errors import RapfError, nearest, some
from rapf.files import canonical
from rapf.incremental.learner import has_step
from rapf.incremental.trainer import Trainer
from rapf.terminal import log


def forget(
    model: Model, data: TrainingData | None, labels: Iterable[str], options: ClassifierOptions
) -> tuple[Model, Forgotten]:
    """Return the model without the data's training rows, and without the classes of these labels."""
    header = model.header
    classes = [class_number(header, label) for label in labels]
    places, given, unknown = np.empty(0, np.int64), no_rows(header), 0
    if data is not None:
        check_features(header, data.backbone, data.train.features)
        found = model.find(data.train.digests)
        places, given, unknown = found[found >= 0], data.train[found >= 0], int((found < 0).sum())
        if not len(places):
            raise RapfError(
                "The model has not learned any of these images or rows, so nothing was forgotten. Give the very "
                "files or cache that it learned from, or name a whole class with --class."
            )
    after = without(model, places, given, classes, options)
    if not after.header.classes:
        raise RapfError("That would leave the model with no class, so nothing was forgotten. Delete the file instead.")
    left = {c.id: c.rows for c in after.header.classes}
    rows = {c.label: c.rows - left.get(c.id, 0) for c in header.classes if c.rows != left.get(c.id)}
    removed = tuple(c.label for c in header.classes if c.id not in left)
    change = f"forgetting {sum(rows.values()):,} images of {some(rows)}"
    return after.with_undo(model, change), Forgotten(rows, removed, unknown, data.unreadable if data else ())


def without(
    model: Model, places: Integers, rows: HashedRows, classes: Sequence[int], options: ClassifierOptions
) -> Model:
    """Take out whole classes, and the rows at these places of the record. A class that loses its last row goes too."""
    header, seen = model.header, model.seen
    digests = seen["digests"][:, 0]  # a run learns a repeated row each time, and every copy goes
    row_of = {digest: row for row, digest in reversed(list(enumerate(digests[places].tolist())))}
    places = np.flatnonzero(np.isin(digests, digests[places]))
    chosen, labels = [row_of[digest] for digest in digests[places].tolist()], seen["class"][places].astype(np.int64)
    lost = np.bincount(labels, minlength=len(header.classes)).tolist()
    emptied = [number for number, c in enumerate(header.classes) if lost[number] >= c.rows and not c.by_name]
    removed = sorted({*classes, *emptied})
    gone = np.isin(seen["class"], removed)
    gone[places] = True
    kept = tuple(replace(c, rows=c.rows - lost[n]) for n, c in enumerate(header.classes) if n not in removed)
    if not kept:
        return blank_model(header)
    left = _renumbered(seen[~gone], removed)
    if before := _before_last_change(model, kept, left):
        return before  # so any method forgets its last task, and exactly

    if not np.isin(labels, removed).all():
        _check_able(header, options, "forget_rows", "forget images")
    if removed:
        _check_able(header, options, "forget_classes", "forget a class")
    trainer = restored_trainer(model, options)
    x, y = torch.tensor(rows.features[chosen], dtype=torch.float32), torch.tensor(labels)
    if model.sums is not None:
        sums = torch.tensor(model.sums).index_add(0, y, -normalize(x)).numpy()
        model = replace(model, sums=np.delete(sums, removed, axis=0))
    with trainer.calling("forget"):
        if len(places) and has_step(type(trainer.learner), "forget_rows"):
            layers = model_layers(header, rows)
            inner = None if layers is None else x.new_tensor(layers[chosen], device=trainer.device)
            given, *more = as_given(trainer.learner, x.to(trainer.device), inner)
            trainer.learner.forget_rows(given, y.to(trainer.device), *more)
        if removed:
            trainer.learner.forget_classes(removed)
    _discount_tasks(trainer, seen, gone)
    return _corrected(model, trainer, kept, left)


def _before_last_change(model: Model, classes: tuple[KnownClass, ...], seen: Seen) -> Model | None:
    """Return the model from before its last change, if that had learned just these classes and images."""
    if model.header.last_change is None or model.header.last_change.before.classes != classes:
        return None
    before = model.undone()
    is_same = all(np.array_equal(before.seen[field], seen[field]) for field in ("digests", "class", "task"))
    return before if is_same else None


def rename(model: Model, old: str, new: str, merge: bool, options: ClassifierOptions) -> Model:
    """Return the model with another label for a class or, with `merge`, with that class made part of `new`."""
    header = model.header
    number, classes = class_number(header, old), list(header.classes)
    own = classes[number]
    if merge:
        if (into := class_number(header, new)) == number:
            raise RapfError(f"{own.label} cannot be merged into itself. Name another class.")
        change = f"merging {own.label} into {classes[into].label}"
        return _merged(model, number, into, options).with_undo(model, change)
    new = canonical(new.strip())  # as a folder of that name will be read
    if new in ("", own.label):
        raise RapfError(f"'{new}' is not a new name for {own.label}. Give another.")
    if taken := next((c for c in classes if c is not own and new in (c.label, c.id)), None):
        raise RapfError(
            f"The class {taken.label} already goes by the name {new}. "
            "Choose another name, or make the two one class with --merge."
        )
    classes[number] = replace(own, id=new if own.id == own.name else own.id, name=new, label=new, renamed=True)
    renamed = replace(model, header=replace(header.now(), classes=tuple(classes)))
    return renamed.with_undo(model, f"renaming {own.label} to {new}")


def _merged(model: Model, old: int, into: int, options: ClassifierOptions) -> Model:
    _check_able(model.header, options, "merge_classes", "merge classes")
    trainer = restored_trainer(model, options)
    with trainer.calling("merge_classes"):
        trainer.learner.merge_classes(old, into)
    _discount_tasks(trainer, model.seen, model.seen["class"] == old)
    classes, seen = list(model.header.classes), model.seen.copy()
    classes[into] = replace(classes[into], rows=classes[into].rows + classes[old].rows)
    del classes[old]
    seen["class"][seen["class"] == old] = into
    if model.sums is not None:
        sums = model.sums.copy()
        sums[into] += sums[old]
        model = replace(model, sums=np.delete(sums, old, axis=0))
    return _corrected(model, trainer, tuple(classes), _renumbered(seen, [old]))


def class_number(header: ModelHeader, label: str) -> int:
    labels = [c.label for c in header.classes]
    label = label if label in labels else canonical(label)
    if label not in labels:
        raise RapfError(f"The model has no class '{label}'.{nearest(label, labels)} `rapf info` lists its classes.")
    return labels.index(label)


def _check_able(header: ModelHeader, options: ClassifierOptions, step: str, action: str) -> None:
    method = method_of(header, options)
    if not has_step(method.load(), step):
        able = able_methods(lambda kind: has_step(kind, step))
        remedy = f"give the class a `{step}`" if method.source else f"make a model with a method that can: {able}"
        raise RapfError(
            f"The method {method} cannot {action}, so nothing was changed. "
            f"Take back the last change with `rapf undo`, or {remedy}."
        )


def _discount_tasks(trainer: Trainer, seen: Seen, mistaken: NDArray[np.bool_]) -> None:
    """Tell a method that tunes itself on its tasks what fraction of each one's rows was a mistake."""
    if not has_step(type(trainer.learner), "discount_task"):
        return
    for task in np.unique(seen["task"][mistaken]).tolist():
        if task == UNKNOWN_TASK:
            log.warning(
                "An older rapf taught some of these images, and did not record in which task. What the method "
                "tuned on them stays, and may cost accuracy: check with `rapf evaluate`."
            )
            continue
        fraction, metrics = float(mistaken[seen["task"] == task].mean()), trainer.history[task]
        with trainer.calling("discount_task"):
            trainer.learner.discount_task(task, fraction, trainer.history)
        if "held_out_rows" in metrics:  # rows that are gone do not back the calibration
            metrics["held_out_rows"] = round(metrics["held_out_rows"] * (1 - fraction))


def _renumbered(seen: Seen, removed: list[int]) -> Seen:
    seen = seen.copy()
    seen["class"] -= np.searchsorted(removed, seen["class"])
    return seen


def _corrected(model: Model, trainer: Trainer, classes: tuple[KnownClass, ...], seen: Seen) -> Model:
    trainer.ids = [c.id for c in classes]
    trainer.scores(*made_up_rows(model.header, 1))  # it refuses a step that left the wrong classes
    return saved_model(model, trainer, classes, comparable_margins(seen, model.header.classes, classes))
