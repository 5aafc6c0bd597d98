"""Ridge regression of one-hot labels Y on a wide expansion H of the rows, from sums that grow a task at a time.

Few rows are kept as a factor F and targets T, with F'F = H'H and F'T = H'Y, and solved in the dual form. Many are
kept as H'H and H'Y themselves. Both forms say exactly what rows of the last task would get, had they been left out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from rapf.devices import add_product, by_blocks, map_on_threads, one_thread, product
from rapf.incremental.statistics import padded

_DUAL_FRACTION = 0.6  # with more rows than this fraction of the columns, H'H is smaller than F and FF'
_ROWS_AT_ONCE = 4096
_BLOCK = 512


@dataclass(frozen=True, eq=False)
class Fit:
    weights: Tensor  # [columns, classes]
    residuals: Tensor  # [held-out rows, classes]: target less prediction
    errors: Tensor  # the same, had that row, or its fold, been left out


Solver = Callable[[float], Fit | None]  # is given the ridge. None means that it is too small for a solution


@lru_cache(maxsize=2)
def projection(seed: int, width: int, columns: int, device: torch.device) -> Tensor:
    """Return R: [width, columns], standard normal."""
    random = np.random.default_rng([seed, *b"projection"])
    return torch.as_tensor(random.standard_normal((width, columns), dtype=np.float32), device=device)


@dataclass(frozen=True, eq=False)
class Sums:
    """All that the regression needs of the rows so far. At first, each array is empty."""

    factor: Tensor  # F: [rows, columns] while rows are few, then empty
    gram: Tensor  # the lower triangle of FF', then of H'H
    targets: Tensor  # T: [rows, classes], then H'Y: [columns, classes]

    @property
    def is_dual(self) -> bool:
        return len(self.factor) > 0

    def moments(self) -> Tensor:
        """Return H'Y."""
        return blockwise(self.factor.T, self.targets) if self.is_dual else self.targets

    def with_rows(
        self, expand: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, held: Tensor, folds: Sequence[int] = ()
    ) -> tuple["Sums", Solver]:
        """Return the sums with the rows `expand(x)` and their [rows, classes so far] targets, and a solver for them.

        The solver leaves out the rows at the places `held`: one at a time, or in turn as many as `folds` says.
        """
        columns = expand(x[:1]).shape[1]
        if (self.is_dual or not len(self.gram)) and len(self.factor) + len(x) <= _DUAL_FRACTION * columns:
            sums, mixes = self._with_few(expand(x), y)
            return sums, partial(dual_fit, sums.factor, sums.gram, sums.targets, mixes=mixes[held], folds=folds)

        gram = x.new_zeros(columns, columns) if self.is_dual else padded(self.gram, columns, columns)
        if self.is_dual:
            add_to_gram(gram, self.factor)
        moments, present = padded(self.moments(), columns, y.shape[1]), y.any(dim=0).nonzero()[:, 0]
        for rows, targets in zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
            add_to_gram(gram, h := expand(rows))
            moments[:, present] += blockwise(h.T, targets[:, present])
        solve = partial(primal_fit, gram, moments, h=expand(x[held]), y=y[held], folds=folds)
        return Sums(x.new_empty(0), gram, moments), solve

    def _with_few(self, h: Tensor, y: Tensor) -> tuple["Sums", Tensor]:
        """Also return the orthogonal matrix that turns the new rows of F back into `h`. It is not kept."""
        with one_thread():  # the Q of a wide matrix is that of its first columns
            mixes = torch.linalg.qr(h[:, : len(h)].cpu()).Q.to(h.device)
        new = blockwise(mixes.T, h)
        factor = torch.cat([self.factor, new])
        kernel, targets = padded(self.gram, len(factor), len(factor)), padded(self.targets, len(factor), y.shape[1])
        kernel[-len(h) :], targets[-len(h) :] = blockwise(factor, new.T).T, blockwise(mixes.T, y)
        return Sums(factor, kernel, targets), mixes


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


def primal_fit(
    gram: Tensor, moments: Tensor, ridge: float, h: Tensor, y: Tensor, folds: Sequence[int] = ()
) -> Fit | None:
    """Solve (H'H + ridge I) w = H'Y. `h` and `y` are some rows of H and Y."""
    if (root := _cholesky(gram, ridge)) is None:
        return None
    weights = _solve(root, moments)
    residuals, white = y - blockwise(h, weights), _whitened(root, h)
    if not folds:
        return Fit(weights, residuals, residuals / (1 - white.square().sum(dim=1, keepdim=True)).clamp(min=1e-6))
    divisors = [torch.eye(len(corner), device=h.device) - corner for corner in _corners(white, folds)]
    return Fit(weights, residuals, _by_folds(residuals, divisors))


def dual_fit(
    factor: Tensor, kernel: Tensor, targets: Tensor, ridge: float, mixes: Tensor, folds: Sequence[int] = ()
) -> Fit | None:
    """Solve the same from F, the lower triangle of FF', and T. `mixes` times the last rows of F is some rows of H."""
    if (root := _cholesky(kernel, ridge)) is None:
        return None
    duals, last = _solve(root, targets), mixes.shape[1]
    own, white = blockwise(mixes, duals[-last:]), _whitened(root[-last:, -last:], mixes)
    errors = _by_folds(own, _corners(white, folds)) if folds else own / white.square().sum(dim=1, keepdim=True)
    return Fit(blockwise(factor.T, duals), ridge * own, errors)


def _corners(white: Tensor, folds: Sequence[int]) -> list[Tensor]:
    """Return each fold's block on the diagonal of `white` times its transpose."""
    return [blockwise(rows, rows.T) for rows in white.split_with_sizes(folds)]


@one_thread()
def _by_folds(values: Tensor, divisors: list[Tensor]) -> Tensor:
    """Divide each fold's values by its matrix, where a single row's would be divided by a number."""
    parts = values.split_with_sizes([len(divisor) for divisor in divisors])
    return torch.cat([torch.linalg.solve(divisor, part) for divisor, part in zip(divisors, parts, strict=True)])


def _whitened(root: Tensor, h: Tensor) -> Tensor:
    """Return inv(root) h for each row h. Its squared length is the row's leverage."""

    def of_block(rows: Tensor) -> Tensor:
        rows = rows.clone()
        for start in range(0, len(root), _BLOCK):
            end = start + _BLOCK
            _eliminate(root[start:end, :start], root[start:end, start:end], rows[:, :end])
        return rows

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
