"""Image models from timm."""

import json
from functools import partial
from pathlib import Path

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.layers import QuickGELU

from rapf.extract.encoders.encoder import ImageEncoder, check_tags_agree, loading, weights_hash, with_weights

_PREPROCESSING = "input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode"


def check_needs_no_tag(location: str) -> None:
    """Given `timm/NAME` without a tag, timm takes the first, whatever the user's weights descend from."""
    architecture, _, tag = location.removeprefix("timm/").partition(".")
    if not tag:
        configs = {name: timm.get_pretrained_cfg(name).to_dict() for name in timm.list_pretrained(f"{architecture}.*")}
        by_tag = {
            name.partition(".")[2]: ([config[key] for key in _PREPROCESSING], _needs_quick_gelu(config))
            for name, config in configs.items()
        }
        check_tags_agree(location, ".", by_tag)


def load_timm(location: str, weights: Path | None, device: torch.device, *, as_named: bool = False) -> ImageEncoder:
    """Load `timm/NAME`, from `weights` if that is given, or `local-dir:FOLDER`. The classifier is taken off.

    timm builds GELU under the usual names of weights that were trained with QuickGELU. It stays only if `as_named`.
    """
    architecture = location.removeprefix("timm/")
    overlay = {"pretrained_cfg_overlay": {"file": str(weights)}} if weights else {}
    remedy = "Check the name and the connection, or give a file of its weights with --weights."
    if ":" not in architecture and not timm.is_model(architecture):
        remedy = f"Check the name. If it is an open_clip model, as SigLIP is, write --model hf-hub:{location}"
    with loading(location, remedy):
        model = timm.create_model(architecture, pretrained=True, num_classes=0, **overlay)
    quick_gelu = _needs_quick_gelu(model.pretrained_cfg) and not as_named
    if quick_gelu:
        for block in model.blocks:
            block.mlp.act = QuickGELU()
    config = resolve_model_data_config(model)
    name = Path(location).name if location.startswith("local-dir:") else location
    return ImageEncoder(
        with_weights(name, weights) if weights else name,
        weights_hash(model),
        activation="QuickGELU" if quick_gelu else None,
        preprocessing=json.dumps(config, sort_keys=True),
        transform=create_transform(**config, is_training=False),
        encode=model.eval().to(device),
        load_with_gelu=partial(load_timm, location, weights, device, as_named=True) if quick_gelu else None,
    )


def _needs_quick_gelu(config: dict[str, object]) -> bool:
    """timm lists such weights a second time, under an architecture that has `quickgelu` in its name."""
    name = f"{config.get('architecture')}.{config.get('tag')}"
    return name in {twin.replace("_quickgelu", "") for twin in timm.list_pretrained("*_quickgelu_*")}
