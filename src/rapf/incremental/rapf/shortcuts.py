"""What makes a step by autograd quicker, on a CPU. Only its rounding changes.

A loss that adds a term to RAPF's asks for RAPF's own, adapts the batch again, and often adapts it by the previous
adapter. So the adapter's calls share one product, RAPF's loss comes from the accelerator, and the previous adapter
takes an epoch's rows at once. A loss may change its batch or a weight first, so each shortcut looks for that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from rapf.devices import by_blocks
from rapf.incremental.rapf.adapter import KNOWN_PRODUCTS, Linear, adapted, has_hooks
from rapf.incremental.rapf.batches import Batch, TaskRows
from rapf.incremental.rapf.halves import Half, HalvedAdam, KnownLoss, KnownProduct
from rapf.incremental.rapf.unchanged import Unchanged

if TYPE_CHECKING:
    from rapf.incremental.rapf.definition import RAPF

Kind = TypeVar("Kind", bound="RAPF")


class Shortcuts:
    """Those of one task. If they have an `optimizer`, it must take each step."""

    def __init__(self, learner: "RAPF", rows: TaskRows) -> None:
        self.learner, self._rows, adapter, previous = learner, rows, learner.adapter, learner.previous
        self.optimizer: HalvedAdam | None = None
        if _is_plain(adapter) and (steps := learner._accelerated_steps(rows)):
            self.optimizer = HalvedAdam(learner, adapter.weight, steps)
        self.has_stock_loss = learner._has_stock_loss()
        self._previous = Unchanged(previous.weight) if _is_plain(previous) else None
        self._by_previous: dict[torch.dtype, tuple[int, Tensor, Tensor]] = {}  # an epoch, of real rows, of replayed

    @contextmanager
    def within(self, batch: Batch) -> Iterator[None]:
        adapter, step = self.learner.adapter, None
        if self.optimizer:
            step = _Step(self, batch, self.optimizer.start(batch), self.optimizer.weight)
        elif _is_plain(adapter):
            x = torch.cat([batch.x, batch.hinge_x]).to(getattr(torch, adapter.precision))
            half = Half(x, adapted(x, adapter.weight.detach(), x.dtype), len(batch.x))
            step = _Step(self, batch, half, Unchanged(adapter.weight))
        token = KNOWN_PRODUCTS.set(step)
        try:
            yield
        finally:
            KNOWN_PRODUCTS.reset(token)
        if self.optimizer:
            self.optimizer.await_gradients()

    def by_previous(self, weight: Tensor, dtype: torch.dtype, batch: Batch) -> Tensor | None:
        """Return the batch times the weight, if that is the previous adapter's."""
        if not self._previous or not self._previous.is_same(weight) or weight.requires_grad or batch.places is None:
            return None
        rows, real = self._rows, len(self._rows.task.x)
        epoch, of_real, of_replayed = self._by_previous.get(dtype, (None, weight, weight))
        if epoch != rows.epoch:
            if epoch is None or rows.schedule.views:  # without views, only the replayed rows change
                of_real = by_blocks(lambda x: adapted(x, weight, dtype), rows.table[:real])
            of_replayed = adapted(rows.table[real : real + rows.schedule.draws], weight, dtype)
            self._by_previous[dtype] = rows.epoch, of_real, of_replayed
        first = int((batch.places < real).sum())  # real rows come first
        places = batch.places[:first], batch.places[first:] - real
        return torch.cat([of_real.index_select(0, places[0]), of_replayed.index_select(0, places[1])])


class _Step:
    def __init__(self, shortcuts: Shortcuts, batch: Batch, half: Half, weight: Unchanged) -> None:
        self._shortcuts, self._batch, self._half, self._weight = shortcuts, replace(batch), half, weight
        self._x, self._hinge_x = Unchanged(batch.x), Unchanged(batch.hinge_x)
        self._z, self._labelled_z = KnownProduct.apply(weight.tensor, half)

    def __call__(self, weight: Tensor, dtype: torch.dtype, x: Tensor) -> Tensor | None:
        """Return x W', if that is known."""
        is_batch = self._x.is_same(x)
        if x.requires_grad or not (is_batch or self._hinge_x.is_same(x)):
            return None
        if dtype == self._half.x.dtype and self._weight.is_same(weight):
            z: Tensor = self._labelled_z if is_batch else self._z[len(self._labelled_z) :]
            return z.clone()
        return self._shortcuts.by_previous(weight, dtype, self._batch) if is_batch else None

    def stock_loss(self, learner: "RAPF", batch: Batch) -> Tensor | None:
        """Return eq. 6, if nothing that it was computed from has changed."""
        shortcuts, known, adapter = self._shortcuts, self._half.loss, learner.adapter
        is_known = (
            known
            and shortcuts.optimizer
            and shortcuts.has_stock_loss
            and learner is shortcuts.learner
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cpu")
            and _is_plain(adapter)
            and not has_hooks(adapter)
            and self._weight.is_same(adapter.weight)
            and self._x.is_same(batch.x)
            and self._hinge_x.is_same(batch.hinge_x)
            and shortcuts.optimizer.text.is_same(learner.text)
            and not any(given.requires_grad for given in (batch.x, batch.hinge_x, learner.text))
            and _are_equal(batch.y, known.y)
            and _are_equal(batch.hinge_pairs, known.pairs)
            and isinstance(learner.margin, int | float)
            and learner.margin == known.margin
            and (learner.hinge == known.hinge == "cosine" or not len(known.pairs))
        )
        try:
            return KnownLoss.apply(self._z, self._half) if is_known else None
        except RuntimeError:  # within a transform of torch.func
            return None


def may_be_known(loss: Callable[[Kind, Batch], Tensor]) -> Callable[[Kind, Batch], Tensor]:
    """Within a step, take RAPF's loss from the accelerator where that computes the same."""

    @wraps(loss)
    def known_or_computed(self: Kind, batch: Batch) -> Tensor:
        step = KNOWN_PRODUCTS.get()
        known = step.stock_loss(self, batch) if isinstance(step, _Step) else None
        return loss(self, batch) if known is None else known

    return known_or_computed


def _is_plain(adapter: nn.Module | None) -> TypeGuard[Linear]:
    return type(adapter) is Linear and adapter.weight.is_cpu  # a GPU would wait for each check of the weight


def _are_equal(given: Tensor, known: Tensor) -> bool:
    return given.dtype == known.dtype and torch.equal(given, known)
