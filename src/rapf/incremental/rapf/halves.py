"""Stock RAPF's step in two halves, with a user's loss between them.

The first half gives z = W x and eq. 6. Autograd then follows the loss back to those two, and no further. The second
half adds what it found to eq. 6's gradient in z, and takes Adam's step.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, relu
from torch.optim.optimizer import _global_optimizer_pre_hooks

from rapf.devices import product
from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.rapf.adapter import Adam
from rapf.incremental.rapf.batches import Batch
from rapf.incremental.rapf.steps import Found, Step, Steps
from rapf.incremental.rapf.unchanged import Unchanged

if TYPE_CHECKING:
    from rapf.incremental.rapf.definition import RAPF


class StockLoss(NamedTuple):
    """Eq. 6, and what it was computed from."""

    value: Tensor
    text: Tensor
    y: Tensor
    pairs: Tensor
    margin: float
    hinge: str


@dataclass(eq=False)
class Half:
    """What is known of a step before its loss is called."""

    x: Tensor  # the labelled rows, then the hinge's
    z: Tensor
    labelled: int
    loss: StockLoss | None = None
    found: Found | None = None  # while this is set, gradients stop here, for the second half


class HalvedAdam(Adam):
    """The stock optimiser. `start` takes a step's first half, and `step` its second."""

    def __init__(self, learner: "RAPF", weight: Tensor, steps: Steps) -> None:
        super().__init__([weight], lr=learner.lr)
        self._weight, self._steps, self._text = weight, steps, learner.text.clone()
        self._margin, self._hinge = learner.margin, learner.hinge
        self.weight, self.text = Unchanged(weight), Unchanged(learner.text)  # as `steps` has them
        self._dtype = getattr(torch, learner.precision)

    def start(self, batch: Batch) -> Half:
        x, y, pairs = torch.cat([batch.x, batch.hinge_x]).to(self._dtype), batch.y.clone(), batch.hinge_pairs.clone()
        fractions = torch.full((1, len(x)), 1 / max(len(pairs), 1), dtype=torch.float32)
        fractions[0, : len(y)] = 1 / len(y)
        step = Step(torch.arange(len(x))[None], y[None], pairs[None], fractions, torch.empty_like(fractions))
        z = self._steps.start(x, step)
        self._half = Half(x, z, len(y), StockLoss(step.losses.sum(), self._text, y, pairs, self._margin, self._hinge))
        return self._half

    def await_gradients(self) -> None:
        """From now on, stop gradients at z, unless a hook needs the weight's. The loss may have needed it too."""
        weight = self._weight
        has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks or _global_optimizer_pre_hooks
        if weight.requires_grad and not has_hooks:
            self._half.found = Found()

    def step(self, closure: Any = None) -> Any:
        weight, found = self._weight.detach(), self._half.found or Found()
        self._half.found = None  # a later loss may use this step's z again
        found.in_weight = self._weight.grad
        if not self.weight.is_same(self._weight):
            self._steps.load(weight)
        if found.times is not None or found.in_z is not None or found.in_weight is not None:
            self._steps.finish(found, self.param_groups[0]["lr"], weight)
        self.weight = Unchanged(self._weight)


class KnownProduct(torch.autograd.Function):
    """z, and its labelled rows again, whose gradient a slice would pad with zeros before adding it.

    It keeps x, which torch would free, so each caller can take gradients as if the product were its own.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, half: Half) -> tuple[Tensor, Tensor]:
        context.half = half
        context.set_materialize_grads(False)
        return half.z.detach(), half.z.detach()[: half.labelled]

    @staticmethod
    def backward(context: Any, of_all: Tensor | None, of_labelled: Tensor | None) -> tuple[Tensor | None, None]:
        gradient, half = of_labelled if of_all is None else of_all, context.half
        if of_all is not None and of_labelled is not None:
            gradient = of_all.clone()
            gradient[: len(of_labelled)].add_(of_labelled)
        if half.found:
            half.found.in_z = gradient
        elif gradient is not None:
            return product(gradient.to(half.x.dtype).T, half.x[: len(gradient)]).float(), None
        return None, None


class KnownLoss(torch.autograd.Function):
    """Eq. 6 of z."""

    @staticmethod
    def forward(context: Any, z: Tensor, half: Half) -> Tensor:
        context.half, context.z = half, z
        assert half.loss
        return half.loss.value.clone()

    @staticmethod
    def backward(context: Any, times: Tensor) -> tuple[Tensor | None, None]:
        half, z, wants_graph = context.half, context.z, torch.is_grad_enabled()
        if half.found:
            half.found.times = (half.found.times or 0) + float(times)
            return None, None
        _, text, y, pairs, margin, _ = half.loss
        with torch.enable_grad():
            cosines = normalize(z) @ text.T
            hinges = relu(margin + cosines[len(y) :].gather(1, pairs).diff())
            loss = cross_entropy(CLIP_SCALE * cosines[: len(y)], y) + hinges.sum() / max(len(pairs), 1)
        return times * torch.autograd.grad(loss, z, create_graph=wants_graph)[0], None
