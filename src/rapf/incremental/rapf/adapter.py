"""The adapter's matrix, its optimiser, and the basis in which it is fused."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rapf.devices import eigh, one_thread, product
from rapf.incremental.rapf.kernel import Kernel

_USUAL_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False, "maximize": False}

# Set within a step by shortcuts.py. From a weight, the product's dtype and x, it gives x W' or None.
KNOWN_PRODUCTS: ContextVar[Callable[[Tensor, torch.dtype, Tensor], Tensor | None] | None]
KNOWN_PRODUCTS = ContextVar("known products", default=None)


class Linear(nn.Linear):
    """x -> W x. In training the product may be in bfloat16. Its result, and all scoring, is in float32."""

    def __init__(self, weight: Tensor, precision: str) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")  # which draws no random number
        self.weight, self.precision = nn.Parameter(weight), precision

    def forward(self, x: Tensor) -> Tensor:
        dtype = getattr(torch, self.precision) if torch.is_grad_enabled() else torch.float32
        if (known := KNOWN_PRODUCTS.get()) and (z := known(self.weight, dtype, x)) is not None:
            return z
        return adapted(x, self.weight, dtype) if torch.is_grad_enabled() else linear(x, self.weight)


def adapted(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return x W' in float32, from a product in that dtype."""
    return product(x.to(dtype), weight.to(dtype).T).float()


def has_hooks(adapter: nn.Module) -> bool:
    """Say whether a program has changed what a call of this one module does."""
    return any(value for name, value in vars(adapter).items() if name.endswith("_hooks") or name == "forward")


class Adam(torch.optim.Adam):
    """torch's Adam without its guards for torch.compile, which take two seconds to import.

    One matrix on a CPU, with the usual settings, takes its steps in the kernel.
    """

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Adam.zero_grad)
    _torch_step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))

    def step(self, closure: Any = None) -> Any:
        group, (weight, *others) = self.param_groups[0], [each for its in self.param_groups for each in its["params"]]
        state = self.state.get(weight)  # torch's own first step makes it
        is_usual = not (closure or others) and all(group[name] == value for name, value in _USUAL_ADAM.items())
        if state and is_usual:
            arrays = weight.grad, state["exp_avg"], state["exp_avg_sq"], weight
            if all(map(_suits_kernel, arrays)) and self._kernel:
                self._kernel.adam(int(state["step"].add_(1)), float(group["lr"]), *arrays, weight)
                return None
        return self._torch_step(closure)

    @cached_property
    def _kernel(self) -> Kernel | None:
        return Kernel.of("float32")


def _suits_kernel(array: Tensor | None) -> bool:
    return array is not None and array.is_cpu and array.dtype == torch.float32 and array.is_contiguous()


@one_thread()
def left_singular_vectors(matrix: Tensor) -> Tensor:
    """Return the full square U of the matrix's SVD. A column's sign is arbitrary."""
    if matrix.is_cpu and matrix.shape[0] <= matrix.shape[1]:  # rounding would decide a tall one's last columns
        return eigh(matrix @ matrix.T)[1].flip(1)  # of W W' = U S^2 U', with no V to find
    basis: Tensor = torch.linalg.svd(matrix, full_matrices=True).U
    return basis
