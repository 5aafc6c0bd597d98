"""What `rapf run`, `sweep` and `ablate` print, as tables and as JSON."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from rapf.experiment.published import STEPS
from rapf.experiment.result import Spread, Summary
from rapf.experiment.selection import margin_of_error, paired_difference, rank, tied_with_winner
from rapf.experiment.spec import Experiment, Outcome
from rapf.report.groups import method_names
from rapf.report.results import Results
from rapf.report.table import Cell, Table, assignments, counted, describe_weights
from rapf.report.tables import (
    COSTS,
    EXEMPLARS,
    TOO_FEW,
    UNDECIDED,
    cost_cells,
    describe_cache,
    describe_margin,
    mark_notes,
    method_notes,
)

_MOST_ROWS = 40  # of a sweep's table


def run_table(summary: Summary) -> Table:
    """Show what was run, accuracy by task, and the totals."""
    first, runs = summary.runs[0], len(summary.runs)
    facts = [
        *_scenario_facts(summary),
        ("Method", " ".join([first.method, *assignments(first.params)])),
        ("Code", first.method_source),
        ("Note", first.caveat),
        ("Preset", first.preset_name),
        ("Note", first.defaults_note),
    ]
    accuracies = zip(*(run.accuracy for run in summary.runs), strict=True)
    columns: dict[str, Sequence[object]] = {
        "Task": range(1, len(first.classes) + 1),
        "Classes": first.classes,
        "Test accuracy, %": [Spread.of(accuracy).text(runs) for accuracy in accuracies],
    }
    if "pairs" in first.tasks[0]:
        pairs = zip(*(run.pairs for run in summary.runs), strict=True)
        columns["Neighbour pairs"] = [f"{round(fmean(counts), 1):g}" for counts in pairs]
    zero_shot = {f"On {name}": f" (zero-shot: {r.zero_shot:.2f})" for name, r in first.retention.items() if r.zero_shot}
    totals = [
        ("Avg", summary.avg.text(runs)),
        ("Last", summary.last.text(runs)),
        ("Forgetting", summary.forgetting.text(runs)),
        *((name, spread.text(runs) + zero_shot.get(name, "")) for name, spread in summary.measures().items()),
        ("Zero-shot", first.zero_shot and f"{first.zero_shot:.2f}"),
        ("State", first.state_bytes and f"{first.state_bytes / 1e6:,.2f} MB"),
        ("Time", f"{summary.seconds:.2f} s an order on {first.device}"),
        ("Saved", summary.files and f"in {summary.files[0].parent}"),
    ]
    return Table("", list(columns), list(zip(*columns.values(), strict=True)), words=(), facts=facts, totals=totals)


def _scenario_facts(summary: Summary) -> list[tuple[str, object]]:
    first, seeds = summary.runs[0], summary.seeds
    repeats = (
        f"{counted(summary.orders, 'order')}, {'seeds' if len(seeds) > 1 else 'seed'} {', '.join(map(str, seeds))}"
    )
    return [
        ("Cache", describe_cache(first.cache)),
        ("Weights", describe_weights(first.cache.backbone)),
        ("Scenario", f"{first.scenario}, {repeats}"),
    ]


def _test_scores(summary: Summary) -> dict[str, str]:
    """Return Avg, Last and the final accuracy on each cache of --also-score, by the title of its column."""
    measures = summary.measures()
    scores = {"Test Avg": summary.avg, "Test Last": summary.last}
    scores |= {f"On {name}": measures[f"On {name}"] for name in summary.runs[0].retention}
    return {title: score.text(len(summary.runs)) for title, score in scores.items()}


def sweep_tables(sweep: Results) -> list[Table | str]:
    """Show an experiment file's tables, or else a ranking for each cache and scenario."""
    if sweep.layouts or sweep.only:
        done = f"{sweep.trained:,} runs trained, {sweep.reused:,} runs reused, {len(sweep.failed):,} settings failed."
        return [*(block for table in sweep.main_tables() for block in (table, "")), done]
    blocks: list[Table | str] = []
    for rows in rank(sweep.finished, sweep.experiment.choose):
        blocks += [_ranking(rows, sweep), ""]
    counts = {"runs trained": sweep.trained, "runs reused": sweep.reused}
    counts |= {"settings pruned": len(sweep.pruned), "settings failed": len(sweep.failed)}
    done = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return [*blocks, f"{done}. The results are in {sweep.finished[0].summary.files[0].parent}."]


