"""Calls kernel.c, which does all of a step on a CPU but its matrix products."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from rapf.devices import product
from rapf.incremental.learner import CLIP_SCALE
from rapf.kernels import ARRAY, REAL, WHOLE, compiled

SOURCE = Path(__file__).with_name("kernel.c").read_text()


class Kernel:
    """All its arrays are contiguous. Those that go into products are in its precision, and the others in float32."""

    def __init__(self, library: ctypes.CDLL, precision: str) -> None:
        self._library, self._dtype = library, getattr(torch, precision)
        library.gradients.argtypes = [WHOLE] * 4 + [REAL] * 2 + [ARRAY] * 7
        library.adam.argtypes, library.adam.restype = [WHOLE] * 2 + [REAL] + [ARRAY] * 5, None

    @staticmethod
    def of(precision: str) -> "Kernel | None":
        """Return None if this machine cannot have it."""
        library = compiled(SOURCE, f"-D{precision.upper()}")
        return Kernel(library, precision) if library else None

    def gradients(
        self, z: Tensor, text: Tensor, labels: Tensor, pairs: Tensor, fractions: Tensor, margin: float
    ) -> tuple[Tensor, Tensor]:
        """Return each row's part of eq. 6, and G. It changes z = W x, so that z + G @ text is the gradient in z.

        The first rows have `labels`, and the others have `pairs` for the cosine hinge.
        """
        dots, losses, scratch = product(z, text.T).contiguous(), torch.empty_like(fractions), torch.empty(2, len(text))
        assert z.dtype == dots.dtype == self._dtype, "the kernel would read past their ends"
        sizes = len(z), len(labels), z.shape[1], len(text)
        arrays = z, dots, labels, pairs, fractions, scratch, losses
        if self._library.gradients(*sizes, CLIP_SCALE, margin, *map(Tensor.data_ptr, arrays)):
            raise class_out_of_range(len(text))
        return losses, dots

    def adam(self, step: int, lr: float, gradient: Tensor, *arrays: Tensor) -> None:
        """Update the means, the squares and the weights, and the weights' copy in this precision."""
        self._library.adam(gradient.numel(), step, lr, *map(Tensor.data_ptr, (gradient, *arrays)))


def class_out_of_range(classes: int) -> IndexError:
    return IndexError(f"A row or a pair is of a class beyond the {classes} that have text.")
