"""A training step of adapters side by side, with the gradient of the definition's loss written out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim.adam import adam

from rapf.devices import add_product, product
from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.rapf.kernel import Kernel

if TYPE_CHECKING:
    from rapf.incremental.rapf.definition import RAPF

_adam = partial(adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, amsgrad=False, maximize=False)


class Step(NamedTuple):
    """One step's contiguous arrays, each [runs, rows]: first the labelled rows, then the hinge's."""

    places: Tensor  # in the table
    labels: Tensor  # of the first
    pairs: Tensor  # of the others
    fractions: Tensor  # of the loss
    losses: Tensor  # where each row's part of eq. 6 is written


@dataclass
class Found:
    """The gradient of a user's loss, in whichever of these it depends on."""

    times: float | None = None  # in eq. 6: how many times the loss counts that
    in_z: Tensor | None = None  # in the first rows of z = W x
    in_weight: Tensor | None = None


class Steps(Protocol):
    """Adapters with a fresh Adam each. A step of one adapter can also be taken in halves: see halves.py."""

    @property
    def weights(self) -> Tensor:
        """[runs, outputs, inputs]"""

    def take(self, table: Tensor, step: Step, rate_of_run: Mapping[int, float]) -> None:
        """A run without a rate rests."""

    def start(self, table: Tensor, step: Step) -> Tensor:
        """Write the step's losses, and return z = W x in float32."""

    def finish(self, found: Found, rate: float, weight: Tensor) -> None:
        """Take the step that was started, and write the new weights."""

    def load(self, weight: Tensor) -> None:
        """Go on from other weights."""


class TorchSteps:
    """Adapters of one shape, precision and form of hinge, each with a fresh Adam. No step waits for the device."""

    def __init__(self, learners: Sequence["RAPF"]) -> None:
        # Transposed, with which the products are quicker.
        self._weights = torch.stack([next(learner.adapter.parameters()).detach().T for learner in learners]).float()
        self._text = torch.stack([learner.text for learner in learners]).to(getattr(torch, learners[0].precision))
        self._rounded_weights = self._weights.to(self._text.dtype)  # in float32, the weights themselves
        self._margins = self._weights.new_tensor([learner.margin for learner in learners]).view(-1, 1, 1)
        self._euclidean = any(map(has_euclidean_hinge, learners))
        self._adam_states = [(w, torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in self._weights]

    @property
    def weights(self) -> Tensor:
        return self._weights.mT

    def take(self, table: Tensor, step: Step, rate_of_run: Mapping[int, float]) -> None:
        x, z = self._adapted(table, step)
        self._update(self._products(x.mT, self._gradient(z, step)), rate_of_run)

    def start(self, table: Tensor, step: Step) -> Tensor:
        x, z = self._adapted(table, step)
        self._started = x, self._gradient(z.clone(), step)
        return z[0].float()

    def finish(self, found: Found, rate: float, weight: Tensor) -> None:
        x, z_gradient = self._started
        z_gradient.mul_(found.times or 0)
        if found.in_z is not None:
            z_gradient[0, : len(found.in_z)].add_(found.in_z)
        gradient = self._products(x.mT, z_gradient)
        self._update(gradient if found.in_weight is None else gradient.add_(found.in_weight.T), {0: rate})
        weight.copy_(self.weights[0])

    def load(self, weight: Tensor) -> None:
        self._weights.copy_(weight.T)
        self._rounded_weights = self._weights.to(self._text.dtype)

    def _products(self, a: Tensor, b: Tensor) -> Tensor:
        return product(a, b)

    def _adapted(self, table: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        x = table.index_select(0, step.places.flatten()).view(*step.places.shape, -1)
        return x, self._products(x, self._rounded_weights)

    def _gradient(self, z: Tensor, step: Step) -> Tensor:
        """Write each row's part of the loss (eq. 6), and turn z = W x into the gradient in z.

        Both terms depend on W only through the cosines. So each gives its gradient in those, for one chain rule.
        """
        _, labels, pairs, fractions, _ = step
        length = torch.linalg.vector_norm(z.float(), dim=2, keepdim=True).clamp_(min=1e-12)
        cosines, labelled = product(z, self._text.mT).float().div_(length), labels.shape[1]

        losses, gradient = _cross_entropy(cosines[:, :labelled], labels[..., None])
        if pairs.shape[1]:
            hinge_losses, hinge_gradient = _hinge(cosines[:, labelled:], pairs, self._margins, self._euclidean)
            losses, gradient = torch.cat([losses, hinge_losses], dim=1), torch.cat([gradient, hinge_gradient], dim=1)

        # d cos(z, t) / dz = (t - cos(z, t) z / |z|) / |z|
        gradient.mul_(fractions[..., None] / length)
        radial = cosines.mul_(gradient).sum(dim=2, keepdim=True).div_(length).neg_()
        step.losses.copy_(losses[..., 0] * fractions)
        return add_product(z.mul_(radial.to(z.dtype)), gradient.to(z.dtype), self._text)

    def _update(self, gradient: Tensor, rate_of_run: Mapping[int, float]) -> None:
        gradient = gradient.float().contiguous()
        for lr in set(rate_of_run.values()):
            runs = [(gradient[run], *self._adam_states[run]) for run, rate in rate_of_run.items() if rate == lr]
            gradients, weights, means, squares, counts = map(list, zip(*runs, strict=True))
            _adam(weights, gradients, means, squares, [], counts, lr=lr)
        self._rounded_weights = self._weights.to(self._text.dtype)


class KernelSteps(TorchSteps):
    """One adapter with the cosine hinge. torch multiplies, and kernel.c does the rest."""

    def __init__(self, learner: "RAPF", kernel: Kernel) -> None:
        super().__init__([learner])
        self._kernel, self._margin = kernel, learner.margin

    def _products(self, a: Tensor, b: Tensor) -> Tensor:
        return product(a[0], b[0]).contiguous()[None]

    def _gradient(self, z: Tensor, step: Step) -> Tensor:
        z, text = z[0], self._text[0]
        losses, dots = self._kernel.gradients(z, text, step.labels[0], step.pairs[0], step.fractions[0], self._margin)
        step.losses.copy_(losses)
        return add_product(z, dots, text)[None]

    def _update(self, gradient: Tensor, rate_of_run: Mapping[int, float]) -> None:
        weight, mean, square, count = self._adam_states[0]
        self._kernel.adam(int(count.add_(1)), rate_of_run[0], gradient, mean, square, weight, self._rounded_weights)


def has_euclidean_hinge(learner: "RAPF") -> bool:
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
