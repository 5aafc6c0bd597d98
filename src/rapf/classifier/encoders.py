"""A model's encoders: those that its file remembers, with the user's options in their place."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rapf.cache.compatibility import activation
from rapf.classifier.compatibility import check_images, check_text
from rapf.classifier.model import ModelHeader
from rapf.errors import RapfError
from rapf.extract.encode import Encoders
from rapf.extract.encoders.encoder import ImageEncoder, TextEncoder
from rapf.extract.options import EncoderOptions, local_path
from rapf.terminal import log

UNPLACED = "local-dir:"  # before the name of a local encoder whose place is not known

# open_clip's own table, and the repositories of timm and of sentence-transformers.
_CURATED = re.compile(r"(?!hf-hub:|local-dir:)(timm/|sentence-transformers/|ViT-[BL]/(?=\d))?\w[\w.-]*(:[\w.-]+)?")


class ModelEncoders(Encoders):
    """Encoders that are loaded only if the user named them, or if they can be trusted."""

    def __init__(self, options: EncoderOptions, given: Mapping[str, Any], header: ModelHeader | None) -> None:
        super().__init__(options)
        self._given, self._header = given, header

    @cached_property
    def image(self) -> ImageEncoder:
        if "model" not in self._given:
            _check_remembered(self.options.model, "--model")
        encoder = self._load_image(self._header.backbone.preprocessing if self._header else None)
        if self._header and encoder.patch_embedding:
            encoder.patch_embedding.is_exact = self._header.exact_patches
        if self._header and encoder.load_with_gelu and activation(self._header.backbone) is None:
            log.warning(
                "The model was made with GELU in %s, whose weights need QuickGELU. It goes on with GELU, so that its "
                "features stay alike. For the right ones, learn its images into a new file.",
                encoder.name,
            )
            return encoder.load_with_gelu()
        return encoder

    @cached_property
    def text(self) -> TextEncoder:
        if self.options.text_model is not None and "text_model" not in self._given:
            _check_remembered(self.options.text_model, "--text-model")
        return super().text


class EncoderLoader:
    """Loads a classifier's encoders once, however many times it learns and predicts."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._loaded: Encoders | None = None

    def get(self, header: ModelHeader | None) -> Encoders:
        """Return the model's encoders, or those of a model that is still to be made."""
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
            self._loaded = ModelEncoders(options, self._given, header)
        return self._loaded

    def checked(self, header: ModelHeader) -> Encoders:
        """Return the model's encoders, unless they have turned into others since it was made."""
        encoders = self.get(header)
        check_images(header, encoders.backbone())
        if header.text_width is not None and "text_model" in self._given:
            check_text(header, encoders.backbone(with_text=True), encoders.encode_names(("thing",)))
        return encoders


def _check_remembered(location: str, flag: str) -> None:
    """Refuse to load an encoder on a file's word alone, unless this user has it already or its source is curated.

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
