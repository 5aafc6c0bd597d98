"""The commands that score a classifier and correct it."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rapf
from rapf.cli.classifier import Encoder, ModelFile, OwnMethod
from rapf.cli.common import BatchSize, ClassFile, Decoders, Device, Json, Precision, Weights, show
from rapf.report.models import forgotten_tables, score_tables
from rapf.terminal import plain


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
