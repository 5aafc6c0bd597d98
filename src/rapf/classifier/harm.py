"""What a lesson does to the classes that a model knew. Their images are gone, so made-up rows stand in for them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.classifier.model import Model
from rapf.classifier.outcomes import Harm
from rapf.incremental.auto.method import Auto
from rapf.incremental.auto.shapes import shared_covariance
from rapf.incremental.baselines.fecam import Fecam
from rapf.incremental.baselines.gda import Gda
from rapf.incremental.baselines.joint import Joint
from rapf.incremental.baselines.ncm import NearestClassMean
from rapf.incremental.learner import Learner
from rapf.incremental.moments import add_rows
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.task import random_stream
from rapf.incremental.trainer import Trainer

_MOST_CLASSES = 50
_ROWS_A_CLASS = 100
_RIVALS = 8
_LEAST_FALL = 25  # points of recall


@dataclass(frozen=True, eq=False)
class StandIns:
    """Made-up rows of the old classes that a lesson comes nearest to, and the answers from before it."""

    classes: list[int]
    rows: Tensor  # [classes x _ROWS_A_CLASS, width], class after class
    answers: Tensor

    def harms(self, trainer: Trainer, labels: list[str]) -> tuple[Harm, ...]:
        """Return the classes whose recall has fallen far, now that the trainer has had the lesson; the worst first."""
        harms, answers = [], trainer.predict(self.rows).cpu()
        for c, old, new in zip(
            self.classes, self.answers.split(_ROWS_A_CLASS), answers.split(_ROWS_A_CLASS), strict=True
        ):
            before, after = (100 * int((each == c).sum()) / _ROWS_A_CLASS for each in (old, new))
            if before - after >= _LEAST_FALL:
                harms.append(Harm(labels[c], before, after, labels[int(new[(old == c) & (new != c)].mode().values)]))
        return tuple(sorted(harms, key=lambda harm: harm.after - harm.before))


def stand_ins(model: Model, trainer: Trainer, lesson: Embeddings) -> StandIns | None:
    """Draw rows from a Gaussian for each class, or return None if the model keeps nothing to make one from."""
    counts = torch.tensor([c.rows for c in model.header.classes])
    if not counts.any():
        return None
    x, labels = torch.tensor(lesson.features, dtype=torch.float32), torch.tensor(lesson.labels)
    if kept := _statistics(trainer.learner, counts):
        means, scatter = kept
        x = x if isinstance(trainer.learner, RAPF | NearestClassMean) else normalize(x)
    elif model.sums is not None:  # they are of unit rows, and a method may care for length
        means, scatter = torch.tensor(model.sums) / counts.clamp(min=1)[:, None] * x.norm(dim=1).mean(), None
    else:
        return None
    lesson_counts, lesson_means, deviations = add_rows(counts[:0], x[:0], x, labels)
    spread = (lesson_counts, deviations.T @ deviations) if scatter is None else (counts, scatter.cpu())
    root = torch.linalg.cholesky(shared_covariance(*spread).double())

    classes = counts.nonzero()[:, 0]
    both = torch.cat([means.cpu()[classes], lesson_means[lesson_counts > 0]]).double()
    white = torch.linalg.solve_triangular(root, both.T, upper=False).T
    distances = torch.cdist(white[: len(classes)], white)
    at_risk = distances[:, len(classes) :].amin(dim=1).argsort()[:_MOST_CLASSES].tolist()
    random, rows = random_stream(trainer.seed, len(trainer.history), "stand-ins"), []
    for place in at_risk:
        rivals = white[distances[place].argsort()[1 : _RIVALS + 1]]
        centre = _without_own_noise(white[place], rivals, noise=len(root) / int(counts[classes[place]]))
        rows.append(centre + torch.tensor(random.standard_normal((_ROWS_A_CLASS, len(root)))))
    made = torch.cat(rows).float() @ root.float().T
    return StandIns(classes[at_risk].tolist(), made, trainer.predict(made).cpu())


def _without_own_noise(mean: Tensor, rivals: Tensor, noise: float) -> Tensor:
    """Return a centre for new rows of a class, given its whitened mean and the squared length of that mean's error.

    Rows drawn about the mean itself would share its error, and so be told from even a twin class. This takes as much
    out of what sets the mean apart from the [rivals, width] means, and leaves its products with them as they were.
    """
    apart, among_rivals = mean - rivals[0], torch.linalg.qr((rivals[1:] - rivals[0]).T).Q
    apart = apart - among_rivals @ (among_rivals.T @ apart)
    return torch.sub(mean, apart, alpha=noise / max(float(apart.square().sum()), noise))


def _statistics(learner: Learner, counts: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """Return the [classes, width] means and, if it is kept, the [width, width] scatter within classes."""
    match learner:
        case Auto() | Gda():
            return learner.means, learner.scatter
        case Fecam():
            return learner.means, learner.factors.T @ learner.factors
        case Joint():
            _, means, deviations = add_rows(learner.labels[:0], learner.rows[:0], learner.rows, learner.labels)
            return means, deviations.T @ deviations
        case RAPF() if learner.sampler == "gaussian" and len(learner.gaussians) == len(counts):
            pairs = list(zip(learner.gaussians, counts.tolist(), strict=True))
            factors = torch.cat([gaussian.factor * (count - 1) ** 0.5 for gaussian, count in pairs])
            return torch.stack([gaussian.mean for gaussian, _ in pairs]), factors.T @ factors
        case NearestClassMean():
            return learner.means, None
    return None
