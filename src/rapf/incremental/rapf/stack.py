"""The accelerator's training steps: adapters side by side, with the gradient of the definition's loss written out.

The first axis of every array counts runs. Shorter steps are padded with rows whose fraction of the loss is 0, and a
run with fewer steps rests until the epoch ends. On a CPU, kernel.c does all of a step but its matrix products.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.optim.adam import adam

from rapf.devices import add_product, product
from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.rapf.batches import Epoch, TaskRows
from rapf.incremental.rapf.definition import RAPF, rate_factor
from rapf.incremental.rapf.kernel import Kernel

_adam = partial(adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, amsgrad=False, maximize=False)


class Stack:
    """Adapters of one shape, precision and form of hinge, each with a fresh Adam. No step waits for the device.

    A run whose hinge has fresh draws, or that is given the `kernel`, must be alone.
    """

    def __init__(self, runs: Mapping[RAPF, TaskRows], kernel: Kernel | None) -> None:
        self._learners, self._rows, self._kernel = list(runs), list(runs.values()), kernel
        # Transposed, with which the products are quicker.
        self.weights = torch.stack([next(learner.adapter.parameters()).T for learner in runs]).float()
        self._text = torch.stack([learner.text for learner in runs]).to(self._rows[0].table.dtype)
        self._rounded_weights = self.weights.to(self._text.dtype)  # in float32, the weights themselves
        self._margins = self.weights.new_tensor([learner.margin for learner in runs]).view(-1, 1, 1)
        self._euclidean = any(learner.hinge == "euclidean" and len(learner.neighbours) for learner in runs)
        self._adam_states = [(w, torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in self.weights]
        self.losses: list[Tensor] = []  # each epoch's [runs] means

        hinges = [learner._hinge_rows() for learner in runs]
        chosen = [rows.hinge_places(hinge) for rows, hinge in zip(self._rows, hinges, strict=True)]
        self._hinge_places, self._pairs = zip(*chosen, strict=True)
        self._fresh = self._rows[0].fresh_hinge_draws(hinges[0]) if hinges[0].fresh else None
        self._hinge_fractions = [  # eq. 5 is a mean over the rows, or in distances a sum over the pairs
            self.weights.new_full((rows.schedule.steps, hinge.rows), len(hinge.pairs) if self._euclidean else 1)
            / hinge.rows
            for rows, hinge in zip(self._rows, hinges, strict=True)
        ]

    def train(self, epoch_of: Mapping[TaskRows, Epoch]) -> None:
        """Take the next epoch's steps."""
        number, epochs, tables = len(self.losses), [epoch_of[rows] for rows in self._rows], dict.fromkeys(self._rows)
        table = torch.cat([rows.table for rows in tables]) if len(tables) > 1 else self._rows[0].table
        start_of = dict(zip(tables, accumulate((len(rows.table) for rows in tables), initial=0), strict=False))
        starts = epochs[0].places.new_tensor([start_of[rows] for rows in self._rows])[:, None]

        # Each of these is [steps, runs, rows]: first the labelled rows, then the hinge's.
        labels, pairs = _by_step([epoch.labels for epoch in epochs]), _by_step([each[number] for each in self._pairs])
        places = [_by_step([epoch.places for epoch in epochs]), _by_step([each[number] for each in self._hinge_places])]
        fractions = torch.cat([_by_step(list(map(_fractions, epochs))), _by_step(self._hinge_fractions)], dim=2)

        rates, losses = [learner.lr * rate_factor(number) for learner in self._learners], []
        take_step = self._compiled_step if self._kernel else self._torch_step
        for step, its_places in enumerate(torch.cat(places, dim=2) + starts):
            x = table.index_select(0, its_places.flatten()).view(*its_places.shape, -1)
            if self._fresh:
                x = torch.cat([x, next(self._fresh)[None]], dim=1)
            its_losses, gradient = take_step(x, labels[step], pairs[step], fractions[step])
            self._update(gradient, {run: rate for run, rate in enumerate(rates) if step < len(epochs[run].sizes)})
            losses.append(its_losses)
        steps = self.weights.new_tensor([len(epoch.sizes) for epoch in epochs])
        self.losses.append(torch.cat(losses, dim=1).sum(dim=1) / steps)

    def _torch_step(self, x: Tensor, labels: Tensor, pairs: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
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

    def _compiled_step(self, x: Tensor, labels: Tensor, pairs: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
        """Do what `_torch_step` does, for one run with the cosine hinge."""
        assert self._kernel
        x, text, margin = x[0], self._text[0], self._learners[0].margin
        z = product(x, self._rounded_weights[0]).contiguous()
        losses, dots = self._kernel.gradients(z, text, labels[0], pairs[0], fractions[0], margin)
        return losses[None], product(x.T, add_product(z, dots, text)).contiguous()[None]

    def _update(self, gradient: Tensor, rate_of_run: Mapping[int, float]) -> None:
        """Take a step of Adam for the runs that are not resting."""
        if self._kernel:
            weight, mean, square, count = self._adam_states[0]
            self._kernel.adam(int(count.add_(1)), rate_of_run[0], gradient, mean, square, weight, self._rounded_weights)
            return
        gradient = gradient.float().contiguous()
        for lr in set(rate_of_run.values()):
            runs = [(gradient[run], *self._adam_states[run]) for run, rate in rate_of_run.items() if rate == lr]
            gradients, weights, means, squares, counts = map(list, zip(*runs, strict=True))
            _adam(weights, gradients, means, squares, [], counts, lr=lr)
        self._rounded_weights = self.weights.to(self._text.dtype)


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


def _fractions(epoch: Epoch) -> Tensor:
    """Return each of [steps, rows] rows' fraction of its step's mean, which is 0 for the padding."""
    sizes = epoch.places.new_tensor(epoch.sizes)[:, None]
    return (torch.arange(epoch.places.shape[1], device=sizes.device) < sizes).float() / sizes


def _by_step(by_run: Sequence[Tensor]) -> Tensor:
    """Turn each run's [steps, rows, ...] into one contiguous [steps, runs, rows, ...], padded with zeros."""
    steps, *rest = (max(sizes) for sizes in zip(*(tensor.shape for tensor in by_run), strict=True))
    stacked = by_run[0].new_zeros(steps, len(by_run), *rest)
    for run, tensor in enumerate(by_run):
        stacked[: len(tensor), run, : tensor.shape[1]] = tensor
    return stacked


def kernel_for(learner: RAPF) -> Kernel | None:
    """Return the kernel, if this machine can have it and it knows the learner's loss."""
    if learner.device.type != "cpu" or (learner.hinge == "euclidean" and len(learner.neighbours)):
        return None
    return Kernel.of(learner.precision)
