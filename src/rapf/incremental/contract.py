"""The contract that every method keeps, checked on six small classes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Backbone, Embeddings
from rapf.errors import RapfError
from rapf.incremental.learner import Learner
from rapf.incremental.methods import find_method
from rapf.incremental.state import Saved
from rapf.incremental.trainer import Trainer

_TASKS = [0, 1], [2, 3], [4, 5]
_WIDTH = 16

NewTrainer = Callable[[], Trainer]


class ContractError(RapfError, AssertionError):
    """A method breaks the contract."""


def check_method(method: str | type[Learner], params: Mapping[str, object] | None = None, **more: object) -> None:
    """Raise an error that names each rule that the method breaks. Other keywords are its parameters.

    A fault in the method's code is raised as it is.
    """
    found = find_method(method)

    def new() -> Trainer:
        return Trainer(found, {**(params or {}), **more}, 0, torch.device("cpu"))

    rules = _repeats, _learns, _scores_rows_alone, _survives_small_classes, _can_be_saved, _keeps_rows_openly, _merges
    new()  # a wrong parameter breaks no rule
    faults = []
    for rule in rules:
        try:
            faults.append(rule(new))
        except RapfError as error:
            faults.append(str(error))
    if broken := dict.fromkeys(fault for fault in faults if fault):
        raise ContractError(f"{found} breaks the contract of a method. {' '.join(broken)}")


def _rows(count: int, seed: int = 0) -> Embeddings:
    """Return `count` rows of each of six classes that are easy to tell apart, with text features at their centres."""
    centres = np.random.default_rng(0).normal(size=(6, _WIDTH)).astype(np.float32) + 1
    random = np.random.default_rng([1, seed])
    labels = random.permutation(np.arange(6).repeat(count))
    features = centres[labels] + 0.5 * random.normal(size=(len(labels), _WIDTH)).astype(np.float32)
    ids = tuple(f"class {c}" for c in range(6))
    return Embeddings(features, labels, ids, ids, centres, Backbone("six classes", aligned=True))


_TEST = _rows(10, seed=1)


def _trained(trainer: Trainer, rows: Embeddings) -> Trainer:
    for classes in _TASKS:
        trainer.learn(rows.select(classes))
    return trainer


def _accuracy(trainer: Trainer) -> float:
    return float(100 * np.mean(trainer.predict(_TEST.features).numpy() == _TEST.labels))


def _differ(scores: Tensor, others: Tensor) -> bool:
    return not torch.allclose(scores.float(), others.float(), rtol=1e-4, atol=1e-4)


def _learns(new: NewTrainer) -> str | None:
    if (accuracy := _accuracy(_trained(new(), _rows(400)))) < 60:  # the last task's classes alone would give 33
        return f"It gets only {accuracy:.0f}% of six easy classes right: see that its columns follow `task.classes`."
    return None


def _repeats(new: NewTrainer) -> str | None:
    first, second = new(), new()
    scores = _trained(first, _rows(20)).scores(_TEST.features)
    try:
        _trained(new(), replace(rows := _rows(20), features=-rows.features))
        again = _trained(second, _rows(20)).scores(_TEST.features), first.scores(_TEST.features)
    except RapfError as error:  # the first was scored without one
        return f"Its learners share state: keep it on `self`, and not on the class or in a global. ({error})"
    if any(_differ(scores, others) for others in again):
        return "Two learners with one seed differ: seed its generators with `self.seed`, and keep its state on `self`."
    return None


def _scores_rows_alone(new: NewTrainer) -> str | None:
    trainer = _trained(new(), _rows(20))
    together = trainer.scores(_TEST.features)
    if _differ(torch.cat([trainer.scores(rows) for rows in np.split(_TEST.features, [1, 20])]), together):
        return "A row's scores depend on the other test rows, or on chance: score each alone, with modules in eval()."
    return None


def _survives_small_classes(new: NewTrainer) -> str | None:
    trainer, rows = new(), _rows(1)
    try:
        for classes in [0], [1, 2], [3, 4, 5]:
            trainer.learn(rows.select(classes))
            trainer.scores(_TEST.features)
    except RapfError as error:
        return f"It fails on classes of one row. {error}"
    return None


def _can_be_saved(new: NewTrainer) -> str | None:
    trainer = new()
    for classes in _TASKS:
        trainer.learn(_rows(20).select(classes))
        before, (arrays, layout), trainer = trainer, trainer.save(), new()
        trainer.restore(Saved(arrays, json.loads(json.dumps(layout))), before.ids, before.history)
    if _differ(trainer.scores(_TEST.features), _trained(new(), _rows(20)).scores(_TEST.features)):
        return "Saved and restored after each task, it gives other scores: keep all that it learns in its attributes."
    return None


def _keeps_rows_openly(new: NewTrainer) -> str | None:
    trainer = _trained(new(), rows := _rows(30))
    unit = rows.features / np.linalg.norm(rows.features, axis=1, keepdims=True)
    for name, array in trainer.save().arrays.items():
        if array.shape[-1:] == (_WIDTH,) and array.size and not trainer.learner.keeps_rows:
            stored = array.reshape(-1, _WIDTH).astype(np.float32)
            if ((stored @ unit.T).max(axis=1) > 0.99999 * np.linalg.norm(stored, axis=1)).any():
                return f"It keeps training rows in `{name}`: set `keeps_rows = True`, so that reports say so."
    return None


def _merges(new: NewTrainer) -> str | None:
    if (trainer := new()).learner.merges:
        _trained(trainer, _rows(400)).learn(_rows(100, seed=2).select([4, 1]))
        if _accuracy(trainer) < 60:
            return "More rows of known classes spoil it: add them to those classes, or set `merges = False`."
    return None
