"""What `rapf compare` says of two settings."""

from dataclasses import dataclass
from typing import Any

from rich.console import Group

from rapf.errors import RapfError, some
from rapf.experiment.selection import Difference, paired_difference
from rapf.report.comparison import matching
from rapf.report.layout import columns, counted, facts_table
from rapf.report.settings import SettingGroup, SettingRuns
from rapf.terminal import plain


@dataclass(frozen=True)
class Compared:
    group: SettingGroup
    a: SettingRuns
    b: SettingRuns
    differences: dict[str, Difference]  # of "last" and "avg", on test rows

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf compare --json` prints."""
        named = {"a": self.a.label, "b": self.b.label, "table": self.group.title}
        figures = {metric: _figures(difference) for metric, difference in self.differences.items()}
        return {**named, "pairs": self.differences["last"].pairs, **figures}


def _figures(found: Difference) -> dict[str, Any]:
    by_order = found.by_order and {"interval": found.by_order.interval, "p": found.by_order.p}
    figures = {"difference": found.spread.mean, "interval": found.interval, "p": found.p}
    return figures | {"by_order": by_order, "significant": found.significant}


def compare_settings(groups: list[SettingGroup], a: str, b: str, table: str | None = None) -> Compared:
    """Pair the runs of two settings. `table` holds words of a table's name, where several tables have both."""
    if table:
        groups = _chosen(groups, table)
    for words in a, b:
        if not any(matching(group, words) for group in groups):
            labels = dict.fromkeys(f"'{setting.label}'" for group in groups for setting in group.rows)
            raise RapfError(f"There is no setting '{words}'. Choose from: {some(labels, 20)}.")
    with_both = [group for group in groups if matching(group, a) and matching(group, b)]
    if not with_both:
        raise RapfError(
            f"'{a}' and '{b}' are in different tables, so their runs cannot be paired. "
            "Run both on the same cache, scenario and validation fraction."
        )
    if len(with_both) > 1:
        raise RapfError(f"{len(with_both)} tables have '{a}' and '{b}'. Choose one with --table: {_names(with_both)}.")
    (group,) = with_both
    first, second = _only(group, a), _only(group, b)
    if first is second:
        raise RapfError(f"'{first.label}' is named twice. Name two different settings.")
    last, avg = (paired_difference(first.summary, second.summary, metric) for metric in ("last", "avg"))
    if not (last and avg):
        raise RapfError(
            f"'{first.label}' and '{second.label}' share no class order and seed. "
            "Run both with the same --orders and --seed."
        )
    return Compared(group, first, second, {"last": last, "avg": avg})


def _name(group: SettingGroup) -> str:
    return f"{group.title}, cache {group.first.cache.sha256[:8]}"


def _names(groups: list[SettingGroup]) -> str:
    return some((f"'{_name(group)}'" for group in groups), 20)


def _words(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").split())


def _chosen(groups: list[SettingGroup], table: str) -> list[SettingGroup]:
    """Return the tables with just this name or title, or else those whose names have all these words."""
    wanted = _words(table)
    found = [group for group in groups if wanted in (_words(group.title), _words(_name(group)))]
    found = found or [group for group in groups if wanted <= _words(_name(group))]
    if not found:
        raise RapfError(f"There is no table '{table}'. Choose from: {_names(groups)}.")
    return found


def _only(group: SettingGroup, words: str) -> SettingRuns:
    found = matching(group, words)
    if len(found) > 1:
        choices = some((f"'{setting.label}'" for setting in found), 20)
        raise RapfError(f"'{words}' matches {len(found)} settings of {group.title}. Choose from: {choices}.")
    return found[0]


def compared_tables(compared: Compared) -> Group:
    table = columns(["Test"], ["A less B", "95% interval", "p", "Verdict"], most_unwrapped=4)
    for metric, found in compared.differences.items():
        table.add_row(metric.title(), *_cells(found), "" if found.by_order else _verdict(found))
        if found.by_order:
            table.add_row(f"{metric.title()}, by order", *_cells(found.by_order), _verdict(found))
    last = compared.differences["last"]
    notes = ["A paired t-test over the runs of the same class order and seed, on these test rows."]
    if last.pairs == 1:
        notes.append("One pair gives no interval. Run both settings with --orders 3 or more.")
    elif not all(found.varies for found in compared.differences.values()):
        notes.append("A difference that is the same in every pair is one measurement, and is not tested.")
    if last.by_order:
        notes.append("Seeds on one order are not independent, so the verdict is on each order's mean.")
    elif last.pairs > 1 and len({order for order, _ in compared.a.runs.keys() & compared.b.runs.keys()}) == 1:
        notes.append("Every pair is on one class order, so the verdict holds for that order alone.")
    facts = [("Table", _name(compared.group)), ("A", compared.a.label), ("B", compared.b.label)]
    return Group(facts_table([*facts, ("Shared", counted(last.pairs, "pair"))]), table, *map(plain, notes))


def _cells(found: Difference) -> list[str]:
    if found.interval is None or not found.varies:
        return [f"{found.spread.mean:+.2f}", "n/a", "n/a"]
    return [f"{found.spread.mean:+.2f}", "{:+.2f} to {:+.2f}".format(*found.interval), f"{found.p:.3g}"]


def _verdict(found: Difference) -> str:
    if not found.varies:
        return "not tested"
    if not found.significant:
        return "too few orders to tell"
    return "A is better" if found.spread.mean > 0 else "B is better"
