"""Results as flat records of unrounded metrics: the rows of the CSV report, and of pandas frames."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.errors import RapfError, missing_extra
from rapf.experiment.predictions import NOT_SCORED
from rapf.experiment.result import Result, Spread, Summary
from rapf.experiment.selection import tied_with_winner
from rapf.files import PathLike
from rapf.report.answers import answers, cache_with_keys, class_labels, image_keys
from rapf.report.groups import Group, Row, make_groups
from rapf.terminal import log

Record = dict[str, Any]

_METRICS = "Validation Avg", "Validation Last", "Test Avg", "Test Last", "Test Forgetting"
_ALWAYS_NAMED = "method", "setting", "dataset", "scenario", "order", "seed"  # in a frame of test rows
_ROW_COLUMNS = "task", "row", "image", "label", "predicted", "confidence", "correct"


def _names(group: Group, row: Row) -> Record:
    run = row.first
    record: Record = {"dataset": run.cache.dataset, "cache_sha256": run.cache.sha256}
    record |= {"base": run.base, "increment": run.increment, "label_noise": run.label_noise}
    record |= {"validation_fraction": group.validation, "setting": row.label, "method": run.method}
    record |= {"method_version": run.method_version, "method_code": run.method_code}
    return record | {"scenario": str(run.scenario), **run.protocol}


def _measures(run: Result) -> Record:
    names = "backward_transfer", "base_accuracy", "new_accuracy", "harmonic_mean"
    record = {name: getattr(run, name) for name in names}
    record |= {f"{name}_accuracy": accuracy for name, accuracy in run.group_accuracy.items()}
    return record | {f"also_scored_{name}": accuracies[-1] for name, accuracies in run.also_scored.items()}


def _metrics(group: Group, row: Row) -> Record:
    summary = row.summary
    record: Record = {"runs": len(summary.runs), "orders": summary.orders, "seeds": len(summary.seeds)}
    record["same_orders"] = group.has_usual_orders(row)
    record["validation_rank"] = group.ranked.index(row) + 1 if group.validation and row in group.ranked else None
    spreads = {metric.lower().replace(" ", "_"): row.scores.get(metric) for metric in _METRICS}
    if not row.is_logged:
        each = [_measures(run) for run in summary.runs]
        for name in each[0]:
            values: list[Any] = [measures.get(name) for measures in each]
            spreads[name] = None if None in values else Spread.of(values)
    for name, spread in spreads.items():
        record[f"{name}_mean"] = spread.mean if spread else None
        record[f"{name}_std"] = spread.std if spread and len(summary.runs) > 1 else None
    record |= {"trained_weights": summary.trained_weights, "seconds": None if row.is_logged else summary.seconds}
    record |= {"state_bytes": summary.state_bytes, "keeps_exemplars": row.first.keeps_rows}
    return record | {"caveat": row.first.caveat}


def csv_records(groups: list[Group]) -> list[Record]:
    """Return a record for each setting, with every parameter."""
    records = []
    for group in groups:
        leaders = {*group.ranked[:1], *tied_with_winner(group.ranked, group.metric)}
        for row in group.rows:
            record = _names(group, row) | _metrics(group, row)
            record["tied_with_best"] = row in leaders if record["validation_rank"] else None
            records.append(record | {f"param_{name}": value for name, value in row.first.params.items()})
        for row in group.logged:
            records.append(_names(group, row) | _metrics(group, row) | {"from_log": True, "source": row.source})
    return records


def _by_setting(group: Group, row: Row) -> Iterator[Record]:
    yield {name.removeprefix("test_").removesuffix("_mean"): value for name, value in _metrics(group, row).items()}


def _by_run(group: Group, row: Row) -> Iterator[Record]:
    for run in row.summary.runs:
        record: Record = {name: getattr(run, name) for name in ("order", "seed", "avg", "last", "forgetting")}
        record |= {f"validation_{name}": getattr(run.validation, name, None) for name in ("avg", "last")}
        record |= {"trained_weights": run.trained_weights, "seconds": run.seconds, "state_bytes": run.state_bytes}
        yield record | _measures(run)


def _by_task(group: Group, row: Row) -> Iterator[Record]:
    for run in row.summary.runs:
        for task, (accuracy, by_task) in enumerate(zip(run.accuracy, run.matrix, strict=True)):
            record = {"order": run.order, "seed": run.seed, "task": task, "classes": run.classes[task]}
            record |= {"accuracy": accuracy, "validation_accuracy": run.validation and run.validation.accuracy[task]}
            record |= {"accuracy_by_task": by_task, "train_rows": run.train_rows and run.train_rows[task]}
            record |= {f"also_scored_{name}": accuracies[task] for name, accuracies in run.also_scored.items()}
            yield record | {f"task_{name}": value for name, value in run.tasks[task].items()}


def _before_rows(group: Group, row: Row) -> Iterator[Record]:
    """A run's record, with the columns that its test rows will fill."""
    for run in row.summary.runs:
        yield {"order": run.order, "seed": run.seed} | dict.fromkeys(_ROW_COLUMNS)


