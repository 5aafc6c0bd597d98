"""RAPF (Huang, Cao, Lu and Liu, ECCV 2024): a linear adapter, Gaussian replay, a hinge, and fusion."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.devices import check_precision, has_bfloat16, map_on_threads
from rapf.errors import RapfError
from rapf.incremental.learner import Learner
from rapf.incremental.rapf.batches import replay_turns
from rapf.incremental.rapf.fast.objective import SCALE
from rapf.incremental.rapf.fast.training import Feed, HingeTerm, Lesson, train, trained_rows
from rapf.incremental.rapf.fusion import left_singular_vectors, plain_fusion, svd_fusion
from rapf.incremental.rapf.neighbours import auto_threshold, neighbour_pairs, random_pairs, threshold_warning
from rapf.incremental.rapf.samplers import Sampler

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_MOST_LISTED_PAIRS = 1000


@dataclass(kw_only=True, eq=False)
class Rapf(Learner):
    """docs/method.md explains each field."""

    trains_together: ClassVar[bool] = True

    alpha: NonNegative | Literal["auto"] = 0.65
    pairs: Literal["text", "random", "none"] = "text"
    fusion: Literal["svd", "plain", "none"] = "svd"
    fusion_bias: Annotated[float, Field(ge=0, le=1)] = 0.6
    replay: Annotated[int, Field(ge=0, le=1_000_000)] = 2000
    replay_classes: PositiveInt | Literal["all"] = "all"
    sampler: Literal["gaussian", "pass", "napa"] = "gaussian"
    shrinkage: Literal["on", "off", "auto"] = "auto"
    hinge: Literal["cosine", "euclidean"] = "cosine"
    hinge_draws: Annotated[int, Field(gt=0, le=1000)] = 20
    hinge_rows: Annotated[int, Field(ge=0, le=10_000)] = 32
    margin: NonNegative = 0.1
    batch_size: PositiveInt | Literal["auto"] = "auto"
    epochs: Annotated[int, Field(gt=0, le=10_000)] = 15
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-3
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "auto":
            self.precision = "bfloat16" if has_bfloat16(self.device) else "float32"
        self._dtype = check_precision(self.precision, self.device)
        # These are replaced and never changed, so runs that have trained alike can hold the same ones.
        self.weight = torch.empty(0, device=self.device)  # W: [text width, image width]
        self.text = torch.empty(0, device=self.device)  # [classes so far, text width], unit rows
        self.separated = torch.empty(0, 2, dtype=torch.long, device=self.device)  # the hinge's pairs so far
        self.old = Sampler(self.sampler, self.shrinkage)

    def _scores(self, x: Tensor) -> Tensor:
        """Eq. 1."""
        return normalize(x @ self.weight.T) @ (SCALE * self.text.T)

    def _learn(self, task: Embeddings) -> dict[str, float]:
        return self._learn_together([self], task)[0]

    @classmethod
    def _learn_together(cls, learners: Sequence[Self], task: Embeddings) -> list[dict[str, float]]:
        first, old_classes = learners[0], len(learners[0].ids)
        x, labels, new_text = first._tensor(task.features), task.labels + old_classes, first._unit_text(task)
        text = torch.cat([first.text, new_text])
        if not old_classes:  # as torch.nn.Linear starts
            start = first._tensor(
                first._random("start").uniform(-1, 1, (text.shape[1], x.shape[1])) / x.shape[1] ** 0.5
            )
            blank = cache(Sampler)
            for run in learners:
                run.weight, run.old = start, blank(run.sampler, run.shrinkage)

        found = {run: run._find_pairs(text) for run in learners}
        feeds = {run: run._feed(len(x)) for run in learners}
        lesson = cache(Lesson)  # tensors are hashed by identity
        lessons = {run: lesson(run.weight, run.lr, run._hinge_term(found[run][0])) for run in learners}
        trained = {
            feed: train(x, labels, text, feed, [lessons[run] for run in feeds if feeds[run] == feed], first._random)
            for feed in dict.fromkeys(feeds.values())
        }

        class_rows, figures = first._class_rows(task, x), []
        extended = cache(lambda old: old.extended(class_rows))
        olds = list(dict.fromkeys(run.weight for run in learners if old_classes and run.fusion == "svd"))
        bases = dict(zip(olds, map_on_threads(left_singular_vectors, olds, first.device), strict=True))
        for run in learners:
            (weight, loss), (pairs, alpha), feed = trained[feeds[run]][lessons[run]], found[run], feeds[run]
            if not math.isfinite(loss) or not weight.norm().isfinite():
                raise RapfError(
                    "Training diverged: the adapter is no longer finite. Lower lr, or scale the features down."
                )
            if old_classes and run.fusion == "svd":
                weight = svd_fusion(run.weight, weight, run.fusion_bias, bases[run.weight])
            elif old_classes and run.fusion == "plain":
                weight = plain_fusion(run.weight, weight, run.fusion_bias)
            run.weight, run.text, run.old = weight, text, extended(run.old)
            run.separated = torch.cat([run.separated, pairs])
            figures.append({
                "old_classes": old_classes, "replayed_classes": min(feed.turns, old_classes),
                "alpha": alpha, "pairs": len(pairs), "possible_pairs": old_classes * len(new_text),
                "batch_size": feed.batch_size, "trained_rows": trained_rows(len(x), feed, lessons[run]), "loss": loss,
            })  # fmt: skip
        return figures

    @property
    def _has_hinge(self) -> bool:
        return self.pairs != "none" and self.sampler == "gaussian"

    def _find_pairs(self, text: Tensor) -> tuple[Tensor, float]:
        """Return the hinge's [P, 2] (old, new) classes, and the threshold that found them."""
        old, alpha = len(self.ids), auto_threshold(text) if self.alpha == "auto" else self.alpha
        if not old or not self._has_hinge:
            return self.separated[:0], alpha
        pairs = neighbour_pairs(text[:old], text[old:], alpha)
        if self.pairs == "random":
            pairs = random_pairs(old, len(text) - old, len(pairs), self._random("pairs")).to(self.device)
        pairs[:, 1] += old
        return pairs, alpha

    def _feed(self, rows: int) -> Feed:
        batch_size = min(max(rows // 50, 32), 128) if self.batch_size == "auto" else min(self.batch_size, rows)
        steps, draws = math.ceil(rows / batch_size), self.replay if self.ids else 0
        turns = replay_turns(draws, steps, None if self.replay_classes == "all" else self.replay_classes)
        return Feed(self.old, batch_size, steps, self.epochs, draws, turns, self._dtype)

    def _hinge_term(self, pairs: Tensor) -> HingeTerm | None:
        if not len(pairs):
            return None
        rows = min(self.hinge_rows, len(pairs) * self.hinge_draws)
        listed = tuple(map(tuple, pairs.tolist()))
        return HingeTerm(listed, self.margin, self.hinge == "euclidean", rows, 0 if rows else self.hinge_draws)

    def state(self) -> dict[str, Tensor]:
        return super().state() | self.old.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.weight, self.text, self.separated = (
            state[name].to(self.device) for name in ("weight", "text", "separated")
        )
        self.old = self.old.restored(state, self.device)

    def trained_weights(self) -> int:
        return self.weight.numel()

    def caveat(self) -> str | None:
        if self.sampler == "napa":
            return "The napa sampler approximates NAPA-VQ: it takes the nearest class means, and learns no graph."
        return None

    def neighbours(self) -> list[tuple[int, int, float]]:
        apart = torch.cdist(self.text, self.text)[self.separated.unbind(dim=1)]
        nearest = apart.argsort(stable=True)[:_MOST_LISTED_PAIRS]
        listed = zip(self.separated[nearest].tolist(), apart[nearest].tolist(), strict=True)
        return [(old, new, round(distance, 4)) for (old, new), distance in listed]

    def text_distances(self, bins: int) -> list[int]:
        starts = torch.tensor([task["old_classes"] for task in self.history])
        arrival = torch.bucketize(torch.arange(len(self.ids)), starts, right=True)
        apart = torch.cdist(self.text, self.text).cpu()[arrival[:, None] < arrival]
        return torch.histc(apart.clamp(max=2), bins, 0, 2).long().tolist()

    def warnings(self) -> dict[str, str]:
        found = {}
        replayed, old, pairs, possible = (
            int(sum(task[key] for task in self.history))
            for key in ("replayed_classes", "old_classes", "pairs", "possible_pairs")
        )
        if replayed < old / 2:
            last = self.history[-1]
            found["starved replay"] = (
                f"Replay is starved: an epoch of the last task replays only {last['replayed_classes']:g} of "
                f"{last['old_classes']:g} old classes, so they will be forgotten. "
                "Raise replay or replay_classes (`all` is safe), or lower batch_size."
            )
        if (
            self._has_hinge
            and self.alpha != "auto"
            and (text := threshold_warning(self.text, self.alpha, pairs, possible))
        ):
            found["misfit threshold"] = text
        return found
