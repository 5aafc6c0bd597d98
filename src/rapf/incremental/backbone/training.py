"""The training loop, its schedules, and the losses that several methods share."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rapf.errors import RapfError

Schedule = Callable[[int, int], float]  # of an epoch, from 0, and the number of epochs: a factor of the learning rate


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    epoch: int


def constant(epoch: int, epochs: int) -> float:
    return 1.0


def cosine(epoch: int, epochs: int) -> float:
    return (1 + math.cos(math.pi * epoch / epochs)) / 2


def trainable(*modules: nn.Module) -> list[nn.Parameter]:
    return [weight for module in modules for weight in module.parameters() if weight.requires_grad]


def sgd(weights: Iterable[nn.Parameter], lr: float, weight_decay: float) -> torch.optim.SGD:
    return torch.optim.SGD(weights, lr, momentum=0.9, weight_decay=weight_decay)


def descend(
    loss: Callable[[Batch], Tensor],
    batches: Callable[[], Iterable[tuple[Tensor, Tensor]]],  # of one epoch
    optimiser: torch.optim.Optimizer,
    schedule: Schedule,
    epochs: int,
    is_float16: bool = False,  # its small gradients vanish unless the loss is scaled up
) -> float:
    """Minimise the loss, and return its mean over the last epoch's batches."""
    rates = [group["lr"] for group in optimiser.param_groups]
    scaler = torch.GradScaler(optimiser.param_groups[0]["params"][0].device.type, enabled=is_float16)
    for epoch in range(epochs):
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * schedule(epoch, epochs)
        losses = []
        for x, y in batches():
            value = loss(Batch(x, y, epoch))
            scaler.scale(value).backward()
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
            losses.append(value.detach())
        if not math.isfinite(mean := float(torch.stack(losses).mean())):  # only here does it wait for the device
            raise RapfError(
                f"Training diverged: the loss is {mean} in epoch {epoch + 1}. Lower the rate, with --set lr."
            )
    return mean


def masked_cross_entropy(logits: Tensor, y: Tensor, old_classes: int) -> Tensor:
    """Cross-entropy among the new classes alone, so that the old ones' logits are not pushed down."""
    return cross_entropy(logits[:, old_classes:], y - old_classes)


def distillation(student: Tensor, teacher: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Cross-entropy to the teacher's probabilities at temperature 2, without Hinton's factor of T².

    `class_weights` multiply those probabilities, which then add up to 1 again.
    """
    logits = teacher / 2 if class_weights is None else teacher / 2 + class_weights.log()
    return -(logits.softmax(dim=1) * (student / 2).log_softmax(dim=1)).sum(dim=1).mean()
