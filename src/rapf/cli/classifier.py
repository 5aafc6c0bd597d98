"""The commands that teach a classifier, ask it, correct it and export it."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rapf
from rapf.classifier.options import DEFAULT_METHOD
from rapf.cli.common import (
    CLASSIFIER_METHOD_NAMES,
    BatchSize,
    ClassFile,
    Decoders,
    Device,
    Json,
    Precision,
    Settings,
    TextModel,
    Weights,
    parse_settings,
    show,
)
from rapf.errors import RapfError
from rapf.extract.options import DEFAULT_MODEL, DEFAULT_TEMPLATE
from rapf.files import user_path
from rapf.report.models import (
    UNCALIBRATED,
    check_destination,
    forgotten_tables,
    lesson_tables,
    prediction_lines,
    score_tables,
    write_predictions,
)
from rapf.terminal import log, plain

Encoder = Annotated[
    str | None,
    Option(
        metavar="M",
        help=f"The encoder, as for extract, or where it has moved to.  [default: remembered, or {DEFAULT_MODEL}]",
    ),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file from `rapf learn` or `rapf run --out-model`.")]
OwnMethod = Annotated[str | None, Option(metavar="M", help="Your own class, if it made the model.")]


def learn(
    file: Annotated[Path, Argument(metavar="MODEL", help="The model file to create, or to add to.")],
    source: Annotated[
        Path | None, Argument(metavar="[SOURCE]", help="A folder of class folders, a table of path,label, or a cache.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="Add a class by its name alone; repeat for several.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="M", help=f"{CLASSIFIER_METHOD_NAMES}.  [default: remembered, or {DEFAULT_METHOD}]")
    ] = None,
    settings: Settings = None,
    seed: Annotated[int | None, Option(metavar="S", help="Seeds learning.  [default: remembered, or 0]")] = None,
    model: Encoder = None,
    weights: Weights = None,
    text_model: TextModel = None,
    template: Annotated[
        list[str] | None,
        Option(metavar="T", help=f"A prompt; repeat for several.  [default: remembered, or {DEFAULT_TEMPLATE}]"),
    ] = None,
    layers: Annotated[
        str | None,
        Option(metavar="L,...", help="For a method that reads inner layers: which, as for extract, or none."),
    ] = None,
    class_file: ClassFile = None,
    relabel: Annotated[bool, Option("--relabel", help="Move images that are known under another class.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what the task would do, and save nothing.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    decoders: Decoders = None,
) -> None:
    """Create a classifier, or add classes and images to one."""
    lesson = rapf.learn(
        file,
        source,
        classes=classes or None,
        class_file=class_file,
        relabel=relabel,
        dry_run=dry_run,
        method=method,
        params=parse_settings(settings),
        seed=seed,
        model=model,
        weights=weights,
        text_model=text_model,
        templates=template or (),
        layers=layers,
        device=device,
        precision=precision,
        batch_size=batch_size,
        decoders=decoders,
    )
    show(lesson_tables(file, lesson, dry_run))


def predict(
    file: ModelFile,
    inputs: Annotated[
        list[Path], Argument(metavar="IMAGE|FOLDER...", help="Images and folders, .npy files of features, or caches.")
    ],
    top: Annotated[int, Option(metavar="K", help="How many classes to give for each image.")] = 1,
    reject: Annotated[
        float | None, Option(metavar="P", help="Give no label to images as unfamiliar as this fraction of known ones.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write a .csv or .jsonl file, and print nothing.")] = None,
    method: OwnMethod = None,
    model: Encoder = None,
    weights: Weights = None,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    decoders: Decoders = None,
) -> None:
    """Label images with a classifier."""
    if out is not None:
        check_destination(out := user_path(out), user_path(file))
    classifier = rapf.Classifier.load(
        file,
        method=method,
        model=model,
        weights=weights,
        device=device,
        precision=precision,
        batch_size=batch_size,
        decoders=decoders,
    )
    predictions = classifier.predict(inputs, top=top, reject=reject)
    if not (labelled := sum(p.error is None for p in predictions)):
        raise RapfError("There is no image here that can be read, so nothing was labelled. Check the paths.")
    if out is None:
        for line in prediction_lines(predictions):
            print(line)
    else:
        write_predictions(predictions, classifier.calibrated, out)
        log.info("Labelled %s of %s, in %s.", f"{labelled:,}", f"{len(predictions):,}", out)
    if reject:
        log.info("Rejected %s as unfamiliar.", f"{sum(p.rejected for p in predictions):,}")
    if not classifier.calibrated:
        log.info("This model's confidences are %s.", UNCALIBRATED)


def evaluate(
    file: ModelFile,
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="A folder of class folders, a table of path,label, or a cache.")
    ],
    as_json: Json = False,
    class_file: ClassFile = None,
    method: OwnMethod = None,
    model: Encoder = None,
    weights: Weights = None,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    decoders: Decoders = None,
) -> None:
    """Score a classifier on labelled images, class by class."""
    classifier = rapf.Classifier.load(
        file,
        method=method,
        model=model,
        weights=weights,
        device=device,
        precision=precision,
        batch_size=batch_size,
        decoders=decoders,
    )
    score = classifier.evaluate(source, class_file=class_file)
    if as_json:
        print(json.dumps(score.to_dict()))
    else:
        show(score_tables(score))


def forget(
    file: ModelFile,
    source: Annotated[
        Path | None, Argument(metavar="[SOURCE]", help="An image, folder, table or cache that was learned.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="A class to remove; repeat for several.")
    ] = None,
    method: OwnMethod = None,
    model: Encoder = None,
    weights: Weights = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Take images or whole classes out of a classifier."""
    with rapf.Classifier.editing(
        file, method=method, model=model, weights=weights, device=device, precision=precision
    ) as classifier:
        forgotten = classifier.forget(source, classes=classes or ())
    show(forgotten_tables(forgotten))


def rename(
    file: ModelFile,
    old: Annotated[str, Argument(metavar="OLD", help="The label of a class.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its label from now on.")],
    merge: Annotated[bool, Option("--merge", help="NEW is a class already: make OLD part of it.")] = False,
    method: OwnMethod = None,
) -> None:
    """Rename a class of a classifier, or merge two."""
    with rapf.Classifier.editing(file, method=method) as classifier:
        classifier.rename(old, new, merge=merge)
    show(plain(f"Merged {old} into {new}." if merge else f"Renamed {old} to {new}."))


def undo(
    file: ModelFile,
    discard: Annotated[
        bool, Option("--discard", help="Keep the last change for good, and erase what it would take to undo it.")
    ] = False,
) -> None:
    """Take back a classifier's last change."""
    with rapf.Classifier.editing(file) as classifier:
        if discard:
            classifier.discard_undo()
            done = "The model is as it was, and keeps nothing from before its last change."
        else:
            done = f"Undid {classifier.undo()}."
    show(plain(done))


def export(
    file: ModelFile,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    method: OwnMethod = None,
    model: Encoder = None,
    weights: Weights = None,
) -> None:
    """Write a classifier as one ONNX file, to serve without torch."""
    classifier = rapf.Classifier.load(file, method=method, model=model, weights=weights)
    classifier.export(out)
    megabytes = user_path(out).stat().st_size / 1e6
    log.info("Wrote %s (%.1f MB, %s classes). Its answers match the model's.", out, megabytes, len(classifier.labels))
