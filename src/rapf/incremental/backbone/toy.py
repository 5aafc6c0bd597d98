"""Six classes of tiny images, and a tiny ViT with random weights, on which `check_method` tries a method."""

from itertools import product

import numpy as np
import torch
from PIL.Image import Image
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import normalize

from rapf.cache.embeddings import Backbone, Embeddings
from rapf.cache.extras import Extra, packed_keys
from rapf.extract.encoders import ImageEncoder
from rapf.extract.images import Item
from rapf.incremental.backbone.inputs import ImageInputs

_COLOURS = np.array(list(product([50, 205], repeat=3)))[[1, 6, 2, 5, 3, 4]]  # a class is a colour, which crops keep
_SIDE, _ROWS = 16, 4


def toy_images() -> tuple[ImageInputs, Embeddings, Embeddings]:
    """Return the inputs, and their training and test rows. Each class's text feature is its plain colour's."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = VisionTransformer(_SIDE, patch_size=8, num_classes=0, embed_dim=32, depth=6, num_heads=2, mlp_ratio=2)
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()  # timm's are too small for so narrow a model to pass an image on
    encoder = ImageEncoder("timm", "a tiny ViT", "", None, "", _transform, model.eval(), module=model)
    ids, random, splits = tuple(f"class {c}" for c in range(6)), np.random.default_rng(0), {}
    with torch.no_grad():
        text = normalize(model(torch.tensor(_COLOURS / 255).float()[:, :, None, None].expand(-1, -1, _SIDE, _SIDE)))
        for split in "train", "test":
            labels = np.tile(np.arange(6), _ROWS)
            tints = _COLOURS[labels][:, None, None] + random.integers(-25, 26, (len(labels), 1, 1, 3))
            pixels = (tints + random.integers(-25, 26, (len(labels), _SIDE, _SIDE, 3))).astype(np.uint8)
            items = [Item(f"{split}/{row}", label, pixels[row]) for row, label in enumerate(labels)]
            features = model(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).numpy()
            keys = {"images": Extra.of(packed_keys(item.key for item in items))}
            backbone = Backbone(encoder.name, aligned=True)
            splits[split] = Embeddings(features, labels, ids, ids, text.numpy(), backbone, keys), items
    inputs = ImageInputs(dict(splits), encoder, lambda _: False, torch.device("cpu"))
    return inputs, splits["train"][0], splits["test"][0]


def _transform(picture: Image) -> Tensor:
    return torch.tensor(np.array(picture.resize((_SIDE, _SIDE)))).permute(2, 0, 1) / 255
