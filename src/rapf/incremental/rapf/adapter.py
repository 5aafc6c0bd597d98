"""The adapter's matrix, its optimiser, and the basis in which it is fused."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rapf.devices import eigh, one_thread, product


class Linear(nn.Linear):
    """x -> W x. In training the product may be in bfloat16. Its result, and all scoring, is in float32."""

    _known_product: Callable[["Linear", Tensor], Tensor | None] | None = None  # set within `one_product`

    def __init__(self, weight: Tensor, precision: str) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")  # which draws no random number
        self.weight, self.precision = nn.Parameter(weight), precision

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return linear(x, self.weight)
        if self._known_product and (known := self._known_product(self, x)) is not None:
            return known
        dtype = getattr(torch, self.precision)
        return product(x.to(dtype), self.weight.to(dtype).T).float()


@contextmanager
def one_product(adapter: nn.Module, *inputs: Tensor) -> Iterator[None]:
    """Let all calls of a linear adapter on these inputs share one product, and one for its gradient.

    A loss that adds a term to RAPF's usually adapts the batch a second time. This saves a tenth of its step.
    """
    if type(adapter) is not Linear or not adapter.weight.is_cpu:  # a GPU would wait for the check of the weight
        yield
        return
    weight, dtype = adapter.weight, getattr(torch, adapter.precision)
    versions, checksum = [x._version for x in inputs], weight.detach().sum()
    products: list[Tensor] = _Product.apply(torch.cat(inputs).to(dtype), weight).split([len(x) for x in inputs])

    def known_product(caller: Linear, x: Tensor) -> Tensor | None:
        """A loss may change the rows, or the weight, before it calls the adapter."""
        for given, version, adapted in zip(inputs, versions, products, strict=True):
            unchanged = x is given and x._version == version and not x.requires_grad and caller.weight is weight
            if unchanged and weight.detach().sum() == checksum:
                return adapted.clone()
        return None

    adapter._known_product = known_product
    try:
        yield
    finally:
        del adapter._known_product


class _Product(torch.autograd.Function):
    """x W'. It keeps x, which torch would free, so each caller can take gradients as if the product were its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.x = x
        return product(x, weight.to(x.dtype).T).float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, product(gradient.to(context.x.dtype).T, context.x).float()


class Adam(torch.optim.Adam):
    """torch's Adam without its guards for torch.compile, which take two seconds to import."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Adam.zero_grad)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))


@one_thread()
def left_singular_vectors(matrix: Tensor) -> Tensor:
    """Return the full square U of the matrix's SVD. A column's sign is arbitrary."""
    if matrix.is_cpu and matrix.shape[0] <= matrix.shape[1]:  # rounding would decide a tall one's last columns
        return eigh(matrix @ matrix.T)[1].flip(1)  # of W W' = U S^2 U', with no V to find
    basis: Tensor = torch.linalg.svd(matrix, full_matrices=True).U
    return basis
