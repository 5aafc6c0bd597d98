"""What `rapf info` and the classifier's commands print, and the files of `rapf predict --out`."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rapf.cache.catalog import read_headers
from rapf.cache.embeddings import Cache, Embeddings
from rapf.classifier.model import ModelHeader
from rapf.classifier.outcomes import ClassLesson, Estimate, Forgotten, Lesson, Prediction, Score
from rapf.errors import RapfError, some
from rapf.files import publish
from rapf.report.formats import csv_text
from rapf.report.table import Table, counted, describe_weights
from rapf.terminal import plain

UNCALIBRATED = "uncalibrated: they rank the classes, and are not probabilities"

_MOST_CLASSES = 50
_LIKELY = 0.01  # the least confidence that is listed as a confusion
_WIDEST = 60  # characters of a path. A longer one pushes its own line along, and no other


def model_table(path: Path, header: ModelHeader) -> Table:
    """Describe a model that has been verified, and list the rows of each class."""
    backbone, encoder, rows = header.backbone, header.encoder, [c.rows for c in header.classes]
    settings = ", ".join(f"{name}={value}" for name, value in {"seed": header.seed, **header.params}.items())
    facts = ", ".join(filter(None, [backbone.activation, f"sha256 {(backbone.weights_sha256 or '')[:12]}"]))
    text = f"{header.text_width} wide" + (f", from {encoder.text_model or encoder.model}" if encoder else "")
    described = [
        ("Model", f"{path} (verified, {path.stat().st_size / 1e6:,.1f} MB)"),
        ("Method", f"{header.method} ({settings})"),
        ("Classes", f"{len(rows):,}: {some((c.label for c in header.classes), _MOST_CLASSES)}"),
        ("Learned", f"{sum(rows):,} images, {min(rows):,} to {max(rows):,} a class"),
        ("Tasks", len(header.history)),
        ("Began as", header.run and f"a run on {header.run}"),
        ("Can undo", header.last_change.what if header.last_change else "nothing"),
        ("Keeps", "features of single images" if header.keeps_rows else "statistics, and a hash of each image"),
        ("Confidences", "calibrated on held-out images" if header.calibrated else UNCALIBRATED),
        ("Encoder", f"{encoder.model} ({facts})" if encoder else "none: imported features, so it reads no images"),
        ("Weights", encoder and encoder.weights),
        ("Transform", backbone.preprocessing),
        ("Features", f"{header.width} wide"),
        ("Layers", header.layer_names and f"{', '.join(header.layer_names)}; {header.layer_width} wide"),
        ("Text", text if header.text_width else "not used"),
        *(("Template", template) for template in (encoder.templates if encoder and header.text_width else ())),
        ("Made", header.created),
        ("Updated", f"{header.updated} with {', '.join(' '.join(pair) for pair in header.versions.items())}"),
    ]
    return Table("", ["Class", "Images"], [[c.label, f"{c.rows:,}"] for c in header.classes], facts=described)


def lesson_tables(path: Path, lesson: Lesson, dry_run: bool) -> Table:
    """Show what was learned, which older classes it may be confused with, and the estimate of accuracy."""
    new = sum(c.new for c in lesson.classes)
    learned = (
        f"{sum(c.rows for c in lesson.classes):,} images: {new:,} new and {len(lesson.classes) - new:,} known classes"
    )
    facts: list[tuple[str, object]] = [
        ("Model", f"{path} ({lesson.method}, {_classes(len(lesson.labels))})"),
        ("Dry run", dry_run and "nothing was saved; this is what learning would do"),
        ("Learned", learned if lesson.classes else "nothing: there was no new image, so the classes are unchanged"),
        ("Repeats", lesson.repeats and f"{lesson.repeats:,} left out, as they were already learned"),
        ("Conflicts", lesson.conflicts and f"{lesson.conflicts:,} of those stay in another class; see --relabel"),
        ("Relabelled", lesson.relabelled and f"{lesson.relabelled:,} moved from another class"),
        ("Unreadable", lesson.unreadable and f"{len(lesson.unreadable):,} left out"),
    ]
    if not lesson.classes:
        return Table(totals=facts)
    shown = lesson.classes
    if len(shown) > _MOST_CLASSES:
        shown = tuple(sorted(shown, key=lambda c: c.correct / c.tested if c.tested else 1)[:_MOST_CLASSES])
        facts.append(("Shown", f"the {_MOST_CLASSES} least accurate of these classes"))
    confusions = any(c.confused_with for c in lesson.classes)
    columns, rows = ["Class", "", "Images", "Right", *(["Likely confused with"] if confusions else [])], []
    for c in shown:
        right = f"{c.correct:,}/{c.tested:,}" if c.tested and lesson.estimate else "-"
        rows.append([c.label, "added" if c.new else "merged", f"{c.rows:,}", right, _confusions(c)][: len(columns)])
    facts += _estimate(lesson.estimate, len(lesson.labels))
    if lesson.harms is None:
        facts.append(("Old classes", "not checked for harm; use rapf evaluate"))
    elif lesson.harms:
        facts.append(("Harmed", some(harm.label for harm in lesson.harms)))
    if confusions:
        kind = "confidence" if lesson.calibrated else "uncalibrated confidence"
        facts.append(("Confusions", f"the mean {kind} that a class's images give to each older class"))
    return Table("", columns, rows, words=(0, 1, 4), totals=facts)


def score_tables(score: Score) -> Table:
    """Show every class's recall and commonest mistakes, then the totals."""
    rows = []
    for c in score.classes:
        mistakes = ", ".join(f"{label} {times:,}" for label, times in c.mistaken_for.items())
        rows.append([c.label, f"{c.correct:,}/{c.rows:,}", f"{100 * c.correct / c.rows:.1f}%", mistakes])
    total = Estimate(sum(c.correct for c in score.classes), sum(c.rows for c in score.classes), "")
    unknown = score.unknown_classes
    facts = [
        ("Accuracy", f"{total.accuracy:.1f}% ({_counts(total)})"),
        ("Balanced", f"{score.balanced_accuracy:.1f}%, the mean recall of {_classes(len(score.classes))}"),
        ("Left out", unknown and f"{sum(unknown.values()):,} of {_classes(len(unknown))} that the model does not know"),
        ("Learned", score.learned_rows and f"{score.learned_rows:,} of the scored images were learned by the model"),
        ("Unreadable", score.unreadable and f"{len(score.unreadable):,} left out"),
    ]
    return Table("", ["Class", "Right", "Recall", "Mistaken for"], rows, words=(0, 3), totals=facts)


