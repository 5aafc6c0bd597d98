"""What every method has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Floats
from rapf.errors import RapfError

_ROWS_AT_ONCE = 8192


@dataclass(kw_only=True, eq=False)
class Learner(ABC):
    """A classifier that is given classes a task at a time.

    A method's fields are its whole configuration. Classes are numbered in the order in which they arrived.
    """

    version: ClassVar[int] = 1  # raise it when the same parameters come to give other results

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

    @torch.inference_mode()
    def learn(self, task: Embeddings) -> None:
        """Add the task's classes."""
        self.history.append(self._learn(task))
        self.ids += task.ids

    @torch.inference_mode()
    def scores(self, features: Floats | Tensor) -> Tensor:
        """Return [rows, classes so far] scores, higher for likelier classes."""
        return self._scores(self._tensor(features))

    def predict(self, features: Floats | Tensor) -> Tensor:
        """Return each row's class."""
        starts = range(0, len(features), _ROWS_AT_ONCE)
        return torch.cat([self.scores(features[start : start + _ROWS_AT_ONCE]).argmax(dim=1) for start in starts])

    def warnings(self) -> dict[str, str]:
        """Return reasons to doubt what has been learned so far, each under a short name."""
        return {}

    @abstractmethod
    def _learn(self, task: Embeddings) -> dict[str, float]:
        """Learn the task, and return any figures worth recording about it."""

    @abstractmethod
    def _scores(self, x: Tensor) -> Tensor: ...

    def _random(self, purpose: str) -> np.random.Generator:
        """Return this task's generator for one purpose, so that an ablation leaves the other draws as they were."""
        return np.random.default_rng([self.seed, len(self.history), *purpose.encode()])

    def _tensor(self, array: Floats | Tensor) -> Tensor:
        return torch.as_tensor(array, device=self.device).float()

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
