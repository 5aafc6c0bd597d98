"""Familiarity and harm, from the statistics of a model's classes, since their images are gone.

Familiarity is the fraction of the known classes' own images that resemble them less than a row does. Harm is the
recall that a task takes from old classes, on rows sampled from Gaussians. docs/methods.md has the equations.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Floats, Integers
from rapf.classifier.model import KnownClass, Model, Seen
from rapf.classifier.outcomes import Harm
from rapf.devices import one_thread
from rapf.incremental.learner import Learner, has_step
from rapf.incremental.statistics import (
    ClassStatistics,
    Whitening,
    add_rows,
    centre_of,
    class_sums,
    freedom_of,
    held_out_folds,
    remove_rows,
    row_noise,
    shared_covariance,
)
from rapf.incremental.task import random_stream
from rapf.incremental.trainer import Trainer

_DISTANCE_WEIGHT = 0.1
_USUAL_SPREAD = 0.15  # of the margins. It orders rows between two held-out ones, and all rows if none was held out
_TEXT_SPREAD = 0.175  # of a row's cosine to its own text, as a fraction of the usual lead over the other texts

_MOST_CLASSES = 50
_ROWS_A_CLASS = 100
_RIVALS = 8
_LEAST_FALL = 25  # points of recall


def _counts(model: Model) -> Tensor:
    return torch.tensor([c.rows for c in model.header.classes])


def _kept_by(learner: Learner, model: Model) -> ClassStatistics:
    has_hook = has_step(type(learner), "class_statistics") and learner.inputs == "features"
    return learner.class_statistics(_counts(model)) if has_hook else ClassStatistics()


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of a model's unit rows."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, width]
    scatter: Tensor | None  # [width, width], within classes. Without it, all directions count alike

    @staticmethod
    def of(model: Model, learner: Learner) -> "Statistics | None":
        """Return them from the model's `sums` or, if it has none, from a learner that keeps a scatter of unit rows."""
        counts = _counts(model).float()
        if model.sums is not None:
            return Statistics(counts, torch.tensor(model.sums) / counts.clamp(min=1)[:, None], None)
        kept = _kept_by(learner, model)
        if not kept.is_unit or kept.means is None or kept.scatter is None:
            return None
        return Statistics(counts, kept.means.cpu(), kept.scatter.cpu())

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
            ridge = covariance.diagonal().mean()  # without it, a little new noise would make all rows unfamiliar
            covariance.diagonal().add_(ridge)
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
        fractions: Tensor = torch.special.ndtr((cosines - self._usual).double() / self._spread)
        return fractions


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
        if not self._with_rows.all() and (text := _kept_by(learner, model).text) is not None:
            self._text_match = TextMatch(statistics, text.cpu())

    @staticmethod
    def of(model: Model, learner: Learner) -> "Familiarity | None":
        """Return None if the model has no record of what its classes' images are like."""
        statistics = Statistics.of(model, learner)
        return Familiarity(model, statistics, learner) if statistics and statistics.counts.any() else None

    def __call__(self, x: Tensor, confidences: Tensor) -> Tensor:
        """A row whose likeliest class has no images is compared with that class's text."""
        u, likeliest = normalize(x), confidences.argmax(dim=1)
        scores = self._resemblance(u)
        between = torch.special.ndtr((scores - self._usual).double() / _USUAL_SPREAD)
        fractions: Tensor = (torch.searchsorted(self._known, scores) + between) / (self.held_out_rows + 1)
        if self._text_match is None:
            return fractions
        return fractions.where(self._with_rows[likeliest], self._text_match(u, likeliest))


@one_thread()
def with_familiarity(model: Model, before: Model, learner: Learner, features: Floats, labels: Integers) -> Model:
    """Return the model with the sums and margins of its last task, whose rows are the last in its record."""
    u, y = normalize(torch.tensor(features, dtype=torch.float32)), torch.tensor(labels)
    if before.sums is not None:
        sums = class_sums(u, y, len(model.header.classes)).numpy()
        sums[: len(before.sums)] += before.sums
        model = replace(model, sums=sums)
    elif not before.header.classes and Statistics.of(model, learner) is None:
        model = replace(model, sums=class_sums(u, y, len(model.header.classes)).numpy())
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
    """Copy the record, and drop its margins if one class has become several, or several have become one.

    With one class the centre is its mean, so its margins are on another scale.
    """
    was_alone, is_alone = (sum(c.rows > 0 for c in classes) == 1 for classes in (before, after))
    seen = seen.copy()
    if was_alone != is_alone:
        seen["margin"] = np.inf
    return seen