def forgotten_tables(forgotten: Forgotten) -> Table:
    rows = [[c, "removed" if c in forgotten.removed else "kept", f"{count:,}"] for c, count in forgotten.rows.items()]
    facts = [
        ("Not learned", forgotten.not_learned and f"{forgotten.not_learned:,} of the source were not in the model"),
        ("Unreadable", forgotten.unreadable and f"{len(forgotten.unreadable):,} left out, and so not forgotten"),
    ]
    return Table("", ["Class", "", "Images forgotten"], rows, words=(0, 1), totals=facts)


def _counts(estimate: Estimate) -> str:
    low, high = estimate.interval
    return f"{estimate.correct:,} of {estimate.rows:,}; 95% interval {low:.0f} to {high:.0f}"


def _classes(count: int) -> str:
    return counted(count, "class")


def _confusions(c: ClassLesson) -> str:
    likely = [f"{label} {confidence:.0%}" for label, confidence in c.confused_with.items() if confidence >= _LIKELY]
    return ", ".join(likely) or "".join(f"none (nearest: {label})" for label in c.confused_with)


def _estimate(estimate: Estimate | None, classes: int) -> list[tuple[str, object]]:
    if estimate is None:
        return [("Estimate", "none, with only one class" if classes == 1 else "none: no image could be held out")]
    return [
        ("Estimate", f"{estimate.accuracy:.1f}% accuracy ({_counts(estimate)}), choosing among {_classes(classes)}"),
        ("Measured", estimate.how),
        ("Covers", "only the images given now, not those learned earlier"),
    ]


