"""How familiar a row is: the share of the known classes' own images that resemble them less. See docs/auto.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Floats, Integers
from rapf.classifier.model import KnownClass, Model
from rapf.classifier.seen import Seen
from rapf.devices import one_thread
from rapf.incremental.auto.blend import held_out_folds
from rapf.incremental.auto.method import Auto
from rapf.incremental.auto.shapes import Whitening, shared_covariance
from rapf.incremental.baselines.gda import Gda
from rapf.incremental.baselines.zero_shot import ZeroShot
from rapf.incremental.class_sizes import row_noise
from rapf.incremental.learner import Learner
from rapf.incremental.moments import centre_of, class_sums, freedom_of
from rapf.incremental.task import random_stream
from rapf.incremental.unlearning import remove_rows

_DISTANCE_WEIGHT = 0.1
_USUAL_SPREAD = 0.15  # of the margins. It orders rows between two held-out ones, and stands in where there is none
_TEXT_SPREAD = 0.175  # of a row's cosine to its own text, as a fraction of the usual lead over the other texts


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of a model's unit rows."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, width]
    scatter: Tensor | None  # [width, width], within classes. Without it, all directions count alike

    @staticmethod
    def of(model: Model, learner: Learner) -> "Statistics | None":
        """Return None for a model from before `sums` were kept, unless its method has them."""
        if _keeps_statistics(learner):
            assert isinstance(learner, Auto | Gda)
            return Statistics(learner.counts.cpu().float(), learner.means.cpu(), learner.scatter.cpu())
        if model.sums is None:
            return None
        counts = torch.tensor([float(c.rows) for c in model.header.classes])
        return Statistics(counts, torch.tensor(model.sums).float() / counts.clamp(min=1)[:, None], None)

    def without(self, u: Tensor, labels: Tensor) -> "Statistics":
        counts, means, lost = remove_rows(self.counts, self.means, u, labels)
        return Statistics(counts, means, None if self.scatter is None else self.scatter - lost.T @ lost)


class Resemblance:
    """Scores rows by how like the nearest class they are (eq. 11). Classes with no rows take no part."""

    def __init__(self, statistics: Statistics) -> None:
        counts, means, scatter = statistics.counts, statistics.means, statistics.scatter
        self._centre, self._whiten, self._with_rows = centre_of(counts, means), None, counts > 0
        if scatter is None:
            total, factor = float(counts @ (1 - means.square().sum(dim=1))), 0.0
        else:
            covariance = shared_covariance(counts, scatter)
            covariance.diagonal().add_(
                covariance.diagonal().mean()
            )  # or a little new noise would make all rows strange
            self._whiten = Whitening(torch.linalg.cholesky(covariance))
            total = float((torch.cholesky_inverse(self._whiten.root) * scatter).sum())
            factor = 1 / (float(freedom_of(counts)) + len(scatter))
        self._means = self._placed(means)
        squares, sizes = self._means.square().sum(dim=1), counts.clamp(min=1)
        noise = max(row_noise(counts, squares, total, factor), 1e-6)
        signals = (squares - noise / sizes).clamp(min=0)
        own_cosines = signals / (squares * (signals + noise)).sqrt().clamp(min=1e-12)
        self.usual = own_cosines / 2  # [classes]: about what a new member scores
        self._usual_distances = (noise * (1 + 1 / sizes)).sqrt()

    def __call__(self, u: Tensor) -> Tensor:
        z = self._placed(u)
        distances = (torch.cdist(z, self._means) / self._usual_distances).clamp(min=1e-3)
        scores = normalize(z) @ normalize(self._means).T - self.usual - _DISTANCE_WEIGHT * distances.log()
        return scores.where(self._with_rows, -torch.inf).amax(dim=1)

    def _placed(self, u: Tensor) -> Tensor:
        return self._whiten(u - self._centre) if self._whiten else u - self._centre


class TextMatch:
    """Compares a row's cosine to a class's text with that of the learned rows to their own (eq. 13)."""

    def __init__(self, statistics: Statistics, text: Tensor) -> None:
        with_rows, is_own = statistics.counts > 0, torch.eye(len(text), dtype=torch.bool)
        cosines, is_own = statistics.means[with_rows] @ text.T, is_own[with_rows]
        self._text, self._usual = text, cosines[is_own].mean()
        self._spread = _TEXT_SPREAD * (self._usual - cosines[~is_own].mean()).clamp(min=1e-6)

    def __call__(self, u: Tensor, classes: Tensor) -> Tensor:
        cosines = (u * self._text[classes]).sum(dim=1)
        shares: Tensor = torch.special.ndtr((cosines - self._usual).double() / self._spread)
        return shares


class Familiarity:
    """Ranks a row's resemblance among those of the learned rows, as they scored while held out (eq. 12)."""

    def __init__(self, model: Model, statistics: Statistics, learner: Learner) -> None:
        self._resemblance = Resemblance(statistics)
        held, usual = model.seen[np.isfinite(model.seen["margin"])], self._resemblance.usual
        self._known = (torch.tensor(held["margin"].copy()) + usual[held["class"].astype(np.int64)]).sort().values
        self._with_rows = statistics.counts > 0
        self._usual = usual[self._with_rows].mean()
        self.held_out_rows = len(held)
        self._text_match = None
        if isinstance(learner, Auto | Gda | ZeroShot) and not self._with_rows.all():
            self._text_match = TextMatch(statistics, learner.text.cpu())

    @staticmethod
    def of(model: Model, learner: Learner) -> "Familiarity | None":
        """Return None if the model has no record of what its classes' images are like."""
        statistics = Statistics.of(model, learner)
        return Familiarity(model, statistics, learner) if statistics and statistics.counts.any() else None

    def __call__(self, x: Tensor, confidences: Tensor) -> Tensor:
        """With no images of the likeliest class to compare a row with, that class's text stands in."""
        u, likeliest = normalize(x), confidences.argmax(dim=1)
        scores = self._resemblance(u)
        between = torch.special.ndtr((scores - self._usual).double() / _USUAL_SPREAD)
        shares: Tensor = (torch.searchsorted(self._known, scores) + between) / (self.held_out_rows + 1)
        return shares.where(self._with_rows[likeliest], self._text_match(u, likeliest)) if self._text_match else shares


