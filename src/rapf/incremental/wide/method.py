"""Gaussians, text and wide ridge regressions, blended by held-out evidence. docs/wide.md explains each step."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.devices import by_blocks, one_thread
from rapf.errors import RapfError
from rapf.incremental.learner import Diagnosis, History, Learner, Task
from rapf.incremental.shapes import Addition, Shapes, Whitened, angle, class_sizes, fold_masks
from rapf.incremental.statistics import ClassSizes, ClassStatistics, padded
from rapf.incremental.wide.blend import Blend, Prior
from rapf.incremental.wide.regression import COLUMNS, Regression, Scaling
from rapf.incremental.wide.text import TextTerms, emphasis, sharpness, trust_in

_SHAPE_TERMS = "angle", "distance", "spread"
_PRIORS = {
    "angle": Prior((3, 3, 4, 5), (-2, -2, -2, -4), (6, 17, 15, 0)),
    "distance": Prior((1, 2, 3, 4), (0, 1, 5, 9), (0, 2, 6, 9)),
    "spread": Prior((1, 2, 3, 4), (0, 3, 8, 12), (0, 2, 7, 13)),
    "regression": Prior((0.3, 0.4, 0.7, 1), (0.5, 1, 1.4, 2.6), (2, 0.6, 0.9, 2.6)),
    "crowding": Prior((0.5, 0.5, 0.5, 0.5), (0, 0, 0, 0), (3, 3.5, 2, 0)),
    "text": Prior((15, 15, 15, 15), (88, 68, 44, 10)),
    "prototype": Prior((2, 2, 2, 2), (8.5, 8.5, 6.5, 3)),
    "correction": Prior((0.25, 0.25, 0.25, 0.25), (1.7, 1, 0.5, 0)),
    # Views and layers count for nothing until held-out rows speak for them.
    **{f"{source}_{name}": Prior((0.5, 2, 4, 6)) for source in ("views", "layers") for name in _SHAPE_TERMS},
    "layers_regression": Prior((0.1, 0.5, 1, 1.5)),
}
# Between classes of unlike sizes, only terms that can be made fair to the smaller one are used.
_COARSE_PRIORS = {
    "angle": Prior((4, 4, 4, 4), (3, 12, 21, 24), (15, 23, 28, 28)),
    "text": Prior((15, 15, 15, 15), (115, 85, 58, 30)),
    "correction": Prior((0.25, 0.25, 0.25, 0.25), (2.2, 1.1, 0.5, 0.2)),
}
_MOST_HELD_OUT = 1000  # rows of a task
_PEERS = 1.2  # an older class is a held-out row's rival if neither has so many times the other's rows

Terms = dict[str, Tensor]  # each is [rows, classes so far]


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The classes' shapes, as they are stored."""

    counts: Tensor
    means: Tensor
    directions: Tensor  # packed
    scatter: Tensor

    @staticmethod
    def of(added: Addition) -> "Gaussians":
        return Gaussians(added.shapes.counts, added.shapes.means, added.shapes.packed_directions(), added.scatter)

    def shapes(self) -> Shapes:
        return Shapes.unpacked(self.counts, self.means, self.directions)

    @cached_property
    def whitened(self) -> Whitened:
        return Whitened.of(self.shapes(), self.scatter)


