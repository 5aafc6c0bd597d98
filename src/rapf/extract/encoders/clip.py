"""CLIP models, through open_clip. Its defaults can give random weights or the wrong activation; these cannot."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors.torch import save_file

from rapf.cache.embeddings import Backbone
from rapf.errors import RapfError, some
from rapf.extract.encoders import (
    Blocks,
    ImageEncoder,
    TextEncoder,
    TokenLimit,
    check_tags_agree,
    check_tokenizer,
    loading,
    weights_hash,
)
from rapf.extract.encoders.timm_models import timm_blocks
from rapf.extract.options import DEFAULT_MODEL, ModelSpec
from rapf.files import file_hash
from rapf.terminal import log

OPENAI_VIT_B_16_SHA256 = "5806e77cd80f8b59890b7e101eabd078d9fb84e6937f9e85e4ecb61988df416f"

_OPENAI_VIT_B_16 = f"https://openaipublic.azureedge.net/clip/models/{OPENAI_VIT_B_16_SHA256}/ViT-B-16.pt"
_PREPROCESSING = "mean", "std", "interpolation", "resize_mode"
_WEIGHT_ENDINGS = ".safetensors", ".bin", ".pt", ".pth"


def load(spec: ModelSpec, device: torch.device, recorded: Backbone | None) -> ImageEncoder:
    if spec.folder or spec.name.startswith("hf-hub:"):  # its open_clip_config.json describes it
        remedy = "Check that it can be reached, and holds open_clip_config.json and a file of weights."
        with loading(str(spec.folder or spec.name), remedy):
            return _create(spec.name, f"local-dir:{spec.folder}" if spec.folder else spec.name, device)
    return _load_architecture(spec, device, recorded.preprocessing if recorded else None)


def _load_architecture(spec: ModelSpec, device: torch.device, recorded: str | None) -> ImageEncoder:
    """Load `ARCHITECTURE[:TAG]`. The tag settles activation and preprocessing, even for the user's own weights."""
    architecture, _, given_tag = spec.name.partition(":")
    weights = spec.weights
    if architecture not in open_clip.list_models():
        raise RapfError(
            f"There is no model, file or folder '{spec.name}'. Give --model an open_clip name (ViT-B-32:openai), a "
            "model on huggingface.co (timm/resnet18.a1_in1k, hf-hub:timm/ViT-B-16-SigLIP), or a model's folder."
        )
    tag = _settle_tag(architecture, given_tag, weights)
    config = open_clip.get_pretrained_cfg(architecture, tag)
    quick_gelu = bool(config.get("quick_gelu")) or architecture.endswith("-quickgelu")
    name = architecture.removesuffix("-quickgelu") + (f":{tag}" if tag else "")
    remedy = _remedy(name, architecture, config, weights)
    if weights is None:
        with loading(name, remedy):
            return _create(name, architecture, device, pretrained=tag, force_quick_gelu=quick_gelu)
    with loading(name, remedy), _checkpoint(weights) as (file, is_openais):
        settings = config if given_tag else _untagged_preprocessing(architecture, recorded)
        preprocessing = {f"image_{key}": settings.get(key) for key in _PREPROCESSING}
        if is_openais and name != DEFAULT_MODEL:
            raise RapfError(f"{weights} holds OpenAI's ViT-B/16, not {name}. Leave out --model.")
        name = name if is_openais else spec.with_weights(name)
        return _create(name, architecture, device, pretrained=str(file), force_quick_gelu=quick_gelu, **preprocessing)


def _untagged_preprocessing(architecture: str, recorded: str | None) -> dict[str, Any]:
    """Return what a classifier has `recorded`, or else what the architecture's tags agree on."""
    by_tag = {
        tag: {key: open_clip.get_pretrained_cfg(architecture, tag).get(key) for key in _PREPROCESSING}
        for tag in open_clip.list_pretrained_tags_by_model(architecture)
    }
    if recorded is None:
        check_tags_agree(architecture, ":", by_tag)
        return next(iter(by_tag.values()), {})
    settings = {key: json.loads(recorded).get(key) for key in _PREPROCESSING}
    if by_tag and settings not in json.loads(json.dumps(list(by_tag.values()))):
        log.warning(
            "The model was made with a preprocessing that no weights of %s have. It goes on with that, so that its "
            "features stay alike. For the right ones, learn its images into a new file.",
            architecture,
        )
    return settings


def _remedy(name: str, architecture: str, config: dict[str, Any], weights: Path | None) -> str:
    """Say what to do if the model does not load."""
    repository = config.get("hf_hub", "").rstrip("/")
    check = f"Check that {weights} is whole, and holds open_clip weights for {architecture}"
    if repository and "hf_tokenizer_name" in open_clip.get_model_config(architecture)["text_cfg"]:  # as SigLIP has
        return (
            f"{check if weights else 'Check the connection'}. Its tokenizer comes from the hub, through the `hf` "
            f"extra, so try --model hf-hub:{repository}, or give --model a folder with all of that repository's files."
        )
    if weights:
        return f"{check}."
    source = f"https://huggingface.co/{repository}" if repository else config.get("url")
    source = _OPENAI_VIT_B_16 if name == DEFAULT_MODEL else source  # the one file that counts as OpenAI's
    return f"Check the connection, or fetch its weights from {source} and give the file with --weights."


