"""`Results`: the settings of an experiment or of a folder, and every report that is made of them."""

import sys
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from rapf.errors import RapfError, some
from rapf.experiment.result import Result, Summary, named_alike
from rapf.experiment.selection import check_metric
from rapf.experiment.spec import Experiment, Outcome
from rapf.experiment.store import read_result, runs_folder
from rapf.files import PathLike, listed, publish, user_path
from rapf.parallel import Forked, cores
from rapf.report import formats
from rapf.report.compare import class_tables, compared_rows
from rapf.report.groups import Group, Row, make_groups, summarise
from rapf.report.logs import with_logs
from rapf.report.picking import with_asked
from rapf.report.records import csv_rows, frame
from rapf.report.table import Table, counted, in_terminal
from rapf.report.tables import group_tables, main_tables, matrix_table, named_tables
from rapf.terminal import log

_ENDINGS = ".html", ".md", ".csv", ".tex"
_FILES_A_CALL = 50
_REMEDY = "some with `rapf run` or `rapf sweep`"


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

    @classmethod
    def of(
        cls, experiment: Experiment, outcomes: Sequence[Outcome], trained: int, reused: int, marks: bool = True
    ) -> "Results":
        """Rows and columns keep an experiment file's names. Of two names for the same runs, the first counts."""
        rows, titles = dict[object, Row](), dict[object, str]()
        for outcome in outcomes:
            name, column = (outcome.setting.row, outcome.setting.column) if experiment.captions else ("", ())
            for summary in (each for each in (outcome.summary, *outcome.tried) if each.runs):
                rows.setdefault(summary.files, Row(summary, name=name))
                titles.setdefault(summary.runs[0].conditions, ", ".join(column))
        runs = [run for row in rows.values() for run in row.summary.runs]
        groups = make_groups(list(rows.values()), runs, experiment.choose)
        groups = [replace(group, names=listed(titles[group.first.conditions] or None)) for group in groups]
        return cls(groups, marks, trained, reused, experiment, outcomes)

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

    def save_report(self, path: PathLike, *, compare: Sequence[str] | None = None) -> Path:
        """Write what `rapf report --out` does: .html, .md, .csv or .tex, by the path's ending. Return the path."""
        check_destinations(out := user_path(path), None)
        text = self.comparing(compare)._document(out.suffix.lower())
        with publish(out) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="")
        return out

    def save_figures(self, folder: PathLike) -> None:
        """Write what `rapf report --figures` does: each figure as PDF and PNG."""
        from rapf.report.figures import save_figures  # imports matplotlib

        check_destinations(None, folder := user_path(folder))
        log.info("Saved %d figures in %s, each as PDF and PNG.", save_figures(self.groups, folder), folder)

    def main_tables(self) -> list[Table]:
        """Return the tables that lead a report, across datasets and scenarios."""
        return named_tables(self.experiment, self.outcomes, self.marks) or main_tables(self.groups, self.marks)

    def tables(self) -> list[Table | str]:
        """Return the tables and notes that `rapf report` prints."""
        tables = [table for group in self.groups for table in group_tables(group, self.marks)]
        return [*(block for table in self.main_tables() + tables for block in (table, "")), *self._notes()]

    def __repr__(self) -> str:
        return in_terminal(self.tables(), Console(width=1000, color_system=None, force_jupyter=False))

    def _repr_html_(self) -> str:
        tables = [*self.main_tables(), *(group_tables(group, self.marks)[0] for group in self.groups)]
        return formats.html("notebook.html", tables=tables, notes=self._notes())

    def _notes(self, paths: bool = True) -> list[str]:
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

    def _document(self, ending: str) -> str:
        if ending == ".csv":
            return formats.csv_text(csv_rows(self.groups))
        if ending == ".html":
            return self._page()
        paths = ending != ".tex"  # a paper names no file on its author's machine
        results = self if paths else replace(self, groups=[group.without_paths() for group in self.groups])
        chapters = [[*self._chapter(group, paths), *class_tables(group).values()] for group in results.groups]
        render = formats.latex if ending == ".tex" else formats.markdown
        return render(results.main_tables(), self._notes(paths), chapters)

    def _page(self) -> str:
        """Return one HTML page that has no script and loads nothing."""
        from rapf.report.figures import draw  # imports matplotlib

        chapters = []
        for group, plots in zip(self.groups, draw(self.groups, ["svg"]), strict=True):
            images = [(plot, b64encode(plot.files["svg"]).decode()) for plot in plots]
            tables = {"tables": self._chapter(group), "classes": class_tables(group)}
            chapters.append({"group": group, "images": images, "compared": compared_rows(group), **tables})
        return formats.html("page.html", tables=self.main_tables(), notes=self._notes(), chapters=chapters)


