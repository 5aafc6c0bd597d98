"""Nearest class mean (SimpleCIL)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.incremental.learner import Learner
from rapf.incremental.moments import add_rows


@dataclass(kw_only=True, eq=False)
class NearestClassMean(Learner):
    """Scores a row by its cosine to the mean of each class's raw features."""

    merges = True
    logit_scale = 50.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.counts = torch.empty(0, dtype=torch.long, device=self.device)  # [classes so far]
        self.means = torch.empty(0, device=self.device)  # [classes so far, image width]

    def _learn(self, task: Embeddings) -> dict[str, float]:
        self.counts, self.means, _ = add_rows(self.counts, self.means, self._tensor(task.features), self._labels(task))
        return {}

    def _scores(self, x: Tensor) -> Tensor:
        return normalize(x) @ normalize(self.means).T
