"""Class counts, means and scatter, gathered a task at a time. They equal those of all the rows taken at once."""

import torch
from torch import Tensor


def grown(array: Tensor, *shape: int) -> Tensor:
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
    counts, means = grown(counts, classes), grown(means, classes, x.shape[1])
    added = class_counts(labels, weights, classes)
    sums = class_sums(x if weights is None else weights[:, None] * x, labels, classes)
    added_means = sums / added.where(added > 0, 1)[:, None]
    old_share = (counts / (counts + added).where(counts > 0, 1))[:, None]
    # Measuring from this point adds the scatter between a class's old and added means to that of its added rows.
    centres = added_means.lerp(means, old_share.sqrt())
    deviations = x - centres[labels]
    if weights is not None:
        deviations *= weights.sqrt()[:, None]
    return counts + added, added_means.lerp(means, old_share), deviations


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
