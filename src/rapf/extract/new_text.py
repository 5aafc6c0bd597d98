"""`rapf prompts`: a copy of any cache with other text features. No image is encoded."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapf.cache.embeddings import Backbone, Cache, Provenance, activation, image_difference
from rapf.cache.hdf5 import CacheHeader, Rows, check_replaceable, read_cache, read_header, read_rows, write_cache
from rapf.cache.places import place_of
from rapf.errors import RapfError
from rapf.extract.descriptions import read_descriptions
from rapf.extract.encode import Encoder
from rapf.extract.imports import looks_aligned
from rapf.extract.options import (
    DEFAULT_MODEL,
    DEFAULT_TEMPLATE,
    DESCRIPTION,
    EncoderOptions,
    GivenDescriptions,
    local_path,
    parse_model,
)
from rapf.extract.recorded import check_recorded, options_of
from rapf.terminal import log


def write_with_new_text(
    cache: Cache | Path,
    given: Mapping[str, Any],  # fields of EncoderOptions
    described: GivenDescriptions | None,
    aligned: bool | None,
    out: Path,
) -> Path:
    """Keep the rows, views, layers and keys. Those of a file are copied a block at a time."""
    check_replaceable(out)
    if isinstance(cache, Cache):
        train, path = cache.train, cache.path
        made = _of_no_source(cache.provenance) if cache.in_memory else cache.provenance
        header = CacheHeader(train.ids, train.names, train.backbone, made, {}, train.layer_names)
        splits, width = {"train": Rows.of(train), "test": Rows.of(cache.test)}, train.features.shape[1]
    else:
        header, path = read_header(cache), cache
        splits = {name: read_rows(cache, name) for name in ("train", "test")}
        width = header.arrays["train/features"].shape[1]
    descriptions = None if described is None else read_descriptions(described, header.ids, header.names)
    encoder = Encoder(_options(header, given))
    is_own = _is_own_tower(header, encoder, "model" in given)
    text = encoder.encode_text(header.names, descriptions)
    if aligned and text.mean.shape[1] != width:
        raise RapfError(
            f"Image features {width} wide and text features {text.mean.shape[1]} wide cannot share a space. "
            "Leave out --aligned."
        )
    if aligned is None and header.backbone.weights_sha256 is None:  # nothing says what made imported features
        aligned = looks_aligned((cache if isinstance(cache, Cache) else read_cache(cache)).train, text.mean)
    aligned = is_own if aligned is None else aligned
    log.info("The text of %s is %sin the images' space.", encoder.text.name, "" if aligned else "not ")
    backbone = replace(
        header.backbone, text_model=encoder.text.name, text_weights_sha256=encoder.text.weights_sha256, aligned=aligned
    )
    origin = replace(
        _with_encoder(header, encoder, is_own),
        templates=encoder.options.templates,
        descriptions=descriptions.source if descriptions else None,
        request_key=None,  # no extraction asked for this
        text_key=None,
        places=tuple(
            replace(place, from_cache=place_of(path.parent / place.from_cache, place.benchmark, out).from_cache)
            for place in header.provenance.places
        ),
    )
    write_cache(out, splits, header.ids, header.names, text.mean, backbone, origin, text.prompts, header.layer_names)
    return out


def _of_no_source(origin: Provenance) -> Provenance:
    """Rows that were changed in memory are no longer a dataset's, so no command may find or reuse them as such."""
    kept = "split", "templates", "caveats", "versions", "parts", "copies_left_out", "model", "weights", "text_model"
    return Provenance(origin.dataset, **{name: getattr(origin, name) for name in kept})


def _options(header: CacheHeader, given: Mapping[str, Any]) -> EncoderOptions:
    """What is not given is the cache's own: its templates, and its text model. Failing that, it is the default."""
    backbone, origin = header.backbone, header.provenance
    templates = tuple(template for template in origin.templates if DESCRIPTION not in template)
    options = EncoderOptions(**{"templates": templates or (DEFAULT_TEMPLATE,), **given})
    if "model" in given:
        return replace(options, text_model=options.model) if _reads_only_text(options) else options
    if (recorded := options_of(backbone, origin)) and _had_own_tower(backbone):
        check_recorded(recorded.model, "--model", "cache")
        return replace(options, model=recorded.model, weights=options.weights or recorded.weights)
    if "weights" not in given and (text_model := origin.text_model or backbone.text_model):
        check_recorded(text_model, "--model", "cache")
        return replace(options, text_model=text_model)
    log.info("The cache names no text model, so this uses %s. Choose another with --model.", DEFAULT_MODEL)
    return options


def _reads_only_text(options: EncoderOptions) -> bool:
    folder = local_path(options.model)
    if options.model.startswith("sentence-transformers/") or (folder and (folder / "modules.json").is_file()):
        return True
    if parse_model(options.model, options.weights).library != "transformers":
        return False
    from rapf.extract.encoders.hugging_face import reads_images

    return not reads_images(options.model)


def _had_own_tower(backbone: Backbone) -> bool:
    return backbone.text_weights_sha256 == backbone.weights_sha256


def _is_own_tower(header: CacheHeader, encoder: Encoder, is_chosen: bool) -> bool:
    """Say whether the text model is the other tower of the one that encoded the images."""
    own = header.backbone
    if encoder.options.text_model is not None:
        return False
    if not encoder.has_text:
        raise RapfError(
            f"{encoder.image.name} encodes only images. Give --model a CLIP, or a model of sentences, "
            "such as sentence-transformers/all-MiniLM-L6-v2."
        )
    loaded = encoder.backbone()
    is_own = (loaded.weights_sha256, activation(loaded)) == (own.weights_sha256, activation(own))
    if own.weights_sha256 and _had_own_tower(own) and not (is_own or is_chosen):
        raise RapfError(
            f"{loaded.model} here is not the model that encoded the cache's images, so its text would not fit them. "
            "Give the --model and --weights that the cache was extracted with."
        )
    return is_own


def _with_encoder(header: CacheHeader, encoder: Encoder, is_own: bool) -> Provenance:
    """Record where the text model is. If it is the images' model, that may have moved."""
    options, origin = encoder.options, header.provenance
    if is_own and not image_difference(header.backbone, encoder.backbone()):
        origin = replace(origin, model=options.model, weights=options.weights)
    location = options.text_model or options.model
    return replace(origin, text_model=location if local_path(location) and not is_own else None)
