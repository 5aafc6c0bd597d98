"""Finding again the encoder that a cache or a model file records. It needs no torch."""

import re
from pathlib import Path

from rapf.cache.embeddings import Backbone, Cache, Provenance
from rapf.errors import RapfError
from rapf.extract.options import DEFAULT_TEMPLATE, EncoderOptions, local_path

_UNPLACED = "local-dir:"  # before the name of a local encoder whose path is not known

# open_clip's own table, and the repositories of timm and of sentence-transformers.
_CURATED = re.compile(r"(?!hf-hub:)(timm/|sentence-transformers/)?\w[\w.-]*(:[\w.-]+)?")


def recorded_options(cache: Cache) -> EncoderOptions | None:
    """Return the options that load a cache's encoder, or None if its features were imported."""
    return options_of(cache.train.backbone, cache.provenance)


def options_of(backbone: Backbone, origin: Provenance) -> EncoderOptions | None:
    if backbone.weights_sha256 is None:
        return None
    model = origin.model or (_UNPLACED + backbone.model if _is_local(backbone) else backbone.model)
    is_one_model = backbone.text_weights_sha256 in (None, backbone.weights_sha256)
    text_model = None if backbone.aligned and is_one_model else origin.text_model or backbone.text_model
    return EncoderOptions(model, origin.weights, text_model, origin.templates or (DEFAULT_TEMPLATE,))


def _is_local(backbone: Backbone) -> bool:
    """An encoder from this disk is named by its folder alone, or as `NAME from FILE`."""
    return " from " in backbone.model or not re.search("[:/]", backbone.model)


def check_recorded(location: str, flag: str, owner: str) -> None:
    """Refuse an encoder that only a file names, unless this user has it already or its source is curated.

    The file, a "model" or a "cache" as `owner` says, may be a stranger's. So may a repository that it names, or a
    folder that came with it.
    """
    if location.startswith(_UNPLACED):
        raise RapfError(
            f"The cache that the features came from names its encoder ({location.removeprefix(_UNPLACED)}) but does "
            f"not say where the files are. Give the {flag}, and any --weights, that it was extracted with."
        )
    if (path := local_path(location)) is not None:
        trusted = str(path) == location and (path.is_file() or path.is_dir())
    elif Path(location).is_absolute():
        raise RapfError(f"The {owner}'s encoder was at {location}, and is gone. Say where it is now with {flag}.")
    else:
        trusted = bool(_CURATED.fullmatch(location)) or _downloaded(location.removeprefix("hf-hub:"))
    if not trusted:
        raise RapfError(
            f"The {owner} names the encoder '{location}', which rapf does not fetch or open on a file's word alone. "
            f"To use that encoder, name it yourself with {flag}: by its folder, if it is on this disk."
        )


def _downloaded(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return bool(re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repository)) and any(
        isinstance(try_to_load_from_cache(repository, name), str) for name in ("config.json", "open_clip_config.json")
    )
