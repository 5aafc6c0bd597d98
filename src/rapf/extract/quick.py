"""A ViT on a CPU, in float32 or in 8 bits. It runs as a copy of the model that is changed for speed."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from threading import RLock, local

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from rapf.devices import map_on_threads
from rapf.errors import RapfError
from rapf.extract.encoders import ImageEncoder
from rapf.extract.encoders.int8 import LEAST_BLOCK, Int8Linear
from rapf.extract.encoders.quick_gelu import QuickGelu
from rapf.extract.encoders.vit import PlainBlock, replace_blocks
from rapf.extract.layers import encode_with_layers

PRECISIONS = "float32", "int8"
IMAGES_A_THREAD = 4  # at once. They share a reading of the weights, and more would push each other out of the cache

_CPU = torch.device("cpu")
_LEAST_WEIGHTS = 1_000_000  # of a block. For a smaller one, rounding the tokens takes the time that 8 bits save
_NOISES = {4: 0.8, 14: 0.4, 56: 0.25, 224: 0.1}, {3: 0.8, 8: 0.5, 28: 0.25}  # two images: the strength of each grain

_making = RLock()  # a worker's threads share one model


def is_vit(model: ImageEncoder) -> bool:
    return model.blocks is not None and model.module is not None


def gains_from_int8(model: ImageEncoder) -> bool:
    blocks = model.blocks.modules if model.blocks and is_vit(model) else []
    return any(sum(weight.numel() for weight in block.parameters()) >= _LEAST_WEIGHTS for block in blocks)


def check_int8(model: ImageEncoder) -> None:
    if not is_vit(model):
        raise RapfError(
            f"{model.name} is not a plain vision transformer (ViT), and only those run in int8. Leave out --precision."
        )


def encode_quickly(model: ImageEncoder, precision: str, layers: tuple[str, ...], images: Tensor) -> tuple[Tensor, ...]:
    """Do what `encode_with_layers` does, with whole images on each thread."""
    assert model.blocks
    copy, threads = _copy_of(model, precision, f"mean{len(model.blocks.modules)}" in layers), torch.get_num_threads()
    encode = torch.no_grad()(partial(encode_with_layers, copy, layers))
    if precision == "float32" and len(images) < threads:
        return encode(images)
    most = IMAGES_A_THREAD if precision == "float32" or _fills_vectors(model) else 1
    parts = images.tensor_split(min(len(images), threads * math.ceil(len(images) / (threads * most))))
    return tuple(map(torch.cat, zip(*map_on_threads(encode, parts, _CPU), strict=True)))


def _fills_vectors(model: ImageEncoder) -> bool:
    """torch rounds the odd numbers at an array's end in another way. In a batch that would flip some codes."""
    assert model.blocks
    layers = [part for block in model.blocks.modules for part in block.modules() if isinstance(part, nn.Linear)]
    return all(layer.in_features % 32 == layer.out_features % 32 == 0 for layer in layers)


def _copy_of(model: ImageEncoder, precision: str, all_tokens: bool) -> ImageEncoder:
    """`all_tokens` asks for the patches after the last block, even if the features need none."""
    with _making, torch.inference_mode(False), torch.no_grad():
        if (key := (precision, all_tokens)) not in model.copies:
            is_exact = precision == "float32"
            made = _trimmed(model, all_tokens) if is_exact else _in_int8(_copy_of(model, "float32", all_tokens))
            model.copies[key] = made
        return model.copies[key]


class _Block(PlainBlock):
    def __init__(self, block: nn.Module, parts: list[slice]) -> None:
        """It works out only these `parts` of the tokens, each by itself."""
        super().__init__(block)
        self.parts = parts

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        (queries, keys, values), outputs = self.by_head(self.norm1(x)), []
        for part in self.parts:
            h = self.scale1(self.attended(queries[:, :, part], keys, values)).add_(x[:, part])
            outputs.append(self.scale2(self.mlp(self.norm2(h))).add_(h))
        output: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return output


