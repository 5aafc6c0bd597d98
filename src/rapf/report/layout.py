"""What an experiment file's tables hold. It is saved beside the runs, so that a report needs only their folder."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from rapf.cache.catalog import cache_name
from rapf.errors import RapfError, reason
from rapf.experiment.spec import Outcome
from rapf.files import canonical, file_hash, fingerprint, publish
from rapf.incremental.scenario import Scenario
from rapf.report.groups import Group, Row
from rapf.report.logs import LoggedRun, row_of
from rapf.report.table import assignments
from rapf.terminal import log

FORMAT = "rapf-tables"
VERSION = 1
_FOLDER = "tables"  # within the runs folder


@dataclass(frozen=True)
class Quote:
    """Accuracies that someone has published. They have no runs, so nothing can test them."""

    source: str
    dataset: str  # as our cache of it is called
    scenario: Scenario
    metrics: dict[str, tuple[float, float | None]]  # of avg, weighted_avg and last: the mean, and its ± if given
    keeps_rows: bool = False
    model: str | None = None  # the backbone, if it is known


@dataclass(frozen=True)
class Entry:
    """What stands in one row of a table, under one dataset and scenario: our runs, a log's, a quote, or nothing."""

    table: str
    row: str
    column: tuple[str, str]
    runs: tuple[str, ...] = ()  # the names of their files
    tried: tuple[str, ...] = ()  # and of those among which validation rows chose
    chosen: str = ""  # the values that won
    logged: tuple[LoggedRun, ...] = ()
    quote: Quote | None = None
    notes: tuple[str, ...] = ()

    @property
    def logged_row(self) -> Row:
        return row_of(self.logged, self.row)


@dataclass(frozen=True)
class Layout:
    captions: dict[str, tuple[str, str]]  # each table's, and its LaTeX label
    entries: list[Entry]
    choose: str = "last"
    validation: float = 0.1
    file: str = ""  # the experiment file, as seen from the runs folder
    sha256: str = ""  # of that file

    @property
    def name(self) -> str:
        return Path(self.file).name

    @property
    def run_names(self) -> list[str]:
        return [name for entry in self.entries for name in (*entry.runs, *entry.tried)]

    def with_outcomes(self, outcomes: Sequence[Outcome]) -> "Layout":
        """Enter the runs of each setting that finished."""
        finished, entries = {each.setting.place: each for each in outcomes if not each.reason}, []
        for entry in self.entries:
            if outcome := finished.get((entry.table, entry.row, entry.column)):
                runs = tuple(path.name for path in outcome.summary.files)
                tried = tuple(path.name for summary in outcome.tried for path in summary.files)
                entry = replace(entry, runs=runs, tried=tried, chosen=" ".join(assignments(outcome.chosen)))
            entries.append(entry)
        return replace(self, entries=entries)


@cache
def _adapter() -> TypeAdapter[Layout]:
    return TypeAdapter(Layout)


def seen_from(folder: Path, file: Path) -> str:
    """Return a path that stays the same when a project moves with its runs."""
    folder, file = folder.resolve(), file.resolve()
    return canonical(os.path.relpath(file, folder) if file.anchor == folder.anchor else str(file))


def _path(folder: Path, file: str) -> Path:
    return (folder / _FOLDER / cache_name(Path(file).stem, fingerprint(file)[:8])).with_suffix(".json")


def save_layout(layout: Layout, folder: Path) -> None:
    """Replace what the same experiment file saved before, also under the name that it had then."""
    for older in read_layouts(folder):
        if older.sha256 == layout.sha256 and not (folder / older.file).exists():
            _path(folder, older.file).unlink(missing_ok=True)
    content = _adapter().dump_python(layout, mode="json", exclude_defaults=True)
    envelope = {"format": FORMAT, "format_version": VERSION, "sha256": fingerprint(content), "tables": content}
    with publish(_path(folder, layout.file)) as temporary:
        temporary.write_text(json.dumps(envelope))


def _read_layout(path: Path) -> Layout:
    envelope = json.loads(path.read_bytes())
    if envelope["format"] != FORMAT or envelope["format_version"] > VERSION:
        raise ValueError("a newer rapf or another program wrote it")
    if envelope["sha256"] != fingerprint(envelope["tables"]):
        raise ValueError("it does not match its checksum")
    return _adapter().validate_python(envelope["tables"])


