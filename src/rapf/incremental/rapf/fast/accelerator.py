"""Takes the place of `RAPF.learn` where it computes the same thing. What several runs have in common is done once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapf.incremental.identity import SOURCES_AT_IMPORT, replaced_attributes, source_digest
from rapf.incremental.learner import Learner
from rapf.incremental.rapf import definition, diagnostics
from rapf.incremental.rapf.adapter import Linear, content, known_bases
from rapf.incremental.rapf.batches import HingePool, HingeRows, Schedule, epochs, fresh_hinge_batches
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.rapf.fast.objective import cosine_hinge, euclidean_hinge
from rapf.incremental.rapf.fast.stack import Stack
from rapf.incremental.task import Task

# The definition that the tests found this equal to. After an edit of that file, every run trains by autograd.
TESTED_DEFINITION = "28f929a3a1f0d4de"

# The steps that this code does in its own way. It calls the others, so those may be overridden.
_REPLACED: tuple[str, ...] = "learn", "make_adapter", "make_optimizer", "draw", "loss", "hinge_loss"
_REPLACED += "_cosines", "_train", "_remember_classes"
_AS_DEFINED = {name: vars(RAPF)[name] for name in _REPLACED}
_LR_DROPS = (4, 10)  # the rate falls tenfold after these many epochs


class Learning(NamedTuple):
    learner: Any  # a RAPF that `applies` to
    task: Task
    calling: Callable[[str], AbstractContextManager[None]]  # surrounds a call of what may be a user's code


def applies(learner: Learner) -> bool:
    """Say whether the learner would train exactly as stock RAPF does."""
    if not isinstance(learner, RAPF) or definition_digest() != TESTED_DEFINITION:
        return False
    if any(getattr(getattr(learner, name), "__func__", None) is not step for name, step in _AS_DEFINED.items()):
        return False
    if (adapter := getattr(learner, "adapter", None)) is None:
        return True
    if type(adapter) is not Linear or not adapter.weight.requires_grad:  # between tasks, a callback may change it
        return False
    hooks = [value for name, value in vars(adapter).items() if name.endswith("_hooks")]
    return not any([*hooks, adapter.weight._backward_hooks])


def definition_digest() -> str:
    return source_digest(SOURCES_AT_IMPORT[Path(definition.__file__)])[:16]


@dataclass(frozen=True)
class _Training:
    """All that decides an adapter's training, given its rows. Runs that would reach equal weights have equal ones."""

    start: bytes
    lr: float
    hinge: HingeRows
    margin: float
    euclidean: bool

    @classmethod
    def of(cls, learner: RAPF) -> "_Training":
        hinge = HingeRows.of(learner)
        form = (learner.margin, learner.hinge == "euclidean") if hinge.rows else (0.0, False)
        return cls(content(_weight(learner)), learner.lr, hinge, *form)


def learn(runs: Sequence[Learning]) -> None:
    """Do what `RAPF.learn` does, for several learners on one device."""
    same_rows = defaultdict(list)
    for run in runs:
        with run.calling("learn"):
            run.learner._start_task(run.task)
        same_rows[
            _memory(run.learner, run.task), run.task.seed, Schedule.of(run.learner, run.task), run.learner.precision
        ].append(run)
    for group in same_rows.values():
        _train(group)

    with known_bases([run.learner.previous.weight for run in runs if _needs_basis(run)]):
        for run in runs:
            with run.calling("fuse"):
                run.learner._fuse_adapter()

    first_of: dict[object, RAPF] = {}
    for learner, task, _ in runs:
        if (first := first_of.setdefault(_memory(learner, task), learner)) is learner:
            learner._remember_classes(task)
        else:
            learner.gaussians, learner._variances = list(first.gaussians), first._variances


def _memory(learner: RAPF, task: Task) -> object:
    """Return a key that learners share if they have the same rows, and the same Gaussians of old classes."""
    is_stock = type(learner) is RAPF and not replaced_attributes(RAPF)  # a user's step may change its Gaussians
    return id(task.x), is_stock or learner, learner.sampler, learner.shrinkage, tuple(learner.gaussians)


def _needs_basis(run: Learning) -> bool:
    return run.task.number > 0 and run.learner.fusion == "svd" and type(run.learner).fuse is RAPF.fuse


def _weight(learner: RAPF) -> Tensor:
    return next(learner.adapter.parameters()).detach()


def _train(runs: Sequence[Learning]) -> None:
    """Train adapters that see the same real and replayed rows."""
    learner, task, _ = runs[0]
    schedule, alike = Schedule.of(learner, task), defaultdict(list)
    for run in runs:
        alike[_Training.of(run.learner)].append(run)

    with torch.inference_mode():
        stacks = list(_stacks({training: same[0] for training, same in alike.items()}, schedule))
        losses: dict[Stack, list[Tensor]] = defaultdict(list)
        for number, epoch in enumerate(epochs(learner, task, schedule)):
            decay = 0.1 ** sum(number >= drop for drop in _LR_DROPS)
            for members, stack in stacks:
                losses[stack].append(stack.train(epoch, members[0].lr * decay))

    for members, stack in stacks:
        by_run = torch.stack(losses[stack], dim=1).tolist()
        for training, weight, its_losses in zip(members, stack.weights, by_run, strict=True):
            for run in alike[training]:
                _weight(run.learner).copy_(weight)
                diagnostics.record(run.learner, run.task, its_losses)


def stacks_runs(device: torch.device) -> bool:
    """On a CPU, runs in one stack would push each other's weights out of the cache, and round unlike one alone."""
    return device.type != "cpu"


def _stacks(runs: dict[_Training, Learning], schedule: Schedule) -> Iterator[tuple[list[_Training], Stack]]:
    """Stack the trainings whose steps have one shape and one rate."""
    learner, task, _ = next(iter(runs.values()))
    text = learner.text.to(getattr(torch, learner.precision))
    if pooled := [training.hinge for training in runs if training.hinge.pooled]:
        pool = HingePool(learner, task, pooled, schedule)
    alike = defaultdict(list)
    for training in runs:
        alone = training if training.hinge.rows and not training.hinge.pooled else None
        alike[training.lr, training.euclidean, training.hinge.rows, alone].append(training)

    for group in alike.values():
        size = len(group) if stacks_runs(text.device) else 1
        for members in (group[start : start + size] for start in range(0, len(group), size)):
            first, drawn = members[0], None
            margins = task.x.new_tensor([member.margin for member in members]).view(-1, 1, 1)
            hinge = partial(cosine_hinge, margin=margins)
            if first.euclidean:
                counts = task.x.new_tensor([len(member.hinge.pairs) for member in members]).view(-1, 1, 1)
                hinge = partial(euclidean_hinge, margin=margins, pairs=counts)
            if first.hinge.pooled:
                drawn = pool.batches([member.hinge for member in members])
            elif first.hinge.rows:
                drawn = fresh_hinge_batches(learner, task, first.hinge)
            weights = torch.stack([_weight(runs[member].learner) for member in members])
            yield members, Stack(weights, text, hinge, drawn)
