"""The adapter's matrix, and the basis in which it is fused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rapf.devices import eigh, map_on_threads, one_thread
from rapf.incremental.products import product

_bases: dict[bytes, Tensor] = {}  # by the matrix's content, while `known_bases` lasts


class Linear(nn.Linear):
    """x -> W x. In training the product may be in bfloat16. Its result, and all scoring, is in float32."""

    known_products: ClassVar[dict[nn.Module, Callable[[Tensor], Tensor | None]]] = {}  # see fast/autograd.py

    def __init__(self, weight: Tensor, precision: str) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")  # which draws no random number
        self.weight, self.precision = nn.Parameter(weight), precision

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return linear(x, self.weight)
        if self in self.known_products and (known := self.known_products[self](x)) is not None:
            return known
        dtype = getattr(torch, self.precision)
        return product(x.to(dtype), self.weight.to(dtype).T).float()


def content(matrix: Tensor) -> bytes:
    """Return a key that equal matrices share."""
    return matrix.numpy(force=True).tobytes()


@one_thread()
def left_singular_vectors(matrix: Tensor) -> Tensor:
    """Return the full square U of the matrix's SVD. A column's sign is arbitrary."""
    basis: Tensor
    if _bases and (known := _bases.get(content(matrix))) is not None:
        basis = known
    elif matrix.is_cpu and matrix.shape[0] <= matrix.shape[1]:  # rounding would decide a tall one's last columns
        basis = eigh(matrix @ matrix.T)[1].flip(1)  # of W W' = U S^2 U', with no V to find
    else:
        basis = torch.linalg.svd(matrix, full_matrices=True).U
    return basis


@contextmanager
def known_bases(matrices: Sequence[Tensor]) -> Iterator[None]:
    """Decompose the matrices of runs that train together at once, and equal ones only once."""
    distinct = {content(matrix): matrix for matrix in matrices}
    for shape, device in {(matrix.shape, matrix.device) for matrix in matrices}:
        alike = {key: matrix for key, matrix in distinct.items() if matrix.shape == shape}
        if device.type == "cpu":
            bases = map_on_threads(left_singular_vectors, list(alike.values()), device)
        else:
            bases = torch.linalg.svd(torch.stack(list(alike.values())), full_matrices=True).U
        _bases.update(zip(alike, bases, strict=True))
    try:
        yield
    finally:
        for key in distinct:
            _bases.pop(key, None)