def _trimmed(model: ImageEncoder, all_tokens: bool) -> ImageEncoder:
    """Return a copy with the same features. If those come from the class token, its last block skips the patches."""
    copy = _sharing_weights(model)
    assert copy.module and copy.blocks
    for block in copy.blocks.modules:
        for name, part in list(block.named_modules()):
            if type(part).__name__.startswith("QuickGELU"):
                block.set_submodule(name, QuickGelu())
    if model.library == "transformers":
        return copy

    def blocks_keeping(kept: int | None, own: Sequence[nn.Module]) -> list[_Block]:
        return [_Block(block, [slice(kept if block is own[-1] else None)]) for block in own]

    pixels = _examples(model)[:1]
    features = model.encode(pixels)
    for kept in [copy.blocks.first_patch, None] if copy.blocks.has_class_token else [None]:
        if blocks := replace_blocks(copy.module, partial(blocks_keeping, kept), partial(copy.encode, pixels), features):
            if kept and all_tokens:  # apart, so that the features are the same to the last bit
                blocks[-1].parts.append(slice(kept, None))
            return replace(copy, blocks=copy.blocks._replace(modules=blocks))
    return copy


def _in_int8(model: ImageEncoder) -> ImageEncoder:
    """Return a copy in which the blocks' linear layers are in 8 bits, if they are given the patches."""
    copy = _sharing_weights(model)
    assert copy.module and copy.blocks
    places = {
        part: (block, name)
        for block in copy.blocks.modules
        for name, part in block.named_modules()
        if isinstance(part, nn.Linear) and part.in_features % LEAST_BLOCK == 0
    }
    inputs, special = _inputs_of(list(places), copy), copy.blocks.first_patch
    chosen = [layer for layer, given in inputs.items() if given.ndim == 3 and given.shape[1] > special]
    rounded = map_on_threads(lambda layer: Int8Linear(layer, inputs[layer], special), chosen, _CPU)
    for layer, in_int8 in zip(chosen, rounded, strict=True):
        block, name = places[layer]
        block.set_submodule(name, in_int8)
    for part in copy.module.modules():
        if isinstance(part, nn.Linear | nn.Conv2d):
            vars(part)["forward"] = partial(_image_by_image, part.forward)
    return copy


def _image_by_image(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A float32 product may round differently in a batch. That could flip a code, which is a far larger change."""
    return torch.cat([forward(image) for image in x.split(1)]) if x.ndim > 2 else forward(x)


def _inputs_of(layers: list[nn.Linear], model: ImageEncoder) -> dict[nn.Linear, Tensor]:
    """Return what each layer is given for the examples. One that is not called exactly once is left out."""
    own = local()

    def keep(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        own.calls[layer].append(given[0].clone())

    @torch.no_grad()
    def calls_for(image: Tensor) -> dict[nn.Module, list[Tensor]]:
        calls: dict[nn.Module, list[Tensor]] = defaultdict(list)
        own.calls = calls
        model.encode(image)
        return calls

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        found = map_on_threads(calls_for, _examples(model).split(1), _CPU)  # so the number of cores changes no code
    return {layer: torch.cat([calls[layer][0] for calls in found]) for layer in layers if len(found[0][layer]) == 1}


def _examples(model: ImageEncoder) -> Tensor:
    """Return images of smooth noise. They serve about as well as real ones, and are the same for every dataset."""
    random, images = np.random.default_rng(0), []
    for strengths in _NOISES:
        pixels = torch.zeros(1, 3, 224, 224)
        for side, strength in strengths.items():
            grain = random.normal(size=(1, 1, side, side)) + 0.5 * random.normal(size=(1, 3, side, side))
            pixels += strength * nn.functional.interpolate(torch.tensor(grain).float(), 224, mode="bicubic")
        images.append(Image.fromarray((115 + 69 * pixels[0]).clamp(0, 255).byte().permute(1, 2, 0).numpy()))
    return torch.stack([model.transform(image) for image in images])


def _sharing_weights(model: ImageEncoder) -> ImageEncoder:
    assert model.module
    shared = {id(weight): weight for weight in model.weights}
    encode, module, blocks = deepcopy((model.encode, model.module, model.blocks), shared)
    return replace(model, encode=encode, module=module, blocks=blocks)
