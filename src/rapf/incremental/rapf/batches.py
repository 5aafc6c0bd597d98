"""The rows of each training step: real, replayed, and drawn for the hinge.

All is drawn, gathered and sent to the device an epoch or more at once, so that a step only slices.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers
from rapf.incremental.rapf.samplers import Sampler

HingeBatches = Iterator[tuple[Tensor, Tensor]]  # a step's [runs, rows, width] draws and their [runs, rows, 2] pairs

_DRAWS_AT_ONCE = 65_536
_MOST_POOL_ROWS = 131_072


class Epoch(NamedTuple):
    """Steps of one shape. Those with fewer rows are padded with rows that have no share in the loss."""

    x: Tensor  # [steps, rows, width]
    labels: Tensor  # [steps, rows, 1]
    shares: Tensor  # [steps, rows, 1]: each row's weight in its step's mean


def replay_turns(draws: int, steps: int, classes_a_step: int | None) -> int:
    """Return how many turns the old classes share in an epoch. With no limit a step, every draw is a turn."""
    return draws if classes_a_step is None else min(draws, steps * classes_a_step)


def replay_labels(old_classes: int, draws: int, turns: int, random: np.random.Generator) -> Integers:
    """Return the classes of an epoch's draws: equal turns, taken round a shuffled list of the old classes."""
    turn = np.arange(draws) * turns // draws
    return random.permutation(old_classes)[turn % old_classes]


def replays(
    old: Sampler, draws: int, turns: int, epochs: int, random: np.random.Generator, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Integers]]:
    """Yield each epoch's fresh (rows, labels) of old classes."""
    at_once = max(1, _DRAWS_AT_ONCE // draws)
    for start in range(0, epochs, at_once):
        count = min(at_once, epochs - start)
        labels = np.stack([replay_labels(len(old.classes), draws, turns, random) for _ in range(count)])
        counts = np.bincount(labels.ravel(), minlength=len(old.classes))
        by_class = old.draw(counts, int(counts.max()), random, dtype)
        places = np.empty(labels.size, np.int64)
        places[labels.argsort(axis=None, kind="stable")] = np.arange(labels.size)
        for its_places, its_labels in zip(torch.as_tensor(places.reshape(labels.shape)), labels, strict=True):
            yield by_class.index_select(0, its_places.to(by_class.device)), its_labels


def epochs(
    x: Tensor,
    labels: Integers,
    batch_size: int,
    replayed: Iterator[tuple[Tensor, Integers]] | None,
    draws: int,
    random: np.random.Generator,
) -> Iterator[Epoch]:
    """Yield epochs without end: shuffled real rows, the short last batch kept, and `draws` spread evenly among them.

    An epoch's rows are overwritten by the next one's.
    """
    real, steps = len(x), -(-len(x) // batch_size)
    step_of_row = np.concatenate([np.arange(real) // batch_size, np.arange(draws) * steps // max(draws, 1)])
    sizes = np.bincount(step_of_row)
    filled = np.arange(sizes.max()) < sizes[:, None]
    layout = np.zeros(filled.shape, np.int64)  # [steps, rows]: places among the shuffled rows and then the draws
    layout[filled] = step_of_row.argsort(kind="stable")
    shares = torch.as_tensor(filled / sizes[:, None], dtype=torch.float32, device=x.device).unsqueeze(2)

    rows, row_labels = torch.cat([x, x.new_empty(draws, x.shape[1])]), np.resize(labels, real + draws)
    gathered = x.new_empty(layout.size, x.shape[1])
    while True:
        if replayed is not None:
            rows[real:], row_labels[real:] = next(replayed)
        places = np.concatenate([random.permutation(real), np.arange(real, real + draws)])[layout]
        torch.index_select(rows, 0, torch.as_tensor(places.ravel(), device=x.device), out=gathered)
        step_labels = torch.as_tensor(row_labels[places], device=x.device).unsqueeze(2)
        yield Epoch(gathered.view(*layout.shape, -1), step_labels, shares)


def fresh_hinge_batches(
    old: Sampler, pairs: Integers, draws: int, random: np.random.Generator, dtype: torch.dtype
) -> HingeBatches:
    """Yield one run's rows as the paper has it: fresh draws for every pair at every step."""
    each = pairs[pairs[:, 0].argsort(kind="stable")].repeat(draws, axis=0)
    counts = np.bincount(each[:, 0], minlength=len(old.classes))
    its_pairs = torch.as_tensor(each[None], device=old.classes[0].mean.device)
    while True:
        yield old.draw(counts, int(counts.max()), random, dtype)[None], its_pairs


class HingePool:
    """Draws for the hinge that are made once a task, for the old classes that some run has a pair of."""

    def __init__(
        self, old: Sampler, pairs: Sequence[Integers], steps: int, random: np.random.Generator, dtype: torch.dtype
    ) -> None:
        self._steps = steps
        self._each = max(min(steps // 4, 256, _MOST_POOL_ROWS // len(old.classes)), 32)
        counts = self._each * np.isin(np.arange(len(old.classes)), np.concatenate(pairs)[:, 0])
        self._starts = counts.cumsum() - counts
        self._rows = old.draw(counts, self._each, random, dtype)

    def batches(self, pairs: Sequence[Integers], rows: int, random: np.random.Generator) -> HingeBatches:
        """Return `rows` rows a step for each run, for pairs chosen at random among its own.

        Every pair is equally likely and every row is a draw of its old class, so the expected loss is the paper's.
        """
        which_pair, which_row = (
            random.random((self._steps, rows)),
            random.integers(self._each, size=(self._steps, rows)),
        )
        chosen = np.stack([own[(which_pair * len(own)).astype(np.int64)] for own in pairs], axis=1)
        places = torch.as_tensor(self._starts[chosen[..., 0]] + which_row[:, None], device=self._rows.device)
        drawn = (self._rows.index_select(0, step).view(len(pairs), rows, -1) for step in places.flatten(1))
        return zip(drawn, torch.as_tensor(chosen, device=self._rows.device), strict=True)
