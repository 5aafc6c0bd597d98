"""Two settings side by side: the paired test of `rapf compare`, and a report's tables of their errors by class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rapf.cache.embeddings import Integers
from rapf.errors import some
from rapf.experiment.result import PAIRING, Result
from rapf.experiment.selection import Difference, paired_difference
from rapf.incremental.scenario import seeded_order
from rapf.report.groups import Group, Row
from rapf.report.picking import find_pair, group_name
from rapf.report.table import Table, counted

MOST_CLASSES = 12  # in a table or a figure of classes
_NUMBERED_ORDERS = 100


def paired_test(groups: list[Group], a: str, b: str, table: str | None) -> tuple[Table, dict[str, Any]]:
    """Return what `rapf compare` prints, as a table and as JSON."""
    group, (first, second) = find_pair(groups, a, b, table)
    shared = first.runs.keys() & second.runs.keys()
    record: dict[str, Any] = {"a": first.label, "b": second.label, "table": group.title, "pairs": len(shared)}
    rows, differences = [], []
    for metric in "last", "avg":
        found = paired_difference(first.summary, second.summary, metric)
        assert found, "the settings share a run"
        differences.append(found)
        by_order = found.by_order and {"interval": found.by_order.interval, "p": found.by_order.p}
        record[metric] = {"difference": found.spread.mean, "interval": found.interval, "p": found.p}
        record[metric] |= {"by_order": by_order, "significant": found.significant}
        rows.append([metric.title(), *_test_cells(found), "" if found.by_order else _verdict(found)])
        if found.by_order:
            rows.append([f"{metric.title()}, by order", *_test_cells(found.by_order), _verdict(found)])

    notes = ["A paired t-test over the runs of the same class order and seed, on these test rows."]
    if len(shared) == 1:
        notes.append("One pair gives no interval. Run both settings with --orders 3 or more.")
    elif not all(found.varies for found in differences):
        notes.append("A difference that is the same in every pair is one measurement, and is not tested.")
    if differences[0].by_order:
        notes.append("Seeds on one order are not independent, so the verdict is on each order's mean.")
    elif len(shared) > 1 and len({order for order, _ in shared}) == 1:
        notes.append("Every pair is on one class order, so the verdict holds for that order alone.")
    facts = [("Table", group_name(group)), ("A", first.label), ("B", second.label)]
    facts.append(("Shared", counted(len(shared), "pair")))
    return Table("", ["Test", "A less B", "95% interval", "p", "Verdict"], rows, notes, facts=facts), record


def _test_cells(found: Difference) -> list[str]:
    if found.interval is None or not found.varies:
        return [f"{found.spread.mean:+.2f}", "n/a", "n/a"]
    return [f"{found.spread.mean:+.2f}", "{:+.2f} to {:+.2f}".format(*found.interval), f"{found.p:.3g}"]


def _verdict(found: Difference) -> str:
    if not found.varies:
        return "not tested"
    if not found.significant:
        return "too few orders to tell"
    return "A is better" if found.spread.mean > 0 else "B is better"


def compared_rows(group: Group) -> Sequence[Row]:
    """Return the two settings whose errors are compared, or the only one. Test accuracy never chooses them."""
    if chosen := group.asked or hinge_rows(group):
        return chosen
    rows = [row for row in group.rows if row.runs.keys() & group.rows[0].runs.keys()][:2]
    return rows[::-1] if group.validation and rows == group.ranked[:2] else rows  # the winner is B


def _has_neighbours(run: Result) -> bool:
    return run.pairing == "text" and bool(run.neighbours)


def hinge_rows(group: Group) -> list[Row]:
    """Return two settings that differ only in that the first pairs no classes, if the group has such."""
    unpaired = {row.apart_from(PAIRING): row for row in group.rows if row.first.pairing == "none"}
    for row in (*group.asked, *group.rows) if unpaired else ():
        without = unpaired.get(row.apart_from(PAIRING))
        if without and any(_has_neighbours(run) for key, run in row.runs.items() if key in without.runs):
            return [without, row]
    return []


def distance_rows(group: Group) -> list[Row]:
    """Return the settings whose run shows text distances and neighbours. The run is that of the last."""
    measured = [row for row in group.rows if any(row.first.text_distances)]
    paired = [row for row in measured if any(map(_has_neighbours, row.summary.runs))]
    return hinge_rows(group) or (paired or measured)[:1]


def order_names(runs: Sequence[Result]) -> dict[tuple[int, ...], int | str]:
    """Give each class order its number in --orders, or else a name such as "own 1". They come in that sequence."""
    orders, first = {run.order for run in runs}, runs[0]
    numbered: dict[tuple[int, ...], int | str] = {}
    for number in range(max(_NUMBERED_ORDERS, len(orders))):
        if (order := first.scenario.arranged(seeded_order(len(first.order), number))) in orders:
            numbered.setdefault(order, number)
    return numbered | {order: f"own {n}" for n, order in enumerate(sorted(orders - numbered.keys()), start=1)}


def shared_runs(rows: Sequence[Row]) -> tuple[list[Result], str]:
    """Return a run of each setting on one order and seed, and words for those. One with neighbours is preferred."""
    shared = [key for key in rows[0].runs if all(key in row.runs for row in rows)]
    with_neighbours = [key for key in shared if _has_neighbours(rows[-1].runs[key])]
    chosen = with_neighbours or shared
    names = order_names([rows[0].runs[key] for key in chosen])
    order, name = next(iter(names.items()))
    seed = min(seed for its_order, seed in chosen if its_order == order)
    where = f"order {name}" if isinstance(name, int) else f"the order {some(order)}"
    return [row.whole(row.runs[order, seed]) for row in rows], f"{where}, seed {seed}"


def hinge_fates(runs: Sequence[Result]) -> tuple[list[int], Integers]:
    """Return the old classes that have a neighbour, and where their test rows went without and with the hinge.

    The counts are [2 runs, old class, 3 fates]: right, taken for one of its neighbours, taken for another class.
    Classes are sorted by rows lost to neighbours in both runs together. Sorting by one run would flatter the other.
    """
    classes, neighbours = len(runs[1].names), runs[1].neighbours
    fates = np.zeros((2, classes, 3), dtype=np.int64)
    for counts, run in zip(fates, runs, strict=True):
        labels, predictions = np.array(run.labels), np.array(run.predictions)
        to_neighbour = np.isin(labels * classes + predictions, [old * classes + new for old, new, _ in neighbours])
        np.add.at(counts, (labels, np.where(labels == predictions, 0, np.where(to_neighbour, 1, 2))), 1)
    old = sorted({old for old, _, _ in neighbours}, key=lambda old: (-fates[:, old, 1].sum(), old))
    return old, fates[:, old]


def class_tables(group: Group) -> dict[str, Table]:
    """Return the tables of classes for which the group has the runs."""
    compared, distances, hinge = compared_rows(group), distance_rows(group), hinge_rows(group)
    tables = {
        "changes": _changes_table(compared) if len(compared) == 2 else None,
        "neighbours": _neighbours_table(distances) if distances else None,
        "hinge": _hinge_table(hinge) if hinge else None,
    }
    return {name: replace(table, title=f"{table.title} ({group.title})") for name, table in tables.items() if table}


def _changes_table(compared: Sequence[Row]) -> Table | None:
    """Return the confusions whose counts differ most between two runs."""
    runs, where = shared_runs(compared)
    a, b = (Counter(c for c in zip(run.labels, run.predictions, strict=True) if c[0] != c[1]) for run in runs)
    changed = sorted((cell for cell in a | b if a[cell] != b[cell]), key=lambda cell: (-abs(b[cell] - a[cell]), cell))
    rows = []
    for cell in changed[:MOST_CLASSES]:
        change = f"{b[cell] - a[cell]:+}".replace("-", "\N{MINUS SIGN}")
        rows.append([runs[0].names[cell[0]], runs[0].names[cell[1]], a[cell], b[cell], change])
    counts = [("Test rows", name) for name in ("A", "B", "Change")]
    note = f"After the last task of {where}. A is {compared[0].label}, and B is {compared[1].label}."
    table = Table("The confusions that differ most", ["Class", "Taken for", *counts], rows, [note], words=(0, 1))
    return table if rows else None


def _neighbours_table(settings: Sequence[Row]) -> Table | None:
    """Return the nearest of a run's neighbour pairs."""
    (*_, run), where = shared_runs(settings)
    if not _has_neighbours(run):
        return None
    nearest = sorted(run.neighbours, key=lambda pair: pair[2])[:MOST_CLASSES]
    rows = [[run.names[old], run.names[new], f"{distance:.3f}"] for old, new, distance in nearest]
    note = f"The nearest {len(rows)} of {counted(sum(run.pairs), 'pair')} of {settings[-1].label}, in {where}."
    return Table("Neighbour pairs", ["Old class", "New class", "Text distance"], rows, [note], words=(0, 1))


