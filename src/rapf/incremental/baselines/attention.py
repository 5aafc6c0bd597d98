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
    images: Tensor,
    tokens: Tensor,
    scored: int,
    maps: Tensor,
    norm: Tensor,
    drop: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Return [images, scored]: each image's output times that of the first `scored` tokens in its presence.

    `maps` is [4, width, width], for queries, keys, values and the output. `norm` is [2, width], layer norm's gain and
    bias. Training gives a dropout, `drop`, for each image's attention weights and output layer. The tokens' outputs
    are then averaged over the images. That would average their own dropout away, so they get none.
    """
    count, width = images.shape
    rows, (to_query, to_key, to_value, to_output) = torch.cat([images, tokens]), maps.unbind()
    image_queries, token_queries = (rows[: count + scored] @ to_query / width**0.5).tensor_split([count])
    image_keys, token_keys = (rows @ to_key).tensor_split([count])
    image_values, token_values = (rows @ to_value @ to_output).tensor_split([count])

    to_itself = (image_queries * image_keys).sum(dim=1, keepdim=True)
    weights = torch.cat([to_itself, image_queries @ token_keys.T], dim=1).softmax(dim=1)
    weights = drop(weights) if drop else weights
    mixed = weights[:, :1] * image_values + weights[:, 1:] @ token_values
    fused = layer_norm(images + (drop(mixed) if drop else mixed), (width,), norm[0], norm[1], _EPSILON)

    # Before layer norm, a token's output is a + q b + p v: itself, its mix of the tokens, and the image's value.
    among_tokens = token_queries @ token_keys.T
    p = (image_keys @ token_queries.T - among_tokens.logsumexp(dim=1)).sigmoid()  # [images, scored]
    q = 1 - p
    parts = tokens[:scored], among_tokens.softmax(dim=1) @ token_values, image_values
    a, b, v = (part - part.mean(dim=1, keepdim=True) for part in parts)
    squares = (
        (a * a).sum(dim=1) + q * (2 * (a * b).sum(dim=1) + q * (b * b).sum(dim=1))
        + p * (2 * v @ a.T + 2 * q * (v @ b.T) + p * (v * v).sum(dim=1, keepdim=True))
    )  # fmt: skip
    scale, gained = (squares.clamp(min=0) / width + _EPSILON).rsqrt(), fused * norm[0]
    if drop:
        outputs = scale.sum(dim=0)[:, None] * a + (scale * q).sum(dim=0)[:, None] * b + (scale * p).T @ v
        products = gained @ outputs.T / count
    else:
        products = scale * (gained @ a.T + q * (gained @ b.T) + p * (gained * v).sum(dim=1, keepdim=True))
    scores: Tensor = (fused @ norm[1])[:, None] + products
    return scores
