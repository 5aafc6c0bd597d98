"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on a fixed random projection H of the rows.

Few rows are kept as a factor F and targets T, with F'F = H'H and F'T = H'Y, and solved in the dual form. Many are
kept as H'H and H'Y themselves. Both forms give exact leave-one-out predictions, by which lambda is chosen.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot

from rapf.devices import add_product, by_blocks, map_on_threads, one_thread, product
from rapf.errors import RapfError
from rapf.incremental.baselines.tuning import hill_climb, log_losses, some_rows
from rapf.incremental.learner import Learner, Task
from rapf.incremental.statistics import other_classes, padded

Columns = Annotated[int, Field(gt=0, le=50_000)]

_EXPONENTS = range(-8, 9)  # of lambda
_SCALES = 2 ** torch.arange(0, 8.25, 0.25)  # tried for turning predictions into logits
_DUAL_FRACTION = 0.6  # with more rows than this fraction of the columns, H'H is smaller than F and FF'
_ROWS_AT_ONCE = 4096
_BLOCK = 512


@dataclass(frozen=True, eq=False)
class Fit:
    weights: Tensor  # [columns, classes]
    errors: Tensor  # [held-out rows, classes]: target less prediction, had that row been left out


_Added = tuple[Tensor, Tensor, Tensor, Callable[[float], Fit | None]]  # factor, gram, targets, and a solver for them


@lru_cache(maxsize=1)
def projection(seed: int, width: int, columns: int, device: torch.device) -> Tensor:
    """Return R: [width, columns], standard normal."""
    random = np.random.default_rng([seed, *b"projection"])
    return torch.as_tensor(random.standard_normal((width, columns), dtype=np.float32), device=device)


class Ranpac(Learner):
    """Regresses one-hot labels on h = relu(x R). docs/methods.md explains each field."""

    merges = True
    uses_text = "never"
    stored_arrays = "totals", "factor", "gram", "targets", "weights", "exponent", "scale"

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
        are_few = totals[0] <= _DUAL_FRACTION * self.columns
        factor, gram, targets, solve = (self._add_few if are_few else self._add_many)(x, y, held)

        unit = float(totals[1] / totals[0]) or 1.0  # lambda is that for features of unit length
        fit_at = cache(lambda ridge: solve(ridge * unit))

        def losses(exponent: int) -> Tensor:
            fit = fit_at(10.0**exponent)
            return fit.errors.square().sum(dim=1) if fit else x.new_tensor([torch.inf])

        # With many rows each trial is dear and lambda has settled, so it is looked at only as they pass a power of two.
        exponent, is_due = int(self.exponent), int(totals[0]).bit_length() > int(self.totals[0]).bit_length()
        if self.ridge == "auto" and (are_few or is_due or fit_at(10.0**exponent) is None):
            exponent = hill_climb(_EXPONENTS, exponent, losses)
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

    def _add_few(self, x: Tensor, y: Tensor, held: Tensor) -> _Added:
        h = self._project(x)
        with one_thread():  # the Q of a wide matrix is that of its first columns
            mixes = torch.linalg.qr(h[:, : len(h)].cpu()).Q.to(self.device)
        new = blockwise(mixes.T, h)
        factor = torch.cat([self.factor, new])
        kernel, targets = padded(self.gram, len(factor), len(factor)), padded(self.targets, len(factor), y.shape[1])
        kernel[-len(x) :], targets[-len(x) :] = blockwise(factor, new.T).T, blockwise(mixes.T, y)
        return factor, kernel, targets, partial(dual_fit, factor, kernel, targets, mixes=mixes[held])

    def _add_many(self, x: Tensor, y: Tensor, held: Tensor) -> _Added:
        if len(self.factor):
            gram, moments = x.new_zeros(self.columns, self.columns), blockwise(self.factor.T, self.targets)
            add_to_gram(gram, self.factor)
        else:
            gram, moments = padded(self.gram, self.columns, self.columns), self.targets
        moments = padded(moments, self.columns, y.shape[1])
        for rows, targets in zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
            add_to_gram(gram, h := self._project(rows))
            moments += blockwise(h.T, targets)
        return x.new_empty(0), gram, moments, partial(primal_fit, gram, moments, h=self._project(x[held]), y=y[held])


