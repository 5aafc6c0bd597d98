"""What a method is given: each task, and a profile of the data for its defaults."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Floats
from rapf.errors import RapfError

if TYPE_CHECKING:  # only a method on images loads these
    from rapf.incremental.backbone.images import Images
    from rapf.incremental.backbone.network import Network

_SAMPLE = 5000  # rows or classes, which is enough to measure a fraction


@dataclass(eq=False)
class Task:
    """The training rows of some classes. Classes are numbered in the order in which they arrive."""

    x: Tensor = field(repr=False)  # [rows, image width], or as `Learner.inputs` says: float32, not normalised
    y: Tensor = field(repr=False)  # [rows]: each row's class
    classes: list[int]
    names: list[str]  # for each of `classes`
    text: Tensor | None = field(repr=False)  # [len(classes), text width], unit rows
    number: int  # its place among the tasks, from 0
    old_classes: int  # how many classes the earlier tasks brought
    aligned: bool  # `x` and `text` share one space
    seed: int
    figures: dict[str, Any] = field(default_factory=dict, repr=False)  # what the learner wants recorded of this task
    weights: Tensor | None = field(default=None, repr=False)  # [rows]: how many rows each counts as. None is one each
    precomputed: Any = field(default=None, repr=False)  # what the method's `precompute` returned, if it was called
    rows: Embeddings | None = field(default=None, repr=False)  # what the properties below are read from
    missed: list[str] = field(default_factory=list, repr=False)  # those of them that were asked for in vain
    tasks: int = 0  # how many the run has. 0 in a classifier, which cannot know
    pretrained: "Network | None" = field(default=None, repr=False)  # what `backbone` copies

    @property
    def images(self) -> "Images":
        """The `x` of a method on images, under its own type."""
        return cast("Images", self.x)

    def backbone(self) -> "Network":
        """Return a new copy of the cache's pretrained backbone, on the device, to train or to freeze."""
        if self.pretrained is None:
            raise RapfError(
                'task.backbone() is for methods that train on images. Set `inputs = "images"` in the class.'
            )
        return self.pretrained.fresh(self.y.device)

    @cached_property
    def views(self) -> Tensor | None:
        """[rows, views, image width]: the features of each row's augmented images."""
        return self._extra("views")

    @cached_property
    def layers(self) -> Tensor | None:
        """[rows, layers, inner width]: tokens from within the image model."""
        return self._extra("layers")

    @property
    def layer_names(self) -> tuple[str, ...]:
        return self.rows.layer_names if self.rows else ()

    @cached_property
    def prompts(self) -> Tensor | None:
        """[len(classes), prompts, text width], unit rows. A class with fewer prompts is padded with rows of zeros."""
        if self.text is not None and not (self.rows and (self.rows.has("prompts") or self.rows.lost_prompts)):
            return self.text[:, None].clone()  # a cache that keeps no prompts has one feature a class
        return self._extra("prompts")

    def _extra(self, name: str) -> Tensor | None:
        if self.rows is None or not self.rows.has(name):
            self.missed.append(name)
            return None
        return torch.tensor(self.rows.extra(name), dtype=torch.float32, device=self.y.device)

    @property
    def classes_so_far(self) -> int:
        return max(self.old_classes, max(self.classes) + 1)

    def by_class(self, x: Tensor | None = None) -> list[Tensor]:
        """Return the rows of each of `classes`: the task's own, or those of an `x` that was made from them."""
        parts = split_by_class(self.x if x is None else x, self.y, self.classes_so_far)
        return [parts[c] for c in self.classes]

    def weights_of(self, rows: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[rows]

    def new_text(self) -> Tensor:
        """Return the text features of the classes that no earlier task had."""
        assert self.text is not None, "only a method whose `uses_text` is 'always' can count on text"
        return self.text[[place for place, c in enumerate(self.classes) if c >= self.old_classes]]

    def random(self, purpose: str) -> np.random.Generator:
        return random_stream(self.seed, self.number, purpose)


@dataclass(frozen=True)
class DataProfile:
    """What a method's defaults may follow."""

    rows: float  # training rows a class, in the task with the fewest
    width: int  # of the image features
    text_distances: Floats  # [pairs of classes], between unit text features. Empty without text
    zero_shot_error: float | None  # the fraction of training rows that the text mislabels. None unless it is aligned

    @classmethod
    def of(cls, train: Embeddings, rows: float) -> "DataProfile":
        width = train.features.shape[1]
        if train.text is None:
            return cls(rows, width, np.empty(0, np.float32), None)
        text, error = normalize(torch.tensor(train.text, dtype=torch.float32)).numpy(), None
        some_text = text[:: len(text) // _SAMPLE + 1]
        distances = np.sqrt((2 - 2 * some_text @ some_text.T)[np.triu_indices(len(some_text), k=1)].clip(min=0))
        if train.backbone.aligned:
            sample = slice(None, None, len(train.labels) // _SAMPLE + 1)
            is_wrong = (train.features[sample].astype(np.float32) @ text.T).argmax(axis=1) != train.labels[sample]
            error = float(is_wrong.sum() + 1) / (len(is_wrong) + 2)  # Laplace's rule, so never 0
        return cls(rows, width, distances, error)


def random_stream(seed: int, task_number: int, purpose: str) -> np.random.Generator:
    """Return a task's generator for one purpose, so that an ablation leaves the other draws as they were."""
    return np.random.default_rng([seed, task_number, *purpose.encode()])


def split_by_class(x: Tensor, y: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Return the rows of each class from 0 to `classes` - 1."""
    return x[y.argsort(stable=True)].split_with_sizes(y.bincount(minlength=classes).tolist())
