"""RAPF's settings: the authors' presets, and the defaults that follow the data."""

from collections.abc import Mapping

from rapf.incremental.learner import DataProfile

MOST_NEIGHBOURS = 0.5  # beyond this fraction of all pairs, "neighbour" singles nothing out
_FEWEST_NEIGHBOURS = 5  # pairs. Fewer may all fall within tasks, where the hinge has no use for them
_MANY_ROWS = 200  # a class
_FEW_ROWS = 50

_COLUMNS = "batch_size", "replay", "replay_classes", "hinge_draws", "fusion_bias", "alpha", "shrinkage"
_SETTINGS = {
    ("cifar100", 0, 10): (100, 2000, 2, 40, 0.6, 0.55, "off"),
    ("cifar100", 50, 10): (100, 2000, 2, 40, 0.6, 0.55, "off"),
    ("cifar100", 50, 5): (50, 4000, 4, 40, 0.6, 0.55, "off"),
    ("imagenet100", 0, 10): (128, 2040, 2, 20, 0.5, 0.65, "off"),
    ("imagenet100", 50, 10): (128, 2040, 2, 20, 0.5, 0.65, "off"),
    ("imagenet100", 0, 5): (128, 1020, 2, 20, 0.5, 0.65, "off"),
    ("imagenet100", 50, 5): (128, 1020, 2, 20, 0.5, 0.65, "off"),
    ("imagenet100", 0, 20): (128, 2030, 2, 10, 0.5, 0.65, "off"),
    ("imagenet-r", 0, 10): (60, 2000, 5, 40, 0.7, 0.60, "on"),
    ("imagenet-r", 0, 20): (64, 1900, 5, 20, 0.7, 0.65, "on"),
    ("imagenet-r", 100, 20): (64, 1900, 5, 20, 0.7, 0.65, "on"),
    ("imagenet-r", 0, 40): (64, 1875, 5, 10, 0.7, 0.60, "on"),
    ("imagenet-r", 100, 10): (64, 1900, 5, 40, 0.7, 0.65, "on"),
    ("cub200", 0, 20): (32, 1900, 10, 20, 0.8, 0.65, "on"),
}

PRESETS: dict[str, Mapping[str, object]] = {
    "paper": {},  # the fields of `RAPF` hold the paper's values
    "few-rows": {"fusion_bias": 0.8},
    **{
        f"{dataset}-b{base}-inc{increment}": dict(zip(_COLUMNS, values, strict=True))
        for (dataset, base, increment), values in _SETTINGS.items()
    },
}


def following(data: DataProfile, given: Mapping[str, object]) -> dict[str, object]:
    """Return values in place of those of the paper's that would not learn from this data.

    `given` holds the values that the user has set, and the steps that a subclass overrides.
    """
    chosen: dict[str, object] = {}
    if not _FEWEST_NEIGHBOURS <= (data.text_distances < 0.65).sum() <= MOST_NEIGHBOURS * len(data.text_distances):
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
    return chosen
