"""Ridge regression on wide features H that arrive a task at a time, with exact leave-one-out predictions.

Few rows are kept as a factor F and targets T, with F'F = H'H and F'T = H'Y, and solved in the dual form. Many are
kept as H'H and H'Y themselves.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rapf.devices import by_blocks, map_on_threads, one_thread
from rapf.incremental.products import add_product, product

_BLOCK = 512


@dataclass(frozen=True, eq=False)
class Fit:
    weights: Tensor  # [columns, classes]
    errors: Tensor  # [held-out rows, classes]: target less prediction, had that row been left out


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
