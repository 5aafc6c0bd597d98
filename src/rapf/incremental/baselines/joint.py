"""Logistic regression on every row so far: what a linear classifier reaches when nothing is forgotten."""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from rapf.incremental.baselines.logistic import fit_logistic, logits
from rapf.incremental.baselines.tuning import a_fifth, walk
from rapf.incremental.learner import Learner
from rapf.incremental.moments import grown
from rapf.incremental.task import Task, random_stream
from rapf.incremental.unlearning import other_classes

_STEPS = range(-4, 11)  # c is 10 ** (step / 2)


class Joint(Learner):
    """Keeps every row at unit length, and fits them all after each task. `c` is scikit-learn's C."""

    merges = True
    uses_text = "never"
    keeps_rows = True
    is_reference = True

    c: Annotated[float, Field(ge=1e-6, le=1e6)] | Literal["auto"] = "auto"

    def __init__(self) -> None:
        self.rows = torch.empty(0, device=self.device)  # [rows so far, width]
        self.labels = torch.empty(0, dtype=torch.long, device=self.device)  # [rows so far]
        self.weights = torch.empty(0, device=self.device)  # [width + 1, classes so far]: the biases are last
        self.choice = torch.tensor([4, 0], device=self.device)  # the step of c, and the rows when it was chosen

    def trained_weights(self) -> int:
        return self.weights.numel()

    def caveat(self) -> str:
        return "Keeps every training row, so it is a reference and not an incremental method."

    def learn(self, task: Task) -> None:
        self.rows = torch.cat([self.rows, normalize(task.x)])
        self.labels = torch.cat([self.labels, task.y])
        start = grown(self.weights, self.rows.shape[1] + 1, task.classes_so_far)
        task.figures["c"] = self._fit(task.random("held out"), start)

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        kept = torch.ones_like(self.labels, dtype=torch.bool)
        for row, label in zip(normalize(x), y, strict=True):  # features vary in their last bits
            own = (kept & (self.labels == label)).nonzero()[:, 0]
            kept[own[(self.rows[own] - row).norm(dim=1).argmin()]] = False
        self._fit_anew(self.rows[kept], self.labels[kept], self.weights)

    def forget_classes(self, classes: list[int]) -> None:
        others = self.labels.new_tensor(other_classes(classes, self.weights.shape[1]))
        kept = torch.isin(self.labels, others)
        self._fit_anew(self.rows[kept], torch.searchsorted(others, self.labels[kept]), self.weights[:, others])

    def merge_classes(self, old: int, into: int) -> None:
        self.labels[self.labels == old] = into
        self.forget_classes([old])

    def _fit_anew(self, rows: Tensor, labels: Tensor, weights: Tensor) -> None:
        self.rows, self.labels, self.choice[1] = rows, labels, 0  # so that c is chosen again
        self._fit(random_stream(self.seed, 0, "held out"), torch.zeros_like(weights))

    def _fit(self, random: np.random.Generator, start: Tensor) -> float:
        c = self._choose_c(random, torch.zeros_like(start)) if self.c == "auto" else self.c
        self.weights = fit_logistic(self.rows, self.labels, c, start)
        return c

    def _choose_c(self, random: np.random.Generator, start: Tensor) -> float:
        """Choose again once the rows have doubled. `start` must not have seen the rows that are held out."""
        step, chosen_on = self.choice.tolist()
        if len(self.rows) >= 2 * chosen_on and (held := a_fifth(self.labels, random)).any():
            u, labels = self.rows[~held], self.labels[~held]

            def losses(tried: int) -> Tensor:
                weights = fit_logistic(u, labels, 10 ** (tried / 2), start)
                return cross_entropy(logits(self.rows[held], weights), self.labels[held], reduction="none")

            step = walk(_STEPS, step, losses)
            self.choice = self.choice.new_tensor([step, len(self.rows)])
        return float(10 ** (step / 2))

    def scores(self, x: Tensor) -> Tensor:
        return logits(normalize(x), self.weights)
