"""`Results`: the settings of an experiment or of a folder, and every report that is made of them."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rich.console import Console

from rapf.errors import RapfError, some
from rapf.experiment.result import Result, Summary
from rapf.experiment.selection import check_metric
from rapf.experiment.spec import Experiment, Outcome
from rapf.experiment.store import runs_folder
from rapf.files import PathLike, publish, user_path
from rapf.report import formats
from rapf.report.compare import class_tables, compared_rows
from rapf.report.groups import Group, Row, make_groups, summarise
from rapf.report.layout import Layout, with_names
from rapf.report.logs import with_logs
from rapf.report.main_table import KINDS, Sheet, sheet_of_groups, sheets_of_file
from rapf.report.picking import with_asked
from rapf.report.records import csv_records, frame
from rapf.report.saved import find_saved, read_saved
from rapf.report.table import Table, counted, in_terminal
from rapf.report.tables import group_tables, matrix_table
from rapf.terminal import log

_ENDINGS = ".html", ".md", ".csv", ".tex"


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """Several settings, each over its class orders and seeds. `rapf.sweep` and `rapf.load_results` make them."""

    groups: list[Group]
    marks: bool = True  # put * on each gap to the best that the orders are too few to tell
    trained: int = 0  # runs
    reused: int = 0
    experiment: Experiment = field(default_factory=lambda: Experiment(settings=[]))
    outcomes: Sequence[Outcome] = ()  # of the experiment's settings, in its order
    unreadable: Sequence[Path] = ()
    log_notes: Sequence[str] = ()  # on the logged runs that are left out
    layouts: Sequence[Layout] = ()  # the tables of the experiment files that have these runs
    saved: Mapping[str, tuple[Path, Result]] = field(default_factory=dict)  # their runs, by the names of their files
    only: str | None = None  # the one kind of table to show

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        outcomes: Sequence[Outcome],
        trained: int,
        reused: int,
        layout: Layout | None = None,
    ) -> "Results":
        """Return what came of an experiment. `layout` has the tables of its file, if it is a file's."""
        summaries = {each.files: each for its in outcomes for each in (its.summary, *its.tried) if each.runs}.values()
        runs, layouts = (
            [run for each in summaries for run in each.runs],
            [layout.with_outcomes(outcomes)] if layout else [],
        )
        groups = with_names(make_groups(list(map(Row, summaries)), runs, experiment.choose), layouts)
        files = [pair for each in summaries for pair in zip(each.files, each.runs, strict=True)] if layout else []
        saved = {path.name: (path, run) for path, run in files}
        return cls(groups, True, trained, reused, experiment, outcomes, layouts=layouts, saved=saved)

    @property
    def summaries(self) -> list[Summary]:
        return [row.summary for group in self.groups for row in group.settings]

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
        winners = [group.rows[0] for group in self.groups if group.validation]
        for winner in winners:
            if winner.method != winner.first.method:
                log.warning("%s has several versions here. The best setting is %s.", winner.first.method, winner.label)
        return [winner.summary for winner in winners]

    @property
    def best(self) -> Summary:
        """The best setting by validation accuracy, or the only setting. Test accuracy never chooses."""
        winners = self.winners
        if len(choices := winners or self.summaries) == 1:
            return choices[0]
        if winners:
            titles = some(f"'{group.title}'" for group in self.groups if group.validation)
            raise RapfError(f"There is no one best across {titles}. Take one of `winners`, which has the best of each.")
        raise RapfError(
            "No rows were held out for validation, so no setting is chosen. "
            "Run rapf.sweep with validation above 0, or take one of `summaries`."
        )

    def to_frame(self, per: str = "setting", *, cache_dir: PathLike | None = None) -> Any:
        """Return a pandas DataFrame with a line for each "setting" (as in `summaries`), "run", "task" or test "row"."""
        return frame(self.groups, per, cache_dir)

    def comparing(self, names: Sequence[str] | None) -> "Results":
        """Return these results with two settings named, whose errors a report is to compare."""
        return replace(self, groups=with_asked(self.groups, names)) if names else self

    def showing(self, only: str | None) -> "Results":
        """Return these results with only their "main", "ablation" or "cost" table to show."""
        check_only(only, any("ablation" in layout.captions for layout in self.layouts))
        return replace(self, only=only) if only else self

    def save_report(self, path: PathLike, *, compare: Sequence[str] | None = None, only: str | None = None) -> Path:
        """Write what `rapf report --out` does: .html, .md, .csv or .tex, by the path's ending. Return the path."""
        check_destinations(out := user_path(path), None)
        text = self.comparing(compare).showing(only)._document(out.suffix.lower())
        with publish(out) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="")
        return out

    def save_figures(self, folder: PathLike) -> None:
        """Write what `rapf report --figures` does: each figure as PDF and PNG."""
        from rapf.report.figures import save_figures  # imports matplotlib

        check_destinations(None, folder := user_path(folder))
        log.info("Saved %d figures in %s, each as PDF and PNG.", save_figures(self.groups, folder), folder)

    @cached_property
    def sheets(self) -> list[Sheet]:
        """The experiment files' tables, and one of all settings if those leave some out."""
        sheets = []
        for layout in self.layouts:
            main, *others = sheets_of_file(layout, self.saved, named=len(self.layouts) > 1)
            sheets += [main, *others, main.costs()]
        if self.only:
            sheets = sheets or [main := sheet_of_groups(self.groups), main.costs()]
            return [sheet for sheet in sheets if sheet.kind == self.only]
        columns = {(group.first.cache.dataset, *group.first.conditions[:2]) for group in self.groups}
        if len(columns) == 1 or all(group.is_in_files for group in self.groups):
            return sheets
        return [*sheets, sheet_of_groups(self.groups, "All settings. " if sheets else "")]

    @property
    def _detailed(self) -> list[Group]:
        """The groups that get tables and figures of their own."""
        return [] if self.only else self.groups

    def main_tables(self) -> list[Table]:
        """Return the tables that lead a report, across datasets and scenarios."""
        return [table for sheet in self.sheets for table in sheet.tables(self.marks)]

    def tables(self) -> list[Table | str]:
        """Return the tables and notes that `rapf report` prints."""
        tables = [table for group in self._detailed for table in group_tables(group, self.marks)]
        return [*(block for table in self.main_tables() + tables for block in (table, "")), *self._notes()]

    def __repr__(self) -> str:
        return in_terminal(self.tables(), Console(width=1000, color_system=None, force_jupyter=False))

    def _repr_html_(self) -> str:
        tables = [*self.main_tables(), *(group_tables(group, self.marks)[0] for group in self._detailed)]
        return formats.html("notebook.html", tables=tables, notes=self._notes())

    def _notes(self, paths: bool = True) -> list[str]:
        if self.only:
            return []
        rows = [row for group in self.groups for row in group.settings + group.logged]
        stopped = {"failed": self.failed, "pruned": self.pruned}
        return [
            f"{counted(sum(len(row.runs) for row in rows), 'run')} of {counted(len(rows), 'setting')}. Results of "
            "different caches, scenarios, label noise or validation fractions are in separate tables, and are never "
            "averaged.",
            *(f"Settings {how}: {len(outcomes):,}." for how, outcomes in stopped.items() if outcomes),
            *(f"Left out, as it could not be read: {path if paths else 'one file.'}" for path in self.unreadable),
            *self.log_notes,
        ]

    def _chapter(self, group: Group, paths: bool = True) -> list[Table]:
        return [*group_tables(group, self.marks, paths), *(matrix_table(group, row) for row in compared_rows(group))]

    def _records(self) -> list[dict[str, Any]]:
        """Return the CSV's rows: each setting and each quoted cell, or else each cell of the one table."""
        if self.only:
            return [cell for sheet in self.sheets for cell in sheet.records()]
        cells = (cell for sheet in self.sheets for cell in sheet.records()) if self.layouts else ()
        return csv_records(self.groups) + [cell for cell in cells if cell["quoted"]]

    def _document(self, ending: str) -> str:
        if ending == ".csv":
            return formats.csv_of_records(self._records())
        if ending == ".html":
            return self._page()
        paths = ending != ".tex"  # a paper names no file on its author's machine
        results = self if paths else replace(self, groups=[group.without_paths() for group in self.groups])
        chapters = [[*self._chapter(group, paths), *class_tables(group).values()] for group in results._detailed]
        render = formats.latex if ending == ".tex" else formats.markdown
        return render(results.main_tables(), self._notes(paths), chapters)

    def _page(self) -> str:
        """Return one HTML page that has no script and loads nothing."""
        from rapf.report.figures import draw  # imports matplotlib

        chapters = []
        for group, plots in zip(self._detailed, draw(self._detailed, ["svg"]), strict=True):
            images = [(plot, b64encode(plot.files["svg"]).decode()) for plot in plots]
            tables = {"tables": self._chapter(group), "classes": class_tables(group)}
            chapters.append({"group": group, "images": images, "compared": compared_rows(group), **tables})
        return formats.html("page.html", tables=self.main_tables(), notes=self._notes(), chapters=chapters)


