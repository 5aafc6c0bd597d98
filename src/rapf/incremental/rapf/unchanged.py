"""Tells whether a user's code has changed a tensor."""

from functools import cache

import torch
from torch import Tensor


class Unchanged:
    """Knows a matrix again. Its version misses a change through `.data`, as is usual for a weight."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._marks, self._checksums = tensor, (tensor._version, tensor.requires_grad), _checksums(tensor)

    def is_same(self, tensor: Tensor) -> bool:
        is_untouched = tensor is self.tensor and (tensor._version, tensor.requires_grad) == self._marks
        return is_untouched and torch.equal(_checksums(tensor), self._checksums)


def _checksums(rows: Tensor) -> Tensor:
    return rows.detach().mv(_direction(rows.shape[1], rows.dtype))


@cache
def _direction(width: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(1, width + 1, dtype=dtype).sin()
