"""The paper's tables beside ours, for the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table

from rapf.experiment.paper import TITLES, PaperTable, Published, extract_command
from rapf.experiment.result import Summary
from rapf.experiment.spec import Outcome
from rapf.report.interface import Results
from rapf.report.layout import columns, describe_weights, facts_table
from rapf.report.results import method_notes
from rapf.terminal import plain


class Line(NamedTuple):
    """A published row, and what came of running it."""

    entry: Published
    ours: Summary | None
    failure: str | None


def _lines(part: PaperTable, results: Results) -> list[Line]:
    outcomes: dict[object, Outcome] = {outcome.setting: outcome for outcome in results.outcomes}
    lines = []
    for row in part.rows:
        if outcome := outcomes.get(planned := part.settings.get(row)):
            lines.append(Line(row, None if outcome.reason else outcome.summary, outcome.reason or None))
        else:
            lines.append(Line(row, None, str(planned) if planned else None))
    return lines


def paper_tables(parts: Sequence[PaperTable], results: Results) -> Group:
    """Show each part, and end with the caches that are missing."""
    shown = [item for part in parts for item in (*_part(part, _lines(part, results)), "")]
    if missing := list(dict.fromkeys(part.dataset for part in parts if part.cache is None)):
        shown += ["These caches are missing. To make them:", *(f"  {extract_command(name)}" for name in missing)]
    return Group(*shown)


def paper_dict(parts: Sequence[PaperTable], results: Results) -> dict[str, Any]:
    """Return what `rapf reproduce --json` prints."""
    return {
        "tables": [
            {
                "table": part.key,
                "dataset": part.dataset,
                "cache": part.cache and str(part.cache),
                "comparable": part.comparable,
                "differences": part.differences,
                "notes": part.notes,
                "rows": [
                    {
                        "published": asdict(line.entry),
                        "quoted_only": line.entry.recipe is None,
                        "ours": line.ours and line.ours.to_dict(),
                        **{f"{name}_difference": gap if part.comparable else None for name, gap in _gaps(line).items()},
                        "failure": line.failure,
                    }
                    for line in _lines(part, results)
                ],
            }
            for part in parts
        ],
        "missing": {part.dataset: extract_command(part.dataset) for part in parts if part.cache is None},
    }


def _part(part: PaperTable, lines: list[Line]) -> list[RenderableType]:
    ours = [line.ours for line in lines if line.ours]
    quotable = any(line.entry.last is not None for line in lines)
    facts: list[tuple[str, object]] = [("Dataset", part.dataset), ("Cache", part.cache or "missing")]
    if ours:
        presets = dict.fromkeys(summary.runs[0].preset for summary in ours if summary.runs[0].preset)
        facts += [("Weights", describe_weights(ours[0].runs[0].cache.backbone)), ("Orders", len(ours[0].runs))]
        facts += [("Preset", ", ".join(map(str, presets)) or "none")]
    facts += [("Differs", text) for text in part.differences]
    tables: list[RenderableType] = []
    if part.comparable:
        tables = [_table(lines, ours=True, published=quotable)]
    elif part.cache:
        own = {(line.entry.name, _scenario(line, ours=True)): line for line in lines if line.entry.recipe}
        tables = ["\nOurs, on this cache's test rows. These cannot be compared with the paper's figures."]
        tables += [_table(list(own.values()), ours=True, published=False)]
    if quotable and not part.comparable:
        tables += ["\nQuoted from the paper, on its own features.", _table(lines, ours=False, published=True)]

    notes = [f"{line.entry.name} did not run. {line.failure}" for line in lines if line.failure]
    notes += [f"In the paper, {line.entry.name}: {line.entry.note}." for line in lines if line.entry.note]
    notes += [*method_notes(summary.runs[0] for summary in ours), *part.notes]
    if ours:
        notes.append("Avg is weighted, as in the paper: each task counts by the classes that it brought.")
    if not quotable:
        notes.append("The paper plots this curve, so no figure is quoted.")
    return [plain(TITLES[part.key], "bold"), facts_table(facts), *tables, *map(plain, dict.fromkeys(notes))]


def _table(lines: Sequence[Line], *, ours: bool, published: bool) -> Table:
    titles = ["Our weighted Avg", "Our Last"] * ours + ["Paper's Avg", "Paper's Last"] * published
    table = columns(["Scenario", "Method"], titles + ["Last, ours less paper's"] * (ours and published))
    scenarios = list(dict.fromkeys(_scenario(line, ours) for line in lines))
    for line in sorted(lines, key=lambda line: scenarios.index(_scenario(line, ours))):
        cells = []
        if ours and line.ours:
            cells += [figure.text(len(line.ours.runs)) for figure in (line.ours.weighted_avg, line.ours.last)]
        elif ours:
            cells += ["failed" if line.failure else "quoted only", ""]
        if published:
            cells += ["" if figure is None else f"{figure:.2f}" for figure in (line.entry.avg, line.entry.last)]
        if ours and published and (gap := _gaps(line)["last"]) is not None:
            cells.append(f"{gap:+.2f}")
        table.add_row(_scenario(line, ours), line.entry.name, *cells)
    return table


def _scenario(line: Line, ours: bool) -> str:
    sizes = line.ours.runs[0] if ours and line.ours else line.entry
    noise = f", {line.entry.label_noise:.0%} label noise" if line.entry.label_noise else ""
    return f"B{sizes.base} Inc{sizes.increment}{noise}"


def _gaps(line: Line) -> dict[str, float | None]:
    """Return ours less the paper's."""
    published = {"weighted_avg": line.entry.avg, "last": line.entry.last}
    return {
        name: getattr(line.ours, name).mean - figure if line.ours and figure is not None else None
        for name, figure in published.items()
    }
