"""The paper's published figures, what each of its tables runs, and whether a cache is fit to be compared with them."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rapf.cache.embeddings import Backbone, Provenance
from rapf.errors import RapfError
from rapf.experiment.paper.ablation import STEPS
from rapf.experiment.result import Summary
from rapf.extract.class_names import has_papers_names
from rapf.extract.options import DEFAULT_MODEL, DEFAULT_TEMPLATE

TITLES = {
    "1": "Table 1: CIFAR-100",
    "2": "Table 2: ImageNet-100",
    "3": "Table 3: ImageNet-R",
    "4": "Table 4: CUB-200 and ImageNet-1K",
    "5": "Table 5: ablation",
    "8": "Table 8: other ways to sample old classes",
    "14": "Table 14: RanPAC",
    "15": "Table 15: label noise",
    "fig6": "Figure 6: the neighbour threshold",
}
CLASSES = {"cifar100": 100, "imagenet100": 100, "imagenet-r": 200, "cub200": 200, "imagenet1k": 1000}

_THRESHOLDS = [f"{0.35 + 0.05 * step:.2f}" for step in range(11)]
# The rows that can run on cached features. The others train inside the backbone, and are only quoted.
_RECIPES: dict[str, tuple[str, dict[str, str]]] = {
    "RAPF": ("rapf", {}),
    "Continual-CLIP": ("zero-shot", {}),
    "PROOF": ("proof", {}),
    "RanPAC": ("ranpac", {}),
    "RanPAC*": ("ranpac-star", {}),
    "PASS sampling": ("rapf", {"sampler": "pass", "replay_classes": "all"}),  # PASS mixes them in every step
    "NAPA-VQ sampling": ("rapf", {"sampler": "napa"}),
    **{name: ("rapf", params) for name, params in STEPS.items()},
    **{f"alpha {alpha}": ("rapf", {"alpha": alpha}) for alpha in _THRESHOLDS},
}


@dataclass(frozen=True)
class Entry:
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
    def recipe(self) -> tuple[str, dict[str, str]] | None:
        """The method and parameters that run it."""
        return _RECIPES.get(self.name)

    @property
    def template(self) -> str | None:
        """The prompt that its published figures match, where that is known to be another than RAPF's."""
        return "a bad photo of a {}." if (self.dataset, self.name) == ("cifar100", "Continual-CLIP") else None


@dataclass(frozen=True)
class Line:
    """An entry, and what came of running it."""

    entry: Entry
    ours: Summary | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Part:
    """A table's lines on one dataset."""

    table: str
    dataset: str
    lines: list[Line]
    cache: Path | None = None
    differences: list[str] = field(default_factory=list)  # between the cache and the paper's data
    notes: list[str] = field(default_factory=list)

    @property
    def comparable(self) -> bool:
        return self.cache is not None and not self.differences


def table_key(text: str) -> str:
    """Read `5`, `table5`, `Table 5`, `fig6` or `figure-6`."""
    word = "".join(filter(str.isalnum, text.lower())).removeprefix("table").replace("figure", "fig")
    if word not in TITLES:
        raise RapfError(f"There is no table '{text}' to reproduce. Choose from: {', '.join(TITLES)}.")
    return word


def entries(table: str) -> list[Entry]:
    """Return a table's entries. Figure 6 is a plot, so it has no figures to quote."""
    if table == "fig6":
        return [Entry("imagenet100", 0, 10, f"alpha {alpha}") for alpha in _THRESHOLDS]
    with Path(__file__).with_name("paper-results.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["table"] == table]
    return [
        Entry(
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


def extract_command(dataset: str) -> str:
    """Return the command that makes the paper's cache of a dataset. The files that it names are the authors'."""
    files = {"imagenet-r": " --split-file imgr_train_test_split.txt --class-file imagenet_R_classes.txt"}
    return f"rapf extract --dataset {dataset}{files.get(dataset, '')}"


def is_papers_model(backbone: Backbone) -> bool:
    return backbone.model == DEFAULT_MODEL and backbone.aligned


def differences(dataset: str, names: Sequence[str], backbone: Backbone, provenance: Provenance) -> list[str]:
    """Say how a cache differs from the paper's data. Nothing that is unknown is taken to be the same."""
    found = []
    if not is_papers_model(backbone):
        text = "" if backbone.aligned or not backbone.text_model else f" with text from {backbone.text_model}"
        found.append(f"Its features are not known to be those of OpenAI's ViT-B/16: they are {backbone.model}{text}.")
    if provenance.benchmark != dataset:
        found.append(f"Its images, classes and split are {provenance.dataset}, and were not read as {dataset}.")
    elif dataset != "imagenet-r" and not (provenance.split or "").startswith(("official", "the folders")):
        found.append(f"Its split is not the official one, but {provenance.split}.")
    if provenance.benchmark == dataset and not has_papers_names(dataset, names):
        found.append(f"Its class names are not the paper's, which `{extract_command(dataset)}` gives.")
    if provenance.templates != (DEFAULT_TEMPLATE,):
        found.append(f"Its prompt is not known to be the paper's, '{DEFAULT_TEMPLATE}'")
    return [*found, *(text for topic, text in provenance.caveats.items() if topic != "names")]
