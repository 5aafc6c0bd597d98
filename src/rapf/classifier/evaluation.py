"""Which rows a model labels rightly, and which classes the others lean towards."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from rapf.cache.embeddings import Embeddings, Floats, Integers
from rapf.classifier.class_matching import match
from rapf.classifier.compatibility import check_features
from rapf.classifier.learners import log_confidences, restored_trainer
from rapf.classifier.model import Model
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.outcomes import ClassScore, Score
from rapf.classifier.seen import find
from rapf.classifier.training_data import TrainingData
from rapf.errors import RapfError, some
from rapf.incremental.trainer import Trainer
from rapf.terminal import log

_MOST_RIVALS = 3
_LEAST_CONFIDENCE = 0.01


@dataclass(frozen=True)
class Evaluation:
    """For each class of some rows."""

    rows: Integers  # [classes]
    correct: Integers  # [classes]
    confidence: Floats  # [classes, the learner's classes]: the mean over the class's rows


def evaluate(trainer: Trainer, rows: Embeddings) -> Evaluation:
    """Score rows of classes that the learner knows, against all of its classes."""
    numbers = {class_id: number for number, class_id in enumerate(trainer.ids)}
    truth = np.array([numbers[class_id] for class_id in rows.ids])[rows.labels]
    sums, answers, start = np.zeros((len(rows.ids), len(numbers)), np.float32), [], 0
    for block in log_confidences(trainer, rows.features):
        np.add.at(sums, rows.labels[start : start + len(block)], block.exp().float().numpy())
        answers.append(block.argmax(dim=1).numpy())
        start += len(block)
    right = np.concatenate([truth[:0], *answers]) == truth
    counts = rows.counts()
    return Evaluation(
        counts, np.bincount(rows.labels[right], minlength=len(counts)), sums / counts.clip(min=1)[:, None]
    )


def score(model: Model, data: TrainingData, options: ClassifierOptions) -> Score:
    """Score a cache's test rows, or all the images, against all the model's classes."""
    header, rows = model.header, data.test if data.cache else data.train
    check_features(header, data.backbone, rows.features)
    numbers, classes = {c.id: number for number, c in enumerate(header.classes)}, match(header.classes, data.classes)
    truth = np.array([numbers.get(c.id, -1) for c in classes])[rows.labels]
    unknown = Counter(classes[label].label for label in np.sort(rows.labels[truth < 0]))
    rows, truth = rows[truth >= 0], truth[truth >= 0]
    if not len(truth):
        raise RapfError(
            f"The model knows none of these classes: {some(unknown)}. Name them as `rapf info` lists the model's."
        )
    if unknown:
        log.warning("The model does not know these classes, so they are left out: %s.", some(unknown))
    if learned := int((find(model.seen, rows.digests) >= 0).sum()):
        log.warning("The model has learned %s of these images or rows, so expect less on new ones.", f"{learned:,}")

    answers, scores = restored_trainer(model, options).predict(rows.features).cpu().numpy(), []
    for number in np.unique(truth):
        given = answers[truth == number]
        wrong = Counter(header.classes[answer].label for answer in given[given != number])
        commonest = dict(wrong.most_common(_MOST_RIVALS))
        scores.append(ClassScore(header.classes[number].label, len(given), len(given) - wrong.total(), commonest))
    return Score(tuple(scores), dict(unknown), learned, data.unreadable)


def rivals(confidence: Floats, own: int, old_labels: list[str]) -> dict[str, float]:
    """Return the older classes that get much of a class's [classes] mean confidence, and always the nearest one."""
    ranked = [old for old in np.argsort(-confidence[: len(old_labels)])[: _MOST_RIVALS + 1] if old != own]
    likely = [old for old in ranked[:_MOST_RIVALS] if confidence[old] >= _LEAST_CONFIDENCE]
    return {old_labels[old]: float(confidence[old]) for old in likely or ranked[:1]}
