"""What makes training by autograd quicker. None of it changes what is computed."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rapf.incremental.products import product
from rapf.incremental.rapf.adapter import Linear


class Adam(torch.optim.Adam):
    """torch's Adam without its guards for torch.compile, whose import takes longer than a small run."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Adam.zero_grad)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Go straight to the kernel in the usual case: one weight on a CPU, which has had a step before."""
        group, weights = self.param_groups[0], [weight for group in self.param_groups for weight in group["params"]]
        weight, state = weights[0], self.state.get(weights[0])
        is_usual = group["fused"] and not (closure or group["amsgrad"] or group["weight_decay"] or group["maximize"])
        if not (is_usual and state and len(weights) == 1 and weight.is_cpu and weight.grad is not None):
            return inspect.unwrap(torch.optim.Adam.step)(self, closure)
        torch._fused_adam_(
            weights, [weight.grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"].add_(1)],
            lr=float(group["lr"]), beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        return None


@contextmanager
def one_product(adapter: nn.Module, *inputs: Tensor) -> Iterator[None]:
    """Let all calls of a linear adapter on these inputs share one product, and one for its gradient.

    A loss that adds a term to RAPF's usually adapts the batch a second time.
    """
    if type(adapter) is not Linear or not adapter.weight.is_cpu:  # a GPU would wait for the check of the weight
        yield
        return
    weight, dtype = adapter.weight, getattr(torch, adapter.precision)
    versions, checksum = [x._version for x in inputs], weight.detach().sum()
    products = _Product.apply(torch.cat(inputs).to(dtype), weight).split([len(x) for x in inputs])

    def known(x: Tensor) -> Tensor | None:
        """A loss may change the rows, or the weight, before it calls the adapter."""
        for given, version, adapted in zip(inputs, versions, products, strict=True):
            unchanged = x is given and x._version == version and not x.requires_grad and adapter.weight is weight
            if unchanged and weight.detach().sum() == checksum:
                return adapted.clone()  # type: ignore[no-any-return]
        return None

    Linear.known_products[adapter] = known
    try:
        yield
    finally:
        del Linear.known_products[adapter]


class _Product(torch.autograd.Function):
    """x W'. It keeps x, which torch would free, so each caller can take gradients as if the product were its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.x = x
        return product(x, weight.to(x.dtype).T).float()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[None, Tensor]:
        return None, product(slope.to(context.x.dtype).T, context.x).float()
