"""Predictions as a table, as CSV and as JSON Lines."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rapf.classifier.outcomes import Prediction
from rapf.errors import RapfError
from rapf.files import publish
from rapf.report.formats import csv_text
from rapf.terminal import plain

_WIDEST = 60  # a longer path pushes its own line along, and no other


def prediction_lines(predictions: Sequence[Prediction]) -> Iterator[str]:
    """Yield a line for each prediction. They may be a million, which is too many to lay out as one table."""
    sources = [plain(p.source).plain for p in predictions]
    width = min(max(map(len, sources), default=0), _WIDEST)
    for source, p in zip(sources, predictions, strict=True):
        answers = ", ".join(
            f"{label} {confidence:.1%}" for label, confidence in zip(p.labels, p.confidences, strict=True)
        )
        answers = f"(rejected) nearest: {answers}" if p.rejected else answers
        said = "(unreadable)" if p.familiarity is None else f"{plain(answers).plain}  (familiarity {p.familiarity:.2f})"
        yield f"{source:{width}}  {said}"


def _csv(predictions: Sequence[Prediction], calibrated: bool) -> str:
    rows: list[Sequence[object]] = [("source", "rank", "label", "confidence", "calibrated", "error", "familiarity")]
    for p in predictions:
        familiarity = None if p.familiarity is None else round(p.familiarity, 6)
        if p.label is None:
            rows.append((p.source, None, None, None, None, p.error, familiarity))
            continue
        for rank, (label, confidence) in enumerate(zip(p.labels, p.confidences, strict=True), start=1):
            rows.append((p.source, rank, label, round(confidence, 6), calibrated, None, familiarity))
    return csv_text(rows)


def _json_lines(predictions: Sequence[Prediction], calibrated: bool) -> str:
    keys = "source", "label", "confidence", "labels", "confidences", "error", "familiarity"
    objects = ({key: getattr(p, key) for key in keys} | {"calibrated": calibrated} for p in predictions)
    return "".join(f"{json.dumps(each)}\n" for each in objects)


_FORMATS: dict[str, Callable[[Sequence[Prediction], bool], str]] = {".csv": _csv, ".jsonl": _json_lines}


def check_destination(out: Path, model: Path) -> None:
    """Refuse a place that cannot take predictions, before any image is read."""
    if out.is_dir() or out.suffix.lower() not in _FORMATS:
        raise RapfError(f"--out {out} names no format. Name a file that ends in {' or '.join(_FORMATS)}.")
    if out.exists() and model.exists() and out.samefile(model):
        raise RapfError(f"--out {out} is the model itself. Name another file.")


def write_predictions(predictions: Sequence[Prediction], calibrated: bool, out: Path) -> None:
    with publish(out) as temporary:
        temporary.write_text(_FORMATS[out.suffix.lower()](predictions, calibrated), encoding="utf-8", newline="")
