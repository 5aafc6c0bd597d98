"""What `rapf reproduce` prints: our runs beside the paper's accuracies, as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from rapf.experiment.paper import PaperTable, extract_command
from rapf.experiment.published import TEXT_HEAD, TITLES, Published
from rapf.experiment.result import Summary
from rapf.experiment.selection import paired_difference
from rapf.experiment.spec import Outcome
from rapf.report.experiments import marked, table_of
from rapf.report.results import Results
from rapf.report.table import Table, describe_weights
from rapf.report.tables import COSTS, cost_cells, cost_note, mark_notes, method_notes


def _reproduced(part: PaperTable, results: Results) -> tuple[dict[Published, Summary], dict[Published, str]]:
    """Return our runs of each published row that has any, and why each of those that failed did."""
    outcomes: dict[object, Outcome] = {outcome.setting: outcome for outcome in results.outcomes}
    ours, failures = {}, {}
    for row, planned in part.settings.items():
        outcome = outcomes.get(planned)
        if outcome and not outcome.reason:
            ours[row] = outcome.summary
        else:
            failures[row] = outcome.reason if outcome else str(planned)
    return ours, failures


def _text_head_change(row: Published, ours: dict[Published, Summary]) -> float | None:
    """Return our Last with the text head, less that with the learned one."""
    learned = [summary for other, summary in ours.items() if other.name + TEXT_HEAD == row.name]
    change = paired_difference(ours[row], learned[0]) if learned and row in ours else None
    return change.spread.mean if change else None


def paper_dict(parts: Sequence[PaperTable], results: Results) -> dict[str, Any]:
    tables = []
    for part in parts:
        (ours, failures), rows = _reproduced(part, results), []
        for row in part.rows:
            summary = ours.get(row)
            record = {
                "published": asdict(row),
                "quoted_only": not part.runs(row),
                "ours": summary and summary.to_dict(),
            }
            for name, published in ("weighted_avg", row.avg), ("last", row.last):
                is_known = summary and part.comparable and published is not None
                record[f"{name}_difference"] = getattr(summary, name).mean - published if is_known else None
            if row.last_change is not None:
                record["text_head_change"] = {"published": row.last_change, "ours": _text_head_change(row, ours)}
            rows.append(record | {"failure": failures.get(row)})
        table = {"table": part.key, "dataset": part.dataset, "cache": part.cache and str(part.cache)}
        checks = {"comparable": part.comparable, "differences": part.differences, "notes": part.notes}
        tables.append({**table, **checks, "rows": rows})
    missing = {part.dataset: extract_command(part.dataset) for part in parts if part.cache is None}
    return {"tables": tables, "missing": missing}


def paper_tables(parts: Sequence[PaperTable], results: Results) -> list[Table | str]:
    """Show ours beside each of the paper's tables, and end with the caches that are missing."""
    blocks = [block for part in parts for block in _paper_part(part, *_reproduced(part, results))]
    if missing := list(dict.fromkeys(part.dataset for part in parts if part.cache is None)):
        blocks += ["These caches are missing. To make them:", *(f"  {extract_command(name)}" for name in missing)]
    return blocks


def _paper_part(part: PaperTable, ours: dict[Published, Summary], failures: dict[Published, str]) -> list[Table | str]:
    runs = [summary.runs[0] for summary in ours.values()]
    facts: list[tuple[str, object]] = [("Dataset", part.dataset), ("Cache", part.cache or "missing")]
    if runs:
        presets = dict.fromkeys(run.preset for run in runs if run.preset)
        facts += [("Weights", describe_weights(runs[0].cache.backbone))]
        facts += [("Orders", len(next(iter(ours.values())).runs)), ("Preset", ", ".join(presets))]
    facts += [("Differs", text) for text in part.differences]
    quotable = any(row.last is not None for row in part.rows)

    blocks: list[Table | str] = [Table(TITLES[part.key], facts=facts)]
    if part.comparable:
        blocks += [_paper_rows(part, part.rows, ours, quotable)]
    elif part.settings:
        blocks += ["", "Ours, on this cache's test rows. These cannot be compared with the paper's accuracies."]
        blocks += [_paper_rows(part, list(part.settings), ours, quoted=False)]
    if quotable and not part.comparable:
        blocks += ["", "Quoted from the paper, on its own features.", _paper_rows(part, part.rows, None, quoted=True)]

    notes = [f"{row.name} did not run. {failure}" for row, failure in failures.items()]
    notes += [f"In the paper, {row.name}: {row.note}." for row in part.rows if row.note and not row.keeps_rows]
    notes += mark_notes(row for block in blocks if isinstance(block, Table) for row in block.rows)
    notes += [*method_notes(runs), *part.notes]
    if runs:
        notes.append("Avg is weighted, as in the paper: each task counts by the classes that it brought.")
    if runs and _shows_costs(part):
        notes.append(cost_note(runs))
    if not part.named and any(row.trains_backbone for row in part.rows):
        notes.append("Methods that train the backbone take hours, and run only if --method names them.")
    if part.key == "7":
        notes.append(
            "Of Table 7, only the text head's changes in Last are quoted, and the paper's may be of another dataset "
            "and scenario. The learned heads' accuracies are Table 1's."
        )
    elif part.key == "fig6":
        notes.append("The paper plots this curve, so no accuracy is quoted.")
    return [*blocks, *dict.fromkeys(notes), ""]


def _shows_costs(part: PaperTable) -> bool:
    return any(row.trains_backbone for row in part.settings)


def _paper_rows(
    part: PaperTable, rows: Sequence[Published], ours: dict[Published, Summary] | None, quoted: bool
) -> Table:
    """Return a row for each scenario and method, with our metrics, the paper's, or both."""
    by_scenario: dict[str, dict[str, dict[str, object]]] = {}
    for row in rows:
        summary = ours.get(row) if ours else None
        sizes = summary.runs[0] if summary else row
        noise = f", {row.label_noise:.0%} label noise" if row.label_noise else ""
        scenario = f"B{sizes.base} Inc{sizes.increment}{noise}"
        cells: dict[str, object] = {"Scenario": scenario, "Method": marked(row.name, sizes.keeps_rows)}
        if summary:
            runs = len(summary.runs)
            cells |= {"Our weighted Avg": summary.weighted_avg.text(runs), "Our Last": summary.last.text(runs)}
        elif ours is not None:
            cells |= {"Our weighted Avg": "failed" if part.runs(row) else "quoted only", "Our Last": ""}
        if quoted:
            published = {"Paper's Avg": row.avg, "Paper's Last": row.last}
            cells |= {name: "" if value is None else f"{value:.2f}" for name, value in published.items()}
        if quoted and summary and row.last is not None:
            cells["Last, ours less paper's"] = f"{summary.last.mean - row.last:+.2f}"
        if ours and (change := _text_head_change(row, ours)) is not None:
            cells["Our change in Last"] = f"{change:+.2f}"
        if quoted and row.last_change is not None:
            cells["Paper's change in Last"] = f"{row.last_change:+.1f}"
        by_scenario.setdefault(scenario, {})[row.name] = cells | (cost_cells(summary) if summary else {})
    records = [cells for methods in by_scenario.values() for cells in methods.values()]
    table = table_of([{name: cell for name, cell in cells.items() if name not in COSTS} for cells in records])
    if ours and _shows_costs(part):
        body = [
            [*row, *(cells.get(name, "") for name in COSTS)] for row, cells in zip(table.rows, records, strict=True)
        ]
        table = replace(table, columns=[*table.columns, *COSTS], rows=body, optional=len(COSTS))
    return replace(table, words=(0, 1))
