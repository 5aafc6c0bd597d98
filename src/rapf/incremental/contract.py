"""The contract that every method keeps, checked on six small classes."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Backbone, Embeddings
from rapf.cache.extras import Extra
from rapf.errors import RapfError
from rapf.incremental.learner import Learner
from rapf.incremental.methods import Method, find_method
from rapf.incremental.state import Saved
from rapf.incremental.trainer import Trainer

_TASKS = [0, 1], [2, 3], [4, 5]
_WIDTH = 16
_LAYERS = "cls10", "cls12", "mean8", "mean11"


class ContractError(RapfError, AssertionError):
    """A method breaks the contract."""


def check_method(method: str | type[Learner], params: Mapping[str, object] | None = None, **more: object) -> None:
    """Raise an error that names each rule that the method breaks. Other keywords are its parameters.

    A fault in the method's code is raised as it is.
    """
    trial = _Trial(found := find_method(method), {**(params or {}), **more})
    learner = trial.new().learner  # a wrong parameter breaks no rule
    if trial.images:
        learner.check_backbone(trial.images.pretrained)
    own = [_follows_labels] if trial.images else [_learns, _merges]
    faults = []
    for rule in _repeats, *own, _scores_rows_alone, _survives_small_classes, _can_be_saved, _keeps_rows_openly:
        try:
            faults.append(rule(trial))
        except RapfError as error:
            faults.append(str(error))
    if broken := dict.fromkeys(fault for fault in faults if fault):
        raise ContractError(f"{found} breaks the contract of a method. {' '.join(broken)}")


class _Trial:
    """A method, and the six classes that it is tried on: features or, for a method on images, a few tiny images."""

    def __init__(self, method: Method, params: Mapping[str, object]) -> None:
        self._method, self._params, self.images, self.test = method, params, None, _features(10, seed=1)
        if method.load().inputs == "images":
            from rapf.incremental.backbone.toy import toy_images  # which loads timm

            self.images, self._train, self.test = toy_images()

    def new(self) -> Trainer:
        return Trainer(self._method, self._params, 0, torch.device("cpu"), len(_TASKS), self.images)

    def rows(self, count: int) -> Embeddings:
        """Return so many training rows of each class, or as many images as there are."""
        return self._train.take(np.arange(min(6 * count, len(self._train.labels)))) if self.images else _features(count)

    def scores(self, trainer: Trainer, part: slice = slice(None)) -> Tensor:
        rows = self.test.take(np.arange(len(self.test.labels))[part])
        return trainer.scores(trainer.images_of(rows) if self.images else rows.features, rows.layers)

    def accuracy(self, trainer: Trainer) -> float:
        return float(100 * np.mean(self.scores(trainer).argmax(dim=1).numpy() == self.test.labels))


def _features(count: int, seed: int = 0) -> Embeddings:
    """Return `count` rows of each of six classes that are easy to tell apart, with text features at their centres."""
    centres = np.random.default_rng(0).normal(size=(6, _WIDTH)).astype(np.float32) + 1
    random = np.random.default_rng([1, seed])
    labels = random.permutation(np.arange(6).repeat(count))
    features = centres[labels] + 0.5 * random.normal(size=(len(labels), _WIDTH)).astype(np.float32)
    near = features[:, None] + 0.2 * random.normal(size=(2, len(labels), len(_LAYERS), _WIDTH)).astype(np.float32)
    ids, extras = tuple(f"class {c}" for c in range(6)), {"views": Extra.of(near[0]), "layers": Extra.of(near[1])}
    return Embeddings(features, labels, ids, ids, centres, Backbone("six classes", aligned=True), extras, _LAYERS)


def _trained(trainer: Trainer, rows: Embeddings) -> Trainer:
    for classes in _TASKS:
        trainer.learn(rows.select(classes))
    return trainer


def _differ(scores: Tensor, others: Tensor) -> bool:
    return not torch.allclose(scores.float(), others.float(), rtol=1e-4, atol=1e-4)


def _learns(trial: _Trial) -> str | None:
    if (accuracy := trial.accuracy(_trained(trial.new(), trial.rows(400)))) < 60:  # the last task alone would give 33
        return f"It gets only {accuracy:.0f}% of six easy classes right: see that its columns follow `task.classes`."
    return None


def _follows_labels(trial: _Trial) -> str | None:
    """A schedule for a pretrained backbone learns little on a random one, so only the direction is checked."""
    rows, labels = trial.rows(20), torch.tensor(trial.test.labels)
    swapped = replace(rows, labels=np.where(rows.labels >= 4, rows.labels ^ 1, rows.labels))  # in the last task
    gain = trial.scores(_trained(trial.new(), rows)) - trial.scores(_trained(trial.new(), swapped))
    margins = gain[:, 4] - gain[:, 5]
    if not margins[labels == 4].mean() > margins[labels == 5].mean():
        return "Its scores do not move towards the labels that it is given: see that its columns follow `task.classes`."
    return None


def _repeats(trial: _Trial) -> str | None:
    first, second, rows = trial.new(), trial.new(), trial.rows(20)
    scores = trial.scores(_trained(first, rows))
    try:
        _trained(trial.new(), replace(rows, features=-rows.features, labels=rows.labels ^ 1))
        again = trial.scores(_trained(second, rows)), trial.scores(first)
    except RapfError as error:  # the first was scored without one
        return f"Its learners share state: keep it on `self`, and not on the class or in a global. ({error})"
    if any(_differ(scores, others) for others in again):
        return "Two learners with one seed differ: seed its generators with `self.seed`, and keep its state on `self`."
    return None


def _scores_rows_alone(trial: _Trial) -> str | None:
    trainer = _trained(trial.new(), trial.rows(20))
    together = trial.scores(trainer)
    if _differ(torch.cat([trial.scores(trainer, part) for part in np.s_[:1, 1:20, 20:]]), together):
        return "A row's scores depend on the other test rows, or on chance: score each alone, with modules in eval()."
    return None


def _survives_small_classes(trial: _Trial) -> str | None:
    trainer, rows = trial.new(), trial.rows(1)
    try:
        for classes in [0], [1, 2], [3, 4, 5]:
            trainer.learn(rows.select(classes))
            trial.scores(trainer)
    except RapfError as error:
        return f"It fails on classes of one row. {error}"
    return None


def _can_be_saved(trial: _Trial) -> str | None:
    trainer, rows = trial.new(), trial.rows(20)
    for classes in _TASKS:
        trainer.learn(rows.select(classes))
        before, (arrays, layout), trainer = trainer, trainer.save(), trial.new()
        trainer.restore(Saved(arrays, json.loads(json.dumps(layout))), before.ids, before.history)
    if _differ(trial.scores(trainer), trial.scores(_trained(trial.new(), rows))):
        return "Saved and restored after each task, it gives other scores: keep all that it learns in its attributes."
    return None


def _keeps_rows_openly(trial: _Trial) -> str | None:
    trainer = _trained(trial.new(), rows := trial.rows(30))
    unit, (arrays, layout) = rows.features / np.linalg.norm(rows.features, axis=1, keepdims=True), trainer.save()
    if trainer.learner.keeps_rows:
        return None
    if '"train images"' in json.dumps(layout):
        return "It keeps training images: set `keeps_rows = True`, so that reports say so."
    for name, array in arrays.items():
        if array.shape[-1:] == unit.shape[1:] and array.size:
            stored = array.reshape(-1, unit.shape[1]).astype(np.float32)
            if ((stored @ unit.T).max(axis=1) > 0.99999 * np.linalg.norm(stored, axis=1)).any():
                return f"It keeps training rows in `{name}`: set `keeps_rows = True`, so that reports say so."
    return None


def _merges(trial: _Trial) -> str | None:
    if (trainer := trial.new()).learner.merges:
        _trained(trainer, trial.rows(400)).learn(_features(100, seed=2).select([4, 1]))
        if trial.accuracy(trainer) < 60:
            return "More rows of known classes spoil it: add them to those classes, or set `merges = False`."
    return None
