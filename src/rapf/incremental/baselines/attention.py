"""PROOF's attention block over [one image, tokens that every image shares], for many images at once.

Written plainly, each image would need its own copy of every token. But an image enters a shared token's output only
through one attention weight, so the block is run once for the shared tokens and corrected for each image.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

_EPSILON = 1e-5  # layer norm's


def fused_products(
    images: Tensor, tokens: Tensor, scored: int, maps: Tensor, norm: Tensor, drop: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return [images, scored]: each image's output times that of the first `scored` tokens in its presence.

    `maps` is [4, width, width], for queries, keys, values and the output. `norm` is [2, width], layer norm's gain and
    bias. `drop` is applied to attention weights.
    """
    width = tokens.shape[1]
    match, carry = maps[0] @ maps[1].T / width**0.5, maps[2] @ maps[3]
    image_queries, token_queries = images @ match, tokens[:scored] @ match
    image_values, token_values = images @ carry, tokens @ carry

    to_itself = (image_queries * images).sum(dim=1, keepdim=True)
    weights = drop(torch.cat([to_itself, image_queries @ tokens.T], dim=1).softmax(dim=1))
    fused = images + weights[:, :1] * image_values + weights[:, 1:] @ token_values
    fused = layer_norm(fused, (width,), norm[0], norm[1], _EPSILON)

    # Before layer norm, a token's output is a + q b + p v: itself, its mix of the tokens, and the image's value.
    among_tokens = token_queries @ tokens.T
    share = (images @ token_queries.T - among_tokens.logsumexp(dim=1)).sigmoid()  # [images, scored]
    p, q = drop(share), 1 - share
    parts = tokens[:scored], drop(among_tokens.softmax(dim=1)) @ token_values, image_values
    a, b, v = (part - part.mean(dim=1, keepdim=True) for part in parts)
    squares = (
        (a * a).sum(dim=1) + q * (2 * (a * b).sum(dim=1) + q * (b * b).sum(dim=1))
        + p * (2 * v @ a.T + 2 * q * (v @ b.T) + p * (v * v).sum(dim=1, keepdim=True))
    )  # fmt: skip
    gained = fused * norm[0]
    products = gained @ a.T + q * (gained @ b.T) + p * (gained * v).sum(dim=1, keepdim=True)
    scores: Tensor = (fused @ norm[1])[:, None] + products * (squares.clamp(min=0) / width + _EPSILON).rsqrt()
    return scores
