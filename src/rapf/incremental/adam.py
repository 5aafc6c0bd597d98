"""Adam on one matrix whose gradient is computed by hand."""

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """torch's fused kernel with torch's defaults. torch.optim.Adam would add a second of imports to every run."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._gradient, self._mean, self._square = (torch.zeros_like(weight) for _ in range(3))
        self._steps = weight.new_zeros(())

    def step(self, gradient: Tensor, lr: float) -> None:
        """Update the weight in place. The gradient may have a narrower dtype."""
        if gradient.dtype != self._weight.dtype:
            gradient = self._gradient.copy_(gradient)
        state = [self._weight], [gradient], [self._mean], [self._square]
        adam(
            *state, [], [self._steps], fused=True, foreach=False, amsgrad=False, maximize=False,
            lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0,
        )  # fmt: skip
