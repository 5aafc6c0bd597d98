"""The shape of each class: a covariance that all share, and a few directions along which each varies more."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rapf.devices import eigh
from rapf.incremental.moments import add_rows, centre_of, freedom_of, grown
from rapf.incremental.task import split_by_class

MOST_DIRECTIONS = 16
_ROWS_A_DIRECTION = 4  # so that a class's directions never span its rows
_OWN_SHARE = 0.25  # of a class's own covariance, which is added to the shared one
_PASSES = 3  # of subspace iteration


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
    _, vectors = eigh(deviations @ deviations.T)
    return vectors.flip(1)[:, :count].T @ deviations


def shared_covariance(counts: Tensor, scatter: Tensor) -> Tensor:
    """Return the covariance within classes, shrunk towards its mean variance: the more, the fewer rows (eq. 1)."""
    width, freedom = len(scatter), freedom_of(counts)
    variance = (scatter.trace() + 0.01) / (width * (freedom + 1))  # above 0 even if no class has two rows
    covariance = scatter / (freedom + width)
    covariance.diagonal().add_((width + freedom / 10) * variance / (freedom + width))
    return covariance


@dataclass(frozen=True, eq=False)
class Shapes:
    """What is remembered of each class's rows."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, width]
    directions: Tensor  # F: [classes, most directions of any class, width], padded with zeros

    @staticmethod
    def unpacked(counts: Tensor, means: Tensor, directions: Tensor) -> "Shapes":
        """Undo `packed_directions`."""
        ranks = direction_counts(counts)
        padded = means.new_zeros(len(counts), int(ranks.max()), means.shape[1])
        padded[torch.arange(padded.shape[1], device=ranks.device) < ranks[:, None]] = directions
        return Shapes(counts, means, padded)

    def packed_directions(self) -> Tensor:
        """Return [directions, width]: as many of each class as `direction_counts` says, class after class."""
        ranks = direction_counts(self.counts)
        padded = grown(self.directions[:, : int(ranks.max())], len(ranks), int(ranks.max()), self.means.shape[1])
        return padded[torch.arange(padded.shape[1], device=ranks.device) < ranks[:, None]]

    def at(self, places: Tensor) -> "Shapes":
        return Shapes(self.counts[places], self.means[places], self.directions[places])

    def replaced(self, places: Tensor, new: "Shapes") -> "Shapes":
        pairs = (self.counts, new.counts), (self.means, new.means), (self.directions, new.directions)
        return Shapes(*(whole.index_copy(0, places, part) for whole, part in pairs))

    def with_rows(
        self, u: Tensor, labels: Tensor, ranks: Tensor, start: Tensor, weights: Tensor | None = None
    ) -> tuple["Shapes", Tensor]:
        """Return the shapes after adding rows, and D, such that the scatter within classes grows by D'D.

        Class c keeps `ranks[c]` directions.
        """
        if not len(u):
            return self, u
        counts, means, deviations = add_rows(self.counts, self.means, u, labels, weights)
        directions, by_class = self.directions.clone(), split_by_class(deviations, labels, len(counts))
        for c, (rows, rank) in enumerate(zip(by_class, ranks.tolist(), strict=True)):
            if len(rows) and rank:
                known = directions[c, :rank] if self.counts[c] else rows[:0]
                found = main_directions(torch.cat([known, rows]), rank, start)
                directions[c, : len(found)] = found
        return Shapes(counts, means, directions), deviations


@dataclass(frozen=True, eq=False)
class Whitening:
    """A: the map into a space where the shared covariance is the identity."""

    root: Tensor  # the covariance's Cholesky factor
    extra: Tensor | None = None  # V, if rows have been taken out (eq. 6)
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        z = torch.linalg.solve_triangular(self.root, x.flatten(0, -2).T, upper=False).T
        return self.widen(z.reshape(x.shape))

    def without(self, lost: Tensor, divisor: float) -> "Whitening":
        """Take D'D out of the scatter, which eq. 1 divides by `divisor`. `lost` is D."""
        white = self(lost) / divisor**0.5
        inner = torch.linalg.cholesky(torch.eye(len(lost), device=lost.device) - white @ white.T)
        extra = torch.linalg.solve_triangular(inner, white, upper=False)
        return replace(self, extra=extra, scale=(1 - len(lost) / divisor) ** 0.5)

    def widen(self, z: Tensor) -> Tensor:
        """Bring up to date what was whitened before rows were taken out. It gains a coordinate for each of them."""
        return z if self.extra is None else torch.cat([z, z @ self.extra.T], dim=-1).mul_(self.scale)


@dataclass(frozen=True, eq=False)
class Whitened:
    """The shapes about the mean of the class means, after whitening."""

    whiten: Whitening
    centre: Tensor  # o, not whitened
    counts: Tensor
    means: Tensor  # p
    directions: Tensor  # F A

    @staticmethod
    def of(shapes: Shapes, scatter: Tensor) -> "Whitened":
        whiten = Whitening(torch.linalg.cholesky(shared_covariance(shapes.counts, scatter)))
        centre = centre_of(shapes.counts, shapes.means)
        return Whitened(whiten, centre, shapes.counts, whiten(shapes.means - centre), whiten(shapes.directions))

    def without(self, lost: Tensor, places: Tensor, before: Shapes, left: Shapes) -> "Whitened":
        """Take rows out of the classes at `places`, which turns `before` into `left` and takes D'D from the scatter."""
        whiten = self.whiten.without(lost, divisor=float(freedom_of(self.counts)) + lost.shape[1])
        centre = self.centre + (left.means - before.means).sum(dim=0) / self.counts.count_nonzero()
        means, directions = whiten.widen(self.means), whiten.widen(self.directions)
        means[places], directions[places] = whiten(left.means - self.centre), whiten(left.directions)
        counts = self.counts.index_copy(0, places, left.counts)
        return Whitened(whiten, centre, counts, means - centre_of(counts, means), directions)

    @cached_property
    def _own(self) -> tuple[Tensor, Tensor]:
        """H and H p. A class's covariance here is I + G'G, whose inverse is I - H'H by Woodbury's identity (eq. 2)."""
        share = (_OWN_SHARE / self.counts.clamp(min=1))[:, None, None]
        identity = torch.eye(self.directions.shape[1], device=self.directions.device)
        root = torch.linalg.cholesky(identity + share * (self.directions @ self.directions.mT))
        own = torch.linalg.solve_triangular(root, identity * share.sqrt(), upper=False) @ self.directions
        return own, (self.means[:, None] @ own.mT).mT

    def terms(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cosine, distance and spread terms of unit rows, each [rows, classes] (eq. 3)."""
        z, (own, offsets) = self.whiten(u - self.centre), self._own
        lengths, mean_lengths, products = z.norm(dim=1, keepdim=True), self.means.norm(dim=1), z @ self.means.T
        size = 1 + lengths.square()
        cosine = products / (lengths * mean_lengths).clamp(min=1e-12)
        distance = 2 * products - mean_lengths.square()
        along = (own.flatten(0, 1) @ z.T).view(*own.shape[:2], len(z)).sub_(offsets)
        spread = along.square_().sum(dim=1).T
        return cosine, distance / size, spread / size
