"""Whether test rows are labelled as training rows are."""

import numpy as np
from numpy.typing import NDArray

from rapf.cache.copies import comparable
from rapf.cache.embeddings import Embeddings, Integers
from rapf.errors import some

_MOST_SCORES = 5_000_000  # of rows against classes, for each split
_DEVIATIONS = 4.5  # among thousands of classes, luck gives none such a gap


def describe_misfit(train: Embeddings, test: Embeddings) -> str | None:
    """Say so if the nearest class mean labels test rows far worse than training rows that are left out of their mean.

    A hard set is as hard in both parts, and a few rows prove nothing, so neither is reported.
    """
    classes, counts = len(train.ids), train.counts()
    sums = np.zeros((classes, train.features.shape[1]))
    for label, rows in enumerate(np.split(np.argsort(train.labels, kind="stable"), counts.cumsum()[:-1])):
        sums[label] = comparable(train.features[rows]).sum(axis=0)
    means, tallies = sums / counts[:, None], []
    for split in train, test:
        usable = np.flatnonzero(counts[split.labels] > (split is train))
        chosen = np.random.default_rng(0).permutation(usable)[: min(10_000, _MOST_SCORES // classes)]
        features, labels = comparable(split.features[chosen]), split.labels[chosen]
        distances = (features**2).sum(axis=1, keepdims=True) + (means**2).sum(axis=1) - 2 * features @ means.T
        if split is train:
            distances[np.arange(len(labels)), labels] *= (counts[labels] / (counts[labels] - 1)) ** 2
        right = labels[distances.argmin(axis=1) == labels]
        tallies += [np.bincount(part, minlength=classes) for part in (right, labels)]
    by_class = np.array(tallies)
    whole = by_class.sum(axis=1)
    if _is_far_worse(*whole):
        which, shown = "", whole
    elif len(misfits := np.flatnonzero(_is_far_worse(*by_class))):
        which, shown = f" of {some(train.names[c] for c in misfits)}", by_class[:, misfits].sum(axis=1)
    else:
        return None
    return (
        f"The test rows{which} do not fit their labels: the nearest class mean labels {shown[2] / shown[3]:.0%} of "
        f"them rightly, and {shown[0] / shown[1]:.0%} of held-out training rows. Check that both parts number the "
        "classes alike (as text, 10 sorts before 2), keep labels in the rows' order, and come from one encoder."
    )


def _is_far_worse(train_right: Integers, train_rows: Integers, right: Integers, rows: Integers) -> NDArray[np.bool_]:
    """Compare two accuracies by their ratio, and by the z-test of two proportions."""
    with np.errstate(divide="ignore", invalid="ignore"):  # with no rows, the answer is no
        expected, found, pooled = train_right / train_rows, right / rows, (train_right + right) / (train_rows + rows)
        deviation = np.sqrt(pooled * (1 - pooled) * (1 / train_rows + 1 / rows))
        worse: NDArray[np.bool_] = (found < expected / 4) & (expected - found > _DEVIATIONS * deviation)
    return worse
