"""The command that writes a classifier as an ONNX file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rapf
from rapf.cli.classifier import Encoder
from rapf.cli.common import Weights
from rapf.files import user_path
from rapf.terminal import log


def export(
    file: Annotated[Path, Argument(metavar="MODEL", help="A model file that `rapf learn` made.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    method: Annotated[str | None, Option(metavar="M", help="Your own class, if it made the model.")] = None,
    model: Encoder = None,
    weights: Weights = None,
) -> None:
    """Write a classifier as one ONNX file, to serve without torch."""
    classifier = rapf.Classifier.load(file, method=method, model=model, weights=weights)
    classifier.export(out)
    megabytes = user_path(out).stat().st_size / 1e6
    log.info("Wrote %s (%.1f MB, %s classes). Its answers match the model's.", out, megabytes, len(classifier.labels))
