"""From what the user typed to a model. Libraries are imported only when their model is wanted."""

import json
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from rapf.errors import RapfError
from rapf.extract.encoders.encoder import ImageEncoder, TextEncoder, loading
from rapf.extract.options import DEFAULT_MODEL, local_path


def load_text_encoder(model: str, device: torch.device) -> TextEncoder:
    from rapf.extract.encoders.hugging_face import load_text_model

    with _only_weights(path := local_path(model)):
        return load_text_model(str(path or model), device)


def load_image_encoder(
    model: str, weights: Path | None, device: torch.device, recorded: str | None = None
) -> ImageEncoder:
    """`recorded` is the preprocessing that a classifier was made with. Weights then need no tag to settle it."""
    with _only_weights(weights or local_path(model)):
        return _load_image_encoder(model, weights, device, recorded)


def _load_image_encoder(model: str, weights: Path | None, device: torch.device, recorded: str | None) -> ImageEncoder:
    if weights is not None and not (weights.is_file() or weights.is_dir()):
        raise RapfError(f"There is no file or folder at {weights}. Say where the weights are with --weights.")
    path = local_path(model)
    if path is None and re.match(r"local-dir:|[.~/]|\w:\\", model):
        raise RapfError(
            f"There is no file or folder at {model.removeprefix('local-dir:')}. Check the path given to --model."
        )
    if path is None and model.startswith("timm/"):
        from rapf.extract.encoders.timm_models import check_needs_no_tag, load_timm

        if weights is not None and recorded is None:
            check_needs_no_tag(model)
        return load_timm(model, weights, device)
    if path is None and not model.startswith("hf-hub:") and ("/" not in model or re.match(r"ViT-[BL]/\d", model)):
        from rapf.extract.encoders.clip import load_named

        return load_named(model, weights, device, recorded)
    if weights is not None:
        raise RapfError(
            f"{model} comes with its own weights. Leave out --weights, or give --model an architecture's name."
        )
    return _load_packaged(model, path, device, recorded)


def _load_packaged(model: str, path: Path | None, device: torch.device, recorded: str | None) -> ImageEncoder:
    """Load a folder or a hub repository, with the library that its configuration file is for."""
    from rapf.extract.encoders import clip, timm_models

    if model.startswith("hf-hub:"):
        return clip.load_described(model, device)
    if path is not None and (path / "open_clip_config.json").is_file():
        return clip.load_described(f"local-dir:{path}", device)
    if path is not None and not (path / "config.json").is_file():
        return clip.load_named(DEFAULT_MODEL, path, device)  # bare weights are the default model's
    if path is not None:
        with loading(model, "Fetch its config.json again."):
            config = json.loads((path / "config.json").read_bytes())
            is_timm, has_mean = "architecture" in config, "mean" in config.get("pretrained_cfg", config)
        if is_timm and not has_mean and recorded is None:  # timm would take ImageNet's, whatever the architecture
            raise RapfError(
                f"{path / 'config.json'} does not say how images were normalised in training. "
                f"Write --model timm/{config['architecture']}.TAG, and give the file of weights with --weights."
            )
        if is_timm:
            return timm_models.load_timm(f"local-dir:{path}", None, device)
    from rapf.extract.encoders.hugging_face import load_image_model

    return load_image_model(str(path or model), device)


class _PassedOver:
    """Stands in for every class and function that a checkpoint names beyond torch's own."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _PassedOverDict:
    """Stands in for defaultdict, EasyDict and their like, since torch fills only plain dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


@contextmanager
def _only_weights(place: Path | None) -> Iterator[None]:
    """Let torch read checkpoints that also hold NumPy's numbers or a trainer's settings, and run none of their code."""
    files = [] if place is None else sorted(place.glob("*")) if place.is_dir() else [place]
    names: set[str] = set()
    for file in files:
        with suppress(Exception):  # it is no checkpoint, or its loader will say what is wrong with it
            if file.is_file() and zipfile.is_zipfile(file):
                names.update(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    stand_ins: list[Any] = [(_PassedOverDict if name.lower().endswith("dict") else _PassedOver, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        yield