class Wide(Learner):
    """It has no parameters. Its scores are logits."""

    merges = True
    takes_layers = True
    uses_text = "aligned"

    def __init__(self) -> None:
        # The parts for layers and views stay empty unless tasks bring those.
        self.gaussians, self.views_gaussians, self.layers_gaussians = (self._empty(Gaussians) for _ in range(3))
        self.scaling, self.layers_scaling = (self._empty(Scaling) for _ in range(2))
        self.regression, self.layers_regression = (self._empty(Regression) for _ in range(2))
        self.text = torch.empty(0, device=self.device)  # [classes, width]: unit rows, or zeros where none is aligned
        self.evidence, self.coarse_evidence = (
            torch.zeros(len(priors), len(priors) + 1, device=self.device) for priors in (_PRIORS, _COARSE_PRIORS)
        )

    def _empty(self, kind: Any) -> Any:
        return kind(*(torch.empty(0, device=self.device) for _ in fields(kind)))

    def learn(self, task: Task) -> None:
        if not task.number:
            self.scaling = Scaling.of(task.x[:, None], task.random("sketch"))
            if task.layers is not None:
                self.layers_scaling = Scaling.of(task.layers, task.random("sketch of layers"))
        layers = self._checked(task.layers)
        self.text = padded(self.text, task.classes_so_far, task.x.shape[1])
        if task.aligned and task.text is not None:
            self.text[task.classes] = task.text
        for stale in "_text_terms", "_sizes", "_weights":
            vars(self).pop(stale, None)

        old_rows = float(self.gaussians.counts.sum())
        masks = fold_masks(task, self.gaussians.counts, _MOST_HELD_OUT)
        folds = [mask.nonzero()[:, 0] for mask in masks]
        terms, rivals = self._learn_gaussians(task, layers, masks)
        labelled = task.y, self.gaussians.counts, folds
        self.regression, terms["regression"] = self.regression.after(
            self.scaling, self.seed, task.x[:, None], *labelled
        )
        if layers is not None:
            self.layers_regression, terms["layers_regression"] = self.layers_regression.after(
                self.layers_scaling, self.seed, layers, *labelled
            )
        task.figures["held_out_rows"] = sum(map(len, folds))
        if folds:
            self._tune(terms, [task.y[fold] for fold in folds], rivals, old_rows / (old_rows + len(task.y)))
        task.figures |= {f"{name}_weight": weight for name, weight in self._weights[0].items()}

    @one_thread()  # the result is then the same for any number of workers
    def _learn_gaussians(self, task: Task, layers: Tensor | None, masks: list[Tensor]) -> tuple[Terms, Tensor]:
        """Return the held-out rows' terms, fold after fold, and a [rows, classes] mask of the rivals of each."""
        u, y, views, sketch = normalize(task.x), task.y, None, None
        if task.views is not None or len(self.views_gaussians.counts):
            known = self.views_gaussians if len(self.views_gaussians.counts) else self.gaussians
            rows = _with_views(u, task.views)
            each, weights = rows.shape[1], u.new_full(rows.shape[:2], 1 / rows.shape[1]).flatten()
            views = Addition(
                known.shapes(), known.scatter, task, rows.flatten(0, 1), y.repeat_interleave(each), weights
            )
            self.views_gaussians = Gaussians.of(views)
        if layers is not None:
            sketch = by_blocks(lambda rows: self.layers_scaling.sketch(self.layers_scaling(rows)), layers)
            inner = Addition(self.layers_gaussians.shapes(), self.layers_gaussians.scatter, task, sketch, y)
            self.layers_gaussians = Gaussians.of(inner)
        plain = Addition(self.gaussians.shapes(), self.gaussians.scatter, task, u, y)
        self.gaussians = Gaussians.of(plain)

        found, rivals = [], [y.new_zeros(0, task.classes_so_far, dtype=torch.bool)]
        is_own = y.bincount(minlength=task.classes_so_far) > 0
        for held in masks:
            shapes, whitened = plain.without(held)
            terms = _shape_terms(whitened, u[held])
            terms["crowding"] = whitened.crowding.expand_as(terms["angle"])
            if self._text_terms:
                terms |= TextTerms.of(self.text, self._text_terms.emphasis, shapes, whitened)(u[held])
            if views:
                terms |= _gains(views.without(held.repeat_interleave(each))[1], u[held], terms)
            if sketch is not None:
                terms |= _shape_terms(inner.without(held)[1], sketch[held], "layers_")
            found.append(terms)
            # Every held-out row is of this task. Against larger classes, the fit would reward favouring small ones.
            ratios = shapes.counts / shapes.counts[y[held], None]
            rivals.append(is_own | ((ratios < _PEERS) & (ratios > 1 / _PEERS)))
        return {name: torch.cat([terms[name] for terms in found]) for name in found[0]} if found else {}, torch.cat(
            rivals
        )

    @one_thread()
    def _tune(self, terms: Terms, folds: list[Tensor], rivals: Tensor, kept: float) -> None:
        """`folds` are labels. Earlier evidence is about a smaller classifier, so only the fraction `kept` counts."""
        lost = torch.cat([labels.bincount()[labels] / self.gaussians.counts[labels] for labels in folds])
        fine, coarse = self._blends(1 - float(lost.mean()))
        terms, labels = _with_angles(terms), torch.cat(folds)
        self.evidence = fine.with_rows(kept * self.evidence, terms, labels, rivals)
        self.coarse_evidence = coarse.with_rows(kept * self.coarse_evidence, terms, labels, rivals)

    def scores(self, x: Tensor, layers: Tensor | None = None) -> Tensor:
        layers, (fine, coarse), sizes = self._checked(layers), self._weights, self._sizes

        def of_block(places: Tensor) -> Tensor:
            terms = self._terms(x[places], None if layers is None else layers[places])
            scores = _blended(fine, terms)
            if sizes is None:
                return scores
            corrected = sizes.corrected(terms["angle"], terms.get("text", torch.zeros_like(scores)))
            # The regression is fairer to small classes than the Gaussians are, so half the correction is enough.
            return (scores + sizes.fair(scores, _blended(coarse, terms | {"angle": corrected}))) / 2

        return by_blocks(of_block, torch.arange(len(x), device=x.device))

    def _terms(self, x: Tensor, layers: Tensor | None) -> Terms:
        u = normalize(x)
        terms = _shape_terms(self.gaussians.whitened, u)
        terms["crowding"] = self.gaussians.whitened.crowding.expand_as(terms["angle"])
        terms["regression"] = self.regression.term(self.scaling.expand(x[:, None], self.seed))
        if self._text_terms:
            terms |= self._text_terms(u)
        if len(self.views_gaussians.counts):
            terms |= _gains(self.views_gaussians.whitened, u, terms)
        if layers is not None:
            scaling = self.layers_scaling
            terms |= _shape_terms(self.layers_gaussians.whitened, scaling.sketch(scaling(layers)), "layers_")
            terms["layers_regression"] = self.layers_regression.term(scaling.expand(layers, self.seed))
        return terms

    def _checked(self, layers: Tensor | None) -> Tensor | None:
        """Return the layers if the first task had them too. It cannot begin to use them later."""
        expected = self.layers_scaling.centre
        if not len(expected):
            return None
        if layers is None or layers.shape[1:] != expected.shape:
            raise RapfError(
                f"wide has learned from {len(expected)} layers of width {expected.shape[1]}, and these rows do not "
                "have them. Extract them with the same --layers."
            )
        return layers

    def _present(self) -> list[str]:
        """Name the terms that the input so far allows."""
        absent = [] if self._text_terms else ["text", "prototype", "correction"]
        absent += [source for source in ("views", "layers") if not len(getattr(self, f"{source}_gaussians").counts)]
        return [name for name in _PRIORS if not name.startswith(tuple(absent))]

    def _blends(self, fraction: float = 1.0) -> tuple[Blend, Blend]:
        """Return the fine and the coarse blend, for classes with this fraction of their rows."""
        present = self._present()
        trust = trust_in(self.text, self.gaussians.means) if self._text_terms else 0.0
        rows = fraction * float(self.gaussians.counts.log().mean().exp())
        return Blend(_PRIORS, present, rows, trust), Blend(_COARSE_PRIORS, present, rows, trust)

    @cached_property
    @one_thread()
    def _weights(self) -> tuple[dict[str, float], dict[str, float]]:
        fine, coarse = self._blends()
        weights, known = fine.weights(self.evidence), self.gaussians
        if self._text_terms and known.counts.max() == 1:  # no row was held out, but zero-shot has seen none
            factor = sharpness(self.text, known.means) ** trust_in(self.text, known.means)
            weights = {name: factor * weight for name, weight in weights.items()}
        return weights, coarse.weights(self.coarse_evidence)

    @cached_property
    @one_thread()
    def _text_terms(self) -> TextTerms | None:
        if not self.text.norm(dim=1).all():  # text would favour the classes that have it
            return None
        return TextTerms.of(self.text, emphasis(self.text), self.gaussians.shapes(), self.gaussians.whitened)

    @cached_property
    @one_thread()
    def _sizes(self) -> ClassSizes | None:
        known = self.gaussians
        return class_sizes(known.shapes(), known.scatter, known.whitened, self.text if self._text_terms else None)

    def state(self) -> dict[str, Any]:
        """Name each array of a part as PART.ARRAY."""
        state = {}
        for name, part in super().state().items():
            arrays = {f"{name}.{f.name}": getattr(part, f.name) for f in fields(part)} if is_dataclass(part) else None
            state |= arrays or {name: part}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        def rebuilt(name: str, kind: Any) -> Any:
            return kind(*(state[f"{name}.{f.name}"] for f in fields(kind))) if is_dataclass(kind) else state[name]

        super().restore({name: rebuilt(name, type(part)) for name, part in super().state().items()})

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        return ClassStatistics(self.gaussians.means, is_unit=True, scatter=self.gaussians.scatter, text=self.text)

    def extras_used(self) -> tuple[str, ...]:
        return "views", "layers"

    def working_bytes(self) -> int:
        return 6 * 4 * COLUMNS**2

    def trained_weights(self) -> int:
        return self.regression.weights.numel() + self.layers_regression.weights.numel() + len(self._weights[0])

    def diagnose(self, history: History) -> Diagnosis:
        return Diagnosis(remedy="Check the labels of its classes, and give them more rows.")

    def caveat(self) -> str:
        return "wide is this project's own method, not the paper's."


def _with_views(u: Tensor, views: Tensor | None) -> Tensor:
    """Return [rows, 1 + views, width]. Test images are not augmented, so the shift that all views share is undone."""
    if views is None:
        return u[:, None]
    views = normalize(views, dim=2)
    return torch.cat([u[:, None], views + (u.mean(dim=0) - views.mean(dim=(0, 1)))], dim=1)


def _shape_terms(whitened: Whitened, u: Tensor, prefix: str = "") -> Terms:
    """The angle is left as a cosine, which is what the correction for small classes needs."""
    return {prefix + name: term for name, term in zip(_SHAPE_TERMS, whitened.terms(u), strict=True)}


def _gains(with_views: Whitened, u: Tensor, plain: Terms) -> Terms:
    """Return what the views change in each term."""
    return {f"views_{name}": term - plain[name] for name, term in _shape_terms(with_views, u).items()}


def _with_angles(terms: Terms) -> Terms:
    return terms | {name: angle(terms[name]) for name in ("angle", "layers_angle") if name in terms}


def _blended(weights: Mapping[str, float], terms: Terms) -> Tensor:
    terms = _with_angles(terms)
    return torch.stack([weight * terms[name] for name, weight in weights.items()]).sum(dim=0)
