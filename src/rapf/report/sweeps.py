"""Sweeps and ablations, laid out for the terminal."""

from rich.console import Group, RenderableType

from rapf.experiment.paper.ablation import STEPS, Ablation
from rapf.experiment.ranking import Row, Sweep, rank, tied_with_winner
from rapf.experiment.result import Summary
from rapf.report.layout import TOO_FEW, assignments, columns, counted, describe_margin, facts_table
from rapf.report.results import method_notes, scenario_facts
from rapf.report.settings import method_names
from rapf.report.tables import UNDECIDED
from rapf.terminal import plain

_MOST_ROWS = 40


def sweep_tables(sweep: Sweep, marks: bool) -> Group:
    """Show a ranked table for each cache and scenario, with the command for its best setting."""
    parts: list[RenderableType] = []
    for rows in rank(sweep.rows, sweep.metric):
        parts += [*_ranking(rows, sweep, marks), ""]
    counts = {"runs trained": sweep.trained, "runs reused": sweep.reused}
    counts |= {"settings pruned": len(sweep.pruned), "settings failed": len(sweep.failed)}
    done = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return Group(*parts, plain(f"{done}. The results are in {sweep.rows[0].summary.files[0].parent}."))


def _ranking(rows: list[Row], sweep: Sweep, marks: bool) -> list[RenderableType]:
    best, check = rows[0].summary, rows[0].summary.runs[0].validation
    titles = [f"Validation {sweep.metric.title()}"] * bool(check) + ["Test Avg", "Test Last", *_also_scored(best)]
    names = method_names([row.summary.runs[0] for row in sweep.rows])
    words = [_words(row, names[row.summary.runs[0].version]) for row in rows]
    common = [word for word in words[0] if len(rows) > 1 and all(word in others for others in words)]
    table = columns(["Rank"] * bool(check) + ["Setting"], titles)
    tied = tied_with_winner(rows, sweep.metric)
    for place, (row, own) in enumerate(zip(rows[:_MOST_ROWS], words, strict=False), start=1):
        summary, label = row.summary, " ".join(word for word in own if word not in common)
        figures = [*([summary.validation[sweep.metric]] if check else []), summary.avg, summary.last]
        cells = [figure.text(len(summary.runs)) for figure in figures] + list(_also_scored(summary).values())
        mark = UNDECIDED * (marks and any(row is other for other in tied))
        table.add_row(*[f"{place}{mark}"] * bool(check), plain(label), *cells)

    facts = [*scenario_facts(best), ("Every row", " ".join(common))]
    facts += [("Preset", ", ".join(dict.fromkeys(row.summary.runs[0].preset or "none" for row in rows)))]
    notes = method_notes(row.summary.runs[0] for row in rows)
    if len(rows) > _MOST_ROWS:
        notes.append(f"{len(rows) - _MOST_ROWS:,} more settings are in --json and in `rapf report`.")
    if check is None:
        notes.append("No rows were held out for validation, so no setting is chosen.")
    else:
        facts.append(("Validation", f"{sum(check.rows):,} training rows an order, held out and not trained on"))
        notes.append(f"Ranked by validation {sweep.metric.title()}. Test accuracy plays no part in the choice.")
        if tied:
            others = counted(len(tied), "other setting") + f", marked {UNDECIDED}" * marks
            notes.append(f"No clear winner: the first leads, but {TOO_FEW} {others}.")
            notes.append(describe_margin(best, sweep.metric))
        if rows[-1].summary.runs[0].is_reference and not best.runs[0].is_reference:
            notes.append("joint is not incremental, so it is listed last.")
        notes += ["To run the best setting on all training rows:", rows[0].command()]
    return [facts_table(facts), table, *map(plain, notes)]


def _also_scored(summary: Summary) -> dict[str, str]:
    """Return the final accuracy on each cache of --also-score, by the title of its column."""
    titles, measures = [f"On {name}" for name in summary.runs[0].retention], summary.measures()
    return {title: measures[title].text(len(summary.runs)) for title in titles}


def _words(row: Row, method: str) -> list[str]:
    run, preset = row.summary.runs[0], row.request.preset
    asked = [f"{name}={run.params[name]}" for name in row.request.params]
    return [method, *([f"preset={preset}"] if preset else []), *asked]


def ablation_tables(ablation: Ablation) -> Group:
    """Show Table 5's rows, with differences that are paired by order."""
    full, runs = ablation.summaries[-1], len(ablation.summaries[-1].runs)
    titles = ["Test Avg", "Test Last", *_also_scored(full), "Last less baseline's", "Last less row above's"]
    table = columns(["Row"], titles)
    for row, (name, summary) in enumerate(zip(STEPS, ablation.summaries, strict=True)):
        gains = [gain.text(runs, sign="+") for gain in ablation.differences(row).values()]
        table.add_row(name, summary.avg.text(runs), summary.last.text(runs), *_also_scored(summary).values(), *gains)
    first = full.runs[0]
    params = assignments({name: value for name, value in first.params.items() if name not in STEPS["baseline"]})
    facts = [*scenario_facts(full), ("Method", " ".join([first.method, *params])), ("Preset", first.preset or "none")]
    facts += [("Note", first.defaults_note)]
    note = "Differences are taken within each order, and ± is their standard deviation." if runs > 1 else ""
    return Group(facts_table(facts), table, note)
