"""Nearest class mean (SimpleCIL)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.incremental.learner import Learner, Task
from rapf.incremental.statistics import ClassStatistics, add_rows, move_rows, other_classes, remove_rows


class NearestClassMean(Learner):
    """Scores a row by its cosine to the mean of each class's raw features."""

    merges = True
    takes_weights = True
    uses_text = "never"
    logit_scale = 50.0
    stored_arrays = "counts", "means"

    def __init__(self) -> None:
        self.counts = torch.empty(0, dtype=torch.long, device=self.device)  # [classes so far]
        self.means = torch.empty(0, device=self.device)  # [classes so far, image width]

    def learn(self, task: Task) -> None:
        self.counts, self.means, _ = add_rows(self.counts, self.means, task.x, task.y, task.weights)

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        self.counts, self.means, _ = remove_rows(self.counts, self.means, x, y)

    def forget_classes(self, classes: list[int]) -> None:
        kept = other_classes(classes, len(self.counts))
        self.counts, self.means = self.counts[kept], self.means[kept]

    def merge_classes(self, old: int, into: int) -> None:
        self.counts, self.means, _ = move_rows(self.counts, self.means, old, into)
        self.forget_classes([old])

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        return ClassStatistics(self.means)

    def trained_weights(self) -> int:
        return 0

    def scores(self, x: Tensor) -> Tensor:
        return normalize(x) @ normalize(self.means).T
