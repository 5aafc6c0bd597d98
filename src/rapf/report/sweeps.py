"""Sweeps and ablations, for the terminal and as JSON."""

import shlex
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType

from rapf.experiment.paper import STEPS
from rapf.experiment.result import Spread, Summary
from rapf.experiment.selection import margin_of_error, paired_difference, rank, tied_with_winner
from rapf.experiment.spec import Outcome
from rapf.report.interface import Results
from rapf.report.layout import TOO_FEW, assignments, columns, counted, describe_margin, facts_table
from rapf.report.results import method_notes, scenario_facts
from rapf.report.settings import method_names
from rapf.report.tables import UNDECIDED
from rapf.terminal import plain

_MOST_ROWS = 40


def sweep_tables(sweep: Results) -> Group:
    """Show a ranked table for each cache and scenario, with the command for its best setting."""
    parts: list[RenderableType] = []
    for rows in rank(sweep.finished, sweep.choose):
        parts += [*_ranking(rows, sweep), ""]
    counts = {"runs trained": sweep.trained, "runs reused": sweep.reused}
    counts |= {"settings pruned": len(sweep.pruned), "settings failed": len(sweep.failed)}
    done = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return Group(*parts, plain(f"{done}. The results are in {sweep.finished[0].summary.files[0].parent}."))


def _ranking(rows: list[Outcome], sweep: Results) -> list[RenderableType]:
    best, check = rows[0].summary, rows[0].summary.runs[0].validation
    titles = [f"Validation {sweep.choose.title()}"] * bool(check) + ["Test Avg", "Test Last", *_also_scored(best)]
    names = method_names([row.summary.runs[0] for row in sweep.finished])
    words = [_words(row, names[row.summary.runs[0].version]) for row in rows]
    common = [word for word in words[0] if len(rows) > 1 and all(word in others for others in words)]
    table = columns(["Rank"] * bool(check) + ["Setting"], titles)
    tied = tied_with_winner(rows, sweep.choose)
    for place, (row, own) in enumerate(zip(rows[:_MOST_ROWS], words, strict=False), start=1):
        summary, label = row.summary, " ".join(word for word in own if word not in common)
        figures = [*([summary.validation[sweep.choose]] if check else []), summary.avg, summary.last]
        cells = [figure.text(len(summary.runs)) for figure in figures] + list(_also_scored(summary).values())
        mark = UNDECIDED * (sweep.marks and any(row is other for other in tied))
        table.add_row(*[f"{place}{mark}"] * bool(check), plain(label), *cells)

    facts = [*scenario_facts(best), ("Every row", " ".join(common))]
    facts += [("Preset", ", ".join(dict.fromkeys(row.summary.runs[0].preset_name for row in rows)))]
    notes = method_notes(row.summary.runs[0] for row in rows)
    if len(rows) > _MOST_ROWS:
        notes.append(f"{len(rows) - _MOST_ROWS:,} more settings are in --json and in `rapf report`.")
    if check is None:
        notes.append("No rows were held out for validation, so no setting is chosen.")
    else:
        facts.append(("Validation", f"{sum(check.rows):,} training rows an order, held out and not trained on"))
        notes.append(f"Ranked by validation {sweep.choose.title()}. Test accuracy plays no part in the choice.")
        if tied:
            others = counted(len(tied), "other setting") + f", marked {UNDECIDED}" * sweep.marks
            notes.append(f"No clear winner: the first leads, but {TOO_FEW} {others}.")
            notes.append(describe_margin(best, sweep.choose))
        if rows[-1].summary.runs[0].is_reference and not best.runs[0].is_reference:
            notes.append(f"{rows[-1].summary.runs[0].method} is not incremental, so it is listed last.")
        notes += ["To run the best setting on all training rows:", _command(rows[0], sweep.device)]
    return [facts_table(facts), table, *map(plain, notes)]


def _also_scored(summary: Summary) -> dict[str, str]:
    """Return the final accuracy on each cache of --also-score, by the title of its column."""
    titles, measures = [f"On {name}" for name in summary.runs[0].retention], summary.measures()
    return {title: measures[title].text(len(summary.runs)) for title in titles}


def _words(row: Outcome, method: str) -> list[str]:
    run, preset = row.summary.runs[0], row.setting.preset
    asked = [f"{name}={run.params[name]}" for name in row.setting.params]
    return [method, *([f"preset={preset}"] if preset else []), *asked]


