"""RAPF's loss, with its gradient written out. Equation numbers are the paper's.

Both terms depend on W only through the cosines cos(W x, t_c). So each term gives its slope with respect to
the cosines, and one chain rule takes that back to W. The tests check this against the definition.
The first axis of every array but the labels and the text counts runs, which are trained side by side.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.products import add_product, product

Hinge = Callable[[Tensor], tuple[Tensor, Tensor]]


def cross_entropy(cosines: Tensor, labels: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's part of the mean cross-entropy (eq. 1, 2), and its slope in [runs, rows, classes] cosines."""
    labels = labels.expand(len(cosines), -1, -1)
    log_p = torch.log_softmax(cosines * CLIP_SCALE, dim=2)
    parts = log_p.gather(2, labels).mul_(shares).neg_()
    return parts, log_p.exp_().scatter_(2, labels, -1.0, reduce="add").mul_(shares * CLIP_SCALE)


def cosine_hinge(cosines: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of max(0, margin - cos_old + cos_new) over [runs, rows, 2] cosines (eq. 5), and its slope."""
    excess = cosines.diff().add_(margin).relu_()
    active = excess.sign().div_(cosines.shape[1])
    return excess.mul_(active), torch.cat([-active, active], dim=2)


def euclidean_hinge(cosines: Tensor, margin: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return eq. 5 as printed, and its slope: distances between unit vectors, summed over the `pairs` pairs."""
    to_old, to_new = (2 - 2 * cosines).clamp_(min=1e-6).sqrt_().chunk(2, dim=2)
    excess = (to_old - to_new).add_(margin).relu_()
    active = excess.sign().mul_(pairs / cosines.shape[1])
    return excess.mul_(active), torch.cat([-active / to_old, active / to_new], dim=2)


def loss_and_gradient(
    weight: Tensor, text: Tensor, x: Tensor, labels: Tensor, shares: Tensor, pairs: Tensor | None, hinge: Hinge
) -> tuple[list[Tensor], Tensor]:
    """Return the [runs, rows, 1] parts whose sum is one step's loss, and its gradient with respect to the weight.

    weight: [runs, text width, image width]. text: [classes, text width], unit rows. x: [runs, rows, image width].
    These three share the dtype of the matrix products; the loss itself is worked out in float32.
    The first rows of x have [rows, 1] `labels` and `shares`, and enter the cross-entropy.
    The rest have [runs, rows, 2] (old, new) `pairs`, and enter the hinge.
    Where runs differ in them, the text, labels and shares also have a first axis of runs.
    A weight that is stored transposed gets a gradient that is too.
    """
    z = product(x, weight.mT)
    length = torch.linalg.vector_norm(z.float(), dim=2, keepdim=True).clamp_(min=1e-12)
    cosines = product(z, text.mT).float().div_(length)

    labelled = labels.shape[-2]
    parts, slope = cross_entropy(cosines[:, :labelled], labels, shares)
    losses = [parts]
    if pairs is not None:
        drawn = cosines[:, labelled:]
        parts, hinge_slope = hinge(drawn.gather(2, pairs))
        losses.append(parts)
        slope = torch.cat([slope, torch.zeros_like(drawn).scatter_(2, pairs, hinge_slope)], dim=1)

    # d cos(z, t) / dz = (t - cos(z, t) z / |z|) / |z|
    slope.div_(length)
    radial = cosines.mul_(slope).sum(dim=2, keepdim=True).div_(length).neg_()
    z_gradient = add_product(z.mul_(radial.to(z.dtype)), slope.to(z.dtype), text)
    if weight.is_contiguous():
        return losses, product(z_gradient.mT, x)
    return losses, product(x.mT, z_gradient).mT
