"""A Gaussian for each old class, which is all that RAPF remembers of its rows, and the ways to draw from them."""

import math
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rapf.devices import cpu_fallback, eigh, empty_rows, map_on_threads
from rapf.incremental.scenario import ranks_in_class
from rapf.incremental.statistics import herd
from rapf.parallel import release_memory

Value = TypeVar("Value")

RIDGE = 1e-6  # times a row's mean squared length: the authors' 1e-4 on features of length 10
_NAPA_NEIGHBOURS = 5
_BAND = 128  # rows of a factor
_SPARE_NOISE = 2**18


class Gaussian:
    """N(mean, F'F + across (I - J) + along J), where J = 11'/width projects onto the all-ones direction.

    The ridge and shrinkage add one value on the diagonal and one off it, which is what the last two terms are.
    So a class of few rows needs only a thin F. For a larger class, F is a square factor of the whole covariance.
    """

    def __init__(self, mean: Tensor, factor: Tensor, across: float = 0.0, along: float = 0.0) -> None:
        self.mean, self.factor, self.across, self.along = mean, factor, across, along

    @property
    def factor(self) -> Tensor:
        """F: [rank, width]."""
        return torch.cat([pad(band, (len(self.mean) - band.shape[1], 0)) for band in self._bands])

    @factor.setter
    def factor(self, factor: Tensor) -> None:
        """Keep it in bands of rows. A triangle's leave out their zeros, which saves a third of memory and time."""
        self.rank, self._bands = len(factor), [factor]
        if len(factor) > _BAND and not factor.tril(-1).any():
            self._bands = [factor[top : top + _BAND, top:].clone() for top in range(0, len(factor), _BAND)]

    @property
    def covariance(self) -> Tensor:
        """[width, width], with the ridge and any shrinkage. It is made anew: to change it, assign to it."""
        width, factor = len(self.mean), self.factor
        spread = self.across * torch.eye(width, device=self.mean.device) + (self.along - self.across) / width
        return spread.addmm_(factor.T, factor)

    @covariance.setter
    def covariance(self, covariance: Tensor) -> None:
        variances, axes = (part.to(self.mean) for part in eigh(covariance.cpu()))
        self.factor, self.across, self.along = (axes * variances.clamp(min=0).sqrt()).T, 0.0, 0.0

    @property
    def noise_width(self) -> int:
        return self.rank + (len(self.mean) if self.across or self.along else 0)

    def draw(self, noise: Tensor) -> Tensor:
        """Turn [count, noise_width] standard normal numbers into [count, width] draws."""
        if noise.shape[1] == self.rank:
            draws = self.mean.repeat(len(noise), 1)
        else:
            spread = noise[:, self.rank :]
            draws = torch.add(self.mean, spread.mean(dim=1, keepdim=True), alpha=self.along**0.5 - self.across**0.5)
            draws.add_(spread, alpha=self.across**0.5)
        for number, band in enumerate(self._bands):
            top = number * _BAND
            draws[:, top:].addmm_(noise[:, top : top + len(band)], band)
        return draws


Known = dict[Hashable, Gaussian]  # by the rows that each was fitted on


def mean_variance(rows: Tensor) -> float:
    """Return the mean of the diagonal of the covariance of two or more rows."""
    return float((rows - rows.mean(dim=0)).square().sum()) / (rows.numel() - rows.shape[1])


def fit_gaussian(rows: Tensor, shrink: bool, fallback_variance: float = 0.0) -> Gaussian:
    """Fit a class's [n, width] rows. A single row has no covariance, and gets `fallback_variance` everywhere."""
    n, width = rows.shape
    if rows.nbytes > 1_000_000:  # each class would otherwise leave holes several times the size of its factor
        release_memory()
    mean = rows.mean(dim=0)
    centred = (rows - mean) / max(n - 1, 1) ** 0.5  # the covariance is centred' centred
    on_diagonal, off_diagonal = 0.0, 0.0
    if n == 1:
        on_diagonal = fallback_variance
    elif shrink:
        trace, total = float(centred.square().sum()), float(centred.sum(dim=1).square().sum())
        on_diagonal, off_diagonal = trace / width, (total - trace) / max(width * (width - 1), 1)
    on_diagonal += RIDGE * float(rows.square().sum()) / n

    if n > width:
        covariance = (centred.T @ centred).add_(off_diagonal)
        covariance.diagonal().add_(on_diagonal - off_diagonal)
        lower, failed = torch.linalg.cholesky_ex(covariance)
        if not failed:  # rounding can defeat it where the covariance is singular, and QR below cannot be defeated
            return Gaussian(mean, lower.T.contiguous())
    factor = torch.linalg.qr(centred, mode="r").R
    across, along = on_diagonal - off_diagonal, on_diagonal + (width - 1) * off_diagonal
    return Gaussian(mean, factor.contiguous(), max(across, 0.0), max(along, 0.0))


