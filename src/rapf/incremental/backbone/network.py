"""The cache's backbone as a network to train: one wrapper for the ViTs and ResNets of open_clip and timm."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from rapf.devices import has_bfloat16
from rapf.errors import RapfError
from rapf.extract.encoders import ImageEncoder
from rapf.extract.encoders.vit import PlainBlock, replace_blocks
from rapf.incremental.backbone.images import input_shape


class Block(PlainBlock):
    """A ViT's block, which may be given an adapter and a prefix."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__(block)
        self.adapter: nn.Module | None = None  # runs beside the MLP, on its input before the norm
        self.prefix: Tensor | None = None  # for one pass of the network

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        h = x + self.scale1(self.attend(self.norm1(x), self.prefix))
        output: Tensor = h + self.scale2(self.mlp(self.norm2(h)))
        return output if self.adapter is None else output + self.adapter(h)

    def attend(self, x: Tensor, prefix: Tensor | None) -> Tensor:
        """A prefix is [images, 2 n, width]: n more keys, then n more values. It adds no query, and so no token."""
        queries, keys, values = self.by_head(x)
        if prefix is not None:
            more_keys, more_values = prefix.to(keys.dtype).unflatten(2, (self.heads, -1)).transpose(1, 2).chunk(2, 2)
            keys, values = torch.cat([more_keys, keys], dim=2), torch.cat([more_values, values], dim=2)
        return self.attended(queries, keys, values)


class Network(nn.Module):
    """Maps [images, 3, height, width] pixels to [images, width] float32 features: at first, the cache's own.

    Batch norm learns its statistics only in a pass that trains its weights, on two images or more. So a frozen network
    stays as it is, and an image's scores never depend on its batch.
    """

    def __init__(self, encoder: ImageEncoder) -> None:
        """Copy an encoder that is on the CPU."""
        super().__init__()
        self.name, self.precision = encoder.name, "float32"  # or bfloat16 or float16, for mixed precision
        pixels = torch.randn(1, *input_shape(encoder), generator=torch.Generator().manual_seed(0))
        features = None
        if encoder.module is not None and encoder.library != "transformers":
            self.tower = deepcopy(encoder.module).eval().requires_grad_()
            features, self.activation_bytes = _traced(self.tower, pixels)  # what training keeps of an image in float32
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise RapfError(
                f"{encoder.name} cannot be trained here. Extract the cache with a ViT or a ResNet of open_clip or "
                "timm, such as ViT-B-16:openai, or use a method on features."
            )
        self.width, self.pretrained_weights = features.shape[1], sum(p.numel() for p in self.parameters())
        # There are none unless it is a plain ViT.
        self.blocks = replace_blocks(self.tower, lambda own: [*map(Block, own)], lambda: self.tower(pixels), features)
        self._norms = [part for part in self.modules() if isinstance(part, nn.BatchNorm2d)]
        self.eval()

    def forward(self, pixels: Tensor, prefixes: Mapping[int, Tensor] | None = None) -> Tensor:
        """`prefixes` gives some blocks, by their number from 0, a prefix as `Block.attend` takes it."""
        for norm in self._norms:
            norm.train(len(pixels) > 1 and torch.is_grad_enabled() and norm.affine and norm.weight.requires_grad)
        for number, prefix in (prefixes or {}).items():
            self.blocks[number].prefix = prefix
        dtype = getattr(torch, self.precision)
        try:
            with nullcontext() if dtype == torch.float32 else torch.autocast(pixels.device.type, dtype):
                features: Tensor = self.tower(pixels)
            return features.float()
        finally:
            for number in prefixes or {}:
                self.blocks[number].prefix = None

    def fresh(self, device: torch.device) -> "Network":
        """Return a copy to train. On a GPU that has bfloat16, it computes in mixed precision."""
        copy = deepcopy(self).to(device)
        copy.precision = "bfloat16" if device.type == "cuda" and has_bfloat16(device) else "float32"
        return copy

    def sharing_weights(self) -> "Network":
        """Return a copy that may be given other parts, and that takes no memory for the weights."""
        return deepcopy(self, {id(weight): weight for weight in self.parameters()})

    def nameable(self) -> dict[str, Any]:
        """Return the classes and functions that it is made of, which a saved state may therefore name."""
        values = [value for part in self.modules() for value in (part, *vars(part).values())]
        code = [value if inspect.isclass(value) or inspect.isfunction(value) else type(value) for value in values]
        return {f"{each.__module__}.{each.__name__}": each for each in code if each.__module__ != "builtins"}


@torch.inference_mode(False)
@torch.enable_grad()
def _traced(tower: nn.Module, pixels: Tensor) -> tuple[Any, int]:
    """Return the tower's output, and the bytes that it keeps for the backward pass, beyond its weights."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: pixels):
        output = tower(pixels)
    for weight in tower.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return output, sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