def _ranking(rows: list[Outcome], sweep: Results) -> Table:
    best, check, metric = rows[0].summary, rows[0].summary.runs[0].validation, sweep.experiment.choose
    names = method_names([row.summary.runs[0] for row in sweep.finished])
    words = [_words(row, names[row.summary.runs[0].version]) for row in rows]
    common = [word for word in words[0] if len(rows) > 1 and all(word in others for others in words)]
    tied, body = tied_with_winner(rows, metric), []
    for place, (row, own) in enumerate(zip(rows[:_MOST_ROWS], words, strict=False), start=1):
        name = " ".join(word for word in own if word not in common)
        cells: dict[str, object] = {"Setting": marked(name, row.summary.runs[0].keeps_rows)}
        if check:
            mark = UNDECIDED if sweep.marks and any(row is other for other in tied) else ""
            score = row.summary.validation[metric].text(len(row.summary.runs))
            cells = {"Rank": f"{place}{mark}", **cells, f"Validation {metric.title()}": score}
        body.append({**cells, **_test_scores(row.summary), **cost_cells(row.summary)})

    facts = [*_scenario_facts(best), ("Every row", " ".join(common))]
    facts += [("Preset", ", ".join(dict.fromkeys(row.summary.runs[0].preset_name for row in rows)))]
    notes = [*mark_notes(cells.values() for cells in body), *method_notes(row.summary.runs[0] for row in rows)]
    if len(rows) > _MOST_ROWS:
        notes.append(f"{len(rows) - _MOST_ROWS:,} more settings are in --json and in `rapf report`.")
    if check is None:
        notes.append("No rows were held out for validation, so no setting is chosen.")
    else:
        facts.append(("Validation", f"{sum(check.rows):,} training rows an order, held out and not trained on"))
        notes.append(f"Ranked by validation {metric.title()}. Test accuracy plays no part in the choice.")
        if tied:
            others = counted(len(tied), "other setting") + (f", marked {UNDECIDED}" if sweep.marks else "")
            notes += [f"No clear winner: the first leads, but {TOO_FEW} {others}.", describe_margin(best, metric)]
        if rows[-1].summary.runs[0].is_reference and not best.runs[0].is_reference:
            notes.append(f"{rows[-1].summary.runs[0].method} is not incremental, so it is listed last.")
        notes += ["To run the best setting on all training rows:", _command(rows[0], sweep.experiment)]
    return table_of(body, notes=notes, words=(0, 1) if check else (0,), facts=facts, optional=len(COSTS))


def marked(name: str, keeps_rows: bool) -> Cell:
    return Cell(name, marks=EXEMPLARS if keeps_rows else "")


def table_of(records: Sequence[Mapping[str, object]], **fields: Any) -> Table:
    """Return a table of rows that give their cells by the column's name."""
    columns = list(dict.fromkeys(name for record in records for name in record))
    return Table("", columns, [[record.get(name, "") for name in columns] for record in records], **fields)


def _words(row: Outcome, method: str) -> list[str]:
    run, preset = row.summary.runs[0], row.setting.preset
    asked = [f"{name}={run.params[name]}" for name in row.setting.params]
    return [method, *([f"preset={preset}"] if preset else []), *asked]


def _command(row: Outcome, experiment: Experiment) -> str:
    """Return the `rapf run` command for this setting. It trains on every training row."""
    setting, run = row.setting, row.summary.runs[0]
    words = ["rapf", "run", "--cache", run.cache.path, "--method", run.method_source or run.method]
    words += run.scenario.flags()
    words += [word for other in setting.also_score for word in ("--also-score", str(other.path))]
    words += [word for path in setting.order_files for word in ("--order-file", str(path))]
    options = {"--orders": setting.orders, "--seed": run.seed, "--preset": setting.preset}
    words += [word for flag, value in options.items() if value for word in (flag, str(value))]
    words += [] if experiment.device == "auto" else ["--device", experiment.device]
    words += ["--root", str(experiment.root)] if experiment.root else []
    for name in setting.params:
        words += ["--alpha", str(run.params[name])] if name == "alpha" else ["--set", f"{name}={run.params[name]}"]
    return shlex.join(words)


