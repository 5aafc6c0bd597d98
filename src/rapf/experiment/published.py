"""The rows of the paper's tables: their published accuracies, and the method that runs each."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from rapf.errors import RapfError, nearest
from rapf.incremental.scenario import Scenario

CITATION = "the RAPF paper (Huang, Cao, Lu and Liu, ECCV 2024)"
TITLES = {
    "1": "Table 1: CIFAR-100",
    "2": "Table 2: ImageNet-100",
    "3": "Table 3: ImageNet-R",
    "4": "Table 4: CUB-200 and ImageNet-1K",
    "5": "Table 5: ablation",
    "7": "Table 7: prompt methods with a text head",
    "8": "Table 8: other ways to sample old classes",
    "10": "Table 10: methods that keep exemplars",
    "14": "Table 14: RanPAC",
    "15": "Table 15: label noise",
    "fig6": "Figure 6: the neighbour threshold",
}
CLASSES = {"cifar100": 100, "imagenet100": 100, "imagenet-r": 200, "cub200": 200, "imagenet1k": 1000}
TEST_ROWS = {"cifar100": 10_000, "imagenet100": 5_000, "imagenet-r": 6_000, "cub200": 5_794, "imagenet1k": 50_000}
# Table 5: RAPF's parts, added one at a time.
STEPS = {
    "baseline": {"pairs": "none", "fusion": "none"},
    "random pairs": {"pairs": "random", "fusion": "none"},
    "text pairs": {"pairs": "text", "fusion": "none"},
    "text pairs + plain fusion": {"pairs": "text", "fusion": "plain"},
    "text pairs + SVD fusion": {"pairs": "text", "fusion": "svd"},
}

_THRESHOLDS = [f"{0.35 + 0.05 * step:.2f}" for step in range(11)]
TEXT_HEAD = ", text head"
_TEXT_HEAD_CHANGES = {"L2P++": -4.0, "DualPrompt": -3.5, "CODA": 2.4}  # Table 7: in Last, from the learned head
LOWER_BOUND = "finetune"  # no row of the paper, but it can run beside those that train the backbone
_IN_BACKBONE = "L2P++", "DualPrompt", "CODA", "SLCA", "ADAM-Adapter", "Coil", "DER", "iCaRL", "FOSTER", LOWER_BOUND
_RECIPES: dict[str, tuple[str, dict[str, str]]] = {
    "RAPF": ("rapf", {}),
    "Continual-CLIP": ("zero-shot", {}),
    "PROOF": ("proof", {}),
    "RanPAC": ("ranpac", {}),
    "RanPAC*": ("ranpac-star", {}),
    "PASS sampling": ("rapf", {"sampler": "pass", "replay_classes": "all"}),  # PASS mixes them in every step
    "NAPA-VQ sampling": ("rapf", {"sampler": "napa"}),
    **{name: (name.lower(), {}) for name in _IN_BACKBONE},
    **{name + TEXT_HEAD: (name.lower(), {"head": "text"}) for name in _TEXT_HEAD_CHANGES},
    **{name: ("rapf", params) for name, params in STEPS.items()},
    **{f"alpha {alpha}": ("rapf", {"alpha": alpha}) for alpha in _THRESHOLDS},
}


@dataclass(frozen=True)
class Published:
    """A row of one of the paper's tables, in one scenario."""

    dataset: str
    base: int
    increment: int
    name: str
    avg: float | None = None  # weighted, as `Result.weighted_avg` is
    last: float | None = None
    label_noise: float = 0.0
    note: str = ""

    @property
    def recipe(self) -> tuple[str, dict[str, str]]:
        """The method and parameters that run it."""
        return _RECIPES[self.name]

    @property
    def trains_backbone(self) -> bool:
        return self.name.removesuffix(TEXT_HEAD) in _IN_BACKBONE

    @property
    def keeps_rows(self) -> bool:
        return self.note == "keeps exemplars"

    @property
    def last_change(self) -> float | None:
        """In Table 7, how much the text head changed Last."""
        return _TEXT_HEAD_CHANGES[self.name.removesuffix(TEXT_HEAD)] if self.name.endswith(TEXT_HEAD) else None

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.base, self.increment, label_noise=self.label_noise)

    @property
    def template(self) -> str | None:
        """The prompt that its published accuracies match, where that is known to differ from RAPF's."""
        return "a bad photo of a {}." if (self.dataset, self.name) == ("cifar100", "Continual-CLIP") else None


def published(table: str) -> list[Published]:
    """Return a table's rows. Figure 6 is a plot, so it has no accuracies to quote."""
    if table == "fig6":
        return [Published("imagenet100", 0, 10, f"alpha {alpha}") for alpha in _THRESHOLDS]
    if table == "7":
        learned = [row for row in published("1") if row.name in _TEXT_HEAD_CHANGES and row.scenario == Scenario(0, 10)]
        return [each for row in learned for each in (row, replace(row, name=row.name + TEXT_HEAD, avg=None, last=None))]
    with Path(__file__).with_name("paper-results.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["table"] == table]
    return [
        Published(
            row["dataset"],
            int(row["base"]),
            int(row["increment"]),
            row["method"],
            float(row["avg"]) if row["avg"] else None,
            float(row["last"]),
            float(row["label_noise"]),
            row["note"],
        )
        for row in rows
    ]


def published_as(name: str) -> list[tuple[str, Published]]:
    """Return every row of this name that has accuracies, with its table."""
    rows = [(key, row) for key in TITLES for row in published(key) if row.last is not None]
    if not (found := [(key, row) for key, row in rows if row.name.lower() == name.lower()]):
        names = dict.fromkeys(row.name for _, row in rows)
        raise RapfError(f"The RAPF paper has no row '{name}'.{nearest(name, names)} Choose from: {', '.join(names)}.")
    return found
