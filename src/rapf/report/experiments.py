"""What `rapf run`, `sweep`, `ablate` and `reproduce` print, as tables and as JSON."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from rapf.experiment.paper import STEPS, TITLES, PaperTable, Published, extract_command
from rapf.experiment.result import Spread, Summary
from rapf.experiment.selection import margin_of_error, paired_difference, rank, tied_with_winner
from rapf.experiment.spec import Outcome
from rapf.report.groups import method_names
from rapf.report.results import Results
from rapf.report.table import Table, assignments, counted, describe_weights
from rapf.report.tables import TOO_FEW, UNDECIDED, describe_cache, describe_margin, method_notes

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
    if sweep.experiment.captions:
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
        cells = {"Setting": " ".join(word for word in own if word not in common)}
        if check:
            mark = UNDECIDED if sweep.marks and any(row is other for other in tied) else ""
            score = row.summary.validation[metric].text(len(row.summary.runs))
            cells = {"Rank": f"{place}{mark}", **cells, f"Validation {metric.title()}": score}
        body.append(cells | _test_scores(row.summary))

    facts = [*_scenario_facts(best), ("Every row", " ".join(common))]
    facts += [("Preset", ", ".join(dict.fromkeys(row.summary.runs[0].preset_name for row in rows)))]
    notes = method_notes(row.summary.runs[0] for row in rows)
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
        notes += ["To run the best setting on all training rows:", _command(rows[0], sweep.experiment.device)]
    return _table_of(body, notes=notes, words=(0, 1) if check else (0,), facts=facts)


def _table_of(records: Sequence[dict[str, str]], **fields: Any) -> Table:
    """Return a table of rows that give their cells by the column's name."""
    columns = list(dict.fromkeys(name for record in records for name in record))
    return Table("", columns, [[record.get(name, "") for name in columns] for record in records], **fields)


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
    options = {"--orders": setting.orders, "--seed": run.seed, "--preset": setting.preset}
    words += [word for flag, value in options.items() if value for word in (flag, str(value))]
    words += [] if device == "auto" else ["--device", device]
    for name in setting.params:
        words += ["--alpha", str(run.params[name])] if name == "alpha" else ["--set", f"{name}={run.params[name]}"]
    return shlex.join(words)


def sweep_dict(sweep: Results) -> dict[str, Any]:
    places, metric = {id(row): place for place, row in enumerate(sweep.finished)}, sweep.experiment.choose
    best = [
        {
            "row": places[id(rows[0])],
            "command": _command(rows[0], sweep.experiment.device),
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
    }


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
    return _table_of(body, notes=notes, facts=facts)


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


def paper_dict(parts: Sequence[PaperTable], results: Results) -> dict[str, Any]:
    tables = []
    for part in parts:
        (ours, failures), rows = _reproduced(part, results), []
        for row in part.rows:
            summary = ours.get(row)
            record = {
                "published": asdict(row),
                "quoted_only": row.recipe is None,
                "ours": summary and summary.to_dict(),
            }
            for name, published in ("weighted_avg", row.avg), ("last", row.last):
                is_known = summary and part.comparable and published is not None
                record[f"{name}_difference"] = getattr(summary, name).mean - published if is_known else None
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
        blocks += [_paper_rows(part.rows, ours, quotable)]
    elif part.cache:
        blocks += ["", "Ours, on this cache's test rows. These cannot be compared with the paper's accuracies."]
        blocks += [_paper_rows([row for row in part.rows if row.recipe], ours, quoted=False)]
    if quotable and not part.comparable:
        blocks += ["", "Quoted from the paper, on its own features.", _paper_rows(part.rows, None, quoted=True)]

    notes = [f"{row.name} did not run. {failure}" for row, failure in failures.items()]
    notes += [f"In the paper, {row.name}: {row.note}." for row in part.rows if row.note]
    notes += [*method_notes(runs), *part.notes]
    if runs:
        notes.append("Avg is weighted, as in the paper: each task counts by the classes that it brought.")
    if not quotable:
        notes.append("The paper plots this curve, so no accuracy is quoted.")
    return [*blocks, *dict.fromkeys(notes), ""]


def _paper_rows(rows: Sequence[Published], ours: dict[Published, Summary] | None, quoted: bool) -> Table:
    """Return a row for each scenario and method, with our metrics, the paper's, or both."""
    by_scenario: dict[str, dict[str, dict[str, str]]] = {}
    for row in rows:
        summary = ours.get(row) if ours else None
        sizes = summary.runs[0] if summary else row
        noise = f", {row.label_noise:.0%} label noise" if row.label_noise else ""
        cells = {"Scenario": f"B{sizes.base} Inc{sizes.increment}{noise}", "Method": row.name}
        if summary:
            runs = len(summary.runs)
            cells |= {"Our weighted Avg": summary.weighted_avg.text(runs), "Our Last": summary.last.text(runs)}
        elif ours is not None:
            cells |= {"Our weighted Avg": "failed" if row.recipe else "quoted only", "Our Last": ""}
        if quoted:
            published = {"Paper's Avg": row.avg, "Paper's Last": row.last}
            cells |= {name: "" if value is None else f"{value:.2f}" for name, value in published.items()}
        if quoted and summary and row.last is not None:
            cells["Last, ours less paper's"] = f"{summary.last.mean - row.last:+.2f}"
        by_scenario.setdefault(cells["Scenario"], {})[row.name] = cells
    return _table_of([cells for methods in by_scenario.values() for cells in methods.values()], words=(0, 1))
