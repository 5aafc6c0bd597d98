"""Whether features come from the same encoders as a model's. Device and precision make no difference."""

from rapf.cache.compatibility import encoder_name, image_difference
from rapf.cache.embeddings import Backbone, Floats
from rapf.classifier.model import ModelHeader
from rapf.errors import RapfError

_REMEDY = "Use the encoder that `rapf info` shows for the model, or learn into a new file."


def check_images(header: ModelHeader, other: Backbone) -> None:
    """Refuse image features from another backbone. Imported features have none, and match only their like."""
    if difference := image_difference(header.backbone, other):
        raise RapfError(
            f"The model was made with {encoder_name(header.backbone)}, and these features come from another backbone, "
            f"{difference}. {_REMEDY}"
        )


def check_width(header: ModelHeader, features: Floats) -> None:
    if features.shape[1] != header.width:
        raise RapfError(
            f"These features are {features.shape[1]} wide and the model's {header.width}, so they come from "
            "another backbone. Compute them as the model's were."
        )


def check_features(header: ModelHeader, backbone: Backbone | None, features: Floats) -> None:
    """Refuse a source's rows unless they lie in the model's space. With no image to encode, it has no backbone."""
    if backbone is not None:
        check_images(header, backbone)
    if len(features):
        check_width(header, features)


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
