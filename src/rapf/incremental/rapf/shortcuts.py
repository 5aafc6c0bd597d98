"""What makes a step by autograd quicker, on a CPU. Only its rounding changes.

A loss that adds a term to RAPF's asks for RAPF's own, adapts the batch again, and often adapts it by the previous
adapter. So the adapter's calls share one product, RAPF's loss comes from the kernel, and the previous adapter takes an
epoch's rows at once. A loss may change its batch or a weight first, so each shortcut looks for that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, wraps
from typing import Any, Literal, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, relu

from rapf.devices import add_product, by_blocks, product
from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.rapf.adapter import KNOWN_PRODUCTS, Linear, adapted, has_hooks
from rapf.incremental.rapf.batches import Batch, TaskRows
from rapf.incremental.rapf.kernel import Kernel


class _Learner(Protocol):
    """What this file reads of RAPF."""

    adapter: nn.Module
    previous: nn.Module | None
    text: Tensor
    margin: float
    hinge: Literal["cosine", "euclidean"]

    def _has_stock_loss(self) -> bool: ...


Kind = TypeVar("Kind", bound=_Learner)


class Shortcuts:
    """Those of one task."""

    def __init__(self, learner: _Learner, rows: TaskRows) -> None:
        self.kernel = Kernel.of("float32") if _is_plain(learner.adapter) and learner._has_stock_loss() else None
        self.learner, self._rows, previous = learner, rows, learner.previous
        self._previous = _Unchanged(previous.weight) if _is_plain(previous) else None
        self._by_previous: dict[torch.dtype, tuple[int, Tensor]] = {}  # an epoch, and its labelled rows' products

    @contextmanager
    def within(self, batch: Batch) -> Iterator[None]:
        adapter = self.learner.adapter
        token = KNOWN_PRODUCTS.set(_Step(self, adapter, batch) if _is_plain(adapter) else None)
        try:
            yield
        finally:
            KNOWN_PRODUCTS.reset(token)

    def by_previous(self, weight: Tensor, dtype: torch.dtype, batch: Batch) -> Tensor | None:
        """Return the batch times the weight, if that is the previous adapter's."""
        if not self._previous or not self._previous.is_same(weight) or weight.requires_grad or batch.places is None:
            return None
        rows, real = self._rows, len(self._rows.task.x)
        epoch, known = self._by_previous.get(dtype, (None, torch.empty(0, dtype=torch.float32)))
        if epoch != rows.epoch:
            kept = known[: 0 if rows.schedule.views else real]  # without views, only the replayed rows change
            new = rows.table[len(kept) : real + rows.schedule.draws]
            known = torch.cat([kept, by_blocks(lambda x: adapted(x, weight, dtype), new)])
            self._by_previous[dtype] = rows.epoch, known
        return known.index_select(0, batch.places)


class _Step:
    def __init__(self, shortcuts: Shortcuts, adapter: Linear, batch: Batch) -> None:
        self._shortcuts, self._batch, self._dtype = shortcuts, replace(batch), getattr(torch, adapter.precision)
        self._weight, self._x, self._hinge_x = map(_Unchanged, (adapter.weight, batch.x, batch.hinge_x))
        rows = torch.cat([batch.x, batch.hinge_x]).to(self._dtype)
        self._z, self._labelled_z = _Product.apply(rows, adapter.weight, len(batch.x))

    def __call__(self, weight: Tensor, dtype: torch.dtype, x: Tensor) -> Tensor | None:
        """Return x W', if that is known."""
        is_batch = self._x.is_same(x)
        if x.requires_grad or not (is_batch or self._hinge_x.is_same(x)):
            return None
        if dtype == self._dtype and self._weight.is_same(weight):
            z: Tensor = self._labelled_z if is_batch else self._z[len(self._labelled_z) :]
            return z.clone()
        return self._shortcuts.by_previous(weight, dtype, self._batch) if is_batch else None

    def stock_loss(self, learner: _Learner, batch: Batch) -> Tensor | None:
        """Return eq. 6, if the kernel can have it from the known product."""
        kernel, text, y, pairs = self._shortcuts.kernel, learner.text, batch.y, batch.hinge_pairs
        if not kernel or learner is not self._shortcuts.learner or not torch.is_grad_enabled():
            return None
        adapter = learner.adapter
        is_known = (
            _is_plain(adapter)
            and not has_hooks(adapter)
            and self._weight.is_same(adapter.weight)
            and self._x.is_same(batch.x)
            and self._hinge_x.is_same(batch.hinge_x)
            and not any(given.requires_grad for given in (batch.x, batch.hinge_x, text))
        )
        suits_kernel = (
            (y.shape, pairs.shape, text.shape[1:]) == ((len(batch.x),), (len(batch.hinge_x), 2), self._z.shape[1:])
            and (y.dtype, pairs.dtype, text.dtype) == (torch.long, torch.long, torch.float32)
            and isinstance(learner.margin, int | float)
            and (learner.hinge == "cosine" or not len(pairs))
            and not torch.is_autocast_enabled("cpu")
        )
        if not (is_known and suits_kernel):
            return None
        try:
            loss: Tensor = _Loss.apply(self._z, kernel, text, y.clone(), pairs.contiguous(), learner.margin)
        except (IndexError, RuntimeError):  # the label -100, which torch ignores, or a transform of torch.func
            return None
        return loss


