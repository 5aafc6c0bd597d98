"""Whether features come from the same encoders as a model's. Device and precision make no difference."""

import json
from contextlib import suppress

from rapf.cache.embeddings import Backbone, Floats
from rapf.classifier.model import ModelHeader
from rapf.errors import RapfError

_REMEDY = "Use the encoder that `rapf info` shows for the model, or learn into a new file."


def check_images(header: ModelHeader, other: Backbone) -> None:
    """Refuse image features from another backbone. Imported features have none, and match only their like."""
    own = header.backbone
    if own.weights_sha256 != other.weights_sha256:
        difference = "" if None in (own.weights_sha256, other.weights_sha256) else ": the weights differ"
    elif own.activation != other.activation:
        difference = f": the activation is {other.activation}, not {own.activation}"
    elif not _same_preprocessing(own.preprocessing, other.preprocessing):
        difference = ": the preprocessing differs"
    else:
        return
    raise RapfError(
        f"The model was made with {_name(own)}, and these features come from another backbone, "
        f"{_name(other)}{difference}. {_REMEDY}"
    )


def check_width(header: ModelHeader, features: Floats) -> None:
    if features.shape[1] != header.width:
        raise RapfError(
            f"These features are {features.shape[1]} wide and the model's {header.width}, so they come from "
            "another backbone. Compute them as the model's were."
        )


def check_text(header: ModelHeader, other: Backbone, text: Floats | None) -> Floats:
    """Return the text features, unless they could not stand beside the model's."""
    own = header.backbone
    if text is None:
        raise RapfError("The model uses text features, and these classes have none. Give them a text array too.")
    if (own.text_weights_sha256, header.text_width) != (other.text_weights_sha256, text.shape[1]):
        raise RapfError(
            f"The model's text features ({own.text_model or 'imported'}, {header.text_width} wide) and these "
            f"({other.text_model or 'imported'}, {text.shape[1]} wide) come from different text models. {_REMEDY}"
        )
    return text


def _name(backbone: Backbone) -> str:
    if backbone.weights_sha256 is None:
        return "imported features"
    return f"{backbone.model} (sha256 {backbone.weights_sha256[:12]})"


def _same_preprocessing(own: str | None, other: str | None) -> bool:
    """Compare the settings that both have, since a library's next release may record more of them."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        first, second = json.loads(own or ""), json.loads(other or "")
        if shared := first.keys() & second.keys():
            return all(first[key] == second[key] for key in shared)
    return own == other
