"""Gaussians, text and wide ridge regressions, blended by held-out evidence. docs/wide.md explains each step."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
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
from rapf.incremental.wide.blend import COARSE_PRIORS, PRIORS, SHAPE_TERMS, Blend
from rapf.incremental.wide.regression import COLUMNS, Regression, Scaling
from rapf.incremental.wide.text import TextTerms, emphasis, sharpness, trust_in

_MOST_HELD_OUT = 1000  # rows of a task
_PEERS = 1.2  # an older class is a held-out row's rival if neither has so many times the other's rows
_HANDICAP = 0.25  # a class of n rows that lends one looks less sure beside older ones, by this over n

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
        def empty(kind: Any) -> Any:
            return kind(*(torch.empty(0, device=self.device) for _ in fields(kind)))

        # The parts for layers and views stay empty unless tasks bring those.
        self.gaussians: Gaussians = empty(Gaussians)
        self.views_gaussians: Gaussians = empty(Gaussians)
        self.layers_gaussians: Gaussians = empty(Gaussians)
        self.scaling: Scaling = empty(Scaling)
        self.layers_scaling: Scaling = empty(Scaling)
        self.regression: Regression = empty(Regression)
        self.layers_regression: Regression = empty(Regression)
        self.text = torch.empty(0, device=self.device)  # [classes, width]: unit rows, or zeros where none is aligned
        self.evidence, self.scale_evidence, self.coarse_evidence = (
            torch.zeros(len(priors), len(priors) + 1, device=self.device) for priors in (PRIORS, PRIORS, COARSE_PRIORS)
        )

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
        terms = self._learn_gaussians(task, layers, masks)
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
            is_own = task.y.bincount(minlength=task.classes_so_far) > 0
            self._tune(terms, [task.y[fold] for fold in folds], is_own, old_rows / (old_rows + len(task.y)))
        task.figures |= {f"{name}_weight": weight for name, weight in self._weights[0].items()}

    @one_thread()  # the result is then the same for any number of workers
    def _learn_gaussians(self, task: Task, layers: Tensor | None, masks: list[Tensor]) -> Terms:
        """Return the held-out rows' terms, fold after fold."""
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

        found = []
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
        return {name: torch.cat([terms[name] for terms in found]) for name in found[0]} if found else {}

    @one_thread()
    def _tune(self, terms: Terms, folds: list[Tensor], is_own: Tensor, kept: float) -> None:
        """`folds` are labels. Earlier evidence is about a smaller classifier, so only the fraction `kept` counts."""
        terms, labels, counts = _with_angles(terms), torch.cat(folds), self.gaussians.counts
        whole = counts[labels]
        left = whole - torch.cat([fold.bincount()[fold] for fold in folds])
        fine, coarse = self._blends(float((left / whole).mean()))

        # Every held-out row is of this task. Against larger classes, the fit would reward favouring small ones.
        rivals = is_own | _are_peers(left, counts)
        self.evidence = fine.with_rows(kept * self.evidence, terms, labels, rivals)
        self.coarse_evidence = coarse.with_rows(kept * self.coarse_evidence, terms, labels, rivals)

        # With few rows, that leaves only the task's own classes, which say little of how sure to be among all.
        rivals = rivals | _are_peers(whole, counts)
        handicap = 1 + _HANDICAP * (rivals & ~is_own).sum(dim=1) / (rivals.sum(dim=1) * whole)
        terms = {name: term / handicap[:, None] for name, term in terms.items()}
        self.scale_evidence = fine.scale_with_rows(self.evidence, kept * self.scale_evidence, terms, labels, rivals)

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
        return [name for name in PRIORS if not name.startswith(tuple(absent))]

    def _blends(self, fraction: float = 1.0) -> tuple[Blend, Blend]:
        """Return the fine and the coarse blend, for classes with this fraction of their rows."""
        present = self._present()
        trust = trust_in(self.text, self.gaussians.means) if self._text_terms else 0.0
        rows = fraction * float(self.gaussians.counts.log().mean().exp())
        return Blend(PRIORS, present, rows, trust), Blend(COARSE_PRIORS, present, rows, trust)

    @cached_property
    @one_thread()
    def _weights(self) -> tuple[dict[str, float], dict[str, float]]:
        fine, coarse = self._blends()
        factor, known = fine.scale(self.evidence, self.scale_evidence), self.gaussians
        if self._text_terms and known.counts.max() == 1:  # no row was held out, but zero-shot has seen none
            factor = sharpness(self.text, known.means) ** trust_in(self.text, known.means)
        weights = {name: factor * weight for name, weight in fine.weights(self.evidence).items()}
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
        """Each array of a part is named PART.ARRAY."""
        state = super().state()
        for name in self._parts():
            part = state.pop(name)
            state |= {f"{name}.{field.name}": getattr(part, field.name) for field in fields(part)}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for name, kind in self._parts().items():
            state[name] = kind(*(state.pop(f"{name}.{field.name}") for field in fields(kind)))
        super().restore(state)

    def _parts(self) -> dict[str, Any]:
        return {name: type(part) for name, part in super().state().items() if not isinstance(part, Tensor)}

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


def _are_peers(rows: Tensor, counts: Tensor) -> Tensor:
    """Return a [rows, classes] mask of the classes that have about so many rows."""
    ratios = counts / rows[:, None]
    return (ratios < _PEERS) & (ratios > 1 / _PEERS)


def _shape_terms(whitened: Whitened, u: Tensor, prefix: str = "") -> Terms:
    """The angle is left as a cosine, which is what the correction for small classes needs."""
    return {prefix + name: term for name, term in zip(SHAPE_TERMS, whitened.terms(u), strict=True)}


def _gains(with_views: Whitened, u: Tensor, plain: Terms) -> Terms:
    """Return what the views change in each term."""
    return {f"views_{name}": term - plain[name] for name, term in _shape_terms(with_views, u).items()}


def _with_angles(terms: Terms) -> Terms:
    return terms | {name: angle(terms[name]) for name in ("angle", "layers_angle") if name in terms}


def _blended(weights: Mapping[str, float], terms: Terms) -> Tensor:
    terms = _with_angles(terms)
    return torch.stack([weight * terms[name] for name, weight in weights.items()]).sum(dim=0)