@one_thread()
def with_familiarity(model: Model, before: Model, learner: Learner, features: Floats, labels: Integers) -> Model:
    """Return the model with what familiarity needs of its last lesson, whose rows are the last in its record."""
    classes, u, y = len(model.header.classes), _unit(features), torch.tensor(labels)
    if not _keeps_statistics(learner) and (before.sums is not None or not before.header.classes):
        sums = class_sums(u, y, classes).numpy()
        if before.sums is not None:
            sums[: len(before.sums)] += before.sums
        model = replace(model, sums=sums)
    if (statistics := Statistics.of(model, learner)) is None:
        return model
    seen = comparable_margins(model.seen, before.header.classes, model.header.classes)
    random = random_stream(model.header.seed, len(before.header.history), "familiarity")
    margins = seen["margin"][len(before.seen) :]
    for rows in held_out_folds(labels, statistics.counts.long().numpy(), random):
        resemblance = Resemblance(statistics.without(u[rows], y[rows]))
        margins[rows] = (resemblance(u[rows]) - resemblance.usual[y[rows]]).numpy()
    return replace(model, seen=seen)


def comparable_margins(seen: Seen, before: Sequence[KnownClass], after: Sequence[KnownClass]) -> Seen:
    """Return a copy of the record, with no margins if a lone class has gained company, or has been left alone.

    A lone class has no angle to its rows, so its margins are on another scale than those among several.
    """
    was_alone, is_alone = (sum(c.rows > 0 for c in classes) == 1 for classes in (before, after))
    seen = seen.copy()
    if was_alone != is_alone:
        seen["margin"] = np.inf
    return seen


def sums_without(sums: Floats | None, features: Floats, labels: Integers, removed: list[int]) -> Floats | None:
    """Return a model's `sums` without these rows, and without the `removed` classes."""
    if sums is None:
        return None
    return np.delete(torch.tensor(sums).index_add(0, torch.tensor(labels), -_unit(features)).numpy(), removed, axis=0)


def sums_merged(sums: Floats | None, old: int, into: int) -> Floats | None:
    if sums is None:
        return None
    sums = sums.copy()
    sums[into] += sums[old]
    return np.delete(sums, old, axis=0)


def _keeps_statistics(learner: Learner) -> bool:
    """A subclass may keep those of other features than the rows."""
    return type(learner) in (Auto, Gda)


def _unit(features: Floats) -> Tensor:
    return normalize(torch.tensor(features, dtype=torch.float32))
