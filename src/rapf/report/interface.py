"""Results in Python: those of a sweep, or those saved in a folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from rapf.errors import RapfError, missing_extra, some
from rapf.experiment.result import Summary
from rapf.experiment.selection import check_metric
from rapf.experiment.spec import Experiment, Outcome
from rapf.experiment.store import runs_folder
from rapf.files import PathLike, user_path
from rapf.report.contents import Report, make_report
from rapf.report.logged import with_logs
from rapf.report.main_table import file_tables, in_terminal, report_tables
from rapf.report.output import check_destinations, write_figures, write_report
from rapf.report.records import frame_records
from rapf.report.saved import read_saved
from rapf.report.settings import SettingGroup, group_settings, summarise
from rapf.report.tables import TextTable, results_table
from rapf.report.text_formats import terminal_tables
from rapf.terminal import log


class Results:
    """Several settings, each over its class orders and seeds. `rapf.sweep` and `rapf.load_results` make them."""

    def __init__(self, groups: list[SettingGroup], left_out: Sequence[Path] = (), marks: bool = True) -> None:
        self._groups, self._left_out, self.marks = groups, left_out, marks
        self._file_tables: list[TextTable] = []  # of an experiment file
        self.summaries: list[Summary] = [setting.summary for group in groups for setting in group.settings]
        self.outcomes: Sequence[Outcome] = ()  # of an experiment's settings, in its order
        self.choose, self.device = "last", "auto"  # as the experiment asked
        self.trained, self.reused = 0, sum(len(summary.runs) for summary in self.summaries)  # runs

    @classmethod
    def of(
        cls, experiment: Experiment, outcomes: Sequence[Outcome], trained: int, reused: int, marks: bool = True
    ) -> "Results":
        """Rows and columns keep an experiment file's names. Of two names for the same runs, the first counts."""
        summaries, names, headings = {}, dict[object, str](), dict[object, str]()
        for outcome in outcomes:
            for summary in (each for each in (outcome.summary, *outcome.tried) if each.runs):
                summaries[summary.files] = summary
                if experiment.captions:
                    headings.setdefault(summary.runs[0].conditions, ", ".join(outcome.setting.column))
                    names.setdefault(summary.files, outcome.setting.row)
        runs, groups = [run for summary in summaries.values() for run in summary.runs], []
        for group in group_settings(list(summaries.values()), runs, experiment.choose):
            settings = [replace(setting, name=names.get(setting.summary.files, "")) for setting in group.settings]
            groups.append(replace(group, settings=settings, name=headings.get(group.first.conditions, "")))
        results = cls(groups, marks=marks)
        results.outcomes, results.trained, results.reused = outcomes, trained, reused
        results.choose, results.device = experiment.choose, experiment.device
        results._file_tables = file_tables(experiment, outcomes)
        return results

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.reason]

    @property
    def failed(self) -> list[Outcome]:
        """The settings that failed, each with its `setting` and `reason`."""
        return [outcome for outcome in self.outcomes if outcome.reason and not outcome.pruned]

    @property
    def pruned(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.pruned]

    @property
    def winners(self) -> list[Summary]:
        """The best setting by validation accuracy, for each cache and scenario that had rows held out."""
        winners = [group.rows[0] for group in self._groups if group.validation]
        for winner in winners:
            if winner.method != winner.first.method:
                log.warning("%s has several versions here. The best setting is %s.", winner.first.method, winner.label)
        return [winner.summary for winner in winners]

    @property
    def best(self) -> Summary:
        """The best setting by validation accuracy, or the only setting. Test accuracy never chooses."""
        winners = self.winners
        choices = winners or self.summaries
        if len(choices) == 1:
            return choices[0]
        if winners:
            titles = some(f"'{group.title}'" for group in self._groups if group.validation)
            raise RapfError(f"There is no one best across {titles}. Take one of `winners`, which has the best of each.")
        raise RapfError(
            "No rows were held out for validation, so no setting is chosen. "
            "Run rapf.sweep with validation above 0, or take one of `summaries`."
        )

    def to_frame(self, per: str = "setting") -> Any:
        """Return a pandas DataFrame with a row for each "setting" (as in `summaries`), "run" or "task"."""
        try:
            import pandas
        except ImportError as error:
            raise missing_extra("to_frame", "pandas") from error
        return pandas.DataFrame(frame_records(self._groups, per))

    def save_report(self, path: PathLike, *, compare: Sequence[str] | None = None) -> Path:
        """Write what `rapf report --out` does: .html, .md, .csv or .tex, by the path's ending. Return the path."""
        check_destinations(out := user_path(path), None)
        write_report(self._report(compare), out)
        return out

    def save_figures(self, folder: PathLike) -> None:
        """Write what `rapf report --figures` does: each figure as PDF and PNG."""
        check_destinations(None, user_path(folder))
        write_figures(self._report(), user_path(folder))

    def main_tables(self) -> list[TextTable]:
        return [table.with_marks(self.marks) for table in self._file_tables or report_tables(self._groups)]

    def _report(self, compare: Sequence[str] | None = None) -> Report:
        report = make_report(self._groups, self._left_out, compare)
        return replace(report, tables=self.main_tables(), marks=self.marks)

    def __repr__(self) -> str:
        console = Console(width=1000, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(in_terminal(self.main_tables()), terminal_tables(self._groups, self._notes(), self.marks))
        return "\n".join(line.rstrip() for line in captured.get().splitlines()).strip()

    def _repr_html_(self) -> str:
        from rapf.report.page import render  # imports jinja2

        tables = [*self.main_tables(), *(results_table(group).with_marks(self.marks) for group in self._groups)]
        return render("notebook.html", tables=tables, notes=self._notes())

    def _notes(self) -> list[str]:
        counts = {"settings failed": self.failed, "settings pruned": self.pruned, "files left out": self._left_out}
        return [f"{what.capitalize()}: {len(these):,}." for what, these in counts.items() if these]


def load_results(*places: PathLike, choose: str = "last", marks: bool = True) -> Results:
    """Read the results in these files and folders, by default the runs folder. The options are `rapf report`'s."""
    return Results(*_read_groups(places or [runs_folder(None)], choose, whole=True), marks=marks)


def gather_report(
    places: Sequence[Path],
    compare: Sequence[str] | None = None,
    choose: str = "last",
    logs: Sequence[Path] = (),
    marks: bool = True,
) -> Report:
    """Return what `rapf report` lays out."""
    groups, left_out = _read_groups(places, choose, whole=False) if places else ([], [])
    groups, notes = with_logs(groups, logs)
    report = Results(groups, left_out, marks=marks)._report(compare)
    return replace(report, notes=report.notes + notes)


def _read_groups(places: Sequence[PathLike], choose: str, whole: bool) -> tuple[list[SettingGroup], list[Path]]:
    check_metric(choose)
    saved, left_out = read_saved([user_path(place) for place in places], whole)
    return group_settings(summarise(saved), list(saved.values()), choose), left_out
