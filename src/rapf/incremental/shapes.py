"""The shape of each class: a covariance that all share, and a few directions along which each varies more."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.devices import eigh
from rapf.incremental.statistics import (
    MOST_HELD_OUT,
    ClassSizes,
    Whitening,
    add_rows,
    are_unequal,
    centre_of,
    class_counts,
    factor_less,
    freedom_of,
    held_out_folds,
    move_rows,
    other_classes,
    padded,
    remove_rows,
    scatter_less,
    shared_covariance,
)
from rapf.incremental.task import Task, split_by_class

MOST_DIRECTIONS = 16
_ROWS_A_DIRECTION = 4  # so that a class's directions never span its rows
_OWN_FRACTION = 0.25  # of a class's own covariance, which is added to the shared one
_PASSES = 3  # of subspace iteration
_FEW_ROWS = 0.25  # of the width: a fold of fewer rows is quicker to take out of the whitening than to whiten anew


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


@dataclass(frozen=True, eq=False)
class Shapes:
    """What is remembered of each class's rows."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, width]
    directions: Tensor  # F: [classes, most directions of any class, width], padded with zeros

    @staticmethod
    def unpacked(counts: Tensor, means: Tensor, directions: Tensor) -> "Shapes":
        """Undo `packed_directions`."""
        if not len(counts):
            return Shapes(counts, means, directions)
        ranks = direction_counts(counts)
        block = means.new_zeros(len(counts), int(ranks.max()), means.shape[1])
        block[torch.arange(block.shape[1], device=ranks.device) < ranks[:, None]] = directions
        return Shapes(counts, means, block)

    def packed_directions(self) -> Tensor:
        """Return [directions, width]: as many of each class as `direction_counts` says, class after class."""
        ranks = direction_counts(self.counts)
        block = padded(self.directions[:, : int(ranks.max())], len(ranks), int(ranks.max()), self.means.shape[1])
        return block[torch.arange(block.shape[1], device=ranks.device) < ranks[:, None]]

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
        fraction = (_OWN_FRACTION / self.counts.clamp(min=1))[:, None, None]
        identity = torch.eye(self.directions.shape[1], device=self.directions.device)
        root = torch.linalg.cholesky(identity + fraction * (self.directions @ self.directions.mT))
        own = torch.linalg.solve_triangular(root, identity * fraction.sqrt(), upper=False) @ self.directions
        return own, (self.means[:, None] @ own.mT).mT

    @cached_property
    def crowding(self) -> Tensor:
        """[classes]: minus each mean's average cosine to its five nearest. A mean among many attracts their rows."""
        unit = normalize(self.means)
        nearest = [(block @ unit.T).topk(min(6, len(unit))).values[:, 1:] for block in unit.split(512)]
        return -torch.cat(nearest).sum(dim=1) / 5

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


def angle(cosine: Tensor) -> Tensor:
    """Eq. 3. A bare cosine is overconfident."""
    return asinh(4 * cosine) / 4


def asinh(x: Tensor) -> Tensor:
    return (x + (1 + x.square()).sqrt()).log()  # torch's own takes ten times as long


