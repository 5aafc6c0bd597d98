"""Class counts, means and scatter: gathered a task at a time, taken back out, and put to use.

They always equal those of all the rows taken at once. Equation numbers are those of docs/methods.md.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers
from rapf.incremental.scenario import ranks_in_class

_FOLDS = 8
_MOST_ROWS_A_CLASS = 100
MOST_HELD_OUT = 4000  # rows of a task
_ENOUGH_SPARE_ROWS = 20
_PEER_RANGE = 0.1  # classes whose log reliabilities are this far apart are no peers


@dataclass(frozen=True, eq=False)
class ClassStatistics:
    """What a learner knows of the rows of its classes. It leaves out what it does not keep."""

    means: Tensor | None = None  # [classes, width]
    is_unit: bool = False  # the statistics are those of the rows at unit length
    scatter: Tensor | None = None  # [width, width], within classes
    deviations: Tensor | None = None  # in place of `scatter`: any [rows, width] D such that D'D is the scatter
    text: Tensor | None = None  # [classes, width]: unit text features in the rows' space


def padded(array: Tensor, *shape: int) -> Tensor:
    """Return a copy of the array, padded with zeros to the shape."""
    larger = array.new_zeros(shape)
    if array.numel():
        larger[tuple(map(slice, array.shape))] = array
    return larger


def centre_of(counts: Tensor, means: Tensor) -> Tensor:
    """Return the mean of the means of the classes that have rows."""
    return means[counts > 0].mean(dim=0) if counts.any() else means[0]


def freedom_of(counts: Tensor) -> Tensor:
    """Return the degrees of freedom of the scatter within classes."""
    return (counts - 1).clamp(min=0).sum()


def class_sums(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the sum of each class's values. The CPU adds them, since a GPU would in another order each time."""
    sums = torch.zeros(classes, *values.shape[1:], dtype=values.dtype)
    return sums.index_add_(0, labels.cpu(), values.cpu()).to(values.device)


def class_counts(labels: Tensor, weights: Tensor | None, classes: int) -> Tensor:
    """Return each class's number of rows, or the sum of their weights."""
    return labels.bincount(minlength=classes) if weights is None else class_sums(weights, labels, classes)


