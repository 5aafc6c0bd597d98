"""The training steps of one adapter. They keep a first axis of runs, as the objective has one."""

import os
from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor

from rapf.incremental.rapf.batches import Epoch, HingeBatches
from rapf.incremental.rapf.fast.objective import Hinge, loss_and_gradient

_STEPS_BEFORE_CAPTURE = 3  # CUDA's libraries set themselves up in the first steps, which a graph cannot record


class Stack(ABC):
    """One adapter with a fresh Adam. No step waits for the device."""

    def __init__(self, weights: Tensor, text: Tensor, drawn: HingeBatches | None) -> None:
        self._transposed = weights.mT.contiguous()  # with which x W' is a tenth quicker
        self.weights = self._transposed.mT  # [1, text width, image width]
        self._text, self._drawn = text, drawn
        self._moments = torch.zeros_like(self._transposed), torch.zeros_like(self._transposed)
        self._steps = weights.new_zeros(1)
        self._graphed = weights.is_cuda and os.environ.get("RAPF_CUDA_GRAPHS") == "1"
        self._graph: CapturedStep | None = None

    def train(self, epoch: Epoch, lr: float) -> Tensor:
        """Take an epoch's steps, and return its [1] mean loss. Its rows are in the dtype of the text."""
        step = partial(self._step, lr)
        if self._graphed and (self._graph is None or self._graph.step.args != step.args):
            self._graph = CapturedStep(step, self.weights.device)
        sizes = epoch.places.new_tensor(epoch.sizes)[:, None]
        shares = (torch.arange(epoch.places.shape[1], device=sizes.device) < sizes) / sizes  # none for the padding
        losses, rows = [], epoch.places.shape[1]
        for number, rest in enumerate(zip(epoch.labels[epoch.places, None], shares[..., None], strict=True)):
            drawn, *pairs = next(self._drawn) if self._drawn else [epoch.real[None, :0]]
            x = epoch.real.new_empty(1, rows + drawn.shape[1], drawn.shape[2])
            epoch.gather(number, out=x[0, :rows])
            x[:, rows:] = drawn
            losses += (self._graph or step)(x, *rest, *pairs)
        return torch.cat(losses, dim=1).sum(dim=(1, 2)) / len(sizes)

    @abstractmethod
    def _step(self, lr: float, x: Tensor, labels: Tensor, shares: Tensor, pairs: Tensor | None = None) -> list[Tensor]:
        """Take a step, and return the parts of its loss. `loss_and_gradient` describes the arrays."""

    def _adam(self, lr: float, gradient: Tensor) -> None:
        # The kernel of torch.optim.Adam, with its defaults. That class would add a second of imports to every run.
        torch._fused_adam_(
            [self._transposed], [gradient], [self._moments[0]], [self._moments[1]], [],
            [self._steps.add_(1)],
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip


class TorchStack(Stack):
    """It trains on any device, and with either hinge."""

    def __init__(self, weights: Tensor, text: Tensor, hinge: Hinge, drawn: HingeBatches | None) -> None:
        super().__init__(weights, text, drawn)
        self._hinge = hinge

    def _step(self, lr: float, x: Tensor, labels: Tensor, shares: Tensor, pairs: Tensor | None = None) -> list[Tensor]:
        weights = self.weights.to(x.dtype)
        losses, gradient = loss_and_gradient(weights, self._text, x, labels, shares, pairs, self._hinge)
        self._adam(lr, gradient.float().mT.contiguous())
        return losses


class CapturedStep:
    """A step as a CUDA graph, which launches all its kernels at once."""

    def __init__(self, step: "partial[list[Tensor]]", device: torch.device) -> None:
        self.step, self._calls = step, 0
        self._graph, self._side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        self._inputs: list[Tensor] = []
        self._losses: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with torch.cuda.device(self._side.device):  # streams and graphs act on the current device
            return self._run(inputs)

    def _run(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            self._side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._side):
                losses = self.step(*inputs)
            torch.cuda.current_stream().wait_stream(self._side)
            return losses
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._side):
                self._losses = self.step(*self._inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        return [loss.clone() for loss in self._losses]
