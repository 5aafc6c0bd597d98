"""Takes the place of `RAPF.learn` where it computes the same thing. What several runs have in common is done once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.incremental.identity import patched_names
from rapf.incremental.learner import Learning, Task
from rapf.incremental.parameters import parameter_types
from rapf.incremental.rapf.adapter import Linear, has_hooks
from rapf.incremental.rapf.batches import TaskRows
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.rapf.stack import Stack
from rapf.terminal import log

# The steps that this code does in its own way. It calls the others, so those may be overridden.
_REPLACED: tuple[str, ...] = "learn", "make_adapter", "make_optimizer", "draw", "loss", "hinge_loss"
_REPLACED += "_cosines", "_train", "_remember_classes"
_AS_DEFINED = {name: vars(RAPF)[name] for name in _REPLACED}

# Values for `_equals_definition` alone, never for a real run. They make it quick, give it neighbour pairs, and let
# one check cover a whole sweep.
_CHECK_PARAMS = {"epochs": 11, "batch_size": 32, "replay": 8, "sampler": "exemplars", "precision": "float32"}
_CHECK_PARAMS |= {"alpha": 2, "lr": 0.01, "margin": 0.1, "fusion_bias": 0.6, "views": 0}
_CHECK_PARAMS |= {"fusion": "plain"}  # an SVD would magnify rounding, and both ways call the same `fuse`
_AS_GIVEN = "pairs", "replay_classes", "shrinkage", "hinge", "hinge_draws", "hinge_rows", "start", "exemplars"


def applies(learner: RAPF) -> bool:
    """Say whether the learner has the definition's own steps, and a plain linear adapter."""
    if not _has_own_steps(learner, _REPLACED):
        return False
    if (adapter := getattr(learner, "adapter", None)) is None:
        return True
    if type(adapter) is not Linear or not adapter.weight.requires_grad:  # between tasks, a callback may change it
        return False
    return not (has_hooks(adapter) or getattr(adapter.weight, "_backward_hooks", None))


def knows_loss(learner: RAPF) -> bool:
    """Say whether the definition's `loss` is the accelerator's for this learner, whose own may add to it."""
    return _has_own_steps(learner, ["hinge_loss", "_cosines"]) and _is_checked(learner)


def _has_own_steps(learner: RAPF, names: Iterable[str]) -> bool:
    if parameter_types(RAPF).keys() != {*_CHECK_PARAMS, *_AS_GIVEN}:  # definition.py has gained a parameter
        return False
    return all(getattr(getattr(learner, name), "__func__", None) is _AS_DEFINED[name] for name in names)


def _is_checked(learner: RAPF) -> bool:
    return _equals_definition(tuple(getattr(learner, name) for name in _AS_GIVEN), tuple(patched_names()))


def learn(runs: Sequence[Learning]) -> None:
    """Do what `RAPF.learn` does, for several learners on one device."""
    accelerated = []
    for run in runs:
        if _is_checked(run.learner):
            accelerated.append(run)
        else:
            with run.calling("learn"):
                run.learner.learn(replace(run.task, x=run.task.x.clone()))
    _learn(accelerated, compiled=True)


@cache
def _equals_definition(given: tuple[object, ...], patches: tuple[str, ...]) -> bool:
    """Learn two tiny tasks both ways, with these parameters, so that an edit of definition.py is not ignored.

    `patches` is only part of the cache's key: a new patch of rapf's code is checked again.
    """
    fast, slow, random = RAPF(**_CHECK_PARAMS), RAPF(**_CHECK_PARAMS), np.random.default_rng(0)
    for learner in fast, slow:
        vars(learner).update(zip(_AS_GIVEN, given, strict=True))
    for number, classes in enumerate([[0, 1], [2, 3]]):
        x, text = torch.tensor(random.normal(size=(18, 32)), dtype=torch.float32).split([16, 2])
        task = Task(x, torch.tensor(classes * 8), classes, ["", ""], normalize(text), number, classes[0], True, 0)
        with torch.autocast("cpu", enabled=False):
            slow.learn(task)
        losses = torch.tensor(task.figures.pop("losses"))
        if is_equal := type(slow.adapter) is Linear:
            _learn([Learning(fast, task, lambda _: nullcontext())], compiled=False)
            is_equal = torch.allclose(torch.tensor(task.figures["losses"]), losses, rtol=2e-5, atol=2e-5)
        if not is_equal or not torch.allclose(_weight(fast), _weight(slow), atol=2e-5):
            log.info("The accelerator does not compute what definition.py does, so RAPF trains by autograd.")
            return False
    return True


