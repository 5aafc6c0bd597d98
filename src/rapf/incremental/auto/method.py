"""This project's own method: a blend of class shapes and text scores that tunes itself. docs/methods.md explains it."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from rapf.cache.embeddings import Floats
from rapf.devices import by_blocks, one_thread
from rapf.incremental.learner import Diagnosis, History, Learner, Task
from rapf.incremental.shapes import (
    Addition,
    Shapes,
    Whitened,
    angle,
    class_sizes,
    fold_masks,
    with_rows_moved,
    without_classes,
    without_rows,
)
from rapf.incremental.statistics import ClassSizes, ClassStatistics, fitted_fraction, other_classes, padded

_PRIOR_WEIGHTS = {"angle": 12.0, "distance": 0.0, "spread": 0.0, "text": 75.0}  # the prior's mean
_PRIOR_STD = 30.0
_LEANING_ON_TEXT = [3.5, 0.0, 0.0, 100.0]  # the weights while no row can be held out
_MISLED = 0.8  # wrong labels shrink the logits, and right ones seldom take them below this fraction


class Auto(Learner):
    """It has no parameters. Its scores are logits."""

    merges = True
    takes_names = True
    takes_weights = True
    uses_text = "aligned"
    version = 2
    stored_arrays = "counts", "means", "scatter", "directions", "text", "weights", "weight_precision", "evidence"

    def __init__(self) -> None:
        # The fields of Shapes, with packed directions; the [width, width] scatter within classes; and
        # [classes, width] text: unit rows, or zeros where none is aligned.
        self.counts, self.means, self.scatter, self.directions, self.text = (
            torch.empty(0, device=self.device) for _ in range(5)
        )
        self.weights, self.weight_precision = _prior(self.device)
        # The prior, then a Laplace approximation of each task's likelihood of the weights. They sum to the posterior.
        self.evidence = _natural(self.weights, self.weight_precision)[None]

    @one_thread()  # the weights are then the same for any number of workers
    def learn(self, task: Task) -> None:
        u = normalize(task.x)
        text = padded(self.text, task.classes_so_far, u.shape[1])
        if task.aligned and task.text is not None:
            text[task.classes] = task.text

        added = Addition(self.shapes(), self.scatter, task, u, task.y, task.weights)
        folds = fold_masks(task, self.counts)
        terms = [_terms(added.without(held)[1], text, u[held]) for held in folds]
        held_out = [held.nonzero()[:, 0] for held in folds]

        self.keep(added.shapes, added.scatter, text)
        self._whitened = added.whitened
        self.evidence = padded(self.evidence, len(self.evidence) + 1, 4, 5)
        metrics = self._tune(torch.cat(terms, dim=1), task, torch.cat(held_out)) if terms else {"held_out_rows": 0.0}
        task.figures |= metrics | {
            f"{name}_weight": weight
            for name, weight in zip(_PRIOR_WEIGHTS, self._weights_in_use().tolist(), strict=True)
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
        self.evidence[1 + number] *= 1 - share
        posterior = self.evidence.sum(dim=0)
        self.weights, self.weight_precision = _mode(posterior), posterior[:, :-1].contiguous()

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        return ClassStatistics(self.means, is_unit=True, scatter=self.scatter, text=self.text)

    def shapes(self) -> Shapes:
        return Shapes.unpacked(self.counts, self.means, self.directions)

    def keep(self, shapes: Shapes, scatter: Tensor, text: Tensor) -> None:
        """Make these the classes that it knows."""
        self.counts, self.means, self.directions = shapes.counts, shapes.means, shapes.packed_directions()
        self.scatter, self.text = scatter, text
        for stale in "_whitened", "_sizes":
            vars(self).pop(stale, None)

    def _tune(self, terms: Tensor, task: Task, rows: Tensor) -> dict[str, float]:
        """Fit the weights to the [4, rows, classes so far] terms of the task's held-out `rows`."""
        labels, places = task.y[rows], task.y.unique()
        # No held-out row belongs to an older class. Against those, the fit would reward whatever favours new ones.
        rivals = places if len(places) > 1 else self.counts.nonzero()[:, 0]
        contest = _with_angle(terms[:, :, rivals]).permute(1, 2, 0).contiguous()
        truth, before = torch.searchsorted(rivals, labels), _natural(self.weights, self.weight_precision)
        self.weights, self.weight_precision = update_weights(
            self.weights, self.weight_precision, contest, truth, task.weights_of(rows)
        )
        after = _natural(self.weights, self.weight_precision)
        self.evidence[-1] = _task_evidence(before, after, contest, truth)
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
            return sizes.fair(fine, coarse=angle_weight * angle(sizes.corrected(cosine, text)) + text_weight * text)

        return blend

    def _weights_in_use(self) -> Tensor:
        if not _all_have(self.text):
            return self.weights
        return self.weights.new_tensor(_LEANING_ON_TEXT).lerp(self.weights, fitted_fraction(self.counts))

    @cached_property
    @one_thread()
    def _sizes(self) -> ClassSizes | None:
        return class_sizes(self.shapes(), self.scatter, self._whitened, self.text if _all_have(self.text) else None)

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


