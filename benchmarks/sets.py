"""The sets of features that the benchmarks run on, the figures recorded on them, and the options that choose them.

The files are in ../shared/data. Without that folder, give features of your own with `--cache NAME=FILE`.
"""

import argparse
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from commands import measure

SHARED = Path(__file__).resolve().parents[2] / "shared"


@dataclass(frozen=True)
class Recorded:
    """Figures that others measured on exactly one file, so that they say nothing of other features."""

    authors: tuple[float, float] | None = None  # Avg and Last of the authors' loop, with the set's `params`
    last: dict[str, float] = field(default_factory=dict)  # by baseline; some are the best of a few by test accuracy
    ablation_gain: float | None = None  # the least Last that RAPF's parts must add to its baseline

    @property
    def best_tuned(self) -> float | None:
        """The best Last of an incremental baseline whose settings were tuned on test rows."""
        return max((self.last[method] for method in ("gda", "ranpac") if method in self.last), default=None)


@dataclass(frozen=True)
class Set:
    name: str
    file: Path
    scenario: dict = field(default_factory=dict)  # base and increment; rapf chooses those that are left out
    params: dict = field(default_factory=dict)  # RAPF's, as the authors would set them, on top of the preset `paper`
    recorded: Recorded = Recorded()

    @property
    def alpha(self) -> dict:
        """The set's threshold alone, as a keyword."""
        return {"alpha": self.params["alpha"]} if self.params else {}

    def cache(self, folder: Path | str, source: Path | None = None) -> Path:
        """Return the path of a cache, after importing the features into `folder` unless they are one."""
        if self.file.suffix in (".h5", ".hdf5"):
            return self.file
        out = Path(folder, f"{self.name}.h5")
        measure("-m", "rapf", "import", self.file, "--out", out, source=source)
        return out


def authors_params(*values) -> dict:
    names = "alpha", "batch_size", "replay", "replay_classes", "hinge_draws", "fusion_bias", "shrinkage"
    return dict(zip(names, values, strict=True))


CIFAR_PARAMS = authors_params(0.55, 100, 2000, 2, 40, 0.6, "off")

SETS = {
    each.name: each
    for each in (
        Set(
            "cars",
            Path("cars-clip-b32.npz"),
            scenario={"base": 0, "increment": 14},
            params=authors_params(0.55, 32, 1000, 10, 20, 0.8, "on"),
            recorded=Recorded(
                authors=(82.95, 71.97),
                last={"zero-shot": 59.0, "ncm": 63.7, "gda": 79.1, "ranpac": 76.9, "joint": 78.9},
            ),
        ),
        Set(
            "dtd",
            Path("dtd-clip-b32.npz"),
            scenario={"base": 7, "increment": 10},
            params=authors_params(0.45, 32, 800, 10, 20, 0.8, "on"),
            recorded=Recorded(
                authors=(74.75, 67.40),
                last={"zero-shot": 44.8, "ncm": 63.3, "gda": 70.3, "ranpac": 69.6, "joint": 68.5},
            ),
        ),
        Set(
            "cifar50",
            Path("cifar50-clip-b16.npz"),
            scenario={"base": 0, "increment": 5},
            params=CIFAR_PARAMS,
            recorded=Recorded(last={"zero-shot": 74.5}),
        ),
        Set(
            "cifar100",
            Path("cifar100-dinov2.npz"),
            scenario={"base": 0, "increment": 10},
            params=CIFAR_PARAMS,
            recorded=Recorded(
                authors=(77.83, 69.93),
                last={"ncm": 60.8, "gda": 67.6, "ranpac": 73.7, "joint": 73.6},  # ranpac's is rapf's own
                ablation_gain=2,
            ),
        ),
        Set(
            "imagenet1k",
            Path("imagenet1k-clip-b32.npz"),
            scenario={"base": 0, "increment": 100},
            recorded=Recorded(last={"zero-shot": 61.1, "ncm": 46.8, "gda": 65.5, "ranpac": 51.6}),
        ),
    )
}
WITH_PARAMS = [name for name, each in SETS.items() if each.params]


def positive(text: str) -> int:
    """Read a number of rounds, or the like. With none, nothing would be measured."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def own_set(text: str) -> Set:
    name, _, file = text.partition("=")
    if not (name and file and Path(name).name == name):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=FILE. Write, for example, pets=cache/pets.h5")
    path = Path(file).expanduser().absolute()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"there is no {path}. Name a cache, or features that `rapf import` reads")
    return replace(SETS[name], file=path, recorded=Recorded()) if name in SETS else Set(name, path)


def parse(parser: argparse.ArgumentParser, default: Iterable[str]) -> argparse.Namespace:
    """Add the options that choose sets, parse them all, and keep rapf's notes off the screen."""
    parser.add_argument("--sets", nargs="+", choices=SETS, help=f"default: {' '.join(default)}, or none with --cache")
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder whose data/ holds those sets")
    parser.add_argument(
        "--cache",
        type=own_set,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a cache of your own, or features to import. A listed set's NAME lends its scenario and settings, "
        "but not its recorded figures",
    )
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    args.sets = args.sets or ([] if args.cache else list(default))
    return args


def chosen_sets(args: argparse.Namespace) -> list[Set]:
    """Return the sets that the options name. If one is absent, fail before anything is measured."""
    listed = {name: replace(SETS[name], file=args.shared / "data" / SETS[name].file) for name in args.sets}
    sets = list((listed | {each.name: each for each in args.cache}).values())
    if absent := [str(each.file) for each in sets if not each.file.exists()]:
        raise SystemExit(
            f"The sets were not measured, for want of {', '.join(absent)}. Name the folder that holds data/ with "
            "--shared, or give features of your own with --cache NAME=FILE."
        )
    return sets


def tasks_of(result) -> list[list[int]]:
    """Return the classes of each task of a run."""
    starts = range(result.base or result.increment, len(result.order), result.increment)
    return [task.tolist() for task in np.split(np.array(result.order), starts)]


def shuffled_ranks(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Number each class's rows from 0 in a random order, so that `ranks < k` picks k rows a class."""
    rows, ranks = random.permutation(len(labels)), np.zeros_like(labels)
    for label, count in enumerate(np.bincount(labels)):
        ranks[rows[labels[rows] == label]] = range(count)
    return ranks


def validation_rows(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Mark a fraction of each class's rows: at least one, and never all."""
    counts = np.bincount(labels)[labels]
    return shuffled_ranks(labels, np.random.default_rng(0)) < np.rint(fraction * counts).clip(1, counts - 1)
