"""RAPF's loss, with its gradient written out. Equation numbers are the paper's.

Both terms depend on W only through the cosines cos(W x, t_c). So each term gives its slope with respect to
the cosines, and one chain rule takes that back to W. tests/reference.py checks this against autograd.
"""

from collections.abc import Callable

import torch
from torch import Tensor

SCALE = 100.0  # CLIP's logit scale

Hinge = Callable[[Tensor], tuple[Tensor, Tensor]]


def cross_entropy(cosines: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean cross-entropy of the scores (eq. 1, 2), and its slope in the [rows, classes] cosines."""
    log_p = torch.log_softmax(cosines * SCALE, dim=1)
    loss = torch.nn.functional.nll_loss(log_p, labels)
    slope = log_p.exp_().scatter_(1, labels.unsqueeze(1), -1.0, reduce="add")
    return loss, slope.mul_(SCALE / len(labels))


def cosine_hinge(cosines: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Return the mean of max(0, margin - cos_old + cos_new) over [rows, 2] cosines (eq. 5), and its slope."""
    to_old, to_new = cosines.unbind(dim=1)
    excess = (to_new - to_old).add_(margin).relu_()
    active = excess.sign().div_(len(cosines))
    return excess.mean(), torch.stack([-active, active], dim=1)


def euclidean_hinge(cosines: Tensor, margin: float, pairs: int) -> tuple[Tensor, Tensor]:
    """Return eq. 5 as printed, and its slope: distances between unit vectors, summed over the `pairs` pairs."""
    to_old, to_new = (2 - 2 * cosines).clamp_(min=1e-6).sqrt_().unbind(dim=1)
    excess = (to_old - to_new).add_(margin).relu_()
    active = excess.sign().mul_(pairs / len(cosines))
    return excess.mean() * pairs, torch.stack([-active / to_old, active / to_new], dim=1)


def loss_and_gradient(
    weight: Tensor, text: Tensor, x: Tensor, labels: Tensor, pairs: Tensor | None, hinge: Hinge
) -> tuple[Tensor, Tensor]:
    """Return one step's loss, and its gradient with respect to the weight.

    weight: [text width, image width]. text: [classes, text width], unit rows. x: [rows, image width].
    These three share the dtype of the matrix products; the loss itself is worked out in float32.
    The first rows of x have `labels` and enter the cross-entropy. The rest have (old, new) `pairs`
    and enter the hinge.
    """
    z = x @ weight.T
    inverse_length = torch.linalg.vector_norm(z.float(), dim=1, keepdim=True).clamp_(min=1e-12).reciprocal_()
    cosines = (z @ text.T).float().mul_(inverse_length)

    loss, slope = cross_entropy(cosines[: len(labels)], labels)
    if pairs is not None:
        drawn = cosines[len(labels) :]
        hinge_loss, hinge_slope = hinge(drawn.gather(1, pairs))
        loss += hinge_loss
        slope = torch.cat([slope, torch.zeros_like(drawn).scatter_(1, pairs, hinge_slope)])

    # d cos(z, t) / dz = (t - cos(z, t) z / |z|) / |z|
    slope.mul_(inverse_length)
    radial = (slope * cosines).sum(dim=1, keepdim=True).mul_(inverse_length)
    z_gradient = (slope.to(z.dtype) @ text).addcmul_(z, radial.to(z.dtype), value=-1)
    return loss, z_gradient.T @ x
