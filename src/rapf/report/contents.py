"""What a report is about, before it takes any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rapf.errors import RapfError
from rapf.report.comparison import Comparison, asked_comparison, hinge_comparison, neighbour_run, usual_comparison
from rapf.report.layout import counted
from rapf.report.settings import SettingGroup
from rapf.terminal import log

if TYPE_CHECKING:
    from rapf.report.tables import TextTable


@dataclass(frozen=True)
class Chapter:
    """A group of settings, and the runs of it that are looked at closely."""

    group: SettingGroup
    compared: Comparison
    hinge: Comparison | None
    neighbours: Comparison | None  # a single run
    series: list[tuple[str, str]]  # the whole report's, each with its method, so that each keeps its colour


@dataclass(frozen=True)
class Report:
    chapters: list[Chapter]
    notes: list[str]  # what holds for every table
    left_out: Sequence[Path] = ()
    tables: "Sequence[TextTable]" = ()  # lead the report, across datasets and scenarios
    marks: bool = True  # on the gaps that the orders are too few to tell


def make_report(groups: list[SettingGroup], left_out: Sequence[Path], compare: Sequence[str] | None = None) -> Report:
    """Choose the runs to look at. `compare` names two settings, of one group or of several."""
    asked = _asked_comparisons(groups, compare) if compare else {}
    chapters, series = (
        [],
        [(each.series, each.first.method) for group in groups for each in group.settings + group.logged],
    )
    for group in groups:
        hinge = hinge_comparison(group, asked[group].settings if group in asked else ())
        compared = asked.get(group) or hinge or usual_comparison(group)
        with_hinge = hinge and Comparison(hinge.settings[1:], hinge.results[1:], "the run with the hinge")
        chapters.append(Chapter(group, compared, hinge, with_hinge or neighbour_run(group), series))
    settings = [setting for group in groups for setting in group.settings + group.logged]
    runs = sum(len(setting.runs) for setting in settings)
    notes = [
        f"{counted(runs, 'run')} of {counted(len(settings), 'setting')}. Results of different caches, scenarios, "
        "label noise or validation fractions are in separate tables, and are never averaged.",
        *(f"Left out, as it could not be read: {path}" for path in left_out),
    ]
    return Report(chapters, notes, left_out)


def _asked_comparisons(groups: list[SettingGroup], compare: Sequence[str]) -> dict[SettingGroup, Comparison]:
    asked, faults = {}, []
    for group in (group for group in groups if group.settings):
        try:
            asked[group] = asked_comparison(group, compare)
        except RapfError as error:
            faults.append(str(error))
    if not asked:
        raise RapfError(" ".join(faults[:3]) or "Logs hold no predictions to compare. Leave out --compare.")
    for fault in faults:
        log.warning("%s That table keeps its usual comparison.", fault)
    return asked
