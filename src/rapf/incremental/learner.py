"""What every method has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Floats
from rapf.errors import RapfError, some

_ROWS_AT_ONCE = 8192


@dataclass(kw_only=True, eq=False)
class Learner(ABC):
    """A classifier that is given classes a task at a time.

    A method's fields are its whole configuration, and its public tensors are all that it has learned.
    Classes are numbered in the order in which they arrived.
    """

    version: ClassVar[int] = 1  # raise it when the same parameters come to give other results
    merges: ClassVar[bool] = False  # a task may bring more rows of a class that is known
    keeps_rows: ClassVar[bool] = False  # it stores features of single images
    trains_together: ClassVar[bool] = False  # `_learn_together` is faster than one by one
    logit_scale: ClassVar[float] = 1.0  # turns scores into logits

    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        self.ids: list[str] = []
        self.history: list[dict[str, float]] = []  # for each task, the figures that `_learn` returned

    @classmethod
    def parameter_names(cls) -> list[str]:
        return [field.name for field in fields(cls)[len(fields(Learner)) :]]

    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.parameter_names()}

    def learn(self, task: Embeddings) -> None:
        """Add the task's classes."""
        self.learn_together([self], task)

    @classmethod
    @torch.inference_mode()
    def learn_together(cls, learners: Sequence[Self], task: Embeddings) -> None:
        """Add the task's classes to learners that have had the same tasks, with one seed on one device."""
        known = set(learners[0].ids)
        if not cls.merges and (again := [class_id for class_id in task.ids if class_id in known]):
            raise RapfError(
                f"This method cannot add rows to the classes that it knows: {some(again)}. "
                "Leave those classes out, or use a method that can, such as gda."
            )
        for learner, figures in zip(learners, cls._learn_together(learners, task), strict=True):
            learner.history.append(figures)
            learner.ids += [class_id for class_id in task.ids if class_id not in known]

    @torch.inference_mode()
    def scores(self, features: Floats | Tensor) -> Tensor:
        """Return [rows, classes so far] scores, higher for likelier classes."""
        return self._scores(self._tensor(features))

    def predict(self, features: Floats | Tensor) -> Tensor:
        """Return each row's class."""
        starts = range(0, len(features), _ROWS_AT_ONCE)
        return torch.cat([self.scores(features[start : start + _ROWS_AT_ONCE]).argmax(dim=1) for start in starts])

    def state(self) -> dict[str, Tensor]:
        """Return what has been learned. With `ids` and `history`, it is enough to go on from."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name[0] != "_"}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take up the `state` of a learner with the same fields."""
        for name in self.state():
            setattr(self, name, state[name].to(self.device))

    def trained_weights(self) -> int:
        """Return how many numbers were fitted by optimising a loss. Class statistics do not count."""
        return 0

    def caveat(self) -> str | None:
        """Say how this differs from the published method of its name, or from a fair incremental one."""
        return None

    def neighbours(self) -> list[tuple[int, int, float]]:
        """Return the (old, new, text distance) pairs that training set out to separate."""
        return []

    def text_distances(self, bins: int) -> list[int]:
        """Count the (old, new) pairs that neighbours were chosen from, in equal bins of distance from 0 to 2."""
        return []

    def warnings(self) -> dict[str, str]:
        """Return reasons to doubt what has been learned so far, each under a short name."""
        return {}

    @abstractmethod
    def _learn(self, task: Embeddings) -> dict[str, float]:
        """Learn the task, and return any figures worth recording about it."""

    @classmethod
    def _learn_together(cls, learners: Sequence[Self], task: Embeddings) -> list[dict[str, float]]:
        return [learner._learn(task) for learner in learners]

    @abstractmethod
    def _scores(self, x: Tensor) -> Tensor: ...

    def _random(self, purpose: str) -> np.random.Generator:
        """Return this task's generator for one purpose, so that an ablation leaves the other draws as they were."""
        return np.random.default_rng([self.seed, len(self.history), *purpose.encode()])

    def _tensor(self, array: Floats | Tensor) -> Tensor:
        return torch.as_tensor(array, device=self.device).float()

    def _places(self, task: Embeddings) -> Tensor:
        """Return the number of each of the task's classes. Those that are new follow the known ones."""
        numbers = {class_id: number for number, class_id in enumerate(dict.fromkeys([*self.ids, *task.ids]))}
        return torch.tensor([numbers[class_id] for class_id in task.ids], device=self.device)

    def _labels(self, task: Embeddings) -> Tensor:
        """Return the number of each row's class."""
        return self._places(task)[torch.as_tensor(task.labels, device=self.device)]

    def _text_with(self, known: Tensor, task: Embeddings) -> Tensor:
        """Return the known classes' unit text features, followed by those of the task's new classes."""
        return torch.cat([known, self._unit_text(task)[self._places(task) >= len(self.ids)]])

    def _class_rows(self, task: Embeddings, x: Tensor) -> tuple[Tensor, ...]:
        """Split the task's features `x` by class."""
        by_class = torch.as_tensor(task.labels.argsort(kind="stable"), device=self.device)
        return torch.split(x[by_class], task.counts().tolist())

    def _unit_text(self, task: Embeddings) -> Tensor:
        if task.text is None:
            raise RapfError(
                "This method needs text features, and the cache has none. "
                "Import the file with a text array, or use --method ncm."
            )
        return normalize(self._tensor(task.text))
