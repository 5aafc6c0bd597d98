"""This project's own method: a blend of class shapes and text scores that tunes itself. docs/auto.md explains it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.incremental.auto.blend import held_out_folds, update_weights
from rapf.incremental.auto.shapes import MOST_DIRECTIONS, Shapes, Whitened, direction_counts
from rapf.incremental.learner import Learner
from rapf.incremental.moments import grown

_FIRST_WEIGHTS = {"angle": 12.0, "distance": 0.0, "spread": 0.0, "text": 75.0}  # until there are rows to hold out
_FIRST_DOUBT = 30.0  # their standard deviation


@dataclass(kw_only=True, eq=False)
class Auto(Learner):
    """It has no parameters. Its scores are logits."""

    merges = True

    def __post_init__(self) -> None:
        super().__post_init__()
        # The first four are the fields of Shapes. Text is [classes, width]: unit rows, or zeros where none is aligned.
        self.counts, self.means, self.scatter, self.directions, self.text = (
            torch.empty(0, device=self.device) for _ in range(5)
        )
        self.weights = torch.tensor([*_FIRST_WEIGHTS.values()], device=self.device)
        self.weight_precision = torch.eye(len(self.weights), device=self.device) / _FIRST_DOUBT**2
        self._whitened: Whitened | None = None  # made from the state when it is first needed

    def _learn(self, task: Embeddings) -> dict[str, float]:
        u, places, labels = normalize(self._tensor(task.features)), self._places(task), self._labels(task)
        classes, width = max(len(self.ids), int(places.max()) + 1), u.shape[1]
        text = grown(self.text, classes, width)
        if task.backbone.aligned and task.text is not None:
            text[places] = self._unit_text(task)

        # Ranks follow the full counts in every fold, so that the folds' classes are like the final ones.
        totals = grown(self.counts, classes).long() + labels.bincount(minlength=classes)
        ranks, before = direction_counts(totals), self._shapes()
        start = self._tensor(self._random("directions").standard_normal((width, 2 * MOST_DIRECTIONS)))
        terms, truth = [], []
        for rows in held_out_folds(task.labels, totals[places].cpu().numpy(), self._random("folds")):
            held = torch.zeros_like(labels, dtype=torch.bool)
            held[rows] = True
            terms.append(_terms(Whitened(before.with_rows(u[~held], labels[~held], ranks, start)), text, u[held]))
            truth.append(labels[held])

        after = before.with_rows(u, labels, ranks, start)
        figures = self._tune(torch.cat(terms), torch.cat(truth), places) if terms else {"held_out_rows": 0.0}
        self.counts, self.means, self.scatter = after.counts, after.means, after.scatter
        self.directions, self.text, self._whitened = after.directions, text, None
        return figures | {
            f"{name}_weight": weight for name, weight in zip(_FIRST_WEIGHTS, self.weights.tolist(), strict=True)
        }

    def _tune(self, terms: Tensor, labels: Tensor, places: Tensor) -> dict[str, float]:
        """Fit the weights to the [rows, classes so far, 4] terms of held-out rows of the classes at `places`."""
        # No held-out row belongs to an older class. Against those, the fit would reward whatever favours new ones.
        rivals = places.sort().values if len(places) > 1 else torch.arange(terms.shape[1], device=self.device)
        self.weights, self.weight_precision = update_weights(
            self.weights, self.weight_precision, terms[:, rivals], torch.searchsorted(rivals, labels)
        )
        right = (terms @ self.weights).argmax(dim=1) == labels
        return {"held_out_rows": len(labels), "held_out_accuracy": 100 * float(right.float().mean())}

    def _scores(self, x: Tensor) -> Tensor:
        """Eq. 4."""
        self._whitened = self._whitened or Whitened(self._shapes())
        return _terms(self._whitened, self.text, normalize(x)) @ self.weights

    def _shapes(self) -> Shapes:
        return Shapes(self.counts, self.means, self.scatter, self.directions)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self._whitened = None

    def trained_weights(self) -> int:
        return len(self.weights)

    def caveat(self) -> str:
        return "auto is this project's own method, not the paper's."


def _terms(whitened: Whitened, text: Tensor, u: Tensor) -> Tensor:
    """Return [rows, classes, 4] terms. Text counts only if every class has it, or it would favour those that do."""
    return torch.stack([*whitened.terms(u), u @ (text * text.any(dim=1).all()).T], dim=2)
