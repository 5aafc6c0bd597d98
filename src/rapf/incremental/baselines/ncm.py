"""Nearest class mean (SimpleCIL)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.incremental.learner import Learner
from rapf.incremental.moments import add_rows
from rapf.incremental.task import Task


class NearestClassMean(Learner):
    """Scores a row by its cosine to the mean of each class's raw features."""

    merges = True
    uses_text = "never"
    logit_scale = 50.0

    def __init__(self) -> None:
        self.counts = torch.empty(0, dtype=torch.long, device=self.device)  # [classes so far]
        self.means = torch.empty(0, device=self.device)  # [classes so far, image width]

    def learn(self, task: Task) -> None:
        self.counts, self.means, _ = add_rows(self.counts, self.means, task.x, task.y)

    def trained_weights(self) -> int:
        return 0

    def scores(self, x: Tensor) -> Tensor:
        return normalize(x) @ normalize(self.means).T
