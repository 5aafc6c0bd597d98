"""Nearest class mean (SimpleCIL)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.incremental.learner import Learner


@dataclass(kw_only=True, eq=False)
class NearestClassMean(Learner):
    """Scores a row by its cosine to the mean of each class's raw features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.means = torch.empty(0, device=self.device)  # [classes so far, image width]

    def _learn(self, task: Embeddings) -> dict[str, float]:
        means = [rows.mean(dim=0) for rows in self._class_rows(task, self._tensor(task.features))]
        self.means = torch.cat([self.means, torch.stack(means)])
        return {}

    def _scores(self, x: Tensor) -> Tensor:
        return normalize(x) @ normalize(self.means).T
