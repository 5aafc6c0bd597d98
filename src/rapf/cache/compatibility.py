"""Whether two sets of features come from the same encoders. Device and precision make no difference."""

import json
import re
from contextlib import suppress

import numpy as np

from rapf.cache.embeddings import Backbone, Cache, Embeddings
from rapf.errors import RapfError


def encoder_name(backbone: Backbone) -> str:
    if backbone.weights_sha256 is None:
        return "imported features"
    return f"{backbone.model} (sha256 {backbone.weights_sha256[:12]})"


def activation(backbone: Backbone) -> str | None:
    """A timm model records an activation only where it is not the one that its name builds."""
    return "QuickGELU" if re.match(r"timm/\w+_quickgelu_", backbone.model) else backbone.activation


def image_difference(own: Backbone, other: Backbone) -> str | None:
    """Name the other image encoder and how it differs, if it does. Imported features match only their like."""
    if own.weights_sha256 != other.weights_sha256:
        difference = "" if None in (own.weights_sha256, other.weights_sha256) else ": the weights differ"
    elif activation(own) != activation(other):
        difference = f": the activation is {activation(other) or 'GELU'}, not {activation(own) or 'GELU'}"
    elif not _same_preprocessing(own.preprocessing, other.preprocessing):
        difference = ": the preprocessing differs"
    else:
        return None
    return encoder_name(other) + difference


def _same_preprocessing(own: str | None, other: str | None) -> bool:
    """Compare the settings that both have, since a library's next release may record more of them."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        first, second = json.loads(own or ""), json.loads(other or "")
        if shared := first.keys() & second.keys():
            return all(first[key] == second[key] for key in shared)
    return own == other


def check_same_encoders(first: Cache, other: Cache) -> None:
    """Refuse two caches whose rows or text features could not stand side by side."""
    ours, theirs = first.test, other.test
    if difference := image_difference(ours.backbone, theirs.backbone):
        fault = f"one is of {encoder_name(ours.backbone)}, and the other of {difference}"
    elif ours.features.shape[1] != theirs.features.shape[1]:
        fault = f"their image features are {ours.features.shape[1]} and {theirs.features.shape[1]} wide"
    elif _text_encoder(ours) != _text_encoder(theirs):
        fault = (
            "only one has text features" if (ours.text is None) != (theirs.text is None) else "their text models differ"
        )
    elif ours.backbone.weights_sha256 is None and not 1 / 3 < _length(ours) / _length(theirs) < 3:
        fault = f"their rows are about {_length(ours):.3g} and {_length(theirs):.3g} long"  # all that imports show
    else:
        return
    raise RapfError(
        f"{first.path} and {other.path} come from different encoders: {fault}. Compute both in the same way."
    )


def _text_encoder(rows: Embeddings) -> tuple[str | None, int] | None:
    return None if rows.text is None else (rows.backbone.text_weights_sha256, rows.text.shape[1])


def _length(rows: Embeddings) -> float:
    return float(np.linalg.norm(rows.features[:1000].astype(np.float32), axis=1).mean()) or 1.0
