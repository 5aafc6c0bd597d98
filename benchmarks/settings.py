"""The settings on which the authors' training loop was measured, and what it scored."""

from dataclasses import dataclass
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared"


@dataclass(frozen=True)
class Row:
    file: str
    scenario: dict
    params: dict
    avg: float
    last: float


def _params(*values):
    names = "alpha", "batch_size", "replay", "replay_classes", "hinge_draws", "fusion_bias", "shrinkage"
    return dict(zip(names, values, strict=True))


ROWS = {
    "cars": Row(
        "cars-clip-b32.npz", {"base": 0, "increment": 14}, _params(0.55, 32, 1000, 10, 20, 0.8, "on"), 82.95, 71.97
    ),
    "dtd": Row(
        "dtd-clip-b32.npz", {"base": 7, "increment": 10}, _params(0.45, 32, 800, 10, 20, 0.8, "on"), 74.75, 67.40
    ),
    "cifar100": Row(
        "cifar100-dinov2.npz", {"base": 0, "increment": 10}, _params(0.55, 100, 2000, 2, 40, 0.6, "off"), 77.83, 69.93
    ),
}


def require(path: Path) -> Path:
    if not path.exists():
        print(f"Skipped: this benchmark needs {path}. Name its folder with --shared.")
        raise SystemExit
    return path
