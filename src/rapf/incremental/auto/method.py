"""This project's own method: a blend of class shapes and text scores that tunes itself. docs/auto.md explains it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.devices import by_blocks, one_thread
from rapf.incremental.auto.blend import fewer_weights, held_out_folds, update_weights
from rapf.incremental.auto.evidence import belief_of, discounted, evidence_of, weights_of
from rapf.incremental.auto.forgetting import with_rows_moved, without_classes, without_rows
from rapf.incremental.auto.shapes import MOST_DIRECTIONS, Shapes, Whitened, direction_counts
from rapf.incremental.class_sizes import ClassSizes, are_unequal, fitted_share
from rapf.incremental.learner import Diagnosis, History, Learner
from rapf.incremental.moments import add_rows, class_counts, freedom_of, grown
from rapf.incremental.task import Task
from rapf.incremental.unlearning import other_classes

_FIRST_WEIGHTS = {"angle": 12.0, "distance": 0.0, "spread": 0.0, "text": 75.0}  # where the fit starts
_FIRST_DOUBT = 30.0  # their standard deviation
_LEANING_ON_TEXT = [3.5, 0.0, 0.0, 100.0]  # the weights while no row can be held out
_FEW_ROWS = 0.25  # of the width: a fold of fewer rows is quicker to take out of the whitening than to whiten anew


class Auto(Learner):
    """It has no parameters. Its scores are logits."""

    merges = True
    takes_names = True
    takes_weights = True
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
        self._first_belief = belief_of(self.weights, self.weight_precision)
        self.evidence = self._first_belief[None]  # where the weights start, and then what each task tells of them
        self.allows_for_size = False  # so an older model answers as it did, until its next task

    @one_thread()  # the weights are then the same for any number of workers
    def learn(self, task: Task) -> None:
        u, places, labels = normalize(task.x), task.y.unique(), task.y
        classes, width = task.classes_so_far, u.shape[1]
        text = grown(self.text, classes, width)
        if task.aligned and task.text is not None:
            text[task.classes] = task.text

        # Ranks follow the full counts in every fold, so that the folds' classes are like the final ones.
        counts = grown(self.counts, classes)
        ranks = direction_counts(counts + class_counts(labels, task.weights, classes))
        directions = self.shapes().directions if len(self.counts) else self.directions
        known = Shapes(counts, grown(self.means, classes, width), grown(directions, classes, int(ranks.max()), width))
        # Only the task's own classes change. `own` numbers them from 0.
        before, own, ranks = known.at(places), torch.searchsorted(places, labels), ranks[places]
        start = u.new_tensor(task.random("directions").standard_normal((width, 2 * MOST_DIRECTIONS)))
        learned, deviations = before.with_rows(u, own, ranks, start, task.weights)
        after, scatter = known.replaced(places, learned), self._scatter_with(deviations)
        whitened = Whitened.of(after, scatter)

        terms, held_out = [], []
        totals = counts.ceil().long() + labels.bincount(minlength=classes)
        for rows in held_out_folds(labels.cpu().numpy(), totals.cpu().numpy(), task.random("folds")):
            held = torch.zeros_like(labels, dtype=torch.bool)
            held[rows] = True
            left, deviations = before.with_rows(u[~held], own[~held], ranks, start, task.weights_of(~held))
            if len(rows) < _FEW_ROWS * width and task.weights is None:
                _, _, lost = add_rows(left.counts, left.means, u[held], own[held])
                fold = whitened.without(lost, places, learned, left)
            else:
                fold = Whitened.of(known.replaced(places, left), self._scatter_with(deviations))
            terms.append(_terms(fold, text, u[held]))
            held_out.append(held.nonzero()[:, 0])

        self.keep(after, scatter, text)
        self._whitened, self.allows_for_size = whitened, True
        self.evidence = grown(self.evidence, len(self.evidence) + 1, 4, 5)
        figures = self._tune(torch.cat(terms, dim=1), task, torch.cat(held_out)) if terms else {"held_out_rows": 0.0}
        task.figures |= figures | {
            f"{name}_weight": weight
            for name, weight in zip(_FIRST_WEIGHTS, self._weights_in_use().tolist(), strict=True)
        }

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        self.keep(*without_rows(self.shapes(), self.scatter, normalize(x), y), self.text)

    def forget_classes(self, classes: list[int]) -> None:
        text = self.text[other_classes(classes, len(self.text))]
        self.keep(*without_classes(self.shapes(), self.scatter, classes), text)

    def merge_classes(self, old: int, into: int) -> None:
        self.keep(*with_rows_moved(self.shapes(), self.scatter, old, into), self.text)
        self.forget_classes([old])

    def discount_task(self, number: int, share: float, history: History) -> None:
        past = self.weights.new_tensor([[figures[f"{name}_weight"] for name in _FIRST_WEIGHTS] for figures in history])
        self.evidence = discounted(self.evidence, number, share, past)
        belief = self.evidence.sum(dim=0)
        self.weights, self.weight_precision = weights_of(belief), belief[:, :-1].contiguous()

    def shapes(self) -> Shapes:
        return Shapes.unpacked(self.counts, self.means, self.directions)

    def keep(self, shapes: Shapes, scatter: Tensor, text: Tensor) -> None:
        """Make these the classes that it knows."""
        self.counts, self.means, self.directions = shapes.counts, shapes.means, shapes.packed_directions()
        self.scatter, self.text = scatter, text
        for stale in "_whitened", "_sizes":
            vars(self).pop(stale, None)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore({"allows_for_size": False} | state)
        if "evidence" not in state:
            self.evidence = belief_of(self.weights, self.weight_precision)[None]
        if self.directions.ndim == 3:  # version 1 padded them
            self.directions = Shapes(self.counts, self.means, self.directions).packed_directions()

    def _scatter_with(self, deviations: Tensor) -> Tensor:
        width = deviations.shape[1]
        return grown(self.scatter, width, width).addmm_(deviations.T, deviations)

    def _tune(self, terms: Tensor, task: Task, rows: Tensor) -> dict[str, float]:
        """Fit the weights to the [4, rows, classes so far] terms of the task's held-out `rows`."""
        labels, places = task.y[rows], task.y.unique()
        # No held-out row belongs to an older class. Against those, the fit would reward whatever favours new ones.
        rivals = places if len(places) > 1 else self.counts.nonzero()[:, 0]
        contest = _with_angle(terms[:, :, rivals]).permute(1, 2, 0).contiguous()
        truth, before = torch.searchsorted(rivals, labels), belief_of(self.weights, self.weight_precision)
        self.weights, self.weight_precision = update_weights(
            self.weights, self.weight_precision, contest, truth, task.weights_of(rows)
        )
        after = belief_of(self.weights, self.weight_precision)
        self.evidence[-1] = evidence_of(self._first_belief, before, after, contest, truth)
        right = self._blend()(terms).argmax(dim=1) == labels
        return {"held_out_rows": len(labels), "held_out_accuracy": 100 * float(right.float().mean())}

    def scores(self, x: Tensor) -> Tensor:
        whitened, blend = self._whitened, self._blend()
        return by_blocks(lambda rows: blend(_terms(whitened, self.text, normalize(rows))), x)

    def _blend(self) -> Callable[[Tensor], Tensor]:
        """Return the function from [4, rows, classes] terms to scores (eq. 4 and 10)."""
        weights, sizes = self._weights_in_use(), self._sizes
        angle_weight, text_weight = fewer_weights(weights, self.weight_precision, kept=[0, 3])

        def blend(terms: Tensor) -> Tensor:
            fine = torch.einsum("t,trc->rc", weights, _with_angle(terms))
            if sizes is None:
                return fine
            cosine, text = terms[0], terms[3]
            return sizes.fair(fine, coarse=angle_weight * _angle(sizes.corrected(cosine, text)) + text_weight * text)

        return blend

    def _weights_in_use(self) -> Tensor:
        if not (self.allows_for_size and _all_have(self.text)):
            return self.weights
        return self.weights.new_tensor(_LEANING_ON_TEXT).lerp(self.weights, fitted_share(self.counts))

    @cached_property
    @one_thread()
    def _sizes(self) -> ClassSizes | None:
        if not (self.allows_for_size and are_unequal(self.counts)):
            return None
        precision = torch.cholesky_inverse(self._whitened.whiten.root)
        factor = 1 / (float(freedom_of(self.counts)) + len(precision))  # of the scatter in eq. 1
        text = self.text if _all_have(self.text) else None
        return ClassSizes.of(self.counts, self.means, text, self.scatter, precision, factor)

    @cached_property
    def _whitened(self) -> Whitened:
        return Whitened.of(self.shapes(), self.scatter)

    def diagnose(self, history: History) -> Diagnosis:
        return Diagnosis(remedy="Check the labels of its classes, and give them more rows.")

    def trained_weights(self) -> int:
        return len(self.weights)

    def caveat(self) -> str:
        return "auto is this project's own method, not the paper's."


def _all_have(text: Tensor) -> bool:
    """Text counts only if every class has it, or it would favour those that do."""
    return bool(text.norm(dim=1).all())


def _terms(whitened: Whitened, text: Tensor, u: Tensor) -> Tensor:
    """Return [4, rows, classes]: the cosine, distance, spread and text terms of unit rows."""
    return torch.stack([*whitened.terms(u), u @ text.T * text.norm(dim=1).all()])


def _angle(cosine: Tensor) -> Tensor:
    """Eq. 3. A bare cosine is overconfident."""
    steep = 4 * cosine
    return (steep + (1 + steep.square()).sqrt()).log() / 4  # asinh, which torch's own takes ten times as long for


def _with_angle(terms: Tensor) -> Tensor:
    return torch.cat([_angle(terms[:1]), terms[1:]])
