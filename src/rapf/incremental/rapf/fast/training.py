"""Training adapters on a task. What several runs have in common is done once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers
from rapf.incremental.rapf import batches
from rapf.incremental.rapf.fast.objective import cosine_hinge, euclidean_hinge
from rapf.incremental.rapf.fast.stack import Stack
from rapf.incremental.rapf.samplers import Sampler

Streams = Callable[[str], np.random.Generator]  # gives a new generator for a purpose, the same for every run

_LR_DROPS = (4, 10)  # the rate falls tenfold after these many epochs
_RUNS_A_THREAD = 3  # more would push each other's weights out of the CPU's cache


@dataclass(frozen=True)
class Feed:
    """What decides a task's real and replayed rows."""

    old: Sampler
    batch_size: int
    steps: int  # an epoch
    epochs: int
    draws: int  # an epoch
    turns: int
    dtype: torch.dtype


@dataclass(frozen=True)
class HingeTerm:
    pairs: tuple[tuple[int, int], ...]
    margin: float
    euclidean: bool
    rows: int  # a step, from a pool. With 0, each pair has `draws` fresh ones
    draws: int


@dataclass(frozen=True, eq=False)
class Lesson:
    """What decides the rest of an adapter's training. Runs that would train to equal weights share one lesson."""

    start: Tensor
    lr: float
    hinge: HingeTerm | None


def train(
    x: Tensor, labels: Integers, text: Tensor, feed: Feed, lessons: Sequence[Lesson], random: Streams
) -> dict[Lesson, tuple[Tensor, float]]:
    """Return each lesson's trained weight, and its last epoch's loss."""
    x, text = x.to(feed.dtype), text.to(feed.dtype)
    replayed = batches.replays(feed.old, feed.draws, feed.turns, feed.epochs, random("replay"), feed.dtype)
    epochs = batches.epochs(x, labels, feed.batch_size, replayed if feed.draws else None, feed.draws, random("shuffle"))
    stacks = list(_stacks(list(dict.fromkeys(lessons)), text, feed, random))

    for number in range(feed.epochs):
        epoch, decay = next(epochs), 0.1 ** sum(number >= drop for drop in _LR_DROPS)
        losses = [stack.train(epoch, members[0].lr * decay) for members, stack in stacks]
    return {
        lesson: (weight, loss)
        for (members, stack), its_losses in zip(stacks, losses, strict=True)
        for lesson, weight, loss in zip(members, stack.weights, its_losses.tolist(), strict=True)
    }


def trained_rows(real: int, feed: Feed, lesson: Lesson) -> int:
    """Count the rows that pass through the adapter in a task of `real` rows."""
    term = lesson.hinge
    drawn = term.rows or term.draws * len(term.pairs) if term else 0
    return feed.epochs * (real + feed.draws + feed.steps * drawn)


def _stacks(lessons: list[Lesson], text: Tensor, feed: Feed, random: Streams) -> Iterator[tuple[list[Lesson], Stack]]:
    """Stack the lessons whose steps have one shape and one rate."""
    pairs = {lesson: np.array(lesson.hinge.pairs) for lesson in lessons if lesson.hinge}
    pooled = [own for lesson, own in pairs.items() if lesson.hinge and lesson.hinge.rows]
    if pooled:
        pool = batches.HingePool(feed.old, pooled, feed.steps * feed.epochs, random("pool"), feed.dtype)
    alike = defaultdict(list)
    for lesson in lessons:
        alike[lesson.lr, lesson.hinge and (lesson.hinge.euclidean, lesson.hinge.rows or lesson)].append(lesson)

    most = _RUNS_A_THREAD * torch.get_num_threads() if text.is_cpu else math.inf
    for group in alike.values():
        size = int(min(most, len(group)))
        for members in (group[start : start + size] for start in range(0, len(group), size)):
            terms, drawn = [lesson.hinge for lesson in members if lesson.hinge], None
            margins, counts = (
                torch.tensor(values, dtype=torch.float32, device=text.device).view(-1, 1, 1)
                for values in ([term.margin for term in terms], [len(term.pairs) for term in terms])
            )
            hinge = partial(cosine_hinge, margin=margins)
            if terms and terms[0].euclidean:
                hinge = partial(euclidean_hinge, margin=margins, pairs=counts)
            if terms and terms[0].rows:
                drawn = pool.batches([pairs[lesson] for lesson in members], terms[0].rows, random("hinge"))
            elif terms:
                own = pairs[members[0]]
                drawn = batches.fresh_hinge_batches(feed.old, own, terms[0].draws, random("hinge"), feed.dtype)
            yield members, Stack(torch.stack([lesson.start for lesson in members]), text, hinge, drawn)