def _learn(runs: Sequence[Learning], compiled: bool) -> None:
    for run in runs:
        with run.calling("learn"):
            run.learner._start_task(run.task)
    # `precision` decides, and not a caller's autocast: the kernel counts on that.
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        for group in _grouped(runs, _same_steps):
            _train(group, compiled)
    for run in runs:
        with run.calling("fuse"):
            run.learner._fuse_adapter()
    for first, *others in _grouped(runs, _same_statistics):
        first.learner._remember_classes(first.task)
        for learner, _, _ in others:
            learner.gaussians, learner._variances = list(first.learner.gaussians), first.learner._variances


def _train(runs: Sequence[Learning], compiled: bool) -> None:
    """Make each epoch's rows once, and take every stack through them."""
    rows_of: dict[RAPF, TaskRows] = {}
    copies_of: dict[RAPF, list[Learning]] = {}  # of runs that would reach equal weights, only the first is trained
    for group in _grouped(runs, _same_rows):
        (first, task, _), hinges = group[0], [run.learner._hinge_rows() for run in group]
        rows = TaskRows(task, first._schedule(task), hinges, first._draw_from, getattr(torch, first.precision))
        for copies in _grouped(group, _same_training):
            rows_of[copies[0].learner], copies_of[copies[0].learner] = rows, copies

    members: dict[object, dict[RAPF, TaskRows]] = defaultdict(dict)
    for learner, rows in rows_of.items():
        # On a CPU, runs in one stack would push each other's weights out of the cache, and round unlike one alone.
        is_alone = learner.device.type == "cpu" or learner._hinge_rows().fresh
        members[learner if is_alone else learner.hinge][learner] = rows
    stacks = {Stack(each, compiled): each for each in members.values()}

    epochs = {rows: rows.epochs() for rows in rows_of.values()}
    for current in zip(*epochs.values(), strict=True):
        for stack in stacks:
            stack.train(dict(zip(epochs, current, strict=True)))

    for stack, learners in stacks.items():
        weights, losses_by_run = stack.steps.weights, torch.stack(stack.losses).T.tolist()
        for trained, weight, losses in zip(learners, weights, losses_by_run, strict=True):
            for learner, task, _ in copies_of[trained]:
                _weight(learner).copy_(weight)
                learner._record(task, losses)


def _grouped(runs: Iterable[Learning], key: Callable[[RAPF, Task], Hashable]) -> Iterable[list[Learning]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run.learner, run.task)].append(run)
    return groups.values()


def _same_statistics(learner: RAPF, task: Task) -> Hashable:
    """Equal for runs with the same real rows and Gaussians. A user's step may change those, so it shares none."""
    is_stock = type(learner).__module__.startswith("rapf.incremental.") and not patched_names()
    fitting = learner.sampler, learner.shrinkage, learner.exemplars
    return id(task.x), is_stock or learner, fitting, tuple(learner.gaussians)


def _same_rows(learner: RAPF, task: Task) -> Hashable:
    """Equal for runs with the same real and replayed rows in every step."""
    return _same_statistics(learner, task), task.seed, learner._schedule(task), learner.precision


def _same_steps(learner: RAPF, task: Task) -> Hashable:
    """Equal for runs that go through their epochs together: on a GPU, all whose steps have nearly one shape."""
    if learner.device.type == "cpu":
        return _same_rows(learner, task)
    sizes = learner.epochs, learner.batch_size, learner.replay, learner.hinge_rows
    return _weight(learner).shape, len(learner.text), learner.precision, sizes


def _same_training(learner: RAPF, task: Task) -> Hashable:
    """Equal for runs with the same start, rate and loss."""
    hinge = learner._hinge_rows()
    form = (learner.margin, learner.hinge) if hinge.rows else None
    return _weight(learner).numpy(force=True).tobytes(), learner.lr, hinge, form


def _weight(learner: RAPF) -> Tensor:
    return next(learner.adapter.parameters()).detach()
