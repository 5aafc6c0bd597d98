"""RAPF's defaults where no preset is named. They are the paper's, but for those that would not learn from the data.

docs/method.md gives the rule and its reasons, and benchmarks/defaults.py its accuracy.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rapf.cache.embeddings import Embeddings, Floats

PAPER = {"alpha": 0.65, "start": "random", "replay": 2000, "lr": 1e-3, "fusion_bias": 0.6}
MOST_NEIGHBOURS = 0.5  # beyond this fraction of all pairs, "neighbour" singles nothing out

_MANY_ROWS = 200  # a class
_FEW_ROWS = 50
_SAMPLE = 5000  # rows or classes, which is enough to measure a fraction


@dataclass(frozen=True)
class DataProfile:
    """What the defaults follow."""

    rows: float  # training rows a class
    width: int  # of the image features
    neighbours: float  # the fraction of pairs of classes that are neighbours at the paper's threshold
    zero_shot_error: float | None  # the fraction of training rows that the text mislabels. None unless it is aligned

    @classmethod
    def of(cls, train: Embeddings, rows: float) -> "DataProfile":
        width = train.features.shape[1]
        if train.text is None:
            return cls(rows, width, 0.0, None)
        text, error = _unit(train.text), None
        some_text = text[:: len(text) // _SAMPLE + 1]
        squared_distances = (2 - 2 * some_text @ some_text.T)[np.triu_indices(len(some_text), k=1)]
        neighbours = np.count_nonzero(squared_distances < 0.65**2) / max(len(squared_distances), 1)
        if train.backbone.aligned:
            sample = slice(None, None, len(train.labels) // _SAMPLE + 1)
            is_wrong = (train.features[sample].astype(np.float32) @ text.T).argmax(axis=1) != train.labels[sample]
            error = float(is_wrong.sum() + 1) / (len(is_wrong) + 2)  # Laplace's rule, so never 0
        return cls(rows, width, float(neighbours), error)


def defaults_for(data: DataProfile, given: Mapping[str, object]) -> dict[str, object]:
    """Return the defaults that leave the paper's.

    `given` holds the values that the user has set, which stay, and the steps that a subclass overrides.
    """
    chosen: dict[str, object] = {}
    if not 0 < data.neighbours <= MOST_NEIGHBOURS:
        chosen["alpha"] = "auto"
    if data.rows < _MANY_ROWS:
        chosen["replay"] = "balanced"  # 2,000 draws would swamp the task's own rows
        for_width = 512 / data.width  # Adam moves every weight alike, so a wider adapter turns further
        if data.zero_shot_error and "make_adapter" not in given and given.get("start") != "random":
            chosen["start"] = "identity"  # zero-shot, which only the rows that it gets wrong are a reason to leave
            rate = min(1e-4 * data.rows * data.zero_shot_error * for_width, 1e-3)
        else:  # a random start has far to go, in few steps
            rate = min(3e-3 * for_width, 0.1)
        chosen["lr"] = float(f"{rate:.0e}")
    if data.rows < _FEW_ROWS:
        chosen["fusion_bias"] = 0.8  # the authors' value for CUB-200: 0.6 undoes too much of a short task
    return {name: value for name, value in chosen.items() if name not in given and value != PAPER[name]}


def _unit(text: Floats) -> Floats:
    rows = text.astype(np.float32)
    unit: Floats = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
    return unit
