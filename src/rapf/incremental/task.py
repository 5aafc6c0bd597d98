"""A task, as a learner is given it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from rapf.cache.embeddings import Embeddings, Floats

_SAMPLE = 5000  # rows or classes, which is enough to measure a fraction


@dataclass(eq=False)
class Task:
    """The training rows of some classes. Classes are numbered in the order in which they arrive."""

    x: Tensor = field(repr=False)  # [rows, image width]: float32 on the learner's device, not normalised
    y: Tensor = field(repr=False)  # [rows]: each row's class
    classes: list[int]
    names: list[str]  # for each of `classes`
    text: Tensor | None = field(repr=False)  # [len(classes), text width], unit rows
    number: int  # its place among the tasks, from 0
    old_classes: int  # how many classes the earlier tasks brought
    aligned: bool  # `x` and `text` share one space
    seed: int
    figures: dict[str, Any] = field(default_factory=dict, repr=False)  # what the learner wants recorded of this task
    weights: Tensor | None = field(default=None, repr=False)  # [rows]: how many rows each counts as. None is one each
    precomputed: Any = field(default=None, repr=False)  # what the method's `precompute` returned, if it was called

    @property
    def classes_so_far(self) -> int:
        return max(self.old_classes, max(self.classes) + 1)

    def by_class(self, x: Tensor | None = None) -> list[Tensor]:
        """Return the rows of each of `classes`: the task's own, or those of an `x` that was made from them."""
        parts = split_by_class(self.x if x is None else x, self.y, self.classes_so_far)
        return [parts[c] for c in self.classes]

    def weights_of(self, rows: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[rows]

    def new_text(self) -> Tensor:
        """Return the text features of the classes that no earlier task had."""
        assert self.text is not None, "only a method whose `uses_text` is 'always' can count on text"
        return self.text[[place for place, c in enumerate(self.classes) if c >= self.old_classes]]

    def random(self, purpose: str) -> np.random.Generator:
        return random_stream(self.seed, self.number, purpose)


@dataclass(frozen=True)
class DataProfile:
    """What a method's defaults may follow."""

    rows: float  # training rows a class
    width: int  # of the image features
    text_distances: Floats  # [pairs of classes], between unit text features. Empty without text
    zero_shot_error: float | None  # the fraction of training rows that the text mislabels. None unless it is aligned

    @classmethod
    def of(cls, train: Embeddings, rows: float) -> "DataProfile":
        width = train.features.shape[1]
        if train.text is None:
            return cls(rows, width, np.empty(0, np.float32), None)
        text, error = _unit(train.text), None
        some_text = text[:: len(text) // _SAMPLE + 1]
        distances = np.sqrt((2 - 2 * some_text @ some_text.T)[np.triu_indices(len(some_text), k=1)].clip(min=0))
        if train.backbone.aligned:
            sample = slice(None, None, len(train.labels) // _SAMPLE + 1)
            is_wrong = (train.features[sample].astype(np.float32) @ text.T).argmax(axis=1) != train.labels[sample]
            error = float(is_wrong.sum() + 1) / (len(is_wrong) + 2)  # Laplace's rule, so never 0
        return cls(rows, width, distances, error)


def _unit(text: Floats) -> Floats:
    rows = text.astype(np.float32)
    unit: Floats = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
    return unit


def random_stream(seed: int, task_number: int, purpose: str) -> np.random.Generator:
    """Return a task's generator for one purpose, so that an ablation leaves the other draws as they were."""
    return np.random.default_rng([seed, task_number, *purpose.encode()])


def split_by_class(x: Tensor, y: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Return the rows of each class from 0 to `classes` - 1."""
    return x[y.argsort(stable=True)].split_with_sizes(y.bincount(minlength=classes).tolist())
