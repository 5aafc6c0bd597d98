"""The shape of each class: a covariance that all share, and a few directions along which each varies more."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.incremental.moments import add_rows, grown
from rapf.incremental.task import split_by_class

MOST_DIRECTIONS = 16
_ROWS_A_DIRECTION = 4  # so that a class's directions never span its rows
_OWN_SHARE = 0.25  # of a class's own covariance, which is added to the shared one
_PASSES = 3  # of subspace iteration
_PRODUCTS_AT_ONCE = 2**24


def direction_counts(counts: Tensor) -> Tensor:
    """Return how many directions are kept by classes of these numbers of rows."""
    return (counts.long() // _ROWS_A_DIRECTION).clamp(max=MOST_DIRECTIONS)


def main_directions(deviations: Tensor, count: int, start: Tensor) -> Tensor:
    """Return F, of up to `count` rows, such that F'F is the largest part of the scatter D'D.

    It is exact if D has no more rows or columns than the random [width, k] `start` has columns, and close otherwise.
    """
    if len(deviations) > start.shape[1]:
        for _ in range(_PASSES):
            start = deviations.T @ torch.linalg.qr(deviations @ start).Q
        deviations = start.T
    vectors: Tensor = torch.linalg.eigh(deviations @ deviations.T).eigenvectors
    return vectors.flip(1)[:, :count].T @ deviations


def shared_covariance(counts: Tensor, scatter: Tensor) -> Tensor:
    """Return the covariance within classes, shrunk towards its mean variance: the more, the fewer rows (eq. 1)."""
    width, freedom = len(scatter), (counts - 1).sum()
    variance = (scatter.trace() + 0.01) / (width * (freedom + 1))  # above 0 even if no class has two rows
    ridge = (width + freedom / 10) * variance
    covariance: Tensor = (scatter + ridge * torch.eye(width, device=scatter.device)) / (freedom + width)
    return covariance


@dataclass(frozen=True, eq=False)
class Shapes:
    """All that is remembered of the rows."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, width]
    scatter: Tensor  # [width, width], within the classes
    directions: Tensor  # F: [classes, most directions of any class, width], padded with zeros

    def with_rows(self, u: Tensor, labels: Tensor, ranks: Tensor, start: Tensor) -> "Shapes":
        """Return the shapes after adding rows of new or known classes. Class c keeps `ranks[c]` directions."""
        if not len(u):
            return self
        counts, means, deviations = add_rows(self.counts, self.means, u, labels)
        width = u.shape[1]
        directions = grown(self.directions, len(counts), int(ranks.max()), width)
        by_class = split_by_class(deviations, labels, len(counts))
        for c, (rows, rank) in enumerate(zip(by_class, ranks.tolist(), strict=True)):
            if len(rows) and rank:
                known = directions[c, :rank] if c < len(self.counts) else rows[:0]
                found = main_directions(torch.cat([known, rows]), rank, start)
                directions[c, : len(found)] = found
        return Shapes(counts, means, grown(self.scatter, width, width).addmm_(deviations.T, deviations), directions)


class Whitened:
    """The shapes about the mean of the class means, in the space where the shared covariance is the identity."""

    def __init__(self, shapes: Shapes) -> None:
        lower = torch.linalg.cholesky(shared_covariance(shapes.counts, shapes.scatter))
        identity = torch.eye(len(lower), device=lower.device)
        self.whitening = torch.linalg.solve_triangular(lower, identity, upper=False).T  # A: [width, width]
        self.centre = shapes.means.mean(dim=0)
        self.means = (shapes.means - self.centre) @ self.whitening
        # A class's covariance here is I + G'G. By Woodbury's identity, the inverse is I - H'H (eq. 2).
        own = shapes.directions @ self.whitening * (_OWN_SHARE / shapes.counts).sqrt()[:, None, None]
        inner = torch.linalg.cholesky(torch.eye(own.shape[1], device=own.device) + own @ own.mT)
        self.directions = torch.linalg.solve_triangular(inner, own, upper=False).contiguous()  # H
        self.offsets = (self.directions @ self.means[:, :, None]).flatten()

    def terms(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the angle, distance and spread terms of unit rows, each [rows, classes] (eq. 3)."""
        z = (u - self.centre) @ self.whitening
        size = 1 + z.square().sum(dim=1, keepdim=True)
        angle = (4 * normalize(z) @ normalize(self.means).T).asinh() / 4  # a bare cosine is overconfident
        distance = 2 * z @ self.means.T - self.means.square().sum(dim=1)
        spread = torch.cat([self._spread(rows) for rows in z.split(_PRODUCTS_AT_ONCE // (len(self.offsets) + 1))])
        return angle, distance / size, spread / size

    def _spread(self, z: Tensor) -> Tensor:
        """Return |H (z - m)|^2 for each row and class."""
        along = torch.addmm(-self.offsets, z, self.directions.flatten(0, 1).T)
        return along.square_().view(len(z), *self.directions.shape[:2]).sum(dim=2)
