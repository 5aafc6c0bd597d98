"""What a report is about, before it takes any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rapf.errors import RapfError
from rapf.report.comparison import Comparison, asked_comparison, hinge_comparison, neighbour_run, usual_comparison
from rapf.report.saved import read_saved
from rapf.report.settings import Group, counted, group_runs
from rapf.terminal import log


@dataclass(frozen=True)
class Study:
    """A group, and the runs of it that are looked at closely."""

    group: Group
    compared: Comparison
    hinge: Comparison | None
    neighbours: Comparison | None  # a single run


@dataclass(frozen=True)
class Report:
    studies: list[Study]
    left_out: list[Path]

    @property
    def notes(self) -> list[str]:
        """What holds for every table."""
        settings = [setting for study in self.studies for setting in study.group.settings]
        runs = sum(len(setting.runs) for setting in settings)
        return [
            f"{counted(runs, 'run')} of {counted(len(settings), 'setting')}. Results of different caches, scenarios, "
            "label noise or validation fractions are in separate tables, and are never averaged.",
            *(f"Left out, as it could not be read: {path}" for path in self.left_out),
        ]


def gather_report(places: Sequence[Path], compare: Sequence[str] | None = None, choose: str = "last") -> Report:
    """Read the results in these files and folders. `compare` names two settings, of one group or of several."""
    if choose not in ("last", "avg"):
        raise RapfError(f"There is no metric '{choose}' to choose by. Choose from: last, avg.")
    saved, left_out = read_saved(places)
    groups = group_runs(saved, choose.title())
    asked = _asked_comparisons(groups, compare) if compare else {}
    studies = []
    for group in groups:
        hinge = hinge_comparison(group, asked[group].settings if group in asked else ())
        compared = asked.get(group) or hinge or usual_comparison(group)
        with_hinge = hinge and Comparison(hinge.settings[1:], hinge.results[1:], "the run with the hinge")
        studies.append(Study(group, compared, hinge, with_hinge or neighbour_run(group)))
    return Report(studies, left_out)


def _asked_comparisons(groups: list[Group], compare: Sequence[str]) -> dict[Group, Comparison]:
    asked, faults = {}, []
    for group in groups:
        try:
            asked[group] = asked_comparison(group, compare)
        except RapfError as error:
            faults.append(str(error))
    if not asked:
        raise RapfError(" ".join(faults[:3]))
    for fault in faults:
        log.warning("%s That table keeps its usual comparison.", fault)
    return asked