class RanpacStar(Ranpac):
    """The paper's RanPAC*: as many trained weights as RAPF's 512 x 512 adapter once there are 100 classes."""

    stored_arrays = Ranpac.stored_arrays

    columns: Columns = 512 * 512 // 100


def blockwise(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b, rounded alike on any number of threads."""
    return by_blocks(lambda rows: product(rows, b), a)


def add_to_gram(gram: Tensor, h: Tensor) -> None:
    """Add H'H to the lower triangle of `gram`, which is all that the solvers read, at half the cost of the whole."""

    def add_block(start: int) -> None:
        end = start + _BLOCK
        own = h[:, start:end].T.contiguous()
        for left in range(0, end, _BLOCK):
            add_product(gram[start:end, left : left + _BLOCK], own, h[:, left : left + _BLOCK])

    map_on_threads(add_block, range(0, len(gram), _BLOCK)[::-1], gram.device)


def primal_fit(gram: Tensor, moments: Tensor, ridge: float, h: Tensor, y: Tensor) -> Fit | None:
    """Solve (H'H + ridge I) w = H'Y. `h` and `y` are some rows of H and Y. None means that the ridge is too small."""
    if (root := _cholesky(gram, ridge)) is None:
        return None
    weights = _solve(root, moments)
    return Fit(weights, (y - blockwise(h, weights)) / (1 - _leverages(root, h)).clamp(min=1e-6)[:, None])


def dual_fit(factor: Tensor, kernel: Tensor, targets: Tensor, ridge: float, mixes: Tensor) -> Fit | None:
    """Solve the same from F, the lower triangle of FF', and T. `mixes` times the last rows of F is some rows of H."""
    if (root := _cholesky(kernel, ridge)) is None:
        return None
    duals, last = _solve(root, targets), mixes.shape[1]
    own = _leverages(root[-last:, -last:], mixes)
    return Fit(blockwise(factor.T, duals), blockwise(mixes, duals[-last:]) / own[:, None])


def _leverages(root: Tensor, h: Tensor) -> Tensor:
    """Return h' inv(root root') h for each row h."""

    def of_block(rows: Tensor) -> Tensor:
        rows = rows.clone()
        for start in range(0, len(root), _BLOCK):
            end = start + _BLOCK
            _eliminate(root[start:end, :start], root[start:end, start:end], rows[:, :end])
        return rows.square().sum(dim=1)

    return by_blocks(of_block, h)


def _cholesky(lower: Tensor, ridge: float) -> Tensor | None:
    """Factorise a block at a time. That is quicker than LAPACK, and rounds alike on any number of threads."""
    root = lower.clone()
    root.diagonal().add_(ridge)
    for start in range(0, len(root), _BLOCK):
        own, *below = root[start:, : start + _BLOCK].split(_BLOCK)
        done = own[:, :start].contiguous()
        with one_thread():
            corner, status = torch.linalg.cholesky_ex(own[:, start:] - product(done, done.T))
        if status:
            return None
        own[:, start:] = corner
        map_on_threads(partial(_eliminate, done, corner), below, root.device)
    return root


def _eliminate(done: Tensor, corner: Tensor, rows: Tensor) -> None:
    """Finish the last columns of `rows`, which lie below the factor's rows [done, corner]."""
    left, last = rows.split_with_sizes([done.shape[1], len(corner)], dim=1)
    add_product(last, left, done.T, alpha=-1)
    last.copy_(torch.linalg.solve_triangular(corner.T, last, upper=True, left=False))


@one_thread()
def _solve(root: Tensor, right: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(root, right, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(root.T, halfway, upper=True)
    return solution