@dataclass(frozen=True, eq=False)
class OldRows:
    """Sampled rows of the old classes that a task comes nearest to, and the answers from before the task."""

    classes: list[int]
    rows: Tensor  # [classes x _ROWS_A_CLASS, width], class after class
    answers: Tensor

    def harms(self, trainer: Trainer, labels: list[str]) -> tuple[Harm, ...]:
        """Return the classes whose recall has fallen far, now that the trainer has had the task; the worst first."""
        harms, answers = [], trainer.predict(self.rows).cpu()
        for c, old, new in zip(
            self.classes, self.answers.split(_ROWS_A_CLASS), answers.split(_ROWS_A_CLASS), strict=True
        ):
            before, after = (100 * int((each == c).sum()) / _ROWS_A_CLASS for each in (old, new))
            if before - after >= _LEAST_FALL:
                harms.append(Harm(labels[c], before, after, labels[int(new[(old == c) & (new != c)].mode().values)]))
        return tuple(sorted(harms, key=lambda harm: harm.after - harm.before))


def sample_old_rows(model: Model, trainer: Trainer, task: Embeddings) -> OldRows | None:
    """Draw rows from a Gaussian for each class, or return None if the model keeps nothing to make one from."""
    if not (counts := _counts(model)).any() or model.header.layer_names:  # the Gaussians are of features alone
        return None
    x, labels = torch.tensor(task.features, dtype=torch.float32), torch.tensor(task.labels)
    kept = _kept_by(trainer.learner, model)
    if kept.means is not None:
        means, x = kept.means, normalize(x) if kept.is_unit else x
    elif model.sums is not None:  # they are of unit rows, and a method may care for length
        means = torch.tensor(model.sums) / counts.clamp(min=1)[:, None] * x.norm(dim=1).mean()
    else:
        return None
    task_counts, task_means, deviations = add_rows(counts[:0], x[:0], x, labels)
    scatter = kept.scatter if kept.deviations is None else kept.deviations.T @ kept.deviations
    spread = (task_counts, deviations.T @ deviations) if scatter is None else (counts, scatter.cpu())
    root = torch.linalg.cholesky(shared_covariance(*spread).double())

    classes = counts.nonzero()[:, 0]
    both = torch.cat([means.cpu()[classes], task_means[task_counts > 0]]).double()
    white = torch.linalg.solve_triangular(root, both.T, upper=False).T
    distances = torch.cdist(white[: len(classes)], white)
    at_risk = distances[:, len(classes) :].amin(dim=1).argsort()[:_MOST_CLASSES].tolist()
    random, rows = random_stream(trainer.seed, len(trainer.history), "stand-ins"), []
    for place in at_risk:
        rivals = white[distances[place].argsort()[1 : _RIVALS + 1]]
        centre = _without_own_noise(white[place], rivals, noise=len(root) / int(counts[classes[place]]))
        rows.append(centre + torch.tensor(random.standard_normal((_ROWS_A_CLASS, len(root)))))
    made = torch.cat(rows).float() @ root.float().T
    return OldRows(classes[at_risk].tolist(), made, trainer.predict(made).cpu())


def _without_own_noise(mean: Tensor, rivals: Tensor, noise: float) -> Tensor:
    """Return a centre for new rows of a class, given its whitened mean and the squared length of that mean's error.

    Rows drawn about the estimated mean would share its error, and so be told even from an identical class. This
    shrinks the mean by that error, in the one direction that sets it apart from all the [rivals, width] means.
    """
    apart, among_rivals = mean - rivals[0], torch.linalg.qr((rivals[1:] - rivals[0]).T).Q
    apart = apart - among_rivals @ (among_rivals.T @ apart)
    return torch.sub(mean, apart, alpha=noise / max(float(apart.square().sum()), noise))