def check_destinations(out: Path | None, figures: Path | None) -> None:
    """Refuse a place that cannot take what is asked, before any result is read."""
    if out and out.is_dir():
        raise RapfError(f"{out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out and out.suffix.lower() not in _ENDINGS:
        raise RapfError(f"The ending of {out} names no format. Choose from: {', '.join(_ENDINGS)}.")
    if figures and figures.exists() and not figures.is_dir():
        raise RapfError(f"--figures {figures} is a file. Name a folder.")


def load_results(*places: PathLike, choose: str = "last", marks: bool = True) -> Results:
    """Read the results in these files and folders, by default the runs folder. The options are `rapf report`'s."""
    return read_results(places or [runs_folder(None)], choose, marks)


def read_results(
    places: Sequence[PathLike],
    choose: str = "last",
    marks: bool = True,
    logs: Sequence[Path] = (),
    may_fork: bool = False,
) -> Results:
    """Read saved results and other toolboxes' logs. A damaged file is named and left out."""
    check_metric(choose)
    files = sorted(_result_files(places), key=_age)
    found: dict[Path, Result] = {}
    for path, result in (_read_side_by_side(files) if may_fork else _read(files)).items():
        if isinstance(result, Result):
            found[path] = result
        else:
            log.warning("%s It is left out.", result)
    if places and not found:
        raise RapfError(
            f"There is no {'readable result' if files else 'result'} in {some(places)}. "
            f"Make {_REMEDY}, or name the folder that has them: rapf report FOLDER."
        )
    runs = named_alike(list(found.values()))
    rows = [Row(summary) for summary in summarise(dict(zip(found, runs, strict=True)))]
    groups = make_groups(rows, runs, choose)
    groups, log_notes = with_logs(groups, logs) if logs else (groups, [])
    reused, unreadable = sum(len(row.runs) for row in rows), [path for path in files if path not in found]
    return Results(groups, marks, reused=reused, unreadable=unreadable, log_notes=log_notes)


def _read_side_by_side(files: list[Path]) -> dict[Path, Result | RapfError]:
    """Parsing is most of a large report's time. Only forked processes start quickly enough to help."""
    batches = [files[start : start + _FILES_A_CALL] for start in range(0, len(files), _FILES_A_CALL)]
    processes = min(len(batches) // 3, cores(), 8)  # each needs a few batches to repay its start
    if processes < 2 or sys.platform != "linux":
        return _read(files, whole=False)
    read = sorted(Forked(processes).map([partial(_read, batch, whole=False) for batch in batches]))
    return {path: result for _, batch in read for path, result in batch.items()}


def _read(files: list[Path], whole: bool = True) -> dict[Path, Result | RapfError]:
    """Unless `whole`, drop the test rows and neighbours, which are most of a result. `Row.whole` reads them again."""
    found: dict[Path, Result | RapfError] = {}
    for path in files:
        try:
            run = read_result(path)
            found[path] = run if whole else replace(run, labels=[], predictions=[], neighbours=run.neighbours[:1])
        except RapfError as error:
            found[path] = error
    return found


def _age(path: Path) -> int:
    """Sort files oldest first. A broken link has no time, and is found out when it is read."""
    return path.stat().st_mtime_ns if path.exists() else 0


def _result_files(places: Sequence[PathLike]) -> list[Path]:
    files = []
    for place in map(user_path, places):
        if place.is_dir():
            files += sorted(path for path in place.iterdir() if path.suffix == ".json" and path.name[0] != ".")
        elif place.is_file():
            files.append(place)
        else:
            raise RapfError(f"There is no result or folder of results at {place}. Check the path, or make {_REMEDY}.")
    return list({path.resolve(): path for path in files}.values())
