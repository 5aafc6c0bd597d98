"""A Gaussian for each old class: all that RAPF remembers of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers

RIDGE = 1e-6  # times a row's mean squared length: the authors' 1e-4 on features of length 10


@dataclass(frozen=True, eq=False)
class Gaussian:
    """N(mean, F'F + across (I - J) + along J), where J = 11'/width projects onto the all-ones direction.

    The ridge and shrinkage add one value on the diagonal and one off it, which is what the last two terms
    are. So F has no more rows than its class had, and a singular covariance needs no care.
    """

    mean: Tensor  # [width]
    factor: Tensor  # F: [min(rows, width), width]
    across: float
    along: float

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Return [count, width] draws."""
        rank, width = self.factor.shape
        noise = torch.randn(count, rank + width, generator=generator, device=self.mean.device)
        spread = noise[:, rank:]
        centre = torch.add(self.mean, spread.mean(dim=1, keepdim=True), alpha=self.along**0.5 - self.across**0.5)
        return centre.add_(spread, alpha=self.across**0.5).addmm_(noise[:, :rank], self.factor)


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
    factor = torch.linalg.qr(centred.cpu() if rows.is_mps else centred, mode="r").R.to(rows.device)
    across, along = on_diagonal - off_diagonal, on_diagonal + (width - 1) * off_diagonal
    return Gaussian(mean, factor.contiguous(), max(across, 0.0), max(along, 0.0))


class Gaussians:
    """The Gaussians of the classes so far."""

    def __init__(self) -> None:
        self.classes: list[Gaussian] = []
        self._variances: list[float] = []  # the mean variance of each class that had more than one row

    def add(self, class_rows: Sequence[Tensor], shrink_under: float) -> None:
        """Fit a task's classes, with shrinkage for those of fewer than `shrink_under` rows."""
        self._variances += [
            float((x - x.mean(dim=0)).square().sum()) / (x.numel() - x.shape[1]) for x in class_rows if len(x) > 1
        ]
        typical = float(np.mean(self._variances or [0.0]))
        self.classes += [fit_gaussian(rows, len(rows) < shrink_under, typical) for rows in class_rows]

    def draw(self, labels: Integers, random: np.random.Generator, dtype: torch.dtype) -> Tensor:
        """Return a fresh draw for each label, with one product for each class."""
        like = self.classes[0].mean
        generator = torch.Generator(like.device).manual_seed(int(random.integers(2**63)))
        classes, counts = np.unique(labels, return_counts=True)
        places = torch.as_tensor(labels.argsort(kind="stable"), device=like.device).split(counts.tolist())
        draws = like.new_empty(len(labels), len(like), dtype=dtype)
        for label, place in zip(classes, places, strict=True):
            draws.index_copy_(0, place, self.classes[label].draw(len(place), generator).to(dtype))
        return draws
