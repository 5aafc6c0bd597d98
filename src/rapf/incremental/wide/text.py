"""Three ways for aligned text to score a row. They need only the classes' means, so old classes count like new ones."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.shapes import Shapes, Whitened, angle
from rapf.incremental.statistics import text_margin

_NAME_ROWS = 3.0  # a class's name counts as so many of its rows
_OFF_TEXT = 0.4  # how much is left of a direction in which no names differ
_USUAL_SCALE = 118.0  # of the zero-shot logits, on the sets that the priors were chosen on
_FULL_TRUST = 0.7  # CLIP's text margin is above this fraction of the most that it can be


def emphasis(text: Tensor) -> Tensor:
    """Return a [width, width] map that keeps the directions in which names differ, and shrinks the others."""
    centred, identity = text - text.mean(dim=0), torch.eye(text.shape[1], device=text.device)
    scatter = centred.T @ centred
    scatter *= min(len(text), 100) / (0.3 * scatter.trace().clamp(min=1e-9))
    return identity - (1 - _OFF_TEXT) * torch.cholesky_inverse(torch.linalg.cholesky(identity + scatter))


def trust_in(text: Tensor, means: Tensor) -> float:
    """Return, from 0 to 1, how well the names match their classes' means. No row need be held out for this."""
    every = torch.ones(len(text), dtype=torch.bool, device=text.device)
    _, trust = text_margin(means - means.mean(dim=0), text, every)
    return min(1.0, trust / (_FULL_TRUST * (1 - 1 / len(text)))) if len(text) > 1 else 1.0


def sharpness(text: Tensor, rows: Tensor) -> float:
    """Return the factor that calibrates zero-shot on one row of each class, over what is usual for CLIP."""
    factors, logits = 2 ** torch.linspace(-1, 1, 33, device=text.device), _USUAL_SCALE * rows @ text.T
    losses = torch.stack([-(factor * logits).log_softmax(dim=1).diagonal().sum() for factor in factors])
    return float(factors[(losses + 8 * factors.log().square()).argmin()])  # few classes leave it near 1


@dataclass(frozen=True, eq=False)
class TextTerms:
    text: Tensor  # [classes, width], unit rows
    emphasis: Tensor
    whitened: Whitened
    prototypes: Tensor  # [classes, whitened width], unit rows
    correction: Tensor  # [width, classes]
    offsets: Tensor  # [classes]

    @staticmethod
    def of(text: Tensor, emphasis: Tensor, shapes: Shapes, whitened: Whitened) -> "TextTerms":
        means, names = shapes.means - whitened.centre, text - text.mean(dim=0)
        slope = ((means * names).sum() / names.square().sum().clamp(min=1e-9)).clamp(min=0)
        pulled = means + slope * names * (_NAME_ROWS / shapes.counts[:, None])
        prototypes = normalize(whitened.whiten(pulled @ emphasis))

        # What an adapter learns first: zero-shot's errors on the means, regressed on the means, move the names.
        logits, names = CLIP_SCALE * shapes.means @ text.T, normalize(names)
        errors = names - logits.softmax(dim=1) @ names
        scatter = means.T @ means
        scatter.diagonal().add_(4 * scatter.trace() / (len(means) * shapes.counts.mean().sqrt()) + 1e-9)
        correction = torch.cholesky_solve(means.T @ errors @ names.T, torch.linalg.cholesky(scatter))
        # A name that attracts more than its one class's worth of rows is marked down.
        attracted = (logits / 2).softmax(dim=1).sum(dim=0)
        return TextTerms(text, emphasis, whitened, prototypes, 10 * correction, -((attracted + 1) / 2).log())

    def __call__(self, u: Tensor) -> dict[str, Tensor]:
        """Return each [rows, classes] term of unit rows."""
        centred = u - self.whitened.centre
        return {
            "text": u @ self.text.T,
            "prototype": angle(normalize(self.whitened.whiten(centred @ self.emphasis)) @ self.prototypes.T),
            "correction": centred @ self.correction + self.offsets,
        }
