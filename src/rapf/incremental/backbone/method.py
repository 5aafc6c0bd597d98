"""What the built-in methods on images have in common."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rapf.devices import check_precision, has_bfloat16
from rapf.errors import RapfError
from rapf.incremental.backbone.images import Images
from rapf.incremental.backbone.model import Model
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.training import Batch, Schedule, descend, sgd, trainable
from rapf.incremental.learner import Diagnosis, History, Learner, Task

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, le=1)]

MEANS_SCALE = 50.0  # turns cosines to class means into logits, as in ncm


def imagenet_r(**settings: object) -> dict[str, Mapping[str, object]]:
    """Return the presets of a method that has other published settings for ImageNet-R than its defaults."""
    scenarios = "b0-inc10", "b0-inc20", "b0-inc40", "b100-inc10", "b100-inc20"
    return {"paper": {}, "cifar100-b0-inc10": {}, **{f"imagenet-r-{scenario}": settings for scenario in scenarios}}


def count_weights(*modules: nn.Module) -> int:
    return sum(weight.numel() for weight in nn.ModuleList(modules).parameters())


class OnImages(Learner):
    """A method that trains on augmented images. Between tasks its `model` is frozen, and gives the scores."""

    epochs: PositiveInt = 20
    batch_size: PositiveInt = 128
    lr: Positive = 1e-3
    least_area: Fraction = 0.05  # of a random crop, as a fraction of its image
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"

    inputs = "images"
    machine_parameters = ("precision",)
    drops_last_batch: ClassVar[bool] = False  # if it is incomplete

    model: Model  # made in the first task

    def __init__(self) -> None:
        if self.precision == "auto":
            otherwise: Literal["float16", "float32"] = "float16" if self.device.type == "cuda" else "float32"
            self.precision = "bfloat16" if has_bfloat16(self.device) else otherwise
        check_precision(self.precision, self.device)

    def pretrained(self, task: Task) -> Network:
        """Return a trainable copy of the cache's backbone. Heads and losses stay in float32."""
        network = task.backbone()
        network.precision = self.precision
        return network

    def fit(
        self,
        task: Task,
        data: tuple[Images, Tensor],
        loss: Callable[[Batch], Tensor],
        optimiser: torch.optim.Optimizer,
        schedule: Schedule,
        name: str = "loss",  # under which the task records it
    ) -> None:
        (x, y), random = data, task.random(f"batches for the {name}")
        task.figures[name] = descend(
            loss,
            lambda: x.batches(y, self.batch_size, random, self.least_area, self.drops_last_batch),
            optimiser,
            schedule,
            self.epochs,
            self.precision == "float16",
        )

    def features(self, pixels: Tensor) -> Tensor:
        return self.model.features(pixels)

    def features_of(self, x: Images) -> Tensor:
        """Return `x.map(self.features)`, without computing again what is known."""
        return self.model.features_of(x)

    def classify(self, features: Tensor) -> Tensor:
        logits: Tensor = self.model.head(features)
        return logits

    def scores(self, x: Tensor) -> Tensor:
        return self.classify(self.features(x))

    def score_images(self, x: Images) -> Tensor:
        has_own_scores = type(self).scores is not OnImages.scores
        return x.map(self.scores) if has_own_scores else self.classify(self.features_of(x))

    def trained_weights(self) -> int:
        return count_weights(self.model)

    def diagnose(self, history: History) -> Diagnosis:
        return Diagnosis(remedy="Its defaults are for hundreds of images a class: try a smaller --set batch_size.")


class WholeBackbone(OnImages):
    """A method that trains all the weights of a backbone, by SGD."""

    head_lr: Positive | None = None  # None is `lr`. With few images, a backbone needs a lower rate than a random head
    weight_decay: NonNegative = 5e-4

    def optimiser(self, model: Model, weight_decay: float, *more_heads: nn.Module) -> torch.optim.SGD:
        optimiser = sgd(trainable(model.networks), self.lr, weight_decay)
        optimiser.add_param_group({"params": trainable(model.head, *more_heads), "lr": self.head_lr or self.lr})
        return optimiser


def check_blocks(network: Network, needed: int, remedy: str = "") -> None:
    """Refuse a backbone whose attention blocks are too few, or not of the plain kind."""
    if not network.blocks:
        raise RapfError(
            f"This method works inside the blocks of a plain ViT, and {network.name} is not one. Extract the cache "
            "with a model such as ViT-B-16:openai, or use a method that takes any backbone, such as slca."
        )
    if len(network.blocks) < needed:
        raise RapfError(
            f"This method needs {needed} blocks, and {network.name} has {len(network.blocks)}. Lower {remedy}."
        )
