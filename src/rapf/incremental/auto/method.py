"""This project's own method: a blend of class shapes and text scores that tunes itself. docs/auto.md explains it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.devices import by_blocks, one_thread
from rapf.incremental.auto.blend import held_out_folds, update_weights
from rapf.incremental.auto.shapes import MOST_DIRECTIONS, Shapes, Whitened, direction_counts
from rapf.incremental.learner import Learner
from rapf.incremental.moments import add_rows, grown
from rapf.incremental.task import Task

_FIRST_WEIGHTS = {"angle": 12.0, "distance": 0.0, "spread": 0.0, "text": 75.0}  # until there are rows to hold out
_FIRST_DOUBT = 30.0  # their standard deviation
_FEW_ROWS = 0.25  # of the width: a fold of fewer rows is quicker to take out of the whitening than to whiten anew


class Auto(Learner):
    """It has no parameters. Its scores are logits."""

    merges = True
    uses_text = "aligned"
    version = 2

    def __init__(self) -> None:
        # The fields of Shapes, with packed directions; the [width, width] scatter within classes; and
        # [classes, width] text: unit rows, or zeros where none is aligned.
        self.counts, self.means, self.scatter, self.directions, self.text = (
            torch.empty(0, device=self.device) for _ in range(5)
        )
        self.weights = torch.tensor([*_FIRST_WEIGHTS.values()], device=self.device)
        self.weight_precision = torch.eye(len(self.weights), device=self.device) / _FIRST_DOUBT**2

    @one_thread()  # the weights are then the same for any number of workers
    def learn(self, task: Task) -> None:
        u, places, labels = normalize(task.x), task.y.new_tensor(sorted(task.classes)), task.y
        classes, width = task.classes_so_far, u.shape[1]
        text = grown(self.text, classes, width)
        if task.aligned and task.text is not None:
            text[task.classes] = task.text

        # Ranks follow the full counts in every fold, so that the folds' classes are like the final ones.
        counts = grown(self.counts, classes)
        totals = counts.long() + labels.bincount(minlength=classes)
        ranks = direction_counts(totals)
        directions = self.shapes().directions if len(self.counts) else self.directions
        known = Shapes(counts, grown(self.means, classes, width), grown(directions, classes, int(ranks.max()), width))
        # Only the task's own classes change. `own` numbers them from 0.
        before, own, ranks = known.at(places), torch.searchsorted(places, labels), ranks[places]
        start = u.new_tensor(task.random("directions").standard_normal((width, 2 * MOST_DIRECTIONS)))
        learned, deviations = before.with_rows(u, own, ranks, start)
        after, scatter = known.replaced(places, learned), self._scatter_with(deviations)
        whitened = Whitened.of(after, scatter)

        terms, truth = [], []
        for rows in held_out_folds(labels.cpu().numpy(), totals.cpu().numpy(), task.random("folds")):
            held = torch.zeros_like(labels, dtype=torch.bool)
            held[rows] = True
            left, deviations = before.with_rows(u[~held], own[~held], ranks, start)
            if len(rows) < _FEW_ROWS * width:
                _, _, lost = add_rows(left.counts, left.means, u[held], own[held])
                fold = whitened.without(lost, places, learned, left)
            else:
                fold = Whitened.of(known.replaced(places, left), self._scatter_with(deviations))
            terms.append(torch.stack(_terms(fold, text, u[held]), dim=2))
            truth.append(labels[held])

        figures = self._tune(torch.cat(terms), torch.cat(truth), places) if terms else {"held_out_rows": 0.0}
        self.keep(after, scatter, text)
        self._whitened = whitened
        task.figures |= figures | {
            f"{name}_weight": weight for name, weight in zip(_FIRST_WEIGHTS, self.weights.tolist(), strict=True)
        }

    def shapes(self) -> Shapes:
        return Shapes.unpacked(self.counts, self.means, self.directions)

    def keep(self, shapes: Shapes, scatter: Tensor, text: Tensor) -> None:
        """Make these the classes that it knows."""
        self.counts, self.means, self.directions = shapes.counts, shapes.means, shapes.packed_directions()
        self.scatter, self.text = scatter, text
        vars(self).pop("_whitened", None)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if self.directions.ndim == 3:  # version 1 padded them
            self.directions = Shapes(self.counts, self.means, self.directions).packed_directions()

    def _scatter_with(self, deviations: Tensor) -> Tensor:
        width = deviations.shape[1]
        return grown(self.scatter, width, width).addmm_(deviations.T, deviations)

    def _tune(self, terms: Tensor, labels: Tensor, places: Tensor) -> dict[str, float]:
        """Fit the weights to the [rows, classes so far, 4] terms of held-out rows of the classes at `places`."""
        # No held-out row belongs to an older class. Against those, the fit would reward whatever favours new ones.
        rivals = places if len(places) > 1 else torch.arange(terms.shape[1], device=self.device)
        self.weights, self.weight_precision = update_weights(
            self.weights, self.weight_precision, terms[:, rivals], torch.searchsorted(rivals, labels)
        )
        right = (terms @ self.weights).argmax(dim=1) == labels
        return {"held_out_rows": len(labels), "held_out_accuracy": 100 * float(right.float().mean())}

    def scores(self, x: Tensor) -> Tensor:
        """Eq. 4."""
        whitened = self._whitened

        def blend(rows: Tensor) -> Tensor:
            terms = torch.stack(_terms(whitened, self.text, normalize(rows)))
            return torch.einsum("t,trc->rc", self.weights, terms)

        return by_blocks(blend, x)

    @cached_property
    def _whitened(self) -> Whitened:
        return Whitened.of(self.shapes(), self.scatter)

    def trained_weights(self) -> int:
        return len(self.weights)

    def caveat(self) -> str:
        return "auto is this project's own method, not the paper's."


def _terms(whitened: Whitened, text: Tensor, u: Tensor) -> list[Tensor]:
    """Return four [rows, classes] terms. Text counts only if every class has it, or it would favour those that do."""
    return [*whitened.terms(u), u @ text.T if text.norm(dim=1).all() else u.new_zeros(len(u), len(text))]
