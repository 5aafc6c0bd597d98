"""This project's own method: a blend of class shapes and text scores that tunes itself. docs/auto.md explains it."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.incremental.auto.blend import held_out_folds, update_weights
from rapf.incremental.auto.shapes import MOST_DIRECTIONS, Shapes, Whitened, direction_counts
from rapf.incremental.learner import Learner
from rapf.incremental.moments import grown
from rapf.incremental.task import Task

_FIRST_WEIGHTS = {"angle": 12.0, "distance": 0.0, "spread": 0.0, "text": 75.0}  # until there are rows to hold out
_FIRST_DOUBT = 30.0  # their standard deviation


class Auto(Learner):
    """It has no parameters. Its scores are logits."""

    merges = True
    uses_text = "aligned"

    def __init__(self) -> None:
        # The first four are the fields of Shapes. Text is [classes, width]: unit rows, or zeros where none is aligned.
        self.counts, self.means, self.scatter, self.directions, self.text = (
            torch.empty(0, device=self.device) for _ in range(5)
        )
        self.weights = torch.tensor([*_FIRST_WEIGHTS.values()], device=self.device)
        self.weight_precision = torch.eye(len(self.weights), device=self.device) / _FIRST_DOUBT**2

    def learn(self, task: Task) -> None:
        u, places, labels = normalize(task.x), task.y.new_tensor(task.classes), task.y
        classes, width = task.classes_so_far, u.shape[1]
        text = grown(self.text, classes, width)
        if task.aligned and task.text is not None:
            text[places] = task.text

        # Ranks follow the full counts in every fold, so that the folds' classes are like the final ones.
        totals = grown(self.counts, classes).long() + labels.bincount(minlength=classes)
        ranks, before = direction_counts(totals), self._shapes()
        start = u.new_tensor(task.random("directions").standard_normal((width, 2 * MOST_DIRECTIONS)))
        terms, truth = [], []
        for rows in held_out_folds(labels.cpu().numpy(), totals.cpu().numpy(), task.random("folds")):
            held = torch.zeros_like(labels, dtype=torch.bool)
            held[rows] = True
            terms.append(_terms(Whitened(before.with_rows(u[~held], labels[~held], ranks, start)), text, u[held]))
            truth.append(labels[held])

        after = before.with_rows(u, labels, ranks, start)
        figures = self._tune(torch.cat(terms), torch.cat(truth), places) if terms else {"held_out_rows": 0.0}
        self.counts, self.means, self.scatter = after.counts, after.means, after.scatter
        self.directions, self.text = after.directions, text
        vars(self).pop("_whitened", None)
        task.figures |= figures | {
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

    def scores(self, x: Tensor) -> Tensor:
        """Eq. 4."""
        return _terms(self._whitened, self.text, normalize(x)) @ self.weights

    def _shapes(self) -> Shapes:
        return Shapes(self.counts, self.means, self.scatter, self.directions)

    @cached_property
    def _whitened(self) -> Whitened:
        return Whitened(self._shapes())

    def trained_weights(self) -> int:
        return len(self.weights)

    def caveat(self) -> str:
        return "auto is this project's own method, not the paper's."


def _terms(whitened: Whitened, text: Tensor, u: Tensor) -> Tensor:
    """Return [rows, classes, 4] terms. Text counts only if every class has it, or it would favour those that do."""
    return torch.stack([*whitened.terms(u), u @ (text * text.any(dim=1).all()).T], dim=2)
