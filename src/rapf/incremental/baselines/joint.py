"""Logistic regression on every row so far: what a linear classifier reaches when nothing is forgotten."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from rapf.incremental.baselines.logistic import fit_logistic, logits
from rapf.incremental.baselines.tuning import a_fifth, walk
from rapf.incremental.learner import Learner
from rapf.incremental.moments import grown
from rapf.incremental.task import Task

_STEPS = range(-4, 11)  # c is 10 ** (step / 2)


class Joint(Learner):
    """Keeps every row at unit length, and fits them all after each task. `c` is scikit-learn's C."""

    merges = True
    uses_text = "never"
    keeps_rows = True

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
        c = self._choose_c(task, torch.zeros_like(start)) if self.c == "auto" else self.c
        self.weights = fit_logistic(self.rows, self.labels, c, start)
        task.figures["c"] = c

    def _choose_c(self, task: Task, start: Tensor) -> float:
        """Choose again once the rows have doubled. `start` must not have seen the rows that are held out."""
        step, chosen_on = self.choice.tolist()
        if len(self.rows) >= 2 * chosen_on and (held := a_fifth(self.labels, task.random("held out"))).any():
            u, labels = self.rows[~held], self.labels[~held]

            def losses(tried: int) -> Tensor:
                weights = fit_logistic(u, labels, 10 ** (tried / 2), start)
                return cross_entropy(logits(self.rows[held], weights), self.labels[held], reduction="none")

            step = walk(_STEPS, step, losses)
            self.choice = self.choice.new_tensor([step, len(self.rows)])
        return float(10 ** (step / 2))

    def scores(self, x: Tensor) -> Tensor:
        return logits(normalize(x), self.weights)
