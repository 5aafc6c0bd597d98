"""Taking rows and classes back out of the statistics that `moments.py` gathers, and making two classes one."""

import torch
from torch import Tensor

from rapf.incremental.moments import add_rows, class_sums, grown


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
    share = counts[old] / (counts[old] + counts[into]).clamp(min=1)
    gap = (means[old] - means[into]) * (share * counts[into]).sqrt()
    counts, means = counts.clone(), means.clone()
    counts[into], counts[old], means[into] = counts[old] + counts[into], 0, means[into].lerp(means[old], share)
    return counts, means, gap[None]


def scatter_less(scatter: Tensor, lost: Tensor, counts: Tensor) -> Tensor:
    """Return the difference of two scatters. Features vary in their last bits, so it is kept from going negative."""
    factor = _positive_factor(scatter - lost)
    return factor.T @ factor * bool((counts > 1).any())


def factor_less(factor: Tensor, lost: Tensor, rank: int) -> Tensor:
    """Return `rank` rows G, such that G'G is the largest positive part of F'F - D'D. `lost` is D."""
    basis = torch.linalg.qr(torch.cat([factor, lost]).T.cpu()).Q.to(factor)
    factor, lost = factor @ basis, lost @ basis
    return grown(_positive_factor(factor.T @ factor - lost.T @ lost)[:rank] @ basis.T, rank, len(basis))


def _positive_factor(matrix: Tensor) -> Tensor:
    """Return F, largest row first, such that F'F is the symmetric matrix without its negative eigenvalues."""
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    factor: Tensor = (vectors * values.clamp(min=0).sqrt()).T.flip(0)
    return factor.to(matrix)