def add_rows(
    counts: Tensor, means: Tensor, x: Tensor, labels: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Add the rows `x` of new or known classes to [classes] counts and [classes, width] means.

    A row counts as many times as its weight says, if there are `weights`.

    Return the new counts and means, and [rows, width] deviations D. The scatter within the classes grows by D'D, and
    each class's own scatter by the same product of its rows of D.
    """
    classes = max(len(counts), len(labels.bincount()))
    counts, means = padded(counts, classes), padded(means, classes, x.shape[1])
    added = class_counts(labels, weights, classes)
    sums = class_sums(x if weights is None else weights[:, None] * x, labels, classes)
    added_means = sums / added.where(added > 0, 1)[:, None]
    old_fraction = (counts / (counts + added).where(counts > 0, 1))[:, None]
    # Measuring from this point adds the scatter between a class's old and added means to that of its added rows.
    centres = added_means.lerp(means, old_fraction.sqrt())
    deviations = x - centres[labels]
    if weights is not None:
        deviations *= weights.sqrt()[:, None]
    return counts + added, added_means.lerp(means, old_fraction), deviations


def pooled_covariance(counts: Tensor, scatter: Tensor) -> tuple[Tensor, float]:
    """Return the covariance within classes, and the factor by which the [width, width] scatter S enters it.

    It is S + trace(S) I / (N - 1), scaled to the rows' variance. With no spread to go by, that variance is taken as 1.
    """
    rows, width, trace = float(counts.sum()), len(scatter), float(scatter.trace())
    identity = torch.eye(width, device=scatter.device)
    if trace <= 1e-9 * rows:
        return identity / width, 0.0
    rows, freedom = max(rows, 2), max(float(freedom_of(counts)), 1)  # weighted rows may count as fewer
    factor = (rows - 1) / ((rows - 1 + width) * freedom)
    return factor * (scatter + trace / (rows - 1) * identity), factor


def shared_covariance(counts: Tensor, scatter: Tensor) -> Tensor:
    """Return the covariance within classes, shrunk towards its mean variance: the more, the fewer rows (eq. 1)."""
    width, freedom = len(scatter), freedom_of(counts)
    variance = (scatter.trace() + 0.01) / (width * (freedom + 1))  # above 0 even if no class has two rows
    covariance = scatter / (freedom + width)
    covariance.diagonal().add_((width + freedom / 10) * variance / (freedom + width))
    return covariance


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


def held_out_folds(
    labels: Integers, totals: Integers, random: np.random.Generator, most: int = MOST_HELD_OUT
) -> list[Integers]:
    """Return the rows of each fold: an eighth of every class, until `most` rows have been held out.

    `totals` counts each class's rows, earlier ones included. A class's only row is never held out.
    """
    ranks = ranks_in_class(labels, random)
    in_turn = np.lexsort((labels, ranks))
    chosen = in_turn[(ranks[in_turn] < _MOST_ROWS_A_CLASS) & (totals[labels[in_turn]] > 1)][:most]
    folds = ranks[chosen] * _FOLDS // np.bincount(labels)[labels[chosen]]
    return [chosen[folds == fold] for fold in np.unique(folds)]


# Taking rows and classes back out, and making two classes one.


def other_classes(classes: list[int], total: int) -> list[int]:
    return sorted(set(range(total)) - set(classes))


def remove_rows(counts: Tensor, means: Tensor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Undo `add_rows`. Return the counts and means without the rows, and D, such that the scatter falls by D'D."""
    left = counts - labels.bincount(minlength=len(counts))
    shifts = class_sums(means[labels] - x, labels, len(means)) / left.clamp(min=1)[:, None]
    means = (means + shifts) * (left > 0)[:, None]
    return left, means, add_rows(left, means, x, labels)[2]


def move_rows(counts: Tensor, means: Tensor, old: int, into: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give one class's rows to another. Return the counts, the means, and D, such that the scatter grows by D'D."""
    fraction = counts[old] / (counts[old] + counts[into]).clamp(min=1)
    gap = (means[old] - means[into]) * (fraction * counts[into]).sqrt()
    counts, means = counts.clone(), means.clone()
    counts[into], counts[old], means[into] = counts[old] + counts[into], 0, means[into].lerp(means[old], fraction)
    return counts, means, gap[None]


def scatter_less(scatter: Tensor, lost: Tensor, counts: Tensor) -> Tensor:
    """Return the difference of two scatters. Features vary in their last bits, so it is kept from going negative."""
    factor = _positive_factor(scatter - lost)
    return factor.T @ factor if (counts > 1).any() else torch.zeros_like(scatter)


def factor_less(factor: Tensor, lost: Tensor, rank: int) -> Tensor:
    """Return `rank` rows G, such that G'G is the largest positive part of F'F - D'D. `lost` is D."""
    basis = torch.linalg.qr(torch.cat([factor, lost]).T.cpu()).Q.to(factor)
    factor, lost = factor @ basis, lost @ basis
    return padded(_positive_factor(factor.T @ factor - lost.T @ lost)[:rank] @ basis.T, rank, len(basis))


def _positive_factor(matrix: Tensor) -> Tensor:
    """Return F, largest row first, such that F'F is the symmetric matrix without its negative eigenvalues."""
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    factor: Tensor = (vectors * values.clamp(min=0).sqrt()).T.flip(0)
    return factor.to(matrix)


# Fair scores for classes with unequal numbers of rows, or none (eq. 7 to 10).


def fitted_fraction(counts: Tensor) -> float:
    """Return how far, from 0 to 1, to trust fitted weights over the text. It grows with the rows to hold out."""
    return min(1.0, float(freedom_of(counts)) / _ENOUGH_SPARE_ROWS)


def row_noise(counts: Tensor, squares: Tensor, total: float, factor: float) -> float:
    """Return the whitened squared distance of a new row from its class's true mean (eq. 7).

    `squares` are the centred means' squared lengths, and `total` is the scatter's trace, both after whitening by a
    covariance that holds `factor` times the scatter.
    """
    if not (freedom := float(freedom_of(counts))):
        return float(squares[counts > 0].mean()) / 2  # single rows cannot tell noise from signal
    learned = total / freedom
    return learned / max(1 - factor * learned, 0.1)  # the whitening was fitted to the learned rows


def are_unequal(counts: Tensor) -> bool:
    return bool(counts.min() < counts.max())


@dataclass(frozen=True, eq=False)
class ClassSizes:
    """What it takes to compare classes whose means are unequally noisy."""

    reliabilities: Tensor  # [classes]: r, which is 1 for the largest class and 0 for one with no rows
    gains: Tensor  # [classes]: of the whitened cosine
    text_gains: Tensor  # [classes]: of the cosine to the text
    mean_length: float  # of a whitened mean of the largest size
    peers: Tensor  # [sizes, classes]: how far, from 0 to 1, each class is a peer of those of each size
    size_of: Tensor  # [classes]: which of the sizes each has

    @staticmethod
    def of(
        counts: Tensor, means: Tensor, text: Tensor | None, scatter: Tensor, precision: Tensor, factor: float
    ) -> "ClassSizes":
        """`precision` is the inverse of a covariance that holds `factor` times the scatter within classes."""
        with_rows = counts > 0
        signal, noise = _signal_and_noise(counts, means, scatter, precision, factor)
        mean_square = signal + noise / float(counts.max())
        reliabilities = torch.where(with_rows, mean_square / (signal + noise / counts), 0)

        # A member's cosine keeps a fraction of what it would be in the largest class. The text makes up what it can.
        kept = reliabilities.sqrt()
        own_cosine = signal / ((signal + noise) * mean_square) ** 0.5
        own_text_cosine, trust = (1.0, 0.0) if text is None else text_margin(means, text, with_rows)
        from_text = trust * (1 - kept)
        stray = (1 - reliabilities) / means.shape[1]  # the variance that a mean's noise gives to any row's cosine
        gains = (1 - from_text) * kept / (reliabilities + stray / own_cosine**2)  # about 1 / kept, unless that is noise

        levels, size_of = reliabilities.clamp(min=1e-9).log().unique(return_inverse=True)
        peers = (1 - (levels[:, None] - levels[size_of]).abs() / _PEER_RANGE).clamp(min=0)
        text_gains = from_text * own_cosine / own_text_cosine
        return ClassSizes(reliabilities, gains, text_gains, mean_square**0.5, peers, size_of)

    def corrected(self, cosines: Tensor, text_cosines: Tensor) -> Tensor:
        """Return [rows, classes] whitened cosines that are as high for a small class's members as for any (eq. 8)."""
        return self.gains * cosines + self.text_gains * (text_cosines - text_cosines.mean(dim=1, keepdim=True))

    def fair(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Return logits in which `coarse` chooses among the class sizes, and `fine` within each size (eq. 10).

        `fine` is the method's own score, which favours large classes. `coarse` is made of the corrected cosines.
        """
        coarse = coarse.log_softmax(dim=1)
        fine = coarse + self.reliabilities * (fine.log_softmax(dim=1) - coarse)
        return fine + (self._log_totals(coarse) - self._log_totals(fine))[:, self.size_of]

    def _log_totals(self, logits: Tensor) -> Tensor:
        """Return [rows, sizes]: the logarithm of the sum of exp(logit) over the peers of each size."""
        top = logits.amax(dim=1, keepdim=True)
        return ((logits - top).clamp(min=-80).exp() @ self.peers.T).log() + top


def _signal_and_noise(
    counts: Tensor, means: Tensor, scatter: Tensor, precision: Tensor, factor: float
) -> tuple[float, float]:
    """Return whitened squared distances: of a true mean from the centre, and of a new row from its mean (eq. 7)."""
    centred = means - centre_of(counts, means)
    squares = (centred @ precision * centred).sum(dim=1)
    noise = row_noise(counts, squares, float((precision * scatter).sum()), factor)
    signal = float((squares - noise / counts)[counts > 0].mean())
    return max(signal, 0.05 * noise, 1e-6), noise


def text_margin(means: Tensor, text: Tensor, with_rows: Tensor) -> tuple[float, float]:
    """Return by how much a row's cosine to its own text exceeds that to all, and a trust from 0 to 1 in it (eq. 9)."""
    cosines = means @ text.T
    cosines = cosines - cosines.mean(dim=1, keepdim=True)
    margin = max(float(cosines.diagonal()[with_rows].mean()), 1e-6)
    return margin, margin**2 / (margin**2 + float(cosines[with_rows].square().mean()) + 1e-6)


def herd(rows: Tensor, count: int) -> Tensor:
    """Choose up to `count` of a class's rows, each so that the mean of those chosen comes closest to the class's."""
    return rows if len(rows) <= count else rows[herding_order(rows, count)]


def herding_order(rows: Tensor, count: int) -> list[int]:
    """Return the places of up to `count` rows, in the order in which herding picks them."""
    centred = rows - rows.mean(dim=0)
    lengths, total, chosen = centred.square().sum(dim=1), torch.zeros_like(rows[0]), []
    for _ in range(min(count, len(rows))):
        chosen.append(best := int((lengths + 2 * centred @ total).argmin()))
        lengths[best] = torch.inf
        total += centred[best]
    return chosen
