"""The shapes and the scatter within classes, after rows or classes are taken out, or two classes are made one."""

import torch
from torch import Tensor

from rapf.incremental.auto.shapes import Shapes, direction_counts
from rapf.incremental.moments import grown
from rapf.incremental.unlearning import factor_less, move_rows, other_classes, remove_rows, scatter_less


def without_rows(shapes: Shapes, scatter: Tensor, u: Tensor, labels: Tensor) -> tuple[Shapes, Tensor]:
    """Counts, means and the scatter become those of the other rows. Directions that these displaced stay lost."""
    counts, means, deviations = remove_rows(shapes.counts, shapes.means, u, labels)
    directions = shapes.directions.clone()
    for c in set(labels.tolist()):
        directions[c] = factor_less(directions[c], deviations[labels == c], directions.shape[1])
    return Shapes(counts, means, directions), scatter_less(scatter, deviations.T @ deviations, counts)


def without_classes(shapes: Shapes, scatter: Tensor, classes: list[int]) -> tuple[Shapes, Tensor]:
    """The scatter loses the classes' directions, and their share of what lies along no class's directions."""
    left = shapes.at(torch.tensor(other_classes(classes, len(shapes.counts)), device=scatter.device))
    if not shapes.counts[classes].any():
        return left, scatter
    spare = (shapes.counts - 1 - direction_counts(shapes.counts)).clamp(min=0)  # degrees of freedom
    share = spare[classes].sum() / spare.sum().clamp(min=1)
    every, own = shapes.directions.flatten(0, 1), shapes.directions[classes].flatten(0, 1)
    return left, scatter_less(scatter, own.T @ own + share * (scatter - every.T @ every), left.counts)


def with_rows_moved(shapes: Shapes, scatter: Tensor, old: int, into: int) -> tuple[Shapes, Tensor]:
    counts, means, gap = move_rows(shapes.counts, shapes.means, old, into)
    directions = grown(shapes.directions, len(counts), int(direction_counts(counts).max()), len(scatter))
    both = torch.cat([directions[old], directions[into], gap])
    directions[into] = factor_less(both, both[:0], directions.shape[1])
    return Shapes(counts, means, directions), scatter + gap.T @ gap
