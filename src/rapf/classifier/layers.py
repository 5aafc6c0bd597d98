"""A model's inner layers. Its first task settles which they are, and every later source must have them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rapf.cache.embeddings import Floats
from rapf.classifier.model import ModelHeader
from rapf.errors import RapfError
from rapf.extract.encoders import ImageEncoder


class Layered(Protocol):
    @property
    def layers(self) -> Floats | None: ...

    @property
    def layer_names(self) -> tuple[str, ...]: ...


def usual_layers(encoder: ImageEncoder) -> tuple[str, ...]:
    """Return cls10, cls12, mean8 and mean11 of a ViT of 12 blocks, and their like for another. Others have none."""
    if encoder.blocks is None:
        return ()
    depth, token = len(encoder.blocks.modules), "cls" if encoder.blocks.has_class_token else "mean"
    places = (token, 10), (token, 12), ("mean", 8), ("mean", 11)
    return tuple(dict.fromkeys(f"{kind}{round(depth * twelfths / 12)}" for kind, twelfths in places))


def named_layers(rows: Layered, names: Sequence[str]) -> Floats:
    """Return the rows' [rows, names, inner width] layers of these names, in this order."""
    if not set(names) <= set(rows.layer_names) or (layers := rows.layers) is None:
        raise RapfError(
            f"The model reads the layers {','.join(names)}, and this source has "
            f"{','.join(rows.layer_names) or 'none'}. Give the images, or a cache with those layers: from "
            f"`rapf extract --layers {','.join(names)}`, or imported with them as train_layers and test_layers."
        )
    return layers if tuple(names) == rows.layer_names else layers[:, [rows.layer_names.index(name) for name in names]]


def model_layers(header: ModelHeader, rows: Layered) -> Floats | None:
    """Return the layers of the rows that the model reads, or None if it reads none."""
    if not header.layer_names:
        return None
    layers = named_layers(rows, header.layer_names)
    if layers.shape[2] != header.layer_width:
        raise RapfError(
            f"These layers are {layers.shape[2]} wide and the model's {header.layer_width}, so they come from "
            "another backbone. Compute them as the model's were."
        )
    return layers


def made_up_rows(header: ModelHeader, count: int) -> tuple[Floats, Floats | None]:
    """Return random features and layers of the model's shapes."""
    random, layers = np.random.default_rng(0), (len(header.layer_names), header.layer_width or 0)
    features = random.standard_normal((count, header.width), np.float32)
    return features, random.standard_normal((count, *layers), np.float32) if header.layer_names else None
