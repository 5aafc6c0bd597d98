"""What RAPF records of each task, and the ways in which it can give a bad number with no error."""

import math
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import normalize

from rapf.errors import RapfError
from rapf.incremental.learner import Diagnosis, History
from rapf.incremental.rapf.batches import HingeRows, Schedule
from rapf.incremental.rapf.neighbours import auto_threshold, threshold_warning
from rapf.incremental.task import Task

if TYPE_CHECKING:
    from rapf.incremental.rapf.definition import RAPF

DISTANCE_BINS = 100  # equal bins from 0 to 2, the range of distances between unit vectors
_MOST_LISTED_PAIRS = 1000


def check_start(learner: "RAPF", task: Task) -> None:
    if learner.start == "identity" and not task.aligned:
        raise RapfError(
            "start=identity needs image and text features that share a space, and these do not. "
            "Extract with a CLIP model, or leave that setting out."
        )


def record(learner: "RAPF", task: Task, losses: list[float]) -> None:
    """Put the figures of a task that has been trained on the task, unless training has diverged."""
    if not math.isfinite(losses[-1]) or not all(weight.norm().isfinite() for weight in learner.adapter.parameters()):
        raise RapfError("Training diverged: the adapter is no longer finite. Lower lr, or scale the features down.")
    schedule, hinge = Schedule.of(learner, task), HingeRows.of(learner)
    task.figures |= {
        "old_classes": task.old_classes,
        "replayed_classes": min(schedule.turns, task.old_classes),
        "alpha": auto_threshold(learner.text) if learner.alpha == "auto" else learner.alpha,
        "pairs": len(learner.neighbours),
        "possible_pairs": task.old_classes * len(task.classes),
        "batch_size": schedule.batch_size,
        "trained_rows": schedule.epochs * (len(task.x) + schedule.draws + schedule.steps * hinge.rows),
        "loss": losses[-1],
        "losses": losses,
    }


def diagnose(learner: "RAPF", history: History) -> Diagnosis:
    history = [figures for figures in history if "possible_pairs" in figures]  # a subclass may learn in its own way
    if not history:
        return Diagnosis()
    apart, pairs = torch.cdist(learner.text, learner.text).cpu(), learner._all_neighbours.cpu()
    distances = apart[pairs.unbind(dim=1)]
    nearest = distances.argsort(stable=True)[:_MOST_LISTED_PAIRS]
    listed = zip(pairs[nearest].tolist(), distances[nearest].tolist(), strict=True)
    starts = torch.tensor([figures["old_classes"] for figures in history])
    arrival = torch.bucketize(torch.arange(len(apart)), starts, right=True)
    between_tasks = apart[arrival[:, None] < arrival].clamp(max=2)
    return Diagnosis(
        warnings=_warnings(learner, history),
        neighbours=[(old, new, round(distance, 4)) for (old, new), distance in listed],
        text_distances=torch.histc(between_tasks, DISTANCE_BINS, 0, 2).long().tolist(),
        remedy=_remedy(learner),
    )


def _remedy(learner: "RAPF") -> str:
    if learner.replay == "balanced":
        return Diagnosis.remedy
    return (
        "With few rows, replay swamps a task and a random start is not trained away. "
        "Give --preset data, and leave start, replay and lr to it."
    )


def _warnings(learner: "RAPF", history: History) -> dict[str, str]:
    def total(name: str) -> int:
        return int(sum(figures[name] for figures in history))

    def is_overridden(step: str) -> bool:
        return not getattr(learner, step).__module__.startswith("rapf.")

    found = {}
    if total("replayed_classes") < total("old_classes") / 2:
        found["starved replay"] = (
            f"Replay is starved: an epoch of the last task replays only {history[-1]['replayed_classes']:g} of "
            f"{history[-1]['old_classes']:g} old classes, so they will be forgotten. "
            "Raise replay or replay_classes (`all` is safe), or lower batch_size."
        )
    has_hinge = learner.pairs != "none" and learner.sampler not in ("pass", "napa")
    if has_hinge and learner.alpha != "auto" and not is_overridden("find_pairs"):
        misfit = threshold_warning(learner.text, learner.alpha, total("pairs"), total("possible_pairs"))
        found |= {"misfit threshold": misfit} if misfit else {}
    no_hinge = not has_hinge and ("pairs=none" if learner.pairs == "none" else f"sampler={learner.sampler}")
    no_pairs = no_hinge or (len(history) > 1 and not total("pairs") and "The lack of neighbour pairs")
    switches = {
        "fuse": learner.fusion == "none" and "fusion=none",
        "find_pairs": no_hinge,
        "hinge_loss": no_pairs,
        "draw": no_pairs and not learner.replay and "replay=0",
    }
    name = type(learner).__name__
    for step, switch in switches.items():
        if switch and is_overridden(step):
            found[f"{step} is off"] = f"{switch} switches a step off, so {name}.{step} is not called."
    if has_hinge and learner.pairs == "random" and is_overridden("find_pairs"):
        found["random pairs"] = f"pairs=random keeps only the number of the pairs that {name}.find_pairs returns."
    return found


def text_scores(learner: "RAPF", x: torch.Tensor, text: torch.Tensor) -> torch.Tensor | None:
    """Eq. 1, with the text of classes that it has not learned."""
    return normalize(learner.adapter(x)) @ text.T


def caveat(learner: "RAPF") -> str | None:
    if learner.sampler == "napa":
        return "The napa sampler approximates NAPA-VQ: it takes the nearest class means, and learns no graph."
    if learner.sampler == "exemplars":
        return f"Keeps up to {learner.exemplars} training rows a class, and replays them in place of Gaussian draws."
    return None


def trained_weights(learner: "RAPF") -> int | None:
    return sum(weight.numel() for weight in learner.adapter.parameters())
