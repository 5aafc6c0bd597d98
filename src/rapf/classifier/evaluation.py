"""How learning went: which rows were labelled rightly, and which older classes they lean towards."""

from dataclasses import dataclass

import numpy as np

from rapf.cache.embeddings import Embeddings, Floats, Integers
from rapf.classifier.learners import log_confidences
from rapf.incremental.trainer import Trainer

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


def rivals(confidence: Floats, own: int, old_labels: list[str]) -> dict[str, float]:
    """Return the older classes that get much of a class's [classes] mean confidence, and always the nearest one."""
    ranked = [old for old in np.argsort(-confidence[: len(old_labels)])[: _MOST_RIVALS + 1] if old != own]
    likely = [old for old in ranked[:_MOST_RIVALS] if confidence[old] >= _LEAST_CONFIDENCE]
    return {old_labels[old]: float(confidence[old]) for old in likely or ranked[:1]}
