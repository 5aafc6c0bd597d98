"""Image models from timm."""

import json
from pathlib import Path

import timm
import torch
from timm.data import create_transform, resolve_model_data_config

from rapf.extract.encoders.encoder import ImageEncoder, loading, weights_hash, with_weights


def load_timm(name: str, weights: Path | None, device: torch.device) -> ImageEncoder:
    """Load `timm/NAME`, from `weights` if that is given, or `local-dir:FOLDER`. The classifier is taken off."""
    overlay = {"pretrained_cfg_overlay": {"file": str(weights)}} if weights else {}
    with loading(name, "Check the name and the connection, or give a file of its weights with --weights."):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0, **overlay)
    config = resolve_model_data_config(model)
    name = Path(name).name if name.startswith("local-dir:") else name
    return ImageEncoder(
        with_weights(name, weights) if weights else name,
        weights_hash(model),
        activation=None,
        preprocessing=json.dumps(config, sort_keys=True),
        transform=create_transform(**config, is_training=False),
        encode=model.eval().to(device),
    )