_RECORDS = {"setting": _by_setting, "run": _by_run, "task": _by_task, "row": _before_rows}


def _frame_records(groups: list[Group], records_of: Callable[[Group, Row], Iterator[Record]]) -> list[Record]:
    """A parameter with the name of another column is `param_NAME`."""
    found = []
    for group in groups:
        for row in group.settings:
            # `method` tells versions apart here, so that grouping by it does not average them.
            names = _names(group, row) | {"method": row.method}
            for metrics in records_of(group, row):
                rest = metrics | names
                found.append(({f"param_{n}" if n in rest else n: value for n, value in row.first.params.items()}, rest))
    first_columns = dict.fromkeys(["method", *(name for params, _ in found for name in params)])
    return [first_columns | params | rest for params, rest in found]


def _row_columns(groups: list[Group], cache_dir: PathLike | None) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield each run's columns: an entry for each task, and each test row whose class had arrived by then."""
    warnings = []
    for group in (group for group in groups if group.settings):
        keys = None
        try:
            keys = np.array(image_keys(cache_with_keys(group.settings[0].summary, cache_dir)), object)
        except RapfError as error:
            warnings.append(f"The column `image` is empty for {group.first.cache.dataset}. {error}")
        for run in (row.whole(run) for row in group.settings for run in row.summary.runs):
            (classes, confidences), lacking = answers(run)
            warnings.append(lacking)
            tasks, rows = scored = np.nonzero(classes != NOT_SCORED)
            names, labels = np.array(class_labels(run.names), object), np.array(run.labels)[rows]
            images, predicted = np.full(len(rows), None) if keys is None else keys[rows], classes[scored]
            columns = tasks, rows, images, names[labels], names[predicted], confidences[scored], labels == predicted
            yield dict(zip(_ROW_COLUMNS, columns, strict=True))
    for warning in filter(None, dict.fromkeys(warnings)):
        log.warning("%s", warning)


def frame(groups: list[Group], per: str, cache_dir: PathLike | None = None) -> Any:
    """Return a pandas DataFrame with a line for each setting, run, task or test row."""
    if per not in _RECORDS:
        raise RapfError(f"A frame cannot have a row for each '{per}'. Choose from: {', '.join(_RECORDS)}.")
    try:
        import pandas
    except ImportError as error:
        raise missing_extra("to_frame", "pandas") from error
    records = pandas.DataFrame(_frame_records(groups, _RECORDS[per]))
    if per != "row" or records.empty:
        return records
    # A run has very many lines, so they repeat only what tells settings apart.
    differs = {name: len(set(map(repr, records[name]))) > 1 for name in records}
    runs = records[[name for name in records if name in _ALWAYS_NAMED or differs[name]]]
    each = list(_row_columns(groups, cache_dir))
    lines = runs.take(np.repeat(runs.index, [len(columns["row"]) for columns in each])).reset_index(drop=True)
    return lines.assign(**{name: np.concatenate([columns[name] for columns in each]) for name in _ROW_COLUMNS})


def own_group(summary: Summary) -> Group:
    """Return the group of one setting's runs alone."""
    return make_groups([Row(summary)], summary.runs, "last")[0]


class RunSummary(Summary):
    """What `rapf.run` returns."""

    def to_frame(self, per: str = "setting", *, cache_dir: PathLike | None = None) -> Any:
        """Return a pandas DataFrame, as `Results.to_frame` does."""
        return frame([own_group(self)], per, cache_dir)