def _settle_tag(architecture: str, tag: str, weights: Path | None) -> str:
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if tag and open_clip.get_pretrained_cfg(architecture, tag):
        return tag
    if not tag and weights is None and ("openai" in tags or len(tags) == 1):
        return "openai" if "openai" in tags else str(tags[0])
    if not tag and weights is not None:
        kinds = {bool(open_clip.get_pretrained_cfg(architecture, other).get("quick_gelu")) for other in tags}
        if len(kinds) < 2:
            return str(tags[0]) if len(tags) == 1 else ""
        cause = f"A file of weights does not say which activation {architecture} was trained with"
    else:
        cause = f"{architecture} has no weights tagged '{tag}'" if tag else f"{architecture} has no default weights"
    remedy = (
        f"Write --model {architecture}:TAG, with one of: {some(tags, 20)}" if tags else "Give a file with --weights"
    )
    raise RapfError(f"{cause}. {remedy}.")


@contextmanager
def _checkpoint(weights: Path) -> Iterator[tuple[Path, bool]]:
    """Given a file of weights or a folder with one, yield a file for open_clip, and whether it is OpenAI's own."""
    if weights.is_dir():
        files = [file for ending in _WEIGHT_ENDINGS for file in sorted(weights.glob(f"[!.]*{ending}"))]
        files = [file for file in files if file.name.startswith("open_clip")][:1] or files
        if len(files) != 1:
            raise RapfError(f"{weights} holds {len(files)} files of weights. Give the path of one file with --weights.")
        weights = files[0]
    if weights.suffix != ".pt" or file_hash(weights) != OPENAI_VIT_B_16_SHA256:
        yield weights, False
        return
    # OpenAI's own file is TorchScript, and loading that can run code: hence the hash.
    state = torch.jit.load(weights, map_location="cpu").state_dict()
    extras = "input_resolution", "context_length", "vocab_size"
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "weights.safetensors")
        save_file({key: value.contiguous() for key, value in state.items() if key not in extras}, file)
        yield file, True


def _create(name: str, location: str, device: torch.device, **options: Any) -> ImageEncoder:
    # Of open_clip's factories, only this one raises when there are no weights.
    model, transform = open_clip.create_model_from_pretrained(location, **options)
    tokenizer = open_clip.get_tokenizer(location)
    sha256 = weights_hash(model)
    model.eval().to(device)
    layers = {type(module).__name__ for module in model.modules()}
    preprocessing, blocks = open_clip.get_model_preprocess_cfg(model), timm_blocks(getattr(model.visual, "trunk", None))
    if isinstance(model.visual, open_clip.transformer.VisionTransformer):
        model.visual.conv1 = _Float32Layer(model.visual.conv1)  # most of bfloat16's error would arise here
        blocks = Blocks(list(model.visual.transformer.resblocks), has_class_token=True, first_patch=1)

    def encode_text(prompts: list[str]) -> torch.Tensor:
        if isinstance(tokenizer, open_clip.tokenizer.HFTokenizer):
            check_tokenizer(name, tokenizer.tokenizer)
        features: torch.Tensor = model.encode_text(tokenizer(prompts).to(device))
        return features

    return ImageEncoder(
        "open_clip",
        name,
        sha256,
        activation="+".join(sorted(layer for layer in layers if "ELU" in layer.upper())) or None,
        preprocessing=json.dumps(preprocessing, sort_keys=True),
        transform=transform,
        encode=partial(model.encode_image, normalize=False),
        text=TextEncoder(name, sha256, encode_text, _token_limit(tokenizer)),
        module=model.visual,
        mean=preprocessing["mean"],
        std=preprocessing["std"],
        blocks=blocks,
        weights=list(model.parameters()),
    )


class _Float32Layer(torch.nn.Module):
    """A layer that computes in float32 under autocast to bfloat16, and rounds only its result."""

    def __init__(self, layer: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kind = x.device.type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16:
            with torch.autocast(kind, enabled=False):
                return self._layer(x).bfloat16()
        return self._layer(x)


def _token_limit(tokenizer: Any) -> TokenLimit:
    """open_clip's tokenizers have only their call in common, so lengths are read from where the padding starts."""
    context, padding = tokenizer.context_length, tokenizer([""])[0, -1]

    def lengths(prompts: list[str], room: int = 2 * context) -> list[int]:
        filled = tokenizer(prompts, context_length=room) != padding
        found: list[int] = (filled * torch.arange(1, filled.shape[1] + 1)).amax(dim=1).tolist()
        return found

    return TokenLimit(lengths, most=lengths(["word " * context], context)[0])
