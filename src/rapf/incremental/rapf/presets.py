"""Named settings for RAPF: the paper's plain values, and the authors' for each dataset and scenario. They are exact."""

from dataclasses import dataclass

from rapf.errors import RapfError
from rapf.terminal import log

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

USUAL_INCREMENT = {"cifar100": 10, "imagenet100": 10, "imagenet-r": 20, "cub200": 20, "imagenet1k": 100}


@dataclass(frozen=True)
class Preset:
    name: str
    parameters: dict[str, object]
    sizes: tuple[int, int] | None = None  # the base and increment that it was made for


_AUTHORS = [
    Preset(f"{dataset}-b{base}-inc{increment}", dict(zip(_COLUMNS, values, strict=True)), (base, increment))
    for (dataset, base, increment), values in _SETTINGS.items()
]
_PAPER = Preset("paper", {})  # the fields of `RAPF` hold the paper's values
_FEW_ROWS = Preset("few-rows", {"fusion_bias": 0.8})

PRESETS = {preset.name: preset for preset in (_PAPER, _FEW_ROWS, *_AUTHORS)}


def authors_preset(dataset: str | None, base: int, increment: int) -> Preset | None:
    return PRESETS.get(f"{dataset}-b{base}-inc{increment}")


def find_preset(name: str, base: int, increment: int) -> Preset | None:
    """Return the preset of that full name or, given a dataset's name, the one for this scenario."""
    if name == "none":
        return None
    if name in PRESETS:
        return PRESETS[name]
    if name not in USUAL_INCREMENT:
        raise RapfError(f"There is no preset '{name}'. Choose from: none, {', '.join([*USUAL_INCREMENT, *PRESETS])}.")
    preset = authors_preset(name, base, increment)
    if preset is None:
        log.info("The authors released no settings for %s in this scenario, so the preset paper is used.", name)
    return preset or _PAPER
