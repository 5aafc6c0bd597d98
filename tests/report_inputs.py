"""Made-up results whose figures are known, for the report's tests."""

import secrets
from dataclasses import replace
from pathlib import Path

import rapf
from rapf.cache.embeddings import Backbone
from rapf.experiment.result import Result, Source, Validation
from rapf.experiment.store import save_result
from rapf.incremental.rapf.method import DISTANCE_BINS
from rapf.incremental.scenario import seeded_order
from rapf.report.table import Table

SOURCE = Source("cache/pets.h5", "a" * 64, "pets", Backbone("test"))
LABELS = [label for label in range(4) for _ in range(50)]
HOSTILE = (
    "<script>alert(1)</script><img src=x>",
    "$\\nope{$ _ % & # ~ ^ } | **b** [x](y)",
    '[red]=1+1 "crème" 猫\x1b[31m\n\\input{z}',
    "=SUM(A1) -- `q` &amp; www.a.invalid",
)


def result(last=50, *, first=90, held_out=None, order=0, method="rapf", params=None, **changes):
    """Return a run of two tasks of two classes, with these test accuracies, and this validation Last if any."""
    validation = None if held_out is None else Validation(0.1, [100, 100], [[80], [held_out, held_out]])
    made = Result(
        method=method,
        method_version=1,
        is_reference=method == "joint" and "method_source" not in changes,
        params=({"alpha": 0.65, "pairs": "text", "epochs": 15} if method == "rapf" else {}) | (params or {}),
        preset=None,
        seed=0,
        base=0,
        increment=2,
        order=seeded_order(4, order) if isinstance(order, int) else order,
        cache=SOURCE,
        device="cpu",
        versions={},
        seconds=1.5,
        test_rows=[100, 100],
        correct=[[first], [last, last]],
        tasks=[{"pairs": 0}, {"pairs": len(changes.get("neighbours", []))}],
        warnings={},
        names=("ant", "bee", "cat", "dog"),
        labels=LABELS,
        predictions=LABELS,
        validation=validation,
    )
    return replace(made, **changes)


def save(*results, folder="runs"):
    return [save_result(run, Path(folder) / f"{secrets.token_hex(8)}.json") for run in results]


def settings_tables():
    """Return the tables of settings that `rapf report` prints, with those on shared orders."""
    tables = [block for block in rapf.load_results().tables() if isinstance(block, Table)]
    return [table for table in tables if "Runs" in table.columns]


def plots(formats=()):
    from rapf.report.figures import draw  # imports matplotlib

    return [plot for group in draw(rapf.load_results().groups, formats) for plot in group]


def mistaken(mistakes):
    """Return predictions that are right but for {(true, predicted): count}."""
    wrong = [[taken for (true, taken), n in mistakes.items() if true == c for _ in range(n)] for c in range(4)]
    return [guess for c in range(4) for guess in wrong[c] + [c] * (50 - len(wrong[c]))]


def hinge_twins(**changes):
    """Return runs without and with the hinge. Classes 3 and 1 come first, and 3 is a neighbour of 0."""
    distances = [int(place in (20, 40, 41, 42)) for place in range(DISTANCE_BINS)]
    changes = {"order": (3, 1, 0, 2), "text_distances": distances, "trained_weights": 4096, **changes}
    return (
        result(params={"pairs": "none"}, predictions=mistaken({(3, 0): 20, (3, 2): 3, (1, 0): 5}), **changes),
        result(predictions=mistaken({(3, 0): 6, (3, 1): 4, (1, 0): 5}), neighbours=[(3, 0, 0.41)], **changes),
    )


def hostile_runs():
    """Return a small sweep in which every name is one that some format would take for markup."""
    cache = Source("my caches/" + HOSTILE[1], "b" * 64, "=../" + " ".join(HOSTILE), Backbone(HOSTILE[0]))
    common = {"names": HOSTILE, "cache": cache, "caveat": HOSTILE[2], "order": (3, 1, 0, 2), "held_out": 50}
    without, with_hinge = hinge_twins(**common)
    with_hinge = replace(with_hinge, neighbours=[(3, 0, 0.41), (1, 2, 0.5)])
    grid = [
        replace(run, params=run.params | {"alpha": alpha}, seed=seed)
        for run in (without, with_hinge)
        for alpha in (0.55, "auto")
        for seed in (0, 1)
    ]
    return [*grid, result(method="proof", keeps_rows=True, trained_weights=0, **common)]
