"""Calls whole_step.c, which takes one adapter's float32 steps on a CPU, matrix products and all."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.rapf.kernel import SOURCE as KERNEL_SOURCE
from rapf.incremental.rapf.kernel import class_out_of_range
from rapf.incremental.rapf.steps import Step
from rapf.kernels import ARRAY, REAL, WHOLE, compiled

SOURCE = KERNEL_SOURCE + Path(__file__).with_name("whole_step.c").read_text()
_LINE = 16  # the numbers in a line of the processor's cache


def whole_step_library() -> ctypes.CDLL | None:
    """Return None if this machine cannot have it."""
    return compiled(SOURCE, "-fopenmp")


class WholeSteps:
    """Does what `TorchSteps` does, for one adapter with the cosine hinge."""

    def __init__(self, learner: RAPF, library: ctypes.CDLL) -> None:
        self._library, self._margin, self._text, self._count = library, learner.margin, learner.text.float(), 0
        library.whole_step.argtypes = [ARRAY] + [WHOLE] * 2 + [REAL] * 3 + [ARRAY] * 6
        self._weight = next(learner.adapter.parameters()).detach().float()
        self._tall, self._wide = (WHOLE * 2).in_dll(library, "tile_shape")
        self._panels = _in_panels(pad(self._weight.T, (0, 0, 0, -self._weight.shape[1] % self._tall)), self._wide)
        self._threads = min(torch.get_num_threads(), len(self._panels))

    @property
    def weights(self) -> Tensor:
        outputs, width = self._weight.shape
        return self._panels.mT.flatten(0, 1)[None, :outputs, :width]

    def take(self, table: Tensor, step: Step, rate_of_run: Mapping[int, float]) -> None:
        rows = step.places.shape[1], step.labels.shape[1]
        if not self._count:
            self._make_workspace(*rows)
        if self._weight.shape != (widths := (self._text.shape[1], table.shape[1])):
            raise ValueError(
                f"The adapter's shape is {tuple(self._weight.shape)}, but its text and rows need {widths}."
            )
        assert list(rows) == self._workspace[:2], "all steps must have as many rows of each kind as the first"
        assert table.dtype == step.fractions.dtype == step.losses.dtype == torch.float32
        self._count += 1
        table, numbers = table.contiguous(), (self._threads, self._count, rate_of_run[0], CLIP_SCALE, self._margin)
        if self._library.whole_step(self._workspace, *numbers, *map(Tensor.data_ptr, (table, *step))):
            raise class_out_of_range(len(self._text))

    def _make_workspace(self, rows: int, labelled: int) -> None:
        """Fill in whole_step.c's `workspace`, field by field."""
        (panels, inputs, wide), text, padded_rows = self._panels.shape, self._text, rows + self._tall
        by_class = _in_panels(pad(text.T, (0, 0, 0, -text.shape[1] % wide)), wide)
        # Rows that are an odd number of lines apart do not compete for a few places in the cache.
        strides = [size + -size % (2 * _LINE) + _LINE for size in (inputs, panels * wide, len(by_class) * wide)]
        self._arrays = [
            *(self._panels, torch.zeros_like(self._panels), torch.zeros_like(self._panels)),
            *(_in_panels(text, wide), by_class),
            *(text.new_zeros(padded_rows, stride) for stride in strides),
            text.new_zeros(self._threads, padded_rows, wide),
        ]
        sizes = rows, labelled, self._weight.shape[1], inputs, panels, len(text), *strides
        fields = *sizes, *map(Tensor.data_ptr, self._arrays)
        self._workspace = (WHOLE * len(fields))(*fields)


def _in_panels(matrix: Tensor, wide: int) -> Tensor:
    """Return a copy as [panels, rows, wide]."""
    panels = pad(matrix, (0, -matrix.shape[1] % wide)).reshape(len(matrix), -1, wide).transpose(0, 1)
    return panels.clone(memory_format=torch.contiguous_format)
