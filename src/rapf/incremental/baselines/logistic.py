"""Multinomial logistic regression with scikit-learn's objective, by L-BFGS on whitened rows."""

import torch
from torch import Tensor
from torch.nn.functional import nll_loss, pad

_CURVATURE = 0.1  # a guess at p (1 - p) for a row's own class. It affects only the speed
_MOST_STEPS = 300


def logits(x: Tensor, weights: Tensor) -> Tensor:
    """Apply [width + 1, classes] weights, whose last row holds the biases."""
    return torch.addmm(weights[-1], x, weights[:-1])


def fit_logistic(x: Tensor, labels: Tensor, c: float, start: Tensor) -> Tensor:
    """Return the weights that minimise c x the summed cross-entropy + |w|^2 / 2. The biases are not penalised."""
    rows, classes, mean = len(x), start.shape[1], x.mean(dim=0)
    centred, penalty = x - mean, 1 / (c * rows)
    # In these coordinates the loss curves about equally in every direction, so far fewer steps are needed.
    variances, axes = (part.to(x.device) for part in torch.linalg.eigh((centred.T @ centred / rows).cpu()))
    curvature = _CURVATURE / classes
    stretch = (curvature * variances.clamp(min=0) + penalty).rsqrt()[:, None]
    white = pad(centred @ (axes * stretch.T), (0, 1), value=curvature**-0.5)
    penalties = pad(penalty * stretch**2, (0, 0, 0, 1))
    v = torch.cat([axes.T @ start[:-1] / stretch, logits(mean[None], start) * curvature**0.5])
    every_row = torch.arange(rows, device=x.device)

    def loss_with_gradient() -> Tensor:
        log_p = (white @ v).log_softmax(dim=1)
        loss = nll_loss(log_p, labels) + (penalties * v**2).sum() / 2
        errors = log_p.clamp_(min=-40).exp_()  # subnormal numbers would slow the product many times over
        errors[every_row, labels] -= 1
        v.grad = torch.addmm(penalties * v, white.T, errors, alpha=1 / rows)
        return loss

    options = {"history_size": 10, "tolerance_change": 1e-6, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS([v], max_iter=_MOST_STEPS, **options).step(loss_with_gradient)  # type: ignore[arg-type]
    weights = axes @ (v[:-1] * stretch)
    return torch.cat([weights, v[-1:] / curvature**0.5 - mean @ weights])
