"""How well a task was learned, on rows that were kept from the learner."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from rapf.cache.embeddings import Embeddings, Floats
from rapf.classifier.learners import log_confidences, restored_trainer
from rapf.classifier.model import KnownClass, Model
from rapf.classifier.options import DEFAULT_METHOD, ClassifierOptions
from rapf.classifier.outcomes import ClassScore, Harm
from rapf.classifier.prediction import class_scores
from rapf.errors import some
from rapf.incremental.scenario import held_out_rows
from rapf.incremental.trainer import Trainer
from rapf.terminal import log

_HELD_OUT = 0.2
_MOST_RIVALS = 3
_LEAST_CONFIDENCE = 0.01


def class_numbers(trainer: Trainer, ids: Sequence[str]) -> list[int]:
    """Return the learner's number for each class, or -1."""
    numbers = {class_id: number for number, class_id in enumerate(trainer.ids)}
    return [numbers.get(class_id, -1) for class_id in ids]


def evaluate(trainer: Trainer, classes: Sequence[KnownClass], rows: Embeddings) -> tuple[dict[int, ClassScore], Floats]:
    """Return the scores of the rows' classes, and their [those classes, all classes] mean confidences."""
    sums, answers, start = torch.zeros(len(rows.ids), len(classes)), [], 0
    for block in log_confidences(trainer, rows.features, rows.layers if trainer.reads_layers else None):
        sums.index_add_(0, torch.tensor(rows.labels[start : start + len(block)]), block.exp().float())
        answers.append(block.argmax(dim=1).numpy())
        start += len(block)
    truth = np.array(class_numbers(trainer, rows.ids))[rows.labels]
    return class_scores(classes, truth, np.concatenate(answers)), sums.numpy() / rows.counts().clip(min=1)[:, None]


def evaluate_a_copy(
    model: Model, classes: Sequence[KnownClass], task: Embeddings, options: ClassifierOptions
) -> tuple[dict[int, ClassScore], Floats]:
    """Train a copy on all but a fraction of each class, and evaluate it on that. A class's only row is not held out."""
    held, every = held_out_rows(task.labels, _HELD_OUT, (model.header.seed,)), range(len(task.ids))
    if not held.any():
        return {}, np.empty(0)
    copy = restored_trainer(model, options)
    copy.learn(task.select(every, among=~held))
    return evaluate(copy, classes, task.select(every, among=held))


def rivals_of(confidences: Floats, own: int, old: Sequence[KnownClass]) -> dict[str, float]:
    """Return the old classes that get much of a class's [classes] mean confidence, and always the nearest one."""
    ranked = [c for c in np.argsort(-confidences[: len(old)])[: _MOST_RIVALS + 1] if c != own]
    likely = [c for c in ranked[:_MOST_RIVALS] if confidences[c] >= _LEAST_CONFIDENCE]
    return {old[c].label: float(confidences[c]) for c in likely or ranked[:1]}


def warn_of_harms(harms: Sequence[Harm]) -> None:
    if falls := [f"{h.label} from {h.before:.0f}% to {h.after:.0f}% (mostly to {h.lost_to})" for h in harms]:
        log.warning(
            "This task harms old classes. By an estimate on made-up rows, recall falls for %s. Check its labels, "
            "and measure with `rapf evaluate`. `rapf undo` takes a task back, and `rapf rename` merges classes.",
            some(falls),
        )


def warn_if_unlearned(scores: Collection[ClassScore], method: str) -> None:
    """Warn if the model gets half of its own training rows wrong, as gradient steps on few images may leave it."""
    correct, rows = sum(c.correct for c in scores), sum(c.rows for c in scores)
    if 2 * correct <= rows:
        remedy = (
            "Check that the classes differ and that their labels are right, or make a model with a stronger encoder."
            if method == DEFAULT_METHOD
            else f"Make a new model with --method {DEFAULT_METHOD}, which needs few images, or with many more a class."
        )
        log.warning(
            "The model labels only %s of the %s images that it has just learned rightly. %s", correct, rows, remedy
        )
