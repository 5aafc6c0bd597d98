"""FeCAM (Goswami et al., NeurIPS 2023): the Mahalanobis distance under each class's own correlation matrix."""

from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from rapf.errors import RapfError
from rapf.incremental.learner import Learner, Task
from rapf.incremental.statistics import ClassStatistics, add_rows, factor_less, move_rows, other_classes, remove_rows

_LEAST_VARIANCE = 1e-12  # with no other, as in a class of one row, the distance is the Euclidean one


def inverse_correlation(factor: Tensor, a1: float, a2: float) -> tuple[Tensor, Tensor, Tensor]:
    """Shrink the covariance F'F of a [rank, width] factor, rescale it to a correlation matrix, and invert that.

    The inverse is diag(d) + P' diag(s) P, returned as d [width], P [rank + 1, width] and s [rank + 1]. So a class of
    few rows needs no [width, width] matrix.
    """
    rank, width = factor.shape
    variances = factor.square().sum(dim=0)
    on = a1 * variances.mean() + _LEAST_VARIANCE
    off = a2 * (factor.sum(dim=1).square().sum() - variances.sum()) / max(width * (width - 1), 1)
    # What shrinkage adds has one eigenvalue along the all-ones direction, and another across it.
    across, along = (on - off).clamp(min=1e-3 * on), (on + (width - 1) * off).clamp(min=1e-3 * on)
    level = factor.mean(dim=1, keepdim=True)
    solved = (factor - level) / across + level / along
    root = torch.linalg.cholesky(torch.eye(rank, device=factor.device) + solved @ factor.T)  # Woodbury's identity
    directions = torch.cat([torch.linalg.solve_triangular(root, solved, upper=False), factor.new_ones(1, width)])
    signs = torch.cat([-factor.new_ones(rank), (1 / along - 1 / across)[None] / width])
    return (variances + on) / across, directions * (variances + on).sqrt(), signs


class Fecam(Learner):
    """A Gaussian for each class of unit-length features. docs/methods.md explains each field."""

    merges = True
    uses_text = "never"
    logit_scale = 30.0
    stored_arrays = "counts", "means", "factors"

    a1: Annotated[float, Field(ge=0.01, le=1e6)] = 10.0
    a2: Annotated[float, Field(ge=0, le=1e6)] = 10.0

    def __init__(self) -> None:
        if self.a2 > self.a1:
            raise RapfError(
                f"a2 ({self.a2:g}) is above a1 ({self.a1:g}), so a shrunk covariance may have no inverse. "
                "Lower a2, or raise a1."
            )
        self.counts = torch.empty(0, dtype=torch.long, device=self.device)  # [classes so far]
        self.means = torch.empty(0, device=self.device)  # [classes so far, width]
        # Class after class, min(rows, width) rows F such that F'F is the class's scatter.
        self.factors = torch.empty(0, device=self.device)

    @cached_property
    def _inverses(self) -> dict[int, tuple[Tensor, Tensor, Tensor]]:
        """By class, each made when it is first needed."""
        return {}

    def learn(self, task: Task) -> None:
        factors = dict(enumerate(self._class_factors() if task.number else ()))
        u = normalize(task.x)
        self.counts, self.means, deviations = add_rows(self.counts, self.means, u, task.y)
        for place, rows in zip(task.classes, task.by_class(deviations), strict=True):
            stacked = torch.cat([factors.get(place, rows[:0]), rows])
            factors[place] = torch.linalg.qr(stacked.cpu(), mode="r").R.to(self.device)
            self._inverses.pop(place, None)
        self.factors = torch.cat(list(factors.values()))

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        factors = list(self._class_factors())
        counts, means, deviations = remove_rows(self.counts, self.means, normalize(x), y)
        for c in set(y.tolist()):
            factors[c] = factor_less(factors[c], deviations[y == c], min(int(counts[c]), x.shape[1]))
        self._keep(counts, means, factors, without=[])

    def forget_classes(self, classes: list[int]) -> None:
        self._keep(self.counts, self.means, list(self._class_factors()), without=classes)

    def merge_classes(self, old: int, into: int) -> None:
        factors = list(self._class_factors())
        counts, means, gap = move_rows(self.counts, self.means, old, into)
        both = torch.cat([factors[old], factors[into], gap])
        factors[into] = factor_less(both, both[:0], min(int(counts[into]), means.shape[1]))
        self._keep(counts, means, factors, without=[old])

    def _keep(self, counts: Tensor, means: Tensor, factors: list[Tensor], without: list[int]) -> None:
        kept = other_classes(without, len(counts))
        self.counts, self.means, self.factors = counts[kept], means[kept], torch.cat([factors[c] for c in kept])
        self._inverses.clear()

    def _class_factors(self) -> tuple[Tensor, ...]:
        return torch.split(self.factors, self.counts.clamp(max=self.means.shape[1]).tolist())

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        return ClassStatistics(self.means, is_unit=True, deviations=self.factors)

    def trained_weights(self) -> int:
        return 0

    def scores(self, x: Tensor) -> Tensor:
        """Minus the squared distance."""
        for place, (factor, count) in enumerate(zip(self._class_factors(), self.counts.tolist(), strict=True)):
            if place not in self._inverses:
                self._inverses[place] = inverse_correlation(factor / max(count - 1, 1) ** 0.5, self.a1, self.a2)
        inverses = [self._inverses[place] for place in range(len(self.counts))]
        centre = self.means.mean(dim=0)  # saves float32 digits below
        u, means = normalize(x) - centre, self.means - centre
        diagonals = torch.stack([diagonal for diagonal, _, _ in inverses])
        distances = diagonals @ u.square().T - 2 * (diagonals * means) @ u.T + (diagonals * means**2).sum(1)[:, None]
        for row, mean, (_, directions, signs) in zip(distances, means, inverses, strict=True):
            row.addmv_(torch.addmm(-directions @ mean, u, directions.T).square_(), signs)
        return -distances.T
