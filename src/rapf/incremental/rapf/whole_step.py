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
from rapf.incremental.rapf.steps import Found, Step
from rapf.kernels import ARRAY, REAL, WHOLE, compiled

SOURCE = KERNEL_SOURCE + Path(__file__).with_name("whole_step.c").read_text()
_LINE = 16  # the numbers in a line of the processor's cache


def whole_step_library() -> ctypes.CDLL | None:
    """Return None if this machine cannot have it."""
    return compiled(SOURCE, "-fopenmp")


class WholeSteps:
    """Does what `TorchSteps` does, for one adapter with the cosine hinge."""

    def __init__(self, learner: RAPF, library: ctypes.CDLL) -> None:
        self._library, self._margin, self._text, self._count = library, learner.margin, learner.text.float().clone(), 0
        library.start_step.argtypes = [ARRAY] + [WHOLE] + [REAL] * 2 + [ARRAY] * 7
        library.finish_step.argtypes = [ARRAY, WHOLE, WHOLE, REAL, REAL, WHOLE, ARRAY, ARRAY, ARRAY]
        weight = next(learner.adapter.parameters())
        self._shape, (self._tall, self._wide) = weight.shape, (WHOLE * 2).in_dll(library, "tile_shape")
        self._panels = self._laid_out(weight)
        self._means, self._squares = torch.zeros_like(self._panels), torch.zeros_like(self._panels)
        self._threads, self._most_rows = min(torch.get_num_threads(), len(self._panels)), 0

    @property
    def weights(self) -> Tensor:
        outputs, width = self._shape
        return self._panels.mT.flatten(0, 1)[None, :outputs, :width]

    def take(self, table: Tensor, step: Step, rate_of_run: Mapping[int, float]) -> None:
        self._start(table, step, None)
        self._finish(rate_of_run[0], 1, None, None, None)

    def start(self, table: Tensor, step: Step) -> Tensor:
        z = self._panels.new_empty(step.places.shape[1], self._shape[0])
        self._start(table, step, z)
        return z

    def finish(self, found: Found, rate: float, weight: Tensor) -> None:
        in_z = None if found.in_z is None else found.in_z.contiguous()
        in_weights = None if found.in_weight is None else self._laid_out(found.in_weight)
        can_be_written = weight.is_contiguous() and (weight.dtype, weight.shape) == (torch.float32, self._shape)
        self._finish(rate, found.times or 0, in_z, in_weights, weight if can_be_written else None)
        if not can_be_written:
            weight.copy_(self.weights[0])

    def load(self, weight: Tensor) -> None:
        self._panels.copy_(self._laid_out(weight))

    def _start(self, table: Tensor, step: Step, z: Tensor | None) -> None:
        if self._shape != (widths := (self._text.shape[1], table.shape[1])):
            raise ValueError(f"The adapter's shape is {tuple(self._shape)}, but its text and rows need {widths}.")
        assert table.dtype == step.fractions.dtype == step.losses.dtype == torch.float32
        rows, labelled = step.places.shape[1], step.labels.shape[1]
        if rows > self._most_rows:
            self._make_workspace(rows)
        self._workspace[:2] = [rows, labelled]
        arrays = z, table.contiguous(), *step
        if self._library.start_step(self._workspace, self._threads, CLIP_SCALE, self._margin, *map(_address, arrays)):
            raise class_out_of_range(len(self._text))

    def _finish(self, rate: float, times: float, in_z: Tensor | None, *matrices: Tensor | None) -> None:
        self._count += 1
        numbers = self._threads, self._count, rate, times, 0 if in_z is None else len(in_z)
        self._library.finish_step(self._workspace, *numbers, *map(_address, (in_z, *matrices)))

    def _laid_out(self, matrix: Tensor) -> Tensor:
        return _in_panels(pad(matrix.detach().float().T, (0, 0, 0, -self._shape[1] % self._tall)), self._wide)

    def _make_workspace(self, rows: int) -> None:
        """Fill in whole_step.c's `workspace`, field by field. Each step gives the first two."""
        (panels, inputs, wide), text, padded_rows = self._panels.shape, self._text, rows + self._tall
        by_class = _in_panels(pad(text.T, (0, 0, 0, -text.shape[1] % wide)), wide)
        # Rows that are an odd number of lines apart do not compete for a few places in the cache.
        strides = [size + -size % (2 * _LINE) + _LINE for size in (inputs, panels * wide, len(by_class) * wide)]
        self._arrays = [
            *(self._panels, self._means, self._squares, _in_panels(text, wide), by_class),
            *(text.new_zeros(padded_rows, stride) for stride in strides),
            text.new_zeros(self._threads, padded_rows, wide),
        ]
        sizes = 0, 0, self._shape[1], inputs, self._shape[0], panels, len(text), *strides
        fields = *sizes, *map(Tensor.data_ptr, self._arrays)
        self._workspace, self._most_rows = (WHOLE * len(fields))(*fields), rows


def _address(array: Tensor | None) -> int | None:
    return None if array is None else array.data_ptr()


def _in_panels(matrix: Tensor, wide: int) -> Tensor:
    """Return a copy as [panels, rows, wide]."""
    panels = pad(matrix, (0, -matrix.shape[1] % wide)).reshape(len(matrix), -1, wide).transpose(0, 1)
    return panels.clone(memory_format=torch.contiguous_format)
