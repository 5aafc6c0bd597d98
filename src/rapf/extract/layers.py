"""Inner layers of a ViT: the class token, or the mean of the patch tokens, after chosen blocks."""

from contextlib import ExitStack
from functools import partial
from threading import get_ident

import torch
from torch import Tensor

from rapf.errors import RapfError
from rapf.extract.encoders import ImageEncoder
from rapf.extract.options import parse_layer


def check_layers(model: ImageEncoder, names: tuple[str, ...]) -> None:
    """Refuse if the model lacks any of these layers."""
    for kind, block in map(parse_layer, names):
        if model.blocks is None:
            raise RapfError(
                f"{model.name} is not a plain vision transformer (ViT), so it has no class and patch tokens to keep. "
                "Leave out --layers, or choose a ViT with --model."
            )
        if block > (depth := len(model.blocks.modules)):
            raise RapfError(
                f"{model.name} has no layer {kind}{block}, since its last block is {depth}. "
                f"Give --layers blocks from 1 to {depth}."
            )
        if kind == "cls" and not model.blocks.has_class_token:
            raise RapfError(f"{model.name} has no class token, so no layer cls{block}. Give --layers mean{block}.")


def encode_with_layers(model: ImageEncoder, names: tuple[str, ...], images: Tensor) -> tuple[Tensor, ...]:
    """Return the features and, if layers are named, their [images, layers, inner width] from the same pass.

    Layers are float32 in any precision, since a few of a large ViT's channels can pass the range of float16.
    """
    check_layers(model, names)
    if not names or (blocks := model.blocks) is None:
        return (model.encode(images),)
    found: dict[str, Tensor] = {}
    thread = get_ident()

    def keep(name: str, tokens: slice, _block: object, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        if get_ident() == thread:  # a worker's threads share one model
            found[name] = (output[0] if isinstance(output, tuple) else output)[:, tokens].float().mean(dim=1)

    with ExitStack() as hooks:
        for name in names:
            kind, block = parse_layer(name)
            tokens = slice(1) if kind == "cls" else slice(blocks.first_patch, None)
            hooks.enter_context(blocks.modules[block - 1].register_forward_hook(partial(keep, name, tokens)))
        features = model.encode(images)
    return features, torch.stack([found[name] for name in names], dim=1)
