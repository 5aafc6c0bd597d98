"""Logistic regression on every row so far: what a linear classifier reaches when nothing is forgotten."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from rapf.cache.embeddings import Embeddings
from rapf.incremental.baselines.logistic import fit_logistic, logits
from rapf.incremental.baselines.tuning import a_fifth, walk
from rapf.incremental.learner import Learner
from rapf.incremental.moments import grown

_STEPS = range(-4, 11)  # c is 10 ** (step / 2)


@dataclass(kw_only=True, eq=False)
class Joint(Learner):
    """Keeps every row at unit length, and fits them all after each task. `c` is scikit-learn's C."""

    merges = True
    keeps_rows = True

    c: Annotated[float, Field(ge=1e-6, le=1e6)] | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rows = torch.empty(0, device=self.device)  # [rows so far, width]
        self.labels = torch.empty(0, dtype=torch.long, device=self.device)  # [rows so far]
        self.weights = torch.empty(0, device=self.device)  # [width + 1, classes so far]: the biases are last
        self.choice = torch.tensor([4, 0], device=self.device)  # the step of c, and the rows when it was chosen

    def trained_weights(self) -> int:
        return self.weights.numel()

    def caveat(self) -> str:
        return "Keeps every training row, so it is a reference and not an incremental method."

    def _learn(self, task: Embeddings) -> dict[str, float]:
        self.rows = torch.cat([self.rows, normalize(self._tensor(task.features))])
        self.labels = torch.cat([self.labels, self._labels(task)])
        start = grown(self.weights, self.rows.shape[1] + 1, len({*self.ids, *task.ids}))
        c = self._choose_c(torch.zeros_like(start)) if self.c == "auto" else self.c
        self.weights = fit_logistic(self.rows, self.labels, c, start)
        return {"c": c}

    def _choose_c(self, start: Tensor) -> float:
        """Choose again once the rows have doubled. `start` must not have seen the rows that are held out."""
        step, chosen_on = self.choice.tolist()
        if len(self.rows) >= 2 * chosen_on and (held := a_fifth(self.labels, self._random("held out"))).any():
            u, labels = self.rows[~held], self.labels[~held]

            def losses(tried: int) -> Tensor:
                weights = fit_logistic(u, labels, 10 ** (tried / 2), start)
                return cross_entropy(logits(self.rows[held], weights), self.labels[held], reduction="none")

            step = walk(_STEPS, step, losses)
            self.choice = self.choice.new_tensor([step, len(self.rows)])
        return float(10 ** (step / 2))

    def _scores(self, x: Tensor) -> Tensor:
        return logits(normalize(x), self.weights)
