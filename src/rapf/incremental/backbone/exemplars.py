"""Keeping some images of each class, chosen by herding, to train on beside later tasks."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from rapf.errors import RapfError
from rapf.incremental.backbone.images import Images
from rapf.incremental.backbone.method import MEANS_SCALE, WholeBackbone
from rapf.incremental.backbone.model import class_means, cosines
from rapf.incremental.backbone.workload import TaskSize
from rapf.incremental.learner import Task
from rapf.incremental.statistics import herding_order

_MEMORY = 2000


def herd(features: Tensor, count: int) -> list[int]:
    """Pick rows one by one, each so that the mean of the picks comes nearest to the mean of all. Rows are made unit."""
    return herding_order(normalize(features).cpu(), count)


def centres(features: Tensor, y: Tensor) -> Tensor:
    """Return each class's mean of unit features, made unit again."""
    return normalize(class_means(normalize(features), y))


class WithExemplars(WholeBackbone):
    """A method that may read its exemplars, and no other image of an earlier task."""

    memory: PositiveInt = _MEMORY  # exemplars in all, shared equally among the classes so far
    exemplars: PositiveInt | None = None  # of each class, in place of `memory`
    predict: Literal["head", "means"] = "head"  # means: the nearest mean of exemplars (NME)

    keeps_rows = True

    kept: dict[int, Images]  # each class's exemplars, in the order in which they were picked
    centres: Tensor  # [classes so far, width], if they predict

    def __init__(self) -> None:
        super().__init__()
        self.kept = {}
        if self.exemplars and self.memory != _MEMORY:
            raise RapfError(
                f"memory has no effect while exemplars is {self.exemplars}. "
                "Add --set exemplars=None, or leave out memory."
            )

    def exemplars_a_class(self, classes: int) -> int:
        if count := self.exemplars or self.memory // classes:
            return count
        raise RapfError(f"A memory of {self.memory} has no exemplar for each of {classes} classes. Raise --set memory.")

    def kept_images(self) -> tuple[Images, Tensor]:
        first, *others = self.kept.values()
        y = [c for c, images in self.kept.items() for _ in range(len(images))]
        return sum(others, first), torch.tensor(y, device=self.device)

    def with_exemplars(self, task: Task) -> tuple[Images, Tensor]:
        """Return the task's images and the exemplars, with their classes. Nothing balances them."""
        if not self.kept:
            return task.images, task.y
        x, y = self.kept_images()
        return task.images + x, torch.cat([task.y, y])

    def choose_exemplars(self, task: Task) -> None:
        """Cut the old classes' lists short, and herd the new classes, with the features of the trained model."""
        count, features = self.exemplars_a_class(task.classes_so_far), self.features_of(task.images)
        self.kept = {c: images[:count] for c, images in self.kept.items()}
        for c in task.classes:
            self.kept[c] = task.images[task.y == c][herd(features[task.y == c], count)]
        if self.predict == "means":
            x, y = self.kept_images()
            self.centres = centres(self.features_of(x), y)

    def classify(self, features: Tensor) -> Tensor:
        return MEANS_SCALE * cosines(features, self.centres) if self.predict == "means" else super().classify(features)

    def rows_with_exemplars(self, size: TaskSize) -> int:
        """Return how many images a task of this size trains on, at most."""
        self.exemplars_a_class(size.classes)  # too small a memory is refused before any training
        return size.rows + min(size.old_rows, size.old_classes * self.exemplars_a_class(size.old_classes or 1))

    def caveat(self) -> str:
        kept = (
            f"{self.exemplars} training images a class" if self.exemplars else f"up to {self.memory:,} training images"
        )
        return f"Keeps {kept}, which its state's size leaves out."
