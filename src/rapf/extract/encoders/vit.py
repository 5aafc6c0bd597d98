"""One form for the blocks of open_clip's and timm's plain ViTs, which extraction and training then change."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_PLACES_OF_BLOCKS = "blocks", "trunk.blocks", "transformer.resblocks"  # timm, timm within open_clip, open_clip


class PlainBlock(nn.Module):
    """A ViT's block, with the same parts whichever library made it."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.attn
        if hasattr(attention, "qkv"):  # timm
            self.norm1, self.qkv, self.out, self.scale1 = block.norm1, attention.qkv, attention.proj, block.ls1
            self.norm2, self.mlp, self.scale2 = block.norm2, block.mlp, block.ls2
        else:
            self.norm1, self.qkv, self.out, self.scale1 = block.ln_1, _linear(attention), attention.out_proj, block.ls_1
            self.norm2, self.mlp, self.scale2 = block.ln_2, block.mlp, block.ls_2
        self.heads, self.width = int(attention.num_heads), int(self.qkv.in_features)

    def by_head(self, x: Tensor) -> Tensor:
        """Return the queries, keys and values of normed tokens: [3, images, heads, tokens, width of a head]."""
        projected: Tensor = self.qkv(x)
        return projected.view(*projected.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)

    def attended(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output: Tensor = self.out(scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
        return output


Kind = TypeVar("Kind", bound=PlainBlock)


def _linear(attention: Any) -> nn.Linear:
    """open_clip keeps the map to queries, keys and values as a bare weight and bias."""
    outputs, inputs = attention.in_proj_weight.shape
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight, layer.bias = attention.in_proj_weight, attention.in_proj_bias
    return layer


@torch.no_grad()
def replace_blocks(
    tower: nn.Module, make: Callable[[Sequence[nn.Module]], list[Kind]], encode: Callable[[], Tensor], features: Tensor
) -> list[Kind]:
    """Put new blocks in the place of a ViT's own, if it then encodes the same `features`. With rotary positions, for
    one, it would not."""
    for place in _PLACES_OF_BLOCKS:
        with suppress(AttributeError):  # it has no such blocks
            own: Any = tower.get_submodule(place)
            blocks = make(list(own))
            ours = nn.ModuleList(blocks) if isinstance(own, nn.ModuleList) else nn.Sequential(*blocks)
            tower.set_submodule(place, ours)
            with suppress(RuntimeError, IndexError):
                if (encode() - features).norm() <= 1e-4 * features.norm():
                    return blocks
            tower.set_submodule(place, own)
    return []