def read_layouts(folder: Path) -> list[Layout]:
    """Return the layouts of a runs folder, the newest first. A damaged one is named and left out."""
    layouts = []
    paths = [path for path in (folder / _FOLDER).glob("[!.]*.json") if path.is_file()]
    for path in sorted(paths, key=lambda path: (-path.stat().st_mtime_ns, path)):
        try:
            layouts.append(_read_layout(path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Could not read %s: %s. Run `rapf sweep` on its experiment file again.", path, reason(error))
    return layouts


def layout_of(file: Path, folder: Path) -> Layout:
    """Return what the last sweep of an experiment file saved in this runs folder."""
    if not file.is_file():
        raise RapfError(f"There is no experiment file at {file}. Check the path.")
    layouts, place, sha256 = read_layouts(folder), seen_from(folder, file), file_hash(file)
    found = [each for each in layouts if each.file == place] or [each for each in layouts if each.sha256 == sha256]
    if not found:
        raise RapfError(f"{folder} has no results of {file}. Run `rapf sweep` on it, or give its --runs-dir.")
    return found[0]


def warn_if_edited(layout: Layout, folder: Path) -> None:
    if (file := folder / layout.file).is_file() and file_hash(file) != layout.sha256:
        log.warning(
            "%s has changed since its last sweep, whose names and tables are used. "
            "Run `rapf sweep` on it again, which trains only what is new.",
            layout.name,
        )


Place = tuple[Layout, Entry]


def with_names(groups: list[Group], layouts: Sequence[Layout]) -> list[Group]:
    """Give rows and groups the names that experiment files have for their runs, and those files' logs."""
    places = defaultdict[str, list[Place]](list)
    for layout in layouts:
        for entry in layout.entries:
            for name in (*entry.runs, *entry.tried):
                places[name].append((layout, entry))
    rank = {id(entry): number for number, entry in enumerate(e for layout in layouts for e in layout.entries)}

    def places_of(row: Row) -> list[Place]:
        found = {rank[id(place[1])]: place for path in row.summary.files for place in places.get(path.name, ())}
        return [found[number] for number in sorted(found)]

    return [_named(group, {row: places_of(row) for row in group.settings}) for group in groups] if places else groups


def _named(group: Group, places: dict[Row, list[Place]]) -> Group:
    """The newest file's first name for a row is its label. A name that means several settings says whose it is."""
    rows_of, meanings = defaultdict[int, set[Row]](set), defaultdict[str, list[Place]](list)
    for row, own in places.items():
        for layout, entry in own:
            rows_of[id(entry)].add(row)
            meanings[entry.row].append((layout, entry))

    def distinct_name(layout: Layout, entry: Entry) -> str:
        rivals = [place for place in meanings[entry.row] if rows_of[id(place[1])] != rows_of[id(entry)]]
        whose = []
        if others := [other for other, _ in rivals if other is not layout]:
            whose.append(layout.file if any(other.name == layout.name for other in others) else layout.name)
        if entry.table != "main" and any(other is layout and its.table != entry.table for other, its in rivals):
            whose.append(entry.table)
        return f"{entry.row} ({', '.join(whose)})" if whose else entry.row

    settings = []
    for row, own in places.items():
        name, *others = dict.fromkeys([*(distinct_name(*place) for place in own), *(e.row for _, e in own)] or [""])
        settings.append(replace(row, name=name, other_names=() if group.validation else tuple(others)))

    columns = {(id(layout), entry.column): layout for own in places.values() for layout, entry in own}
    entries = [e for (_, column), layout in columns.items() for e in layout.entries if e.column == column]
    outside = [] if group.validation else [entry for entry in entries if entry.logged or entry.quote]
    logged = {entry.row: entry for entry in reversed(outside) if entry.logged}
    return replace(
        group,
        settings=settings,
        names=list(dict.fromkeys(", ".join(column) for _, column in columns)),
        quoted=[entry.row for entry in outside],
        logged=[entry.logged_row for entry in reversed(logged.values())],
        log_notes=[note for entry in reversed(logged.values()) for note in entry.notes],
    )