def _hinge_table(hinge: Sequence[Row]) -> Table:
    runs, where = shared_runs(hinge)
    (old, fates), names, neighbours = hinge_fates(runs), runs[1].names, runs[1].neighbours
    nearest = {old: names[new] for old, new, _ in sorted(neighbours, key=lambda pair: -pair[2])}
    rows = [[names[c], nearest[c], *fates[:, row].T.ravel()] for row, c in enumerate(old[:MOST_CLASSES])]
    rows.append([f"All {len(old):,} with a neighbour", "", *fates.sum(axis=1).T.ravel()])
    counts = [(fate, run) for fate in ("Right", "To a neighbour", "Elsewhere") for run in ("without", "with")]
    note = (
        f"Test rows after the last task of {where}: {hinge[0].label} against {hinge[1].label}. A neighbour is any new "
        "class paired with the old one. The classes shown lost most rows to neighbours in the two runs together."
    )
    if len(neighbours) < (pairs := sum(runs[1].pairs)):
        note += (
            f" Only the nearest {len(neighbours):,} of the {pairs:,} pairs were saved, and count as neighbours here."
        )
    title = "Where old classes' test rows go, without and with the hinge"
    return Table(title, ["Old class", "Nearest new class", *counts], rows, [note], words=(0, 1))
