"""A user's methods on images, and a cache of tiny images for them."""

import json
import os
import signal

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import rapf


class Tuned(rapf.Learner):
    """Trains the backbone and a head, with an exemplar of each class. It draws from torch's own generator too."""

    epochs: int = 2
    batch_size: int = 8
    inputs = "images"
    keeps_rows = True

    def learn(self, task):
        x, y = task.x, task.y
        if task.number == 0:
            self.network = task.backbone()
            self.head = nn.Linear(self.network.width, 6).to(self.device)
        else:
            x, y = x + self.kept, torch.cat([y, self.kept_y])
        if os.environ.get("KILLED_AT") == f"{task.names[0]} {task.number}":
            os.kill(os.getpid(), signal.SIGKILL)
        self.classes, random = task.classes_so_far, task.random("batches")
        optimiser = torch.optim.SGD([*self.network.parameters(), *self.head.parameters()], 0.02)
        for _ in range(self.epochs):
            for pixels, labels in x.batches(y, self.batch_size, random):
                loss = cross_entropy(self.scores(pixels + 0.1 * torch.randn(pixels.shape).to(self.device)), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        firsts = np.unique(y.tolist(), return_index=True)[1]
        self.kept, self.kept_y = x[firsts], y[firsts]
        task.figures |= {"loss": loss.item(), "threads": torch.get_num_threads()}

    def scores(self, x):
        return self.head(self.network(x))[:, : self.classes]


class Means(rapf.Learner):
    """The nearest class mean of the frozen backbone's features, which it computes from the pixels."""

    inputs = "images"

    def __init__(self):
        self.means = []

    def learn(self, task):
        self.network = task.backbone().requires_grad_(False)
        self.means += [rows.mean(dim=0) for rows in task.by_class(task.x.map(self.network))]

    def scores(self, x):
        return -torch.cdist(self.network(x), torch.stack(self.means), compute_mode="donot_use_mm_for_euclid_dist")


def save_tiny_vit(folder, seed=0):
    """Make a folder with a timm ViT for 16 by 16 pixels, whose weights are random but fixed."""
    import timm
    from safetensors.torch import save_file

    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 24, "depth": 2}
    torch.manual_seed(seed)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    pixels = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0, "num_classes": 0}
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": sizes, "pretrained_cfg": pixels}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tiny_cache(folder):
    """Extract six classes of noise with that ViT, all within the folder."""
    from helpers import image_tree

    image_tree(folder / "photos/train", dict.fromkeys("abcdef", 6))
    image_tree(folder / "photos/test", dict.fromkeys("abcdef", 4), seed=1)
    options = {"model": save_tiny_vit(folder / "vit"), "device": "cpu", "precision": "float32"}
    return rapf.extract_features(folder / "photos", out=folder / "photos.h5", **options)
