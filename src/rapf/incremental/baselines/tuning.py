"""How a method chooses its own settings from held-out training rows, without being swayed by a small task."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.incremental.scenario import ranks_in_class

_MOST_ROWS = 1000  # enough to choose one or two numbers by
_SCALES = 2 ** torch.arange(0, 8.25, 0.25)  # tried for turning a regression's predictions into logits


def some_rows(eligible: Tensor, random: np.random.Generator) -> Tensor:
    """Return the places of up to 1,000 of the rows that a mask marks."""
    places = eligible.nonzero()[:, 0]
    return places[torch.as_tensor(random.permutation(len(places))[:_MOST_ROWS], device=places.device)]


def a_fifth(labels: Tensor, random: np.random.Generator) -> Tensor:
    """Return a mask of a fifth of each class's rows: at least one, but never a class's only row."""
    return torch.as_tensor(ranks_in_class(labels.cpu().numpy(), random) % 5 == 1, device=labels.device)


def log_losses(
    scales: Tensor, scores: Tensor, labels: Tensor, offset: Tensor | float = 0.0, weights: Tensor | float = 1.0
) -> Tensor:
    """Return, for each scale, the summed cross-entropy of the logits `scale * scores + offset`."""
    losses = torch.stack([cross_entropy(scale * scores + offset, labels, reduction="none") for scale in scales])
    return (weights * losses).sum(dim=1)


def best_scale(scale: Tensor, predictions: Tensor, labels: Tensor) -> Tensor:
    """Return the factor that turns held-out predictions of one-hot labels into logits. `scale` is the one so far."""
    if not len(labels) or predictions.shape[1] < 2:
        return scale
    prior = (_SCALES.to(scale.device) / scale).log().square()  # it stays unless rows move it
    return _SCALES[int((log_losses(_SCALES, predictions, labels) + prior).argmin())].clone().to(scale.device)


def hill_climb(steps: range, start: int, losses: Callable[[int], Tensor]) -> int:
    """Move from `start` along the steps while the held-out rows' `losses` fall by more than their standard error.

    So a choice stands until a task gives evidence against it, and only its neighbours need to be tried.
    """
    best, least = start, losses(start)
    for direction in 1, -1:
        while best + direction in steps and _is_lower(tried := losses(best + direction), least):
            best, least = best + direction, tried
        if best != start:
            break
    return best


def _is_lower(tried: Tensor, least: Tensor) -> bool:
    if not least.isfinite().all():
        return True
    gains = least - tried
    return len(gains) > 1 and bool(gains.mean() > gains.std() / len(gains) ** 0.5 + 1e-3 * least.mean())
