"""Multinomial logistic regression with scikit-learn's objective, by L-BFGS on whitened rows."""

import torch
from torch import Tensor
from torch.nn.functional import nll_loss, pad

from rapf.devices import eigh, map_on_threads, one_thread

_CURVATURE = 0.1  # a guess at p (1 - p) for a row's own class. It affects only the speed
_MOST_STEPS = 300
_MOST_PARTS, _LEAST_ROWS_A_PART = 32, 1024


def logits(x: Tensor, weights: Tensor) -> Tensor:
    """Apply [width + 1, classes] weights, whose last row holds the biases."""
    return torch.addmm(weights[-1], x, weights[:-1])


def fit_logistic(x: Tensor, labels: Tensor, c: float, start: Tensor) -> Tensor:
    """Return the weights that minimise c x the summed cross-entropy + |w|^2 / 2. The biases are not penalised."""
    threads = torch.get_num_threads()
    with one_thread():  # L-BFGS magnifies rounding, so threads share only fixed parts of the rows
        return _fit(x, labels, c, start, threads)


def _fit(x: Tensor, labels: Tensor, c: float, start: Tensor, threads: int) -> Tensor:
    rows, classes, mean = len(x), start.shape[1], x.mean(dim=0)
    centred, penalty = x - mean, 1 / (c * rows)
    # In these coordinates the loss curves about equally in every direction, so far fewer steps are needed.
    variances, axes = (part.to(x.device) for part in eigh((centred.T @ centred / rows).cpu()))
    curvature = _CURVATURE / classes
    stretch = (curvature * variances.clamp(min=0) + penalty).rsqrt()[:, None]
    white = pad(centred @ (axes * stretch.T), (0, 1), value=curvature**-0.5)
    penalties = pad(penalty * stretch**2, (0, 0, 0, 1))
    v = torch.cat([axes.T @ start[:-1] / stretch, logits(mean[None], start) * curvature**0.5])
    count = min(rows // _LEAST_ROWS_A_PART + 1, _MOST_PARTS) if x.is_cpu else 1
    parts = list(zip(white.tensor_split(count), labels.tensor_split(count), strict=True))

    def of_part(part: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        z, truth = part
        log_p = (z @ v).log_softmax(dim=1)
        loss = nll_loss(log_p, truth, reduction="sum")
        errors = log_p.clamp_(min=-40).exp_()  # subnormal numbers would slow the product many times over
        errors[torch.arange(len(z), device=z.device), truth] -= 1
        return loss, z.T @ errors

    def loss_with_gradient() -> Tensor:
        losses, gradients = zip(*map_on_threads(of_part, parts, x.device, threads), strict=True)
        v.grad = penalties * v + torch.stack(gradients).sum(dim=0) / rows
        return torch.stack(losses).sum() / rows + (penalties * v**2).sum() / 2

    options = {"history_size": 10, "tolerance_change": 1e-6, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS([v], max_iter=_MOST_STEPS, **options).step(loss_with_gradient)  # type: ignore[arg-type]
    weights = axes @ (v[:-1] * stretch)
    return torch.cat([weights, v[-1:] / curvature**0.5 - mean @ weights])
