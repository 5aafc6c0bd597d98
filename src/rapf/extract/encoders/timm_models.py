"""Image models from timm."""

import json

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.layers import QuickGELU
from timm.models import Beit, Eva, VisionTransformer

from rapf.cache.embeddings import Backbone, activation
from rapf.errors import RapfError
from rapf.extract.encoders import Blocks, ImageEncoder, check_tags_agree, loading, weights_hash
from rapf.extract.options import ModelSpec
from rapf.terminal import log

_PREPROCESSING = "input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode"


def load(spec: ModelSpec, device: torch.device, recorded: Backbone | None) -> ImageEncoder:
    """Load `timm/NAME` or a folder, without its classifier."""
    architecture = spec.name.removeprefix("timm/")
    if not spec.folder and not timm.is_model(architecture):
        raise RapfError(
            f"timm has no model '{architecture}'. Check the name. "
            f"If it is an open_clip model, as SigLIP is, write --model hf-hub:{spec.name}"
        )
    location = f"local-dir:{spec.folder}" if spec.folder else architecture
    overlay = {"pretrained_cfg_overlay": {"file": str(spec.weights)}} if spec.weights else {}
    with loading(spec.name, "Check the name and the connection, or give a file of its weights with --weights."):
        if recorded is None:
            _check_preprocessing_is_known(spec)
        model = timm.create_model(location, pretrained=True, num_classes=0, **overlay)
    quick_gelu = _needs_quick_gelu(model.pretrained_cfg)
    if quick_gelu and recorded and activation(recorded) is None:
        quick_gelu = False
        log.warning(
            "The model was made with GELU in %s, whose weights need QuickGELU. It goes on with GELU, so that its "
            "features stay alike. For the right ones, learn its images into a new file.",
            spec.name,
        )
    if quick_gelu:  # timm builds GELU under the usual names of these weights
        for block in model.blocks:
            block.mlp.act = QuickGELU()
    config = resolve_model_data_config(model)
    return ImageEncoder(
        "timm",
        spec.with_weights(spec.name),
        weights_hash(model),
        activation="QuickGELU" if quick_gelu else None,
        preprocessing=json.dumps(config, sort_keys=True),
        transform=create_transform(**config, is_training=False),
        encode=model.eval().to(device),
        module=model,
        mean=config["mean"],
        std=config["std"],
        blocks=timm_blocks(model),
        weights=list(model.parameters()),
    )


def timm_blocks(model: object) -> Blocks | None:
    if not isinstance(model, VisionTransformer | Eva | Beit):
        return None
    return Blocks(list(model.blocks), model.cls_token is not None, model.num_prefix_tokens)


def _check_preprocessing_is_known(spec: ModelSpec) -> None:
    """Refuse where timm would guess: ImageNet's normalisation for a folder, or the first tag for a file of weights."""
    if spec.folder:
        config = json.loads((spec.folder / "config.json").read_bytes())
        if "mean" not in config.get("pretrained_cfg", config):
            raise RapfError(
                f"{spec.folder / 'config.json'} does not say how images were normalised in training. "
                f"Write --model timm/{config['architecture']}.TAG, and give the file of weights with --weights."
            )
    elif spec.weights and "." not in spec.name:
        by_tag = {}
        for name in timm.list_pretrained(f"{spec.name.removeprefix('timm/')}.*"):
            config = timm.get_pretrained_cfg(name).to_dict()
            by_tag[name.partition(".")[2]] = [config[key] for key in _PREPROCESSING], _needs_quick_gelu(config)
        check_tags_agree(spec.name, ".", by_tag)


def _needs_quick_gelu(config: dict[str, object]) -> bool:
    """timm lists such weights a second time, under an architecture that has `quickgelu` in its name."""
    name = f"{config.get('architecture')}.{config.get('tag')}"
    return name in {other.replace("_quickgelu", "") for other in timm.list_pretrained("*_quickgelu_*")}
