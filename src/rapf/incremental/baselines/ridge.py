"""Ridge regression on wide features H that arrive a task at a time, with exact leave-one-out predictions.

Few rows are kept as a factor F and targets T, with F'F = H'H and F'T = H'Y, and solved in the dual form. Many are
kept as H'H and H'Y themselves.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK = 1000


@dataclass(frozen=True, eq=False)
class Fit:
    weights: Tensor  # [columns, classes]
    errors: Tensor  # [held-out rows, classes]: target less prediction, had that row been left out


def add_product(gram: Tensor, h: Tensor) -> None:
    """Add H'H to the lower triangle of `gram`, which is all that the solvers read, at half the cost of the whole."""
    for start in range(0, len(gram), _BLOCK):
        end = start + _BLOCK
        gram[start:end, :end].addmm_(h[:, start:end].T, h[:, :end])


def primal_fit(gram: Tensor, moments: Tensor, ridge: float, h: Tensor, y: Tensor) -> Fit | None:
    """Solve (H'H + ridge I) w = H'Y. `h` and `y` are some rows of H and Y. None means that the ridge is too small."""
    if (root := _cholesky(gram, ridge)) is None:
        return None
    weights = _solve(root, moments)
    leverage = torch.linalg.solve_triangular(root, h.T, upper=False).square().sum(dim=0)
    return Fit(weights, (y - h @ weights) / (1 - leverage).clamp(min=1e-6)[:, None])


def dual_fit(factor: Tensor, kernel: Tensor, targets: Tensor, ridge: float, mixes: Tensor) -> Fit | None:
    """Solve the same from F, the lower triangle of FF', and T. `mixes` times the last rows of F is some rows of H."""
    if (root := _cholesky(kernel, ridge)) is None:
        return None
    duals, last = _solve(root, targets), mixes.shape[1]
    own = torch.linalg.solve_triangular(root[-last:, -last:], mixes.T, upper=False).square().sum(dim=0)
    return Fit(factor.T @ duals, mixes @ duals[-last:] / own[:, None])


def _cholesky(lower: Tensor, ridge: float) -> Tensor | None:
    root = lower.clone()
    root.diagonal().add_(ridge)
    status = root.new_empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(root.T, upper=True, out=(root.T, status))  # in LAPACK's own layout, so with no copy
    return None if status else root


def _solve(root: Tensor, right: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(root, right, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(root.T, halfway, upper=True)
    return solution
