"""Image and text models in Hugging Face's own formats. These need the `hf` extra."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rapf.cache.embeddings import Backbone
from rapf.errors import RapfError, missing_extra, reason, some
from rapf.extract.encoders import (
    Blocks,
    ImageEncoder,
    TextEncoder,
    TokenLimit,
    check_tokenizer,
    loading,
    only_weights,
    weights_hash,
)
from rapf.extract.options import ModelSpec, local_path

try:
    import transformers
    from sentence_transformers import SentenceTransformer
except ImportError as error:
    raise missing_extra("A Hugging Face image model, or --text-model,", "hf") from error

_SIGLIP = "siglip", "siglip2"
# The ViTs, by their number of class and distillation tokens. Any register tokens follow those.
_CLASS_TOKENS = {
    **dict.fromkeys(["siglip_vision_model", "ijepa"], 0),
    **dict.fromkeys(["vit", "vit_mae", "vit_msn", "beit", "data2vec-vision"], 1),
    **dict.fromkeys(["dinov2", "dinov2_with_registers", "dinov3_vit"], 1),
    **{f"{name}_vision_model": 1 for name in ("clip", "altclip", "blip", "chinese_clip", "metaclip_2")},
    "deit": 2,
}
_REMEDY = "Check the name (open_clip's have no slash: ViT-B-16) and the connection, or give the model's folder."


def load(spec: ModelSpec, device: torch.device, recorded: Backbone | None) -> ImageEncoder:
    """Features are the model's pooled output, or its class token where the checkpoint has no pooler."""
    name, location = spec.name, str(spec.folder or spec.name)
    with loading(location, _REMEDY):
        model = _trained(transformers.AutoModel, location)
        processor = transformers.AutoImageProcessor.from_pretrained(location)
    two_towers = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")
    sha256 = weights_hash(model)
    text = None
    if two_towers:
        with loading(location, "Check that it has its tokenizer's files, and that their library is installed."):
            text = _text_tower(name, sha256, model, transformers.AutoTokenizer.from_pretrained(location))
    model.eval().to(device)
    preprocessing = json.loads(processor.to_json_string())
    if model.config.model_type == "vit_mae":  # it hides and shuffles patches even in evaluation mode
        model.config.mask_ratio = preprocessing["mask_ratio"] = 0.0
    tower, normalises = getattr(model, "vision_model", None) if two_towers else model, preprocessing.get("do_normalize")
    return ImageEncoder(
        "transformers",
        name,
        sha256,
        activation=getattr(getattr(model.config, "vision_config", model.config), "hidden_act", None),
        preprocessing=json.dumps(preprocessing, sort_keys=True),
        transform=lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0],
        encode=partial(_encode, name, model, two_towers),
        text=text,
        module=tower,
        mean=preprocessing.get("image_mean", ImageEncoder.mean) if normalises else ImageEncoder.mean,
        std=preprocessing.get("image_std", ImageEncoder.std) if normalises else ImageEncoder.std,
        blocks=_blocks(tower),
        weights=list(model.parameters()),
    )


def _encode(name: str, model: Any, two_towers: bool, images: Tensor) -> Tensor:
    with _fitting(name, "image processor"):
        if model.config.model_type == "vit_mae":
            patches = model.embeddings.patch_embeddings.num_patches
            in_order = torch.arange(patches, dtype=images.dtype, device=images.device)
            return _pooled(model(pixel_values=images, noise=in_order.expand(images.shape[0], -1)))
        return _pooled((model.get_image_features if two_towers else model)(pixel_values=images))


def _blocks(tower: Any) -> Blocks | None:
    config: Any = getattr(tower, "config", None)
    if (tokens := _CLASS_TOKENS.get(getattr(config, "model_type", ""))) is None:
        return None
    # Its name differs among models and among the library's versions, but each has one list of modules.
    modules = next(module for module in tower.modules() if isinstance(module, torch.nn.ModuleList))
    return Blocks(list(modules), tokens > 0, tokens + getattr(config, "num_register_tokens", 0))