def cache_table(cache: Cache) -> Table:
    """Describe a cache that has been verified."""
    train, origin, backbone = cache.train, cache.provenance, cache.train.backbone
    copies = origin.copies_left_out
    space = "in the images' space" if backbone.aligned else "not in the images' space"
    names = ", ".join(train.names[:8]) + (", ..." if len(train.names) > 8 else "")
    shapes = {name: extra.record.shape for name, extra in train.extras.items()}
    views, layers, prompts = map(shapes.get, ("views", "layers", "prompts"))
    seed = "" if origin.view_seed is None else f", with the seed {origin.view_seed}"
    facts = [
        ("Cache", cache.path),
        ("Verified", f"sha256 {cache.sha256}"),
        ("Dataset", origin.dataset),
        ("Source", origin.source),
        ("Classes", f"{len(train.ids):,}: {names}"),
        ("Train", _rows(train)),
        ("Test", _rows(cache.test)),
        ("Split", origin.split),
        ("Left out", f"{copies:,} training rows, as copies of test rows" if copies else None),
        ("Features", f"{train.features.shape[1]} wide, {train.features.dtype}"),
        ("Images", "each row has its image's key" if train.has("images") else None),
        ("Views", views and f"{views[1]:,} of each training image{seed}"),
        ("Layers", layers and f"{', '.join(train.layer_names)}; {layers[2]} wide"),
        ("Text", "none" if train.text is None else f"{train.text.shape[1]} wide, {space}"),
        ("Text model", None if backbone.weights_sha256 else backbone.text_model),  # else it is beside the weights
        ("Prompts", prompts and f"{'up to ' if origin.descriptions else ''}{prompts[1]:,} a class"),
        ("Descriptions", origin.descriptions),
        *(("Template", template) for template in origin.templates),
        ("Weights", describe_weights(backbone)),
        ("Transform", backbone.preprocessing),
        ("Made", f"{origin.created} with {', '.join(' '.join(pair) for pair in origin.versions.items())}"),
        *(("Caveat", caveat) for caveat in origin.caveats.values()),
        *(("Unreadable", image) for image in origin.unreadable),
    ]
    return Table(facts=facts)


def _rows(split: Embeddings) -> str:
    counts = split.counts()
    return f"{len(split.labels):,} rows, {counts.min():,} to {counts.max():,} a class"


def catalog_table(paths: list[Path]) -> Table:
    """List caches from their headers. One that cannot be read is listed too, with a warning."""
    rows = []
    readable, sources = dict(read_headers(paths)), defaultdict(set)
    for origin in (header.provenance for header in readable.values()):
        sources[origin.dataset].add(origin.source)  # datasets that share a name are shown by their paths
    for path in paths:
        if (header := readable.get(path)) is None:
            rows.append([path, "unreadable", "", "", "", "", ""])
            continue
        counts = len(header.ids), *(header.arrays[f"{split}/labels"].shape[0] for split in ("train", "test"))
        origin = header.provenance
        dataset = origin.source if origin.source and len(sources[origin.dataset]) > 1 else origin.dataset
        places = {"view": "train/views", "layer": "train/layers", "prompt": "prompts"}
        extras = [counted(header.arrays[name].shape[1], noun) for noun, name in places.items() if name in header.arrays]
        rows.append([path, dataset, header.backbone.model, *(f"{count:,}" for count in counts), ", ".join(extras)])
    columns = ["Cache", "Dataset", "Model", "Classes", "Train", "Test", "Also has"]
    return Table("", columns, rows, words=(0, 1, 2, 6))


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
