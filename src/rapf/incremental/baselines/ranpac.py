"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on a fixed random projection of the rows."""

from functools import cache
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot

from rapf.devices import by_blocks
from rapf.errors import RapfError
from rapf.incremental.baselines.tuning import best_scale, hill_climb, some_rows
from rapf.incremental.learner import Learner, Task
from rapf.incremental.ridge import Sums, blockwise, projection
from rapf.incremental.statistics import other_classes

Columns = Annotated[int, Field(gt=0, le=50_000)]

_EXPONENTS = range(-8, 9)  # of lambda


class Ranpac(Learner):
    """Regresses one-hot labels on h = relu(x R). docs/methods.md explains each field."""

    merges = True
    uses_text = "never"
    stored_arrays = "totals", "factor", "gram", "targets", "weights", "exponent", "scale"

    columns: Columns = 10_000
    ridge: Annotated[float, Field(ge=1e-8, le=1e8)] | Literal["auto"] = "auto"

    def __init__(self) -> None:
        self.totals = torch.zeros(2, device=self.device)  # the rows so far, and the sum of their squared lengths
        self.factor, self.gram, self.targets = (torch.empty(0, device=self.device) for _ in range(3))  # see `Sums`
        self.weights = torch.empty(0, device=self.device)  # [columns, classes]
        self.exponent = torch.tensor(round(np.log10(self.columns)) - 1, device=self.device)  # where the search starts
        self.scale = torch.tensor(10.0, device=self.device)  # turns predictions into logits

    def working_bytes(self) -> int:
        return 4 * 4 * self.columns**2

    def trained_weights(self) -> int:
        return self.weights.numel()

    def caveat(self) -> str:
        return "The backbone is not tuned on the first task, and lambda is chosen by leaving out one row at a time."

    def scores(self, x: Tensor) -> Tensor:
        random = projection(self.seed, x.shape[1], self.columns, self.device)
        return self.scale * by_blocks(lambda rows: (rows @ random).relu_() @ self.weights, x)

    def _project(self, x: Tensor) -> Tensor:
        return blockwise(x, projection(self.seed, x.shape[1], self.columns, self.device)).relu_()

    def learn(self, task: Task) -> None:
        x, labels = task.x, task.y
        y = one_hot(labels, task.classes_so_far).float()
        held = some_rows(labels.bincount()[labels] > 1, task.random("held out"))
        totals = self.totals + torch.stack(
            [x.new_tensor(len(x)), by_blocks(lambda rows: rows.square().sum()[None], x).sum()]
        )
        sums, solve = Sums(self.factor, self.gram, self.targets).with_rows(self._project, x, y, held)

        unit = float(totals[1] / totals[0]) or 1.0  # lambda is that for features of unit length
        fit_at = cache(lambda ridge: solve(ridge * unit))

        def losses(exponent: int) -> Tensor:
            fit = fit_at(10.0**exponent)
            return fit.errors.square().sum(dim=1) if fit else x.new_tensor([torch.inf])

        # With many rows each trial is dear and lambda has settled, so it is looked at only as they pass a power of two.
        exponent, is_due = int(self.exponent), int(totals[0]).bit_length() > int(self.totals[0]).bit_length()
        if self.ridge == "auto" and (sums.is_dual or is_due or fit_at(10.0**exponent) is None):
            exponent = hill_climb(_EXPONENTS, exponent, losses)
        ridge = 10.0**exponent if self.ridge == "auto" else self.ridge
        if (fit := fit_at(ridge)) is None:
            raise RapfError(f"A ridge of {ridge:g} is too small for these rows: there is no solution. Raise ridge.")
        self.totals, self.factor, self.gram, self.targets = totals, sums.factor, sums.gram, sums.targets
        self.weights, self.exponent = fit.weights.contiguous(), self.exponent.new_tensor(exponent)
        self.scale = best_scale(self.scale, y[held] - fit.errors, labels[held])
        task.figures["ridge"] = ridge

    def merge_classes(self, old: int, into: int) -> None:
        """The weights are linear in the one-hot labels, so two classes' columns add up."""
        self.targets[:, into] += self.targets[:, old]
        self.weights[:, into] += self.weights[:, old]
        kept = other_classes([old], self.weights.shape[1])
        self.targets, self.weights = self.targets[:, kept], self.weights[:, kept]


class RanpacStar(Ranpac):
    """The paper's RanPAC*: as many trained weights as RAPF's 512 x 512 adapter once there are 100 classes."""

    stored_arrays = Ranpac.stored_arrays

    columns: Columns = 512 * 512 // 100
