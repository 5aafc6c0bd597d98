"""A training step of adapters side by side, with the gradient of the definition's loss written out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from rapf.devices import add_product, product
from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.rapf.kernel import Kernel

_adam = partial(adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, amsgrad=False, maximize=False)


class Step(NamedTuple):
    """One step's contiguous arrays, each [runs, rows]: first the labelled rows, then the hinge's."""

    places: Tensor  # in the table
    labels: Tensor  # of the first
    pairs: Tensor  # of the others
    fractions: Tensor  # of the loss
    losses: Tensor  # where each row's part of eq. 6 is written


class TorchSteps:
    """Adapters of one shape, precision and form of hinge, each with a fresh Adam. No step waits for the device."""

    def __init__(self, learners: Sequence[RAPF]) -> None:
        # Transposed, with which the products are quicker.
        self._weights = torch.stack([next(learner.adapter.parameters()).T for learner in learners]).float()
        self._text = torch.stack([learner.text for learner in learners]).to(getattr(torch, learners[0].precision))
        self._rounded_weights = self._weights.to(self._text.dtype)  # in float32, the weights themselves
        self._margins = self._weights.new_tensor([learner.margin for learner in learners]).view(-1, 1, 1)
        self._euclidean = any(map(has_euclidean_hinge, learners))
        self._adam_states = [(w, torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in self._weights]

    @property
    def weights(self) -> Tensor:
        return self._weights.mT

    def take(self, table: Tensor, step: Step, rate_of_run: Mapping[int, float]) -> None:
        """A run without a rate rests."""
        x = table.index_select(0, step.places.flatten()).view(*step.places.shape, -1)
        losses, gradient = self._gradient(x, step.labels, step.pairs, step.fractions)
        step.losses.copy_(losses)
        self._update(gradient, rate_of_run)

    def _gradient(self, x: Tensor, labels: Tensor, pairs: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's part of the loss (eq. 6), and the gradient in the transposed weights.

        Both terms depend on W only through the cosines. So each gives its gradient in those, for one chain rule.
        """
        z = product(x, self._rounded_weights)
        length = torch.linalg.vector_norm(z.float(), dim=2, keepdim=True).clamp_(min=1e-12)
        cosines, labelled = product(z, self._text.mT).float().div_(length), labels.shape[1]

        losses, gradient = _cross_entropy(cosines[:, :labelled], labels[..., None])
        if pairs.shape[1]:
            hinge_losses, hinge_gradient = _hinge(cosines[:, labelled:], pairs, self._margins, self._euclidean)
            losses, gradient = torch.cat([losses, hinge_losses], dim=1), torch.cat([gradient, hinge_gradient], dim=1)

        # d cos(z, t) / dz = (t - cos(z, t) z / |z|) / |z|
        gradient.mul_(fractions[..., None] / length)
        radial = cosines.mul_(gradient).sum(dim=2, keepdim=True).div_(length).neg_()
        z_gradient = add_product(z.mul_(radial.to(z.dtype)), gradient.to(z.dtype), self._text)
        return losses[..., 0] * fractions, product(x.mT, z_gradient)

    def _update(self, gradient: Tensor, rate_of_run: Mapping[int, float]) -> None:
        gradient = gradient.float().contiguous()
        for lr in set(rate_of_run.values()):
            runs = [(gradient[run], *self._adam_states[run]) for run, rate in rate_of_run.items() if rate == lr]
            gradients, weights, means, squares, counts = map(list, zip(*runs, strict=True))
            _adam(weights, gradients, means, squares, [], counts, lr=lr)
        self._rounded_weights = self._weights.to(self._text.dtype)


class KernelSteps(TorchSteps):
    """One adapter with the cosine hinge. torch multiplies, and kernel.c does the rest."""

    def __init__(self, learner: RAPF, kernel: Kernel) -> None:
        super().__init__([learner])
        self._kernel, self._margin = kernel, learner.margin

    def _gradient(self, x: Tensor, labels: Tensor, pairs: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
        x, text = x[0], self._text[0]
        z = product(x, self._rounded_weights[0]).contiguous()
        losses, dots = self._kernel.gradients(z, text, labels[0], pairs[0], fractions[0], self._margin)
        return losses[None], product(x.T, add_product(z, dots, text)).contiguous()[None]

    def _update(self, gradient: Tensor, rate_of_run: Mapping[int, float]) -> None:
        weight, mean, square, count = self._adam_states[0]
        self._kernel.adam(int(count.add_(1)), rate_of_run[0], gradient, mean, square, weight, self._rounded_weights)


def has_euclidean_hinge(learner: RAPF) -> bool:
    return learner.hinge == "euclidean" and len(learner.neighbours) > 0


def _cross_entropy(cosines: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy (eq. 1, 2), and its gradient in the [runs, rows, classes] cosines."""
    log_p = torch.log_softmax(cosines * CLIP_SCALE, dim=2)
    return -log_p.gather(2, labels), log_p.exp_().scatter_(2, labels, -1.0, reduce="add").mul_(CLIP_SCALE)


def _hinge(cosines: Tensor, pairs: Tensor, margins: Tensor, euclidean: bool) -> tuple[Tensor, Tensor]:
    """Return each row's hinge (eq. 5) on its (old, new) pair, and its gradient in the [runs, rows, classes] cosines."""
    nearness = cosines.gather(2, pairs)
    if euclidean:  # minus the distance, whose derivative in the cosine is 1 / distance
        nearness = -(2 - 2 * nearness).clamp_(min=1e-6).sqrt_()
    losses = nearness.diff().add_(margins).relu_()
    gradient = torch.cat([-losses.sign(), losses.sign()], dim=2)
    return losses, torch.zeros_like(cosines).scatter_(2, pairs, gradient / -nearness if euclidean else gradient)
