"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on a fixed random projection."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot

from rapf.devices import by_blocks, one_thread
from rapf.errors import RapfError
from rapf.incremental.baselines.ridge import Fit, add_to_gram, blockwise, dual_fit, primal_fit
from rapf.incremental.baselines.tuning import log_losses, some_rows, walk
from rapf.incremental.learner import Learner
from rapf.incremental.moments import grown
from rapf.incremental.task import Task
from rapf.incremental.unlearning import other_classes

Columns = Annotated[int, Field(gt=0, le=50_000)]

_EXPONENTS = range(-8, 9)  # of lambda
_SCALES = 2 ** torch.arange(0, 8.25, 0.25)  # tried for turning predictions into logits
_DUAL_SHARE = 0.6  # with more rows than this share of the columns, H'H is smaller than F and FF'
_ROWS_AT_ONCE = 4096


@lru_cache(maxsize=1)
def projection(seed: int, width: int, columns: int, device: torch.device) -> Tensor:
    """Return R: [width, columns], standard normal."""
    random = np.random.default_rng([seed, *b"projection"])
    return torch.as_tensor(random.standard_normal((width, columns), dtype=np.float32), device=device)


class Ranpac(Learner):
    """Regresses one-hot labels on h = relu(x R). docs/methods.md explains each field."""

    merges = True
    uses_text = "never"

    columns: Columns = 10_000
    ridge: Annotated[float, Field(ge=1e-8, le=1e8)] | Literal["auto"] = "auto"

    def __init__(self) -> None:
        self.totals = torch.zeros(2, device=self.device)  # the rows so far, and the sum of their squared lengths
        self.factor = torch.empty(0, device=self.device)  # F: [rows, columns] while rows are few, then empty
        self.gram = torch.empty(0, device=self.device)  # the lower triangle of FF', then of H'H
        self.targets = torch.empty(0, device=self.device)  # T: [rows, classes], then H'Y: [columns, classes]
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
        are_few = totals[0] <= _DUAL_SHARE * self.columns
        factor, gram, targets, solve = (self._add_few if are_few else self._add_many)(x, y, held)

        unit = float(totals[1] / totals[0]) or 1.0  # lambda is that for features of unit length
        fit_at = cache(lambda ridge: solve(ridge * unit))

        def losses(exponent: int) -> Tensor:
            fit = fit_at(10.0**exponent)
            return fit.errors.square().sum(dim=1) if fit else x.new_tensor([torch.inf])

        # With many rows each trial is dear and lambda has settled, so it is looked at only as they pass a power of two.
        exponent, is_due = int(self.exponent), int(totals[0]).bit_length() > int(self.totals[0]).bit_length()
        if self.ridge == "auto" and (are_few or is_due or fit_at(10.0**exponent) is None):
            exponent = walk(_EXPONENTS, exponent, losses)
        ridge = 10.0**exponent if self.ridge == "auto" else self.ridge
        if (fit := fit_at(ridge)) is None:
            raise RapfError(f"A ridge of {ridge:g} is too small for these rows: there is no solution. Raise ridge.")
        self.totals, self.factor, self.gram, self.targets = totals, factor, gram, targets
        self.weights, self.exponent = fit.weights.contiguous(), self.exponent.new_tensor(exponent)
        if len(held) and y.shape[1] > 1:
            prior = (_SCALES.to(self.device) / self.scale).log().square()  # the scale stays unless rows move it
            best = (log_losses(_SCALES, y[held] - fit.errors, labels[held]) + prior).argmin()
            self.scale = _SCALES[int(best)].clone().to(self.device)
        task.figures["ridge"] = ridge

    def merge_classes(self, old: int, into: int) -> None:
        """The weights are linear in the one-hot labels, so two classes' columns add up."""
        self.targets[:, into] += self.targets[:, old]
        self.weights[:, into] += self.weights[:, old]
        kept = other_classes([old], self.weights.shape[1])
        self.targets, self.weights = self.targets[:, kept], self.weights[:, kept]

    def _add_few(self, x: Tensor, y: Tensor, held: Tensor) -> "_Added":
        h = self._project(x)
        with one_thread():  # the Q of a wide matrix is that of its first columns
            mixes = torch.linalg.qr(h[:, : len(h)].cpu()).Q.to(self.device)
        new = blockwise(mixes.T, h)
        factor = torch.cat([self.factor, new])
        kernel, targets = grown(self.gram, len(factor), len(factor)), grown(self.targets, len(factor), y.shape[1])
        kernel[-len(x) :], targets[-len(x) :] = blockwise(factor, new.T).T, blockwise(mixes.T, y)
        return factor, kernel, targets, partial(dual_fit, factor, kernel, targets, mixes=mixes[held])

    def _add_many(self, x: Tensor, y: Tensor, held: Tensor) -> "_Added":
        if len(self.factor):
            gram, moments = x.new_zeros(self.columns, self.columns), blockwise(self.factor.T, self.targets)
            add_to_gram(gram, self.factor)
        else:
            gram, moments = grown(self.gram, self.columns, self.columns), self.targets
        moments = grown(moments, self.columns, y.shape[1])
        for rows, targets in zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
            add_to_gram(gram, h := self._project(rows))
            moments += blockwise(h.T, targets)
        return x.new_empty(0), gram, moments, partial(primal_fit, gram, moments, h=self._project(x[held]), y=y[held])


_Added = tuple[Tensor, Tensor, Tensor, Callable[[float], Fit | None]]  # factor, gram, targets, and a solver for them


class RanpacStar(Ranpac):
    """The paper's RanPAC*: as many trained weights as RAPF's 512 x 512 adapter once there are 100 classes."""

    columns: Columns = 512 * 512 // 100
