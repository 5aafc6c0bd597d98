"""Small inputs for the tests."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rapf.cache.embeddings import Backbone, Embeddings

REPOSITORY = Path(__file__).parents[1]


def shared(name):
    """Return a file of the optional real data that lies beside the repository."""
    path = REPOSITORY.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def blobs(classes=6, rows=20, width=16, noise=0.5, seed=0):
    """Return the arrays of an .npz file: a cloud for each class, with text features at the centres."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(classes, width)) + 1
    arrays = {"text": centres.astype("f4"), "names": np.array([f"class {c}" for c in range(classes)])}
    for split, count in ("train", rows), ("test", 10):
        labels = random.permutation(np.repeat(np.arange(classes), count))
        arrays[f"{split}_x"] = (centres[labels] + noise * random.normal(size=(len(labels), width))).astype("f4")
        arrays[f"{split}_y"] = labels
    return arrays


def splits(**options):
    a = blobs(**options)
    classes = tuple(map(str, range(len(a["text"])))), tuple(a["names"]), a["text"], Backbone("test", aligned=True)
    return Embeddings(a["train_x"], a["train_y"], *classes), Embeddings(a["test_x"], a["test_y"], *classes)


def save_image(path, seed=0, size=(40, 36), mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, **options)
    return path


def image_tree(folder, counts, ending="png", seed=0):
    """Make `folder/<class>/<n>.<ending>` for each class and count."""
    for label, (name, count) in enumerate(counts.items()):
        for n in range(count):
            save_image(folder / name / f"{n}.{ending}", seed=[seed, label, n])
    return folder


def labelled(images, split):
    """Return {file name or key: class name} for one split of an ImageSet."""
    return {item.key: images.names[item.label] for item in getattr(images, split)}


def save_tiny_clip(folder):
    """Make a folder with a two-layer CLIP, whose weights are random but fixed."""
    import open_clip
    import torch
    from safetensors.torch import save_file

    config = {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 2, "layers": 2},
    }
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder
