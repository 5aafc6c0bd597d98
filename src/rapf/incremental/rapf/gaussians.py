"""A Gaussian for each old class: all that RAPF remembers of its rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

RIDGE = 1e-6  # times a row's mean squared length: the authors' 1e-4 on features of length 10


@dataclass(frozen=True, eq=False)
class Gaussian:
    """N(mean, F'F + across (I - J) + along J), where J = 11'/width projects onto the all-ones direction.

    The ridge and shrinkage add one value on the diagonal and one off it, which is what the last two terms are.
    So a class of few rows needs only a thin F. For a larger class, F is a square factor of the whole covariance.
    """

    mean: Tensor  # [width]
    factor: Tensor  # F: [rank, width]
    across: float = 0.0
    along: float = 0.0

    @property
    def noise_width(self) -> int:
        return len(self.factor) + (len(self.mean) if self.across or self.along else 0)

    def draw(self, noise: Tensor) -> Tensor:
        """Turn [count, noise_width] standard normal numbers into [count, width] draws."""
        rank = len(self.factor)
        if noise.shape[1] == rank:
            return torch.addmm(self.mean, noise, self.factor)
        spread = noise[:, rank:]
        centre = torch.add(self.mean, spread.mean(dim=1, keepdim=True), alpha=self.along**0.5 - self.across**0.5)
        return centre.add_(spread, alpha=self.across**0.5).addmm_(noise[:, :rank], self.factor)


def mean_variance(rows: Tensor) -> float:
    """Return the mean of the diagonal of the covariance of two or more rows."""
    return float((rows - rows.mean(dim=0)).square().sum()) / (rows.numel() - rows.shape[1])


def fit_gaussian(rows: Tensor, shrink: bool, fallback_variance: float = 0.0) -> Gaussian:
    """Fit a class's [n, width] rows. A single row has no covariance, and gets `fallback_variance` everywhere."""
    n, width = rows.shape
    mean = rows.mean(dim=0)
    centred = (rows - mean) / max(n - 1, 1) ** 0.5  # the covariance is centred' centred
    on_diagonal, off_diagonal = 0.0, 0.0
    if n == 1:
        on_diagonal = fallback_variance
    elif shrink:
        trace, total = float(centred.square().sum()), float(centred.sum(dim=1).square().sum())
        on_diagonal, off_diagonal = trace / width, (total - trace) / max(width * (width - 1), 1)
    on_diagonal += RIDGE * float(rows.square().sum()) / n

    if n > width:
        covariance = (centred.T @ centred).add_(off_diagonal)
        covariance.diagonal().add_(on_diagonal - off_diagonal)
        lower, failed = torch.linalg.cholesky_ex(covariance)
        if not failed:  # rounding can defeat it where the covariance is singular, and QR below cannot be defeated
            return Gaussian(mean, lower.T.contiguous())
    factor = torch.linalg.qr(centred.cpu() if rows.is_mps else centred, mode="r").R.to(rows.device)
    across, along = on_diagonal - off_diagonal, on_diagonal + (width - 1) * off_diagonal
    return Gaussian(mean, factor.contiguous(), max(across, 0.0), max(along, 0.0))