def _with_angle(terms: Tensor) -> Tensor:
    return torch.cat([angle(terms[:1]), terms[1:]])


def fewer_weights(weights: Tensor, precision: Tensor, kept: list[int]) -> Tensor:
    """Return the weights with which the `kept` terms alone come closest to the whole blend."""
    best: Tensor = torch.linalg.solve(precision[kept][:, kept], precision[kept] @ weights)
    return best.clamp(min=0)


def update_weights(
    weights: Tensor, precision: Tensor, terms: Tensor, labels: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Update a Gaussian posterior over [k] weights, none below 0, from held-out [rows, classes, k] terms (eq. 5).

    Each class counts alike. The loss's Hessian joins the [k, k] precision, which carries these rows to later tasks.
    """
    from scipy.optimize import minimize  # slow to import, and the other methods do without it

    terms, labels = terms.cpu().double(), labels.cpu()
    before, prior_precision = weights.cpu().double(), precision.cpu().double()
    balance = torch.ones(len(labels), dtype=torch.float64) if row_weights is None else row_weights.cpu().double()
    balance = balance / labels.bincount(balance)[labels]
    balance /= balance.mean()
    own = terms[torch.arange(len(labels)), labels]

    def objective(values: Floats) -> tuple[float, Floats]:
        tried = torch.tensor(values)
        logits, pull = terms @ tried, prior_precision @ (tried - before)
        loss = balance @ cross_entropy(logits, labels, reduction="none") + (tried - before) @ pull / 2
        expected = (logits.softmax(dim=1)[:, None] @ terms)[:, 0]
        return float(loss), (balance @ (expected - own) + pull).numpy()

    bounds = [(0, None)] * len(weights)
    after = torch.tensor(minimize(objective, before.numpy(), jac=True, method="L-BFGS-B", bounds=bounds).x)
    probabilities = (terms @ after).softmax(dim=1)
    centred = terms - probabilities[:, None] @ terms
    hessian = (centred * (probabilities * balance[:, None])[:, :, None]).flatten(0, 1).T @ centred.flatten(0, 1)
    return after.to(weights), (prior_precision + hessian).to(precision)


def _natural(weights: Tensor, precision: Tensor) -> Tensor:
    """Return the natural parameters [L, L w] of a Gaussian over the weights. In this form, evidence adds up."""
    return torch.cat([precision, (precision @ weights)[:, None]], dim=1)


def _mode(natural: Tensor) -> Tensor:
    """Return the likeliest weights, none below 0."""
    from scipy.optimize import nnls  # slow to import

    precision, shift = natural.cpu().double()[:, :-1], natural.cpu().double()[:, -1]
    root = torch.linalg.cholesky(precision)
    return natural.new_tensor(nnls(root.T.numpy(), torch.linalg.solve(root, shift).numpy())[0])


def _prior(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the weights' mean and precision before any task."""
    weights = torch.tensor([*_PRIOR_WEIGHTS.values()], device=device)
    return weights, torch.eye(len(weights), device=device) / _PRIOR_STD**2


def _task_evidence(before: Tensor, after: Tensor, terms: Tensor, labels: Tensor) -> Tensor:
    """Return one task's likelihood of the weights, given the posterior `before` and `after` its held-out terms.

    That is the difference of the two, but only near the weights that it led to. If earlier tasks held those far below
    what this task asks for, as wrong labels do, the task is fitted again from the prior.
    """
    prior = _natural(*_prior(after.device))
    alone = prior + after - before
    fitted, asked_for, precision = _mode(after), _mode(alone), alone[:, :-1]
    if fitted @ precision @ fitted >= _MISLED**2 * (asked_for @ precision @ asked_for):
        return after - before
    return _natural(*update_weights(*_prior(after.device), terms, labels)) - prior
