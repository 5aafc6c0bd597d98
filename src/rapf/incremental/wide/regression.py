"""Ridge regression on standardised rows and on random features of them, read as a discriminant."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import pi

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from rapf.devices import by_blocks, one_thread, product
from rapf.incremental.ridge import Sums, blockwise, projection
from rapf.incremental.shapes import asinh

COLUMNS = 6144  # of the regression, unless the rows are so wide that this leaves too few random ones
_FEWEST_RANDOM = 2048
_SKETCH = 768  # the width to which wider rows are cut for all but their linear columns
_RANDOM_WEIGHT = 1.2  # the random columns' squared length, if nearly all are random. The linear ones' is 1
_RIDGE = 0.6
_DAMPING = 0.9  # at 1 the discriminant would be exact, and singular for classes that the regression fits perfectly


@dataclass(frozen=True, eq=False)
class Scaling:
    """How [rows, parts, width] inputs are standardised. The first task fixes it, since sums cannot be rescaled."""

    centre: Tensor  # [parts, width]
    deviation: Tensor  # [parts, width]
    basis: Tensor  # [standardised width, 768]: the first task's main directions. Empty for narrower rows

    @staticmethod
    @one_thread()
    def of(x: Tensor, random: np.random.Generator) -> "Scaling":
        u = normalize(x[:: len(x) // 5000 + 1], dim=2)
        centre = u.sum(dim=0) / (len(u) + 1)  # so that an only row is not at the centre
        variance = (u - centre).square().mean(dim=0)
        deviation = (variance + (0.1 + 10 / len(u)) * variance.mean(dim=1, keepdim=True) + 1e-12).sqrt()
        z = Scaling(centre, deviation, x.new_empty(0))(u)
        if z.shape[1] <= _SKETCH:
            return Scaling(centre, deviation, x.new_empty(0))
        basis = x.new_tensor(random.standard_normal((z.shape[1], _SKETCH)))
        basis = z.T @ (z @ basis) * (z.shape[1] / len(z)) + 0.1 * basis  # where the rows run out, it stays random
        return Scaling(centre, deviation, torch.linalg.qr(basis).Q.contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        """Return unit rows z. Past 6,144 entries, they wrap around and add up."""
        z = ((normalize(x, dim=2) - self.centre) / self.deviation).flatten(1)
        if (width := self.centre.numel()) > COLUMNS:
            z = pad(z, (0, -width % COLUMNS)).unflatten(1, (-1, COLUMNS)).sum(dim=1)
        return normalize(z)

    def sketch(self, z: Tensor) -> Tensor:
        return normalize(product(z, self.basis)) if len(self.basis) else z

    def expand(self, x: Tensor, seed: int) -> Tensor:
        """Return h: z, the centred |sketch(z) R|, and 1. A ReLU is half its input, which z has, and half of these."""
        z = self(x)
        sketch, width = self.sketch(z), z.shape[1]
        columns = min(max(COLUMNS - width, _FEWEST_RANDOM), 2 * width**2) - 1
        even = product(sketch, projection(seed, sketch.shape[1], columns, z.device)).abs_().sub_((2 / pi) ** 0.5)
        even *= (_RANDOM_WEIGHT / ((columns + width) * (1 - 2 / pi))) ** 0.5
        return torch.cat([z, even, torch.ones_like(z[:, :1])], dim=1)


@dataclass(frozen=True, eq=False)
class Regression(Sums):
    weights: Tensor  # [columns, classes]: from h to the projections on the classes' whitened means
    offsets: Tensor  # [classes]

    def after(
        self, scaling: Scaling, seed: int, x: Tensor, labels: Tensor, counts: Tensor, folds: Sequence[Tensor]
    ) -> tuple["Regression", Tensor]:
        """Return the regression with these rows, and the term of the rows of `folds`, with each fold left out.

        `counts` has every class's rows, with these.
        """
        y, held = x.new_zeros(len(x), len(counts)).scatter_(1, labels[:, None], 1), torch.cat([labels[:0], *folds])
        expand = partial(by_blocks, partial(scaling.expand, seed=seed))
        sizes = [len(fold) for fold in folds]
        sums, solve = self.with_rows(expand, x, y, held, sizes)
        # With millions of rows, the sums' rounding may outweigh the ridge.
        fit = next(filter(None, (solve(_RIDGE * 4**step) for step in range(16))))
        fitted, terms = blockwise(sums.moments().T, fit.weights), [y[:0]]
        for rows, residuals, errors in zip(
            folds, *(each.split_with_sizes(sizes) for each in (fit.residuals, fit.errors)), strict=True
        ):
            # The discriminant must not know the fold either. Y'Y less Y'HW loses the fold's residuals times its errors.
            lost = y[rows].sum(dim=0)
            turn, offsets = _discriminant(fitted - lost.diag() + blockwise(residuals.T, errors), counts - lost)
            terms.append(asinh(blockwise(y[rows] - errors, turn)) + offsets)
        turn, offsets = _discriminant(fitted, counts)
        return Regression(sums.factor, sums.gram, sums.targets, blockwise(fit.weights, turn), offsets), torch.cat(terms)

    def term(self, h: Tensor) -> Tensor:
        return asinh(product(h, self.weights)) + self.offsets


@one_thread()
def _discriminant(fitted: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [classes, classes] map from predictions to projections on whitened class means, and an offset each.

    Regression whitens by the total scatter. Y'HW, which is `fitted`, turns that into the scatter within classes.
    """
    roots = counts.sqrt()
    common = normalize(roots, dim=0)  # the direction of what all classes share

    def centred(matrix: Tensor) -> Tensor:
        return matrix - torch.outer(common, common @ matrix)

    explained = centred(centred(fitted / torch.outer(roots, roots)).T)
    inverse = torch.linalg.inv(torch.eye(len(counts), device=counts.device) - _DAMPING * explained)
    squares = (
        (explained * inverse.T).sum(dim=1).clamp(min=1e-6)
    )  # of each mean's length, times its fraction of the rows
    turn = centred(inverse) / roots[:, None] * (counts.sum() / squares).sqrt()
    return turn / 1.5, -0.2 * squares.log()