def sweep_dict(sweep: Results) -> dict[str, Any]:
    places, metric = {id(row): place for place, row in enumerate(sweep.finished)}, sweep.experiment.choose
    best = [
        {
            "row": places[id(rows[0])],
            "command": _command(rows[0], sweep.experiment),
            "tied_with": [places[id(row)] for row in tied_with_winner(rows, metric)],
            "margin_of_error": margin_of_error(rows[0].summary, metric, validation=True),
        }
        for rows in rank(sweep.finished, metric)
        if rows[0].summary.validation
    ]
    return {
        "rows": [row.summary.to_dict() | _place(row) for row in sweep.finished],
        "chosen_by": f"validation {metric}" if best or any(row.tried for row in sweep.finished) else None,
        "best": best,
        "failed": list(map(_stopped, sweep.failed)),
        "pruned": list(map(_stopped, sweep.pruned)),
        "trained": sweep.trained,
        "reused": sweep.reused,
    } | ({"quoted": _quoted(sweep)} if sweep.layouts else {})


def _quoted(sweep: Results) -> list[dict[str, Any]]:
    """Return the cells of an experiment file's tables that are not our runs, as the CSV has them."""
    sheets = [sheet for sheet in replace(sweep, only=None).sheets if sheet.kind != "cost"]
    return [record for sheet in sheets for record in sheet.records() if record["source"]]


def _place(row: Outcome) -> dict[str, object]:
    """Return what an experiment file adds to a row."""
    setting, tried = row.setting, [summary.to_dict() for summary in row.tried]
    names = {"table": setting.table, "name": setting.row, "dataset": setting.column[0], "scenario": setting.column[1]}
    return {**names, "chosen": row.chosen, "tried": tried} if setting.table else {}


def _stopped(row: Outcome) -> dict[str, Any]:
    setting = row.setting
    scenario = {"base": None, "increment": None, "tasks": None, "label_noise": 0.0, **setting.scenario}
    asked = {"method": setting.method.name, "params": setting.params, **scenario, "cache": str(setting.cache.path)}
    return asked | {"reason": row.reason}


def _steps(ablation: Results) -> list[tuple[str, Summary, dict[str, Spread]]]:
    """Return each row of Table 5, with its Last less that of the first row and of the row above."""
    summaries, steps = [outcome.summary for outcome in ablation.outcomes], []
    for row, (name, summary) in enumerate(zip(STEPS, summaries, strict=True)):
        others = {"from_baseline": summaries[0], "from_previous": summaries[row - 1]} if row else {}
        gains = {key: found.spread for key, other in others.items() if (found := paired_difference(summary, other))}
        steps.append((name, summary, gains))
    return steps


def ablation_dict(ablation: Results) -> dict[str, Any]:
    rows = [
        {"name": name, **summary.to_dict(), "last_difference": {key: asdict(gain) for key, gain in gains.items()}}
        for name, summary, gains in _steps(ablation)
    ]
    return {"rows": rows}


def ablation_table(ablation: Results) -> Table:
    full = ablation.outcomes[-1].summary
    first, runs, body = full.runs[0], len(full.runs), []
    titles = {"from_baseline": "Last less baseline's", "from_previous": "Last less row above's"}
    for name, summary, gains in _steps(ablation):
        differences = {titles[key]: gain.text(runs, sign="+") for key, gain in gains.items()}
        body.append({"Row": name, **_test_scores(summary), **differences})
    params = assignments({name: value for name, value in first.params.items() if name not in STEPS["baseline"]})
    facts = [*_scenario_facts(full), ("Method", " ".join([first.method, *params]))]
    facts += [("Preset", first.preset_name), ("Note", first.defaults_note)]
    notes = ["Differences are taken within each order, and ± is their standard deviation."] if runs > 1 else []
    return table_of(body, notes=notes, facts=facts)
