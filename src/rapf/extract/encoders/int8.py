"""A ViT's linear layer with its product in 8-bit integers, on x86 processors.

A few of a ViT's channels are far larger than the rest, and would take the whole range of 8 bits. So a token x becomes

    x' = ((x - mean) * gain) H

where the gains even out the sizes of x's channels and W's columns, and the Hadamard matrix H spreads what stands out
over hundreds of channels. The inverse is folded into W. Then x' is rounded with a scale a token, and W with a scale an
output. The class token is unlike the patches, so it has a mean of its own.

Most of the error would then come from W, where it acts on the class token or on all patches alike. So those two rows,
the class token and the image's mean patch, are also multiplied by what W lost in rounding.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rapf.kernels import ARRAY, WHOLE, compiled

LEAST_BLOCK = 16  # a layer's inputs must be a multiple of this, which fills a vector of int8.c

_MOST_BLOCK = 1024
_SOURCE = Path(__file__).with_name("int8.c").read_text()
_ZERO = 128  # the code of 0, since the instructions take unsigned inputs
_TINY = 1e-30


class Int8Linear(nn.Module):
    """It takes [images, tokens, width]. Sums of whole numbers are exact, so no image affects another."""

    def __init__(self, layer: nn.Linear, inputs: Tensor, special: int) -> None:
        """`inputs` are [images, tokens, width] examples. The first `special` tokens are not patches."""
        super().__init__()
        weight, patches, width = layer.weight.detach(), inputs[:, special:].flatten(0, 1), layer.in_features
        self.in_features, self._special, self._block = width, special, math.gcd(width, _MOST_BLOCK)
        self._means = torch.cat([patches.mean(dim=0, keepdim=True), inputs[:, :special].mean(dim=0)])
        self._biases = self._means @ weight.T + (0 if layer.bias is None else layer.bias.detach())
        columns, channels = (_floored(rows.square().mean(dim=0).sqrt()) for rows in (weight, patches - self._means[0]))
        self._gain = torch.tensor(np.random.default_rng(0).choice([-1, 1], width)) * (columns / channels).sqrt()

        turned = self._turned(weight / (self._gain * self._block))
        self._weights, lost = _Weights.of(turned, rows=inputs.shape[1])
        self._lost, _ = _Weights.of(lost, rows=1 + special)
        self._kernel = compiled(_SOURCE)
        if self._kernel:
            self._kernel.round_tokens.argtypes, self._kernel.round_tokens.restype = [WHOLE] * 5 + [ARRAY] * 7, None
            self._kernel.scale_tokens.argtypes, self._kernel.scale_tokens.restype = [WHOLE] * 4 + [ARRAY] * 5, None

    def forward(self, x: Tensor) -> Tensor:
        codes, scales, few_codes, few_scales = self._rounded(x.float().contiguous())
        y, lost, special = self._weights(codes), self._lost(few_codes), self._special
        if self._kernel:
            arrays = self._biases, scales, few_scales, lost, y
            self._kernel.scale_tokens(*y.shape, special, *map(Tensor.data_ptr, arrays))
            return y
        biases = self._biases.addcmul(lost, few_scales)
        torch.addcmul(biases[:, 1:], y[:, :special], scales[:, :special], out=y[:, :special])
        torch.addcmul(biases[:, :1], y[:, special:], scales[:, special:], out=y[:, special:])
        return y

    def _rounded(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the codes and scales of the tokens' x', and then those of the mean patch and the special tokens."""
        (images, tokens, width), special = x.shape, self._special
        assert width == self.in_features, "the kernel would read past its arrays' ends"
        if self._kernel:
            found: list[Tensor] = []
            for count in tokens, 1 + special:
                found += x.new_empty(images, count, width, dtype=torch.uint8), x.new_empty(images, count, 1)
            arrays = x, self._means, self._gain, *found
            self._kernel.round_tokens(*x.shape, special, self._block, *map(Tensor.data_ptr, arrays))
            return tuple(found)
        rows = torch.cat([x[:, special:].mean(dim=1, keepdim=True), x], dim=1)
        rows[:, : 1 + special] -= self._means
        rows[:, 1 + special :] -= self._means[0]
        turned = torch.stack([self._turned(image) for image in rows.mul_(self._gain)])
        scales = _largest(turned)[..., None] / 127 + _TINY
        codes = turned.div_(scales).add_(_ZERO + 0.5).to(torch.uint8)
        return codes[:, 1:], scales[:, 1:], codes[:, : 1 + special], scales[:, : 1 + special]

    def _turned(self, rows: Tensor) -> Tensor:
        """Multiply each block of channels by H, as the Kronecker product of two smaller ones."""
        inner = min(self._block, 32)
        grid = (rows.view(-1, inner) @ _hadamard(inner)).view(-1, self._block // inner, inner)
        return (_hadamard(grid.shape[1]).expand(len(grid), -1, -1) @ grid).view_as(rows)


class _Weights(NamedTuple):
    """A matrix in 8 bits, as oneDNN takes it."""

    codes: Tensor
    scales: Tensor  # [outputs]
    zeros: Tensor
    offsets: Tensor  # which undo the inputs' code of 0

    @staticmethod
    def of(matrix: Tensor, rows: int) -> tuple["_Weights", Tensor]:
        """Lay it out for products with so many rows. Also return what is lost, in the place of the matrix.

        Without VNNI, two neighbours' products are added in 16 bits. They cannot overflow if the weights' sum is within
        128. Every processor gets such weights, so that none is less exact than another.
        """
        scales = torch.maximum(_largest(matrix), _largest(matrix[:, ::2] + matrix[:, 1::2])) / 127 + _TINY
        codes = (matrix / scales[:, None]).round_()
        packed = torch.ops.onednn.qlinear_prepack(codes.to(torch.int8), [rows, matrix.shape[1]])
        zeros, offsets = torch.zeros(len(codes), dtype=torch.long), -_ZERO * scales * codes.sum(dim=1)
        return _Weights(packed, scales, zeros, offsets), matrix.addcmul_(codes, scales[:, None], value=-1)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the [rows, outputs] products with rows of codes, in float32."""
        y: Tensor = torch.ops.onednn.qlinear_pointwise(inputs, 1.0, 0, *self, 1.0, 0, torch.float32, "none", [], "")
        return y


@cache
def _hadamard(size: int) -> Tensor:
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return torch.kron(two, _hadamard(size // 2)) if size > 1 else torch.ones(1, 1)


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(dim=-1), -rows.amin(dim=-1))


def _floored(sizes: Tensor) -> Tensor:
    """A channel that the examples hardly moved may move for other images."""
    return sizes + 0.1 * sizes.median() + 1e-12