def may_be_known(loss: Callable[[Kind, Batch], Tensor]) -> Callable[[Kind, Batch], Tensor]:
    """Within a step, take RAPF's loss from the kernel where that computes the same."""

    @wraps(loss)
    def known_or_computed(self: Kind, batch: Batch) -> Tensor:
        step = KNOWN_PRODUCTS.get()
        known = step.stock_loss(self, batch) if isinstance(step, _Step) else None
        return loss(self, batch) if known is None else known

    return known_or_computed


def _is_plain(adapter: nn.Module | None) -> TypeGuard[Linear]:
    return type(adapter) is Linear and adapter.weight.is_cpu  # a GPU would wait for each check of the weight


class _Unchanged:
    """Knows a tensor again. Its version misses a change through `.data`, as is usual for a weight."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._marks, self._checksums = tensor, (tensor._version, tensor.requires_grad), _checksums(tensor)

    def is_same(self, tensor: Tensor) -> bool:
        is_untouched = tensor is self._tensor and (tensor._version, tensor.requires_grad) == self._marks
        return is_untouched and torch.equal(_checksums(tensor), self._checksums)


def _checksums(rows: Tensor) -> Tensor:
    return rows.detach().mv(_direction(rows.shape[1], rows.dtype))


@cache
def _direction(width: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(1, width + 1, dtype=dtype).sin()


class _Product(torch.autograd.Function):
    """x W', and its labelled rows again, whose gradient a slice would pad with zeros before adding it.

    It keeps x, which torch would free, so each caller can take gradients as if the product were its own.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, labelled: int) -> tuple[Tensor, Tensor]:
        context.x, z = x, adapted(x, weight, x.dtype)
        context.set_materialize_grads(False)
        return z, z.detach()[:labelled]

    @staticmethod
    def backward(context: Any, of_all: Tensor | None, of_labelled: Tensor | None) -> tuple[None, Tensor | None, None]:
        gradient = of_labelled if of_all is None else of_all
        if of_all is not None and of_labelled is not None:
            gradient = of_all.clone()
            gradient[: len(of_labelled)].add_(of_labelled)
        if gradient is None:
            return None, None, None
        return None, product(gradient.to(context.x.dtype).T, context.x[: len(gradient)]).float(), None


class _Loss(torch.autograd.Function):
    """Eq. 6 of z = W x."""

    @staticmethod
    def forward(context: Any, z: Tensor, kernel: Kernel, text: Tensor, y: Tensor, pairs: Tensor, margin: float) -> Any:
        radial = z.clone(memory_format=torch.contiguous_format)
        fractions = z.new_full((len(z),), 1 / max(len(pairs), 1))
        fractions[: len(y)] = 1 / len(y)
        losses, dots = kernel.gradients(radial, text, y, pairs, fractions, margin)
        context.gradient, context.rest = add_product(radial, dots, text), (text, y, pairs, margin)
        context.save_for_backward(z)
        return losses.sum()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradient = context.gradient
        if torch.is_grad_enabled():  # a gradient of this gradient is wanted, which the kernel does not give
            (z,), (text, y, pairs, margin) = context.saved_tensors, context.rest
            cosines = normalize(z) @ text.T
            hinges = relu(margin + cosines[len(y) :].gather(1, pairs).diff())
            loss = cross_entropy(CLIP_SCALE * cosines[: len(y)], y) + hinges.sum() / max(len(pairs), 1)
            (gradient,) = torch.autograd.grad(loss, z, create_graph=True)
        elif outer == 1:
            return gradient, None, None, None, None, None
        return outer * gradient, None, None, None, None, None
