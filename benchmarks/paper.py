"""Print the paper's CIFAR-100 figures beside ours, as Markdown: Table 1, and the B0 Inc10 rows of Tables 8 and 14.

Fails if a RAPF cell is more than 0.5 below the paper's, or if PROOF is more than 2 from it.
"""

import argparse
import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from sets import SHARED

import rapf
from rapf.cache.embeddings import Backbone, Cache, Embeddings, Provenance, splits_hash
from rapf.experiment.published import Published, published
from rapf.extract.encode import Encoder
from rapf.extract.options import EncoderOptions

METHODS = ["rapf", "zero-shot", "proof", "ranpac", "ranpac-star"]


def read(file: Path, template: str | None) -> Cache:
    """Return every row as published, where `rapf import` would leave out training rows that copy test rows."""
    arrays = np.load(file)
    names, text = tuple(map(str, arrays["names"])), arrays["text"]
    if template:
        text = Encoder(EncoderOptions(templates=(template,), device="cpu")).encode_names(names)
    classes = names, names, text, Backbone("imported", aligned=True)
    train, test = (Embeddings(arrays[f"{split}_x"], arrays[f"{split}_y"], *classes) for split in ("train", "test"))
    return Cache(file, splits_hash(train, test), train, test, Provenance("cifar100", "cifar100", "official"))


def measure(entry: Published, cache: Cache, order_file: Path) -> Published:
    """Return the entry with our figures."""
    method, params = entry.recipe
    options = {"preset": "cifar100", "precision": "float32"} if method == "rapf" else {}
    scenario = {"base": entry.base, "increment": entry.increment, "order_files": order_file}
    (run,) = rapf.run(cache, method=method, params=params, seed=0, save=False, **scenario, **options).runs
    return replace(entry, avg=run.weighted_avg, last=run.last)


def is_missed(paper: Published, ours: Published) -> bool:
    gaps = ours.avg - paper.avg, ours.last - paper.last
    return min(gaps) < -0.5 if paper.name == "RAPF" else paper.name == "PROOF" and max(map(abs, gaps)) > 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder that holds data/ and official/")
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    file, order_file = args.shared / "data/cifar100-clip-b16.npz", args.shared / "official/cifar100_order.yaml"
    if absent := [str(path) for path in (file, order_file) if not path.exists()]:
        sys.exit(f"Nothing was measured, for want of {', '.join(absent)}. Name their folder with --shared.")

    quoted = {replace(entry, note="") for table in ("1", "8", "14") for entry in published(table)}
    rows = [
        entry
        for method in args.methods
        for entry in sorted(quoted, key=lambda entry: (entry.name != "RAPF", entry.name, entry.base, entry.increment))
        if entry.dataset == "cifar100" and entry.recipe[0] == method
        if entry.name != "PROOF" or (entry.base, entry.increment) == (0, 10)  # each of its cells takes minutes
    ]
    caches = {template: read(file, template) for template in {entry.template for entry in rows}}

    print(
        "| Method | Scenario | Our weighted Avg / Last | The paper's | Ours less the paper's |\n|---|---|---|---|---|"
    )
    misses = []
    for paper in rows:
        ours = measure(paper, caches[paper.template], order_file)
        misses.append(is_missed(paper, ours))
        figures = " | ".join(f"{entry.avg:.2f} / {entry.last:.2f}" for entry in (ours, paper))
        gaps = f"{ours.avg - paper.avg:+.2f} / {ours.last - paper.last:+.2f}{' MISSED' if misses[-1] else ''}"
        print(f"| {paper.name} | B{paper.base} Inc{paper.increment} | {figures} | {gaps} |", flush=True)
    sys.exit(any(misses))


if __name__ == "__main__":
    main()
