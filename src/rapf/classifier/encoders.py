"""A model's encoder: loading the one that its file remembers, and refusing features that come from another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rapf.cache.embeddings import Backbone, Floats, encoder_name, image_difference
from rapf.classifier.model import ModelHeader
from rapf.errors import RapfError
from rapf.extract.encode import Encoder
from rapf.extract.options import EncoderOptions
from rapf.extract.recorded import check_recorded

_REMEDY = "Use the encoder that `rapf info` shows for the model, or learn into a new file."


class EncoderLoader:
    """Loads a classifier's encoder once. The options that the user has `given` override those in the file."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._loaded: Encoder | None = None

    def get(self, header: ModelHeader | None) -> Encoder:
        """Return the model's encoder, or that of a model that is still to be made."""
        remembered = header.encoder if header else EncoderOptions()
        if remembered is None:
            raise RapfError(
                "The model is made of imported features, so it has no encoder and cannot read images or take model "
                "options. Give it features made the same way: a cache from `rapf import`, or for predict an .npy file."
            )
        if self._given.get("model", remembered.model) != remembered.model:
            remembered = replace(remembered, weights=None)  # they were the other model's
        options = replace(remembered.stored(), **self._given)
        if self._loaded is None or self._loaded.options != options:
            self._loaded = Encoder(options, recorded=header.backbone if header else None, before_loading=self._check)
        return self._loaded

    def checked(self, header: ModelHeader) -> Encoder:
        """Return the model's encoder, or refuse if its weights or settings have changed since the model was made."""
        encoder = self.get(header)
        check_images(header, encoder.backbone())
        if header.text_width is not None and "text_model" in self._given:
            check_text(header, encoder.backbone(with_text=True), encoder.text.encode(["thing"]).numpy(force=True))
        return encoder

    def _check(self, option: str, location: str) -> None:
        if option not in self._given:
            check_recorded(location, "--" + option.replace("_", "-"), "model")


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