def reads_images(location: str) -> bool:
    with loading(location, _REMEDY):
        config = transformers.AutoConfig.from_pretrained(location)
    return any(hasattr(config, name) for name in ("vision_config", "image_size", "num_channels"))


def load_text(given: str, device: torch.device) -> TextEncoder:
    """Load a sentence encoder, which pools tokens as its publisher says, or else by their mean."""
    folder = local_path(given)
    name, location = (folder.name, str(folder)) if folder else (given, given)
    with only_weights(folder), loading(location, _REMEDY):
        transformers.logging.disable_progress_bar()
        model = SentenceTransformer(location, device=str(device))
        # sentence-transformers fills gaps in a checkpoint with random numbers, so look for gaps.
        inner = model.transformers_model
        checked = model if inner is None else _trained(type(inner), inner.name_or_path)
    sha256 = weights_hash(checked)
    encode = _fitting(name, "tokenizer")(partial(model.encode, convert_to_tensor=True, show_progress_bar=False))
    if inner is None:
        return TextEncoder(name, sha256, encode)
    check_tokenizer(name, model.tokenizer)
    if model.tokenizer.pad_token is None:  # as in GPT-2. The padding is masked, so any token serves
        model.tokenizer.pad_token = model.tokenizer.eos_token
    if inner.config.model_type in (*_SIGLIP, "clip"):  # sentence-transformers does not know their prompts' length
        return _text_tower(name, sha256, checked.eval().to(device), model.tokenizer)
    return TextEncoder(name, sha256, encode, _token_limit(model.tokenizer, model.max_seq_length))


def _text_tower(name: str, sha256: str, model: Any, tokenizer: Any) -> TextEncoder:
    """SigLIP pools the last place. It was trained in lower case, padded to its full length, and saw the padding."""
    length, is_siglip = model.config.text_config.max_position_embeddings, model.config.model_type in _SIGLIP
    if not is_siglip:
        length = min(length, tokenizer.model_max_length)  # RoBERTa has two more positions than it can use

    @_fitting(name, "tokenizer")
    def encode(prompts: list[str]) -> Tensor:
        check_tokenizer(name, tokenizer)  # only now, since a method that uses no text needs none
        tokens = tokenizer(
            [prompt.lower() for prompt in prompts] if is_siglip else prompts,
            padding="max_length",
            padding_side="right",
            max_length=length,
            truncation=True,
            return_attention_mask=not is_siglip,
            return_tensors="pt",
        )
        return _pooled(model.get_text_features(**tokens.to(model.device)))

    return TextEncoder(name, sha256, encode, _token_limit(tokenizer, length))


@contextmanager
def _fitting(name: str, part: str) -> Iterator[None]:
    """Nothing checks that the files in a folder belong together, until the model is given an input."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        raise RapfError(
            f"{name} cannot encode what its {part} gives: {reason(error)}. "
            f"Save it with the {part} that it was trained with, or choose another model."
        ) from error


def _token_limit(tokenizer: Any, most: int | None) -> TokenLimit | None:
    def lengths(prompts: list[str]) -> list[int]:
        return [len(tokens) for tokens in tokenizer(prompts, truncation=False, verbose=False)["input_ids"]]

    return TokenLimit(lengths, most) if most else None


def _trained(kind: Any, location: str) -> Any:
    """Load a model that has no random weights. A pooler that the checkpoint lacks is taken off."""
    transformers.logging.disable_progress_bar()
    model, report = kind.from_pretrained(location, output_loading_info=True, dtype=torch.float32)
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if essential := [key for key in missing if not key.startswith("pooler.")]:
        raise RapfError(
            f"The checkpoint of {location} lacks the weights {some(essential, 3)}, which would be random. "
            "Fetch it again."
        )
    if missing:
        model.pooler = None
    return model


def _pooled(output: Any) -> Tensor:
    pooled = getattr(output, "pooler_output", None)
    features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
    return features