def fit_gaussians(
    class_rows: Sequence[Tensor],
    variances: list[float],
    sampler: str,
    shrinkage: str,
    exemplars: int = 0,
    known: Known | None = None,
) -> tuple[list[Gaussian], list[float]]:
    """Return these classes' Gaussians, and the mean `variances` of all classes so far that had more than one row.

    The samplers of Table 8 keep no covariance. PASS has a round cloud, with the radius of the first task's classes.
    """

    def of_each(fit: Callable[[Tensor], Value], classes: Sequence[Tensor] = class_rows) -> list[Value]:
        with torch.autocast("cpu", enabled=False):  # a caller's would hold on its own thread only
            return map_on_threads(fit, classes, classes[0].device) if classes else []

    if sampler == "exemplars":
        return of_each(lambda rows: _of_exemplars(herd(rows, exemplars))), variances
    if sampler == "gaussian" or not variances:
        variances = variances + of_each(mean_variance, [rows for rows in class_rows if len(rows) > 1])
    typical = float(np.mean(variances or [0.0]))
    if sampler != "gaussian":
        return of_each(lambda rows: Gaussian(rows.mean(dim=0), rows[:0].clone(), typical, typical)), variances
    return of_each(lambda rows: _known_or_fitted(rows, _shrinks(rows, shrinkage), typical, known)), variances


def _of_exemplars(rows: Tensor) -> Gaussian:
    """Return these rows' Gaussian. Its factor is the rows themselves, centred and scaled."""
    return Gaussian(rows.mean(dim=0), (rows - rows.mean(dim=0)) / len(rows) ** 0.5)


def _shrinks(rows: Tensor, shrinkage: str) -> bool:
    return {"on": True, "off": False, "auto": len(rows) < 0.75 * rows.shape[1]}[shrinkage]


def _known_or_fitted(rows: Tensor, shrink: bool, fallback_variance: float, known: Known | None) -> Gaussian:
    if known and (fitted := known.get(_key(rows, shrink))):
        own = copy(fitted)
        own.mean = fitted.mean.clone()  # a method may move its own mean
        return own
    return fit_gaussian(rows, shrink, fallback_variance)


def _key(rows: Tensor, shrink: bool) -> Hashable:
    """Return a cheap checksum of the rows, since a method may change them before it remembers them."""
    direction = torch.arange(1, rows.shape[1] + 1, device=rows.device).sin()
    return shrink, rows.shape, rows.device, (rows * direction).sum(dim=1).numpy(force=True).tobytes()


def known_gaussians(
    rows_of: Callable[[int], Tensor], classes: int, shrinkages: set[str], device: torch.device
) -> Known:
    """Fit each class once, for all the runs that train on its rows."""

    def fit(number: int) -> dict[Hashable, Gaussian]:
        rows = rows_of(number)
        choices = {_shrinks(rows, shrinkage) for shrinkage in shrinkages if len(rows) > 1}
        with cpu_fallback(device):
            return {_key(rows, shrink): fit_gaussian(rows, shrink) for shrink in choices}

    return {key: each for found in map_on_threads(fit, range(classes), device) for key, each in found.items()}


def draw_gaussian(gaussians: Sequence[Gaussian], classes: Tensor, random: np.random.Generator) -> Tensor:
    """Return a draw for each entry of `classes`. Of the other classes, only the largest count affects it."""
    like = gaussians[0].mean
    classes = torch.as_tensor(classes, device=like.device)
    counts = classes.bincount(minlength=len(gaussians)).tolist()
    # Normal numbers are slow to make. So each class reads one supply from a place of its own, which puts
    # a number into other rows and columns than it has for other classes. Every draw is exactly Gaussian.
    needed = max(counts) * max(gaussian.noise_width for gaussian in gaussians)
    generator = torch.Generator(like.device).manual_seed(int(random.integers(2**63)))
    supply = torch.randn(needed + _SPARE_NOISE, generator=generator, device=like.device)
    starts = random.integers(_SPARE_NOISE, size=len(gaussians)).tolist()
    draws = empty_rows(len(classes), like)
    for gaussian, start, places in zip(gaussians, starts, classes.argsort(stable=True).split(counts), strict=True):
        if len(places):
            shape = len(places), gaussian.noise_width
            draws.index_copy_(0, places, gaussian.draw(supply[start : start + math.prod(shape)].view(shape)))
    return draws


def draw_between_means(gaussians: Sequence[Gaussian], classes: Tensor, random: np.random.Generator) -> Tensor:
    """NAPA-VQ: return g m_c + (1 - g) m_n, for g uniform in [0.5, 1] and m_n one of the means nearest to m_c."""
    means = torch.stack([gaussian.mean for gaussian in gaussians])
    apart = torch.cdist(means, means).fill_diagonal_(math.inf)
    nearest = apart.topk(max(min(_NAPA_NEIGHBOURS, len(means) - 1), 1), largest=False).indices
    place = classes.argsort(stable=True).argsort()  # the random numbers go to the rows class after class
    which = torch.as_tensor(random.integers(nearest.shape[1], size=len(classes)), device=means.device)[place]
    g = torch.as_tensor(random.uniform(0.5, 1, (len(classes), 1)), dtype=means.dtype, device=means.device)[place]
    return torch.lerp(means[nearest[classes, which]], means[classes], g)


def draw_exemplar(gaussians: Sequence[Gaussian], classes: Tensor, random: np.random.Generator) -> Tensor:
    """Return one of each class's kept rows, chosen evenly. Of the other classes, only the largest count affects it."""
    rows = torch.cat([each.mean + each.factor * each.rank**0.5 for each in gaussians])
    sizes, labels = np.array([each.rank for each in gaussians]), classes.cpu().numpy()
    ranks = ranks_in_class(labels, None)
    which = (random.random((len(gaussians), ranks.max(initial=0) + 1))[labels, ranks] * sizes[labels]).astype(np.int64)
    return rows[torch.as_tensor((sizes.cumsum() - sizes)[labels] + which, device=rows.device)]


SAMPLERS = {"gaussian": draw_gaussian, "pass": draw_gaussian, "napa": draw_between_means, "exemplars": draw_exemplar}
