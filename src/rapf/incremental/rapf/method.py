"""`rapf.RAPF`: the definition, with the hooks by which it is accelerated, saved and reported."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rapf.incremental.learner import DataProfile, Diagnosis, History, Learning, attributes_of
from rapf.incremental.rapf import accelerator, defaults, definition
from rapf.incremental.rapf.adapter import Linear
from rapf.incremental.rapf.gaussians import Gaussian, known_gaussians
from rapf.incremental.state import array_bytes
from rapf.incremental.statistics import ClassStatistics

DISTANCE_BINS = 100  # equal bins from 0 to 2, the range of distances between unit vectors
_MOST_LISTED_PAIRS = 1000


class RAPF(definition.RAPF):
    """The paper's method. Its parameters, and the steps to override, are in definition.py."""

    presets = defaults.PRESETS

    @classmethod
    def defaults_for(cls, data: DataProfile, given: Mapping[str, object]) -> dict[str, object]:
        return defaults.following(data, given)

    def extras_used(self) -> tuple[str, ...]:
        return (*super().extras_used(), "views") if self.views else super().extras_used()

    # What runs can share.

    @property
    def learns_together(self) -> bool:
        return definition.ACCELERATED and accelerator.applies(self)

    def _has_stock_loss(self) -> bool:
        return definition.ACCELERATED and accelerator.knows_loss(self)

    @classmethod
    def learn_many(cls, runs: Sequence[Learning]) -> None:
        accelerator.learn(runs)

    @classmethod
    def precompute(
        cls, rows_of: Callable[[int], Tensor], classes: int, settings: Sequence[Mapping[str, Any]], device: torch.device
    ) -> Any:
        shrinkages = {params["shrinkage"] for params in settings if params["sampler"] == "gaussian"}
        return known_gaussians(rows_of, classes, shrinkages, device) if shrinkages else None

    # What is saved and reported.

    def state(self) -> dict[str, Any]:
        """Return RAPF's named arrays. A user's subclass may need any attribute, so it saves them all."""
        gaussians, nothing = self.gaussians, [torch.empty(0)]
        packed = {
            "means": torch.cat([each.mean[None] for each in gaussians] or nothing),
            "factors": torch.cat([each.factor for each in gaussians] or nothing),
            "ranks": torch.tensor([each.rank for each in gaussians], dtype=torch.long),
            "spreads": torch.tensor([(each.across, each.along) for each in gaussians], dtype=torch.float64),
        }
        if self._is_built_in():
            return packed | {
                "adapter": self.adapter.get_parameter("weight").detach(),
                "text": self.text,
                "neighbours": self._all_neighbours,
                "variances": torch.tensor(self._variances, dtype=torch.float64),
            }
        saved: dict[str, Any] = attributes_of(self) | {"gaussians": packed}
        for name in "adapter", "previous":
            if type(saved.get(name)) is Linear:
                saved[name] = saved[name].weight.detach()
        return saved

    def restore(self, state: dict[str, Any]) -> None:
        if self._is_built_in():
            packed, saved = state, {"adapter": state["adapter"], "text": state["text"]}
            saved |= {"_all_neighbours": state["neighbours"], "_variances": state["variances"].tolist()}
        else:
            packed, saved = state["gaussians"], dict(state)
        for name in "adapter", "previous":
            if isinstance(weight := saved.get(name), Tensor):
                saved[name] = self.make_adapter(weight.shape[1], weight.shape[0]).to(self.device).eval()
                saved[name].weight = nn.Parameter(weight, requires_grad=name == "adapter")
        parts = zip(packed["means"], packed["factors"].split(packed["ranks"].tolist()), packed["spreads"], strict=True)
        saved["gaussians"] = [Gaussian(mean, factor, *spreads.tolist()) for mean, factor, spreads in parts]
        super().restore(saved)

    def state_bytes(self) -> int:
        """The next task replaces the previous adapter, and the pairs are kept only for reports."""
        passing = "previous", "neighbours", "_all_neighbours"
        return array_bytes({name: value for name, value in attributes_of(self).items() if name not in passing})

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        if self.sampler != "gaussian" or len(self.gaussians) != len(counts):
            return ClassStatistics()
        pairs = zip(self.gaussians, counts.tolist(), strict=True)
        deviations = torch.cat([gaussian.factor * (count - 1) ** 0.5 for gaussian, count in pairs])
        return ClassStatistics(torch.stack([gaussian.mean for gaussian in self.gaussians]), deviations=deviations)

    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("rapf.")

    def text_scores(self, x: Tensor, text: Tensor) -> Tensor | None:
        """Eq. 1, with the text of classes that it has not learned."""
        return normalize(self.adapter(x)) @ text.T

    def trained_weights(self) -> int | None:
        return sum(weight.numel() for weight in self.adapter.parameters())

    def caveat(self) -> str | None:
        if self.sampler == "napa":
            return "The napa sampler approximates NAPA-VQ: it takes the nearest class means, and learns no graph."
        if self.sampler == "exemplars":
            return f"Keeps up to {self.exemplars} training rows a class, and replays them in place of Gaussian draws."
        return None

    def diagnose(self, history: History) -> Diagnosis:
        history = [metrics for metrics in history if "possible_pairs" in metrics]  # a subclass may learn in its own way
        if not history:
            return Diagnosis()
        apart, pairs = torch.cdist(self.text, self.text).cpu(), self._all_neighbours.cpu()
        distances = apart[pairs.unbind(dim=1)]
        nearest = distances.argsort(stable=True)[:_MOST_LISTED_PAIRS]
        listed = zip(pairs[nearest].tolist(), distances[nearest].tolist(), strict=True)
        starts = torch.tensor([metrics["old_classes"] for metrics in history])
        arrival = torch.bucketize(torch.arange(len(apart)), starts, right=True)
        between_tasks = apart[arrival[:, None] < arrival].clamp(max=2)
        return Diagnosis(
            warnings=self._warnings(history),
            neighbours=[(old, new, round(distance, 4)) for (old, new), distance in listed],
            text_distances=torch.histc(between_tasks, DISTANCE_BINS, 0, 2).long().tolist(),
            remedy=self._remedy(),
        )

    def _remedy(self) -> str:
        if self.replay == "balanced":
            return Diagnosis.remedy
        return (
            "With few rows, replay swamps a task and a random start is not trained away. "
            "Give --preset data, and leave start, replay and lr to it."
        )

    def _warnings(self, history: History) -> dict[str, str]:
        def total(name: str) -> int:
            return int(sum(metrics[name] for metrics in history))

        def is_overridden(step: str) -> bool:
            return not getattr(self, step).__module__.startswith("rapf.")

        found = {}
        if total("replayed_classes") < total("old_classes") / 2:
            found["starved replay"] = (
                f"Replay is starved: an epoch of the last task replays only {history[-1]['replayed_classes']:g} of "
                f"{history[-1]['old_classes']:g} old classes, so they will be forgotten. "
                "Raise replay or replay_classes (`all` is safe), or lower batch_size."
            )
        if self._has_hinge() and self.alpha != "auto" and not is_overridden("find_pairs"):
            misfit = _threshold_warning(self.text, self.alpha, total("pairs"), total("possible_pairs"))
            found |= {"misfit threshold": misfit} if misfit else {}
        switched_off = {"fuse": "fusion=none"} if self.fusion == "none" else {}  # each step, and what does it
        if not self._has_hinge():
            switch = "pairs=none" if self.pairs == "none" else f"sampler={self.sampler}"
            switched_off |= {"find_pairs": switch, "hinge_loss": switch}
        elif len(history) > 1 and not total("pairs"):
            switched_off["hinge_loss"] = "The lack of neighbour pairs"
        if "hinge_loss" in switched_off and not self.replay:
            switched_off["draw"] = "replay=0"
        name = type(self).__name__
        for step, switch in switched_off.items():
            if is_overridden(step):
                found[f"{step} is off"] = f"{switch} switches a step off, so {name}.{step} is not called."
        if self._has_hinge() and self.pairs == "random" and is_overridden("find_pairs"):
            found["random pairs"] = f"pairs=random keeps only the number of the pairs that {name}.find_pairs returns."
        return found


def _threshold_warning(text: Tensor, alpha: float, pairs: int, possible: int) -> str | None:
    """Say so if alpha made neighbours of none of the `possible` pairs, or of too many."""
    if possible == 0 or 0 < pairs <= defaults.MOST_NEIGHBOURS * possible:
        return None
    low, high = np.quantile(torch.pdist(text.cpu()).numpy(), [0.03, 0.15])
    found = (
        f"{pairs / possible:.0%} of (old, new) pairs are neighbours, so the hinge singles out nothing"
        if pairs
        else "no (old, new) pair is a neighbour, so the hinge is never used"
    )
    return (
        f"The threshold alpha={alpha:g} does not fit these text features: {found}. "
        f"An alpha from {low:.2f} to {high:.2f} takes 3% to 15% of the pairs, and alpha=auto picks one."
    )
