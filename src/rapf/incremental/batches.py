"""The rows of each training step: real, replayed, and drawn for the hinge.

Each source is an iterator with one item a step. It prepares an epoch or more at once, so that a step only slices.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers
from rapf.incremental.gaussians import Gaussians

Batches = Iterator[tuple[Tensor, Tensor]]

_DRAWS_AT_ONCE = 65_536
_POOL_ROWS_A_CLASS = 128


def real_batches(x: Tensor, labels: Tensor, batch_size: int, epochs: int, random: np.random.Generator) -> Batches:
    """Yield shuffled (rows, labels), keeping each epoch's short last batch."""
    for _ in range(epochs):
        shuffle = torch.as_tensor(random.permutation(len(x)), device=x.device)
        yield from zip(x.index_select(0, shuffle).split(batch_size), labels[shuffle].split(batch_size), strict=True)


def replay_turns(draws: int, steps: int, classes_a_step: int | None) -> int:
    """Return how many turns the old classes share in an epoch. With no limit a step, every draw is a turn."""
    return draws if classes_a_step is None else min(draws, steps * classes_a_step)


def replay_labels(old_classes: int, draws: int, turns: int, random: np.random.Generator) -> Integers:
    """Return the classes of an epoch's draws: equal turns, taken round a shuffled list of the old classes."""
    turn = np.arange(draws) * turns // draws
    return random.permutation(old_classes)[turn % old_classes]


def replay_batches(
    old: Gaussians, draws: int, turns: int, steps: int, epochs: int, random: np.random.Generator, dtype: torch.dtype
) -> Batches:
    """Yield fresh (rows, labels) of old classes: `draws` an epoch, spread evenly over its steps."""
    sizes = np.bincount(np.arange(draws) * steps // draws, minlength=steps).tolist()
    at_once = max(1, _DRAWS_AT_ONCE // draws)
    for start in range(0, epochs, at_once):
        count = min(at_once, epochs - start)
        labels = np.concatenate([replay_labels(len(old.classes), draws, turns, random) for _ in range(count)])
        x = old.draw(labels, random, dtype)
        y = torch.as_tensor(labels, device=x.device)
        yield from zip(x.split(sizes * count), y.split(sizes * count), strict=True)


def fresh_hinge_batches(
    old: Gaussians, pairs: Tensor, draws: int, steps: int, random: np.random.Generator, dtype: torch.dtype
) -> Batches:
    """Yield (rows, their [rows, 2] pairs) as the paper has it: fresh draws for every pair at every step."""
    each = pairs.repeat_interleave(draws, dim=0)
    labels = each[:, 0].cpu().numpy()
    for _ in range(steps):
        yield old.draw(labels, random, dtype), each


def pooled_hinge_batches(
    old: Gaussians, pairs: Tensor, rows: int, steps: int, random: np.random.Generator, dtype: torch.dtype
) -> Batches:
    """Yield `rows` (rows, pairs) a step, for pairs chosen at random, from a pool that is drawn once.

    Every pair is equally likely and every row is a draw of its old class, so the expected loss is the paper's.
    """
    classes, place = np.unique(pairs[:, 0].cpu().numpy(), return_inverse=True)
    each = min(_POOL_ROWS_A_CLASS, -(-rows * steps // len(classes)))
    pool = old.draw(classes.repeat(each), random, dtype)
    at_once = max(1, _DRAWS_AT_ONCE // rows)
    for start in range(0, steps, at_once):
        shape = min(at_once, steps - start), rows
        chosen = random.integers(len(pairs), size=shape)
        picks = torch.as_tensor(place[chosen] * each + random.integers(each, size=shape), device=pool.device)
        for pick, its_pairs in zip(picks, pairs[torch.as_tensor(chosen, device=pool.device)], strict=True):
            yield pool.index_select(0, pick), its_pairs
