"""Takes the place of `RAPF.learn` where it computes the same thing. What several runs have in common is done once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rapf.incremental.identity import SOURCES_AT_IMPORT, patched_names, source_digest
from rapf.incremental.learner import Learner, Learning
from rapf.incremental.rapf import definition, diagnostics
from rapf.incremental.rapf.adapter import Linear, content, known_bases
from rapf.incremental.rapf.batches import HingeBatches, HingePool, HingeRows, Schedule, epochs, fresh_hinge_batches
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.rapf.fast.compiled import CompiledStack, kernel_for
from rapf.incremental.rapf.fast.gpu_stack import GpuStack, Source
from rapf.incremental.rapf.fast.objective import Hinge, cosine_hinge, euclidean_hinge
from rapf.incremental.rapf.fast.stack import Stack, TorchStack
from rapf.incremental.task import Task

# The definition that the tests found this equal to. After an edit of that file, every run trains by autograd.
TESTED_DEFINITION = "c45d1e78d2a5ab5e"

# The steps that this code does in its own way. It calls the others, so those may be overridden.
_REPLACED: tuple[str, ...] = "learn", "make_adapter", "make_optimizer", "draw", "loss", "hinge_loss"
_REPLACED += "_cosines", "_train", "_remember_classes"
_AS_DEFINED = {name: vars(RAPF)[name] for name in _REPLACED}
_LR_DROPS = (4, 10)  # the rate falls tenfold after these many epochs


Twins = list[Learning]  # runs that would reach equal weights, so only the first is trained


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
    with torch.autocast("cpu", enabled=False):  # `precision` decides, and the compiled kernel counts on that
        _train(same_rows.values())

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
    is_stock = type(learner) is RAPF and not patched_names()  # a user's step may change its Gaussians
    return (
        id(task.x),
        is_stock or learner,
        learner.sampler,
        learner.shrinkage,
        learner.exemplars,
        tuple(learner.gaussians),
    )


def _needs_basis(run: Learning) -> bool:
    return run.task.number > 0 and run.learner.fusion == "svd" and type(run.learner).fuse is RAPF.fuse


def _weight(learner: RAPF) -> Tensor:
    return next(learner.adapter.parameters()).detach()


def stacks_runs(device: torch.device) -> bool:
    """On a CPU, runs in one stack would push each other's weights out of the cache, and round unlike one alone."""
    return device.type != "cpu"


def _train(same_rows: Iterable[Sequence[Learning]]) -> None:
    """Train the adapters of groups of runs. Those of a group see the same real and replayed rows."""
    stacks: dict[object, dict[int, list[Twins]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(same_rows):
        twins, in_turn = defaultdict(list), []
        for run in group:
            twins[_Training.of(run.learner)].append(run)
        for training, runs in twins.items():
            draws_at_each_step = training.hinge.rows and not training.hinge.pooled
            if stacks_runs(runs[0].learner.device) and not draws_at_each_step:
                stacks[_step_shape(runs[0].learner)][number].append(runs)
            else:
                in_turn.append(runs)
        if in_turn:
            _train_in_turn(in_turn)
    for groups in stacks.values():
        _train_stacked(list(groups.values()))


def _step_shape(learner: RAPF) -> object:
    """Return a key that learners share if their steps can be padded to one shape with little waste."""
    sizes = learner.epochs, learner.batch_size, learner.replay, learner.hinge_rows
    return _weight(learner).shape, len(learner.text), learner.precision, learner.hinge, sizes


def _train_in_turn(members: Sequence[Twins]) -> None:
    """Make each epoch's rows once, and take one adapter after another through them."""
    learners, task = [twins[0].learner for twins in members], members[0][0].task
    schedule, hinges = Schedule.of(learners[0], task), [HingeRows.of(learner) for learner in learners]
    dtype = getattr(torch, learners[0].precision)
    with torch.inference_mode():
        if pooled := [hinge for hinge in hinges if hinge.pooled]:
            pool = HingePool(learners[0], task, pooled, schedule)
            pool.rows = pool.rows.to(dtype)
        stacks = []
        for learner, hinge in zip(learners, hinges, strict=True):
            drawn = None
            if hinge.rows:
                drawn = pool.batches([hinge]) if hinge.pooled else fresh_hinge_batches(learner, task, hinge)
            stacks.append(_stack(learner, drawn))

        losses: dict[Stack, list[Tensor]] = defaultdict(list)
        real = task.x.to(dtype)
        for number, epoch in enumerate(epochs(learners[0], task, schedule)):
            epoch = epoch._replace(real=real, drawn=epoch.drawn.to(dtype))
            for learner, stack in zip(learners, stacks, strict=True):
                losses[stack].append(stack.train(epoch, learner.lr * _decay(number)))
    for twins, stack in zip(members, stacks, strict=True):
        _keep([twins], stack.weights, losses[stack])


def _stack(learner: RAPF, drawn: HingeBatches | None) -> Stack:
    weights, text = _weight(learner)[None].clone(), learner.text.to(getattr(torch, learner.precision))
    if (drawn is None or learner.hinge == "cosine") and (kernel := kernel_for(learner.device, learner.precision)):
        return CompiledStack(weights, text, learner.margin, drawn, kernel)
    return TorchStack(weights, text, _hinge([learner]), drawn)


def _train_stacked(groups: Sequence[Sequence[Twins]]) -> None:
    members = [twins for group in groups for twins in group]
    learners = [twins[0].learner for twins in members]
    sources = [Source(group[0][0].task, [twins[0].learner for twins in group]) for group in groups]
    with torch.inference_mode():
        stack = GpuStack(sources, _hinge(learners))
        losses = stack.train([_decay(number) for number in range(learners[0].epochs)])
    _keep(members, stack.weights, losses)


def _decay(epoch: int) -> float:
    return 0.1 ** sum(epoch >= drop for drop in _LR_DROPS)


def _hinge(learners: Sequence[RAPF]) -> Hinge:
    """Return the hinge of learners that use one form of it."""
    margins = learners[0].text.new_tensor([learner.margin for learner in learners]).view(-1, 1, 1)
    if learners[0].hinge == "cosine":
        return partial(cosine_hinge, margin=margins)
    pairs = margins.new_tensor([len(learner.neighbours) for learner in learners]).view(-1, 1, 1)
    return partial(euclidean_hinge, margin=margins, pairs=pairs)


def _keep(members: Sequence[Twins], weights: Tensor, losses: list[Tensor]) -> None:
    """Give the runs their trained weights, and record each epoch's loss."""
    for twins, weight, its_losses in zip(members, weights, torch.stack(losses, dim=1).tolist(), strict=True):
        for run in twins:
            _weight(run.learner).copy_(weight)
            diagnostics.record(run.learner, run.task, its_losses)