def check_destinations(out: Path | None, figures: Path | None) -> None:
    """Refuse a place that cannot take what is asked, before any result is read."""
    if out:
        check_destination(out, "report", _ENDINGS)
    if figures and figures.exists() and not figures.is_dir():
        raise RapfError(f"--figures {figures} is a file. Name a folder.")


def check_destination(out: Path, usual_name: str, endings: Sequence[str]) -> None:
    if out.is_dir():
        raise RapfError(f"{out} is a folder. Name a file, such as {out / usual_name}{endings[0]}.")
    if out.suffix.lower() not in endings:
        raise RapfError(f"The ending of {out} names no format. Choose from: {', '.join(endings)}.")


def check_only(only: str | None, has_ablation: bool) -> None:
    kinds = [kind for kind in KINDS if has_ablation or kind != "ablation"]
    if only not in (None, *kinds):
        raise RapfError(f"There is no table '{only}' to show alone. Give --only one of: {', '.join(kinds)}.")


def load_results(*places: PathLike, choose: str = "last", marks: bool = True) -> Results:
    """Read the results in these files and folders, or of these experiment files. By default, it is the runs folder."""
    return read_results(places or [runs_folder(None)], choose, marks)


def read_results(
    places: Sequence[PathLike],
    choose: str = "last",
    marks: bool = True,
    logs: Sequence[Path] = (),
    may_fork: bool = False,
    runs_dir: PathLike | None = None,
) -> Results:
    """Read saved results and other toolboxes' logs. A damaged file is named and left out."""
    check_metric(choose)
    files, layouts = find_saved(places, runs_folder(runs_dir))
    found = read_saved(files, places, may_fork)
    saved = {path.name: (path, run) for path, run in found.items()} if layouts else {}
    layouts = [layout for layout in layouts if any(name in saved for name in layout.run_names)]
    rows = [Row(summary) for summary in summarise(found)]
    groups = with_names(make_groups(rows, list(found.values()), choose), layouts)
    groups, log_notes = with_logs(groups, logs) if logs else (groups, [])
    reused, unreadable = sum(len(row.runs) for row in rows), [path for path in files if path not in found]
    return Results(
        groups, marks, reused=reused, unreadable=unreadable, log_notes=log_notes, layouts=layouts, saved=saved
    )