class Addition:
    """The shapes after a task's unit rows, and what they would have been without some of those rows."""

    def __init__(
        self, shapes: Shapes, scatter: Tensor, task: Task, u: Tensor, labels: Tensor, weights: Tensor | None = None
    ) -> None:
        classes, width = task.classes_so_far, u.shape[1]
        # Ranks follow the full counts in every fold, so that the folds' classes are like the final ones.
        counts = padded(shapes.counts, classes)
        ranks = direction_counts(counts + class_counts(labels, weights, classes))
        directions = padded(shapes.directions, classes, int(ranks.max()), width)
        self._known = Shapes(counts, padded(shapes.means, classes, width), directions)
        self._old_scatter, self._places = padded(scatter, width, width), labels.unique()
        # Only the task's own classes change. `_own` numbers them from 0.
        self._own, self._ranks = torch.searchsorted(self._places, labels), ranks[self._places]
        self._u, self._weights = u, weights
        self._start = u.new_tensor(task.random("directions").standard_normal((width, 2 * MOST_DIRECTIONS)))

        self._learned, deviations = self._of_rows(slice(None))
        self.shapes = self._known.replaced(self._places, self._learned)
        self.scatter = self._old_scatter.addmm(deviations.T, deviations)
        self.whitened = Whitened.of(self.shapes, self.scatter)

    def without(self, held: Tensor) -> tuple[Shapes, Whitened]:
        """Leave out the rows that a mask marks."""
        left, deviations = self._of_rows(~held)
        shapes = self._known.replaced(self._places, left)
        if self._weights is None and held.sum() < _FEW_ROWS * len(self.scatter):
            _, _, lost = add_rows(left.counts, left.means, self._u[held], self._own[held])
            return shapes, self.whitened.without(lost, self._places, self._learned, left)
        return shapes, Whitened.of(shapes, self._old_scatter.addmm(deviations.T, deviations))

    def _of_rows(self, rows: Tensor | slice) -> tuple[Shapes, Tensor]:
        weights = None if self._weights is None else self._weights[rows]
        return self._known.at(self._places).with_rows(self._u[rows], self._own[rows], self._ranks, self._start, weights)


def fold_masks(task: Task, counts: Tensor, most: int = MOST_HELD_OUT) -> list[Tensor]:
    """Return a mask of each fold's rows, `most` in all. `counts` are the classes' rows before the task."""
    totals = padded(counts, task.classes_so_far).ceil().long() + task.y.bincount(minlength=task.classes_so_far)
    masks = []
    for rows in held_out_folds(task.y.cpu().numpy(), totals.cpu().numpy(), task.random("folds"), most):
        masks.append(torch.zeros_like(task.y, dtype=torch.bool))
        masks[-1][rows] = True
    return masks


def class_sizes(shapes: Shapes, scatter: Tensor, whitened: Whitened, text: Tensor | None) -> ClassSizes | None:
    """Return the correction for classes of unequal size, if they are."""
    if not are_unequal(shapes.counts):
        return None
    precision = torch.cholesky_inverse(whitened.whiten.root)
    factor = 1 / (float(freedom_of(shapes.counts)) + len(precision))  # of the scatter in eq. 1
    return ClassSizes.of(shapes.counts, shapes.means, text, scatter, precision, factor)


def without_rows(shapes: Shapes, scatter: Tensor, u: Tensor, labels: Tensor) -> tuple[Shapes, Tensor]:
    """Counts, means and the scatter become those of the other rows. Directions that these displaced stay lost."""
    counts, means, deviations = remove_rows(shapes.counts, shapes.means, u, labels)
    directions = shapes.directions.clone()
    for c in set(labels.tolist()):
        directions[c] = factor_less(directions[c], deviations[labels == c], directions.shape[1])
    return Shapes(counts, means, directions), scatter_less(scatter, deviations.T @ deviations, counts)


def without_classes(shapes: Shapes, scatter: Tensor, classes: list[int]) -> tuple[Shapes, Tensor]:
    """The scatter loses the classes' directions, and their fraction of what lies along no class's directions."""
    left = shapes.at(torch.tensor(other_classes(classes, len(shapes.counts)), device=scatter.device))
    if not shapes.counts[classes].any():
        return left, scatter
    spare = (shapes.counts - 1 - direction_counts(shapes.counts)).clamp(min=0)  # degrees of freedom
    fraction = spare[classes].sum() / spare.sum().clamp(min=1)
    every, own = shapes.directions.flatten(0, 1), shapes.directions[classes].flatten(0, 1)
    return left, scatter_less(scatter, own.T @ own + fraction * (scatter - every.T @ every), left.counts)


def with_rows_moved(shapes: Shapes, scatter: Tensor, old: int, into: int) -> tuple[Shapes, Tensor]:
    counts, means, gap = move_rows(shapes.counts, shapes.means, old, into)
    directions = padded(shapes.directions, len(counts), int(direction_counts(counts).max()), len(scatter))
    both = torch.cat([directions[old], directions[into], gap])
    directions[into] = factor_less(both, both[:0], directions.shape[1])
    return Shapes(counts, means, directions), scatter + gap.T @ gap