def _command(row: Outcome, device: str) -> str:
    """Return the `rapf run` command for this setting. It trains on every training row."""
    setting, run = row.setting, row.summary.runs[0]
    words = ["rapf", "run", "--cache", run.cache.path, "--method", run.method_source or run.method]
    words += run.scenario.flags()
    words += [word for other in setting.also_score for word in ("--also-score", str(other.path))]
    words += [word for path in setting.order_files for word in ("--order-file", str(path))]
    options = {
        "--orders": setting.orders,
        "--seed": run.seed,
        "--preset": setting.preset,
        "--device": device != "auto" and device,
    }
    words += [word for flag, value in options.items() if value for word in (flag, str(value))]
    for name in setting.params:
        words += ["--alpha", str(run.params[name])] if name == "alpha" else ["--set", f"{name}={run.params[name]}"]
    return shlex.join(words)


def sweep_dict(sweep: Results) -> dict[str, Any]:
    """Return what `rapf sweep --json` prints."""
    places = {id(row): place for place, row in enumerate(sweep.finished)}
    best = [
        {
            "row": places[id(rows[0])],
            "command": _command(rows[0], sweep.device),
            "tied_with": [places[id(row)] for row in tied_with_winner(rows, sweep.choose)],
            "margin_of_error": margin_of_error(rows[0].summary, sweep.choose, validation=True),
        }
        for rows in rank(sweep.finished, sweep.choose)
        if rows[0].summary.validation
    ]
    return {
        "rows": [row.summary.to_dict() | _place(row) for row in sweep.finished],
        "chosen_by": f"validation {sweep.choose}" if best or any(row.tried for row in sweep.finished) else None,
        "best": best,
        "failed": list(map(_stopped, sweep.failed)),
        "pruned": list(map(_stopped, sweep.pruned)),
        "trained": sweep.trained,
        "reused": sweep.reused,
    }


def _place(row: Outcome) -> dict[str, object]:
    """Return what an experiment file adds to a row."""
    setting, tried = row.setting, [summary.to_dict() for summary in row.tried]
    names = {"table": setting.table, "name": setting.row, "dataset": setting.column[0], "scenario": setting.column[1]}
    return {**names, "chosen": row.chosen, "tried": tried} if setting.table else {}


def _stopped(row: Outcome) -> dict[str, Any]:
    setting = row.setting
    scenario = {"base": None, "increment": None, "tasks": None, "label_noise": 0.0, **setting.scenario}
    return {
        "method": setting.method.name,
        "params": setting.params,
        **scenario,
        "cache": str(setting.cache.path),
        "reason": row.reason,
    }


def _gains(summaries: list[Summary], row: int) -> dict[str, Spread]:
    """Compare a row's Last with the first row's and with the one above."""
    others = {"from_baseline": 0, "from_previous": row - 1} if row else {}
    found = {name: paired_difference(summaries[row], summaries[other]) for name, other in others.items()}
    return {name: difference.spread for name, difference in found.items() if difference}


def ablation_dict(ablation: Results) -> dict[str, Any]:
    """Return what `rapf ablate --json` prints."""
    summaries, rows = [outcome.summary for outcome in ablation.outcomes], []
    for row, name in enumerate(STEPS):
        gains = {key: asdict(spread) for key, spread in _gains(summaries, row).items()}
        rows.append({"name": name, **summaries[row].to_dict(), "last_difference": gains})
    return {"rows": rows}


def ablation_tables(ablation: Results) -> Group:
    """Show Table 5's rows, with differences that are paired by order."""
    summaries = [outcome.summary for outcome in ablation.outcomes]
    full, runs = summaries[-1], len(summaries[-1].runs)
    titles = ["Test Avg", "Test Last", *_also_scored(full), "Last less baseline's", "Last less row above's"]
    table = columns(["Row"], titles)
    for row, (name, summary) in enumerate(zip(STEPS, summaries, strict=True)):
        gains = [gain.text(runs, sign="+") for gain in _gains(summaries, row).values()]
        table.add_row(name, summary.avg.text(runs), summary.last.text(runs), *_also_scored(summary).values(), *gains)
    first = full.runs[0]
    params = assignments({name: value for name, value in first.params.items() if name not in STEPS["baseline"]})
    facts = [*scenario_facts(full), ("Method", " ".join([first.method, *params])), ("Preset", first.preset_name)]
    facts += [("Note", first.defaults_note)]
    note = "Differences are taken within each order, and ± is their standard deviation." if runs > 1 else ""
    return Group(facts_table(facts), table, note)
