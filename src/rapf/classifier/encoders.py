"""A model's encoder: loading the one that its file remembers, and refusing features that come from another."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapf.cache.embeddings import Backbone, Floats, encoder_name, image_difference
from rapf.classifier.model import ModelHeader
from rapf.errors import RapfError
from rapf.extract.encode import Encoder
from rapf.extract.options import EncoderOptions, local_path

UNPLACED = "local-dir:"  # in a model file, before the name of a local encoder whose path is not known

# open_clip's own table, and the repositories of timm and of sentence-transformers.
_CURATED = re.compile(r"(?!hf-hub:)(timm/|sentence-transformers/)?\w[\w.-]*(:[\w.-]+)?")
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
            check_text(header, encoder.backbone(with_text=True), encoder.encode_names(("thing",)))
        return encoder

    def _check(self, option: str, location: str) -> None:
        if option not in self._given:
            _check_remembered(location, "--" + option.replace("_", "-"))


def _check_remembered(location: str, flag: str) -> None:
    """Refuse an encoder that only the model file names, unless this user has it already or its source is curated.

    A model file may be a stranger's, and so may a repository that it names, or a folder that came with it.
    """
    if location.startswith(UNPLACED):
        raise RapfError(
            f"The model was learned from a cache, which names its encoder ({location.removeprefix(UNPLACED)}) but "
            f"does not say where the files are. Give the {flag}, and any --weights, that the cache was extracted with. "
            "`rapf learn` remembers them."
        )
    if (path := local_path(location)) is not None:
        trusted = str(path) == location and (path.is_file() or path.is_dir())
    elif Path(location).is_absolute():
        raise RapfError(f"The model's encoder was at {location}, and is gone. Say where it is now with {flag}.")
    else:
        trusted = bool(_CURATED.fullmatch(location)) or _downloaded(location.removeprefix("hf-hub:"))
    if not trusted:
        raise RapfError(
            f"The model names the encoder '{location}', which rapf does not fetch or open on a file's word alone. "
            f"To use that encoder, name it yourself with {flag}: by its folder, if it is on this disk."
        )


def _downloaded(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return bool(re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repository)) and any(
        isinstance(try_to_load_from_cache(repository, name), str) for name in ("config.json", "open_clip_config.json")
    )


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
