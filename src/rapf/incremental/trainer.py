"""Taking a learner through its tasks. Experiments and classifiers both do it this way."""

import inspect
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging import Logger
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Floats, Integers
from rapf.cache.extras import lacks
from rapf.devices import cpu_fallback
from rapf.errors import RapfError, faults_of, some
from rapf.incremental.learner import Diagnosis, Learner, Learning, Task
from rapf.incremental.methods import Method
from rapf.incremental.parameters import checked_parameters, parameters_of
from rapf.incremental.state import Saved, flatten, rebuild
from rapf.incremental.task import random_stream

if TYPE_CHECKING:
    from rapf.incremental.backbone.inputs import ImageInputs

_ROWS_AT_ONCE = 8192
_GLOBAL_GENERATORS = threading.RLock()


class Trainer:
    """A new learner, and the record of what it is given: its classes, and each task's metrics."""

    def __init__(
        self,
        method: Method,
        params: Mapping[str, object],
        seed: int,
        device: torch.device,
        tasks: int = 0,  # how many it will have, if that is known
        images: "ImageInputs | None" = None,  # for a method on images
    ) -> None:
        self.method, self.seed, self.device, self._tasks, self._images = method, seed, device, tasks, images
        self.ids: list[str] = []  # of the classes so far
        self.history: list[dict[str, float]] = []  # each task's metrics that are single numbers
        self.figures: dict[str, Any] = {}  # all of the last task's
        values = checked_parameters(method.load(), params, method.name)
        with self.calling("__init__"):
            self.learner: Learner = method.load().with_checked(values, seed, device)
        self.params = parameters_of(self.learner)
        self._as_given = {name: repr(getattr(self.learner, name)) for name in self.params}
        self._tools = {  # `__init__` makes these again, so a model need not hold them
            name: value
            for name, value in vars(self.learner).items()
            if inspect.isroutine(value) or isinstance(value, Logger | Path)
        }

    def learn(self, rows: Embeddings, weights: Floats | None = None) -> None:
        """Give the learner these rows as its next task, with their `weights` if it takes those."""
        learn_together({self: rows}, None if weights is None else self._tensor(weights))

    @torch.no_grad()
    def scores(self, features: Floats | Tensor, layers: Floats | Tensor | None = None) -> Tensor:
        """Return [rows, classes so far] scores. The rows' `layers` go to a method that reads them.

        For a method on images, give what `images_of` returns in place of the features.
        """
        on_images = self.learner.inputs == "images"
        given: list[Any] = [features if on_images else self._inputs(features, layers)]
        if self.learner.takes_layers and not on_images:
            given.append(None if layers is None else self._tensor(layers))
        with self.calling("scores"):
            scores = torch.as_tensor(self.learner.score_images(*given) if on_images else self.learner.scores(*given))
        if scores.shape != (len(features), len(self.ids)):
            raise RapfError(
                f"{self.method}.scores returned the shape {tuple(scores.shape)} for {len(features)} rows and "
                f"{len(self.ids)} classes. Return a column for each class so far, in the order of their arrival."
            )
        if scores.isnan().any():
            raise RapfError(
                f"{self.method}.scores returned NaN. Look for a division by 0, or for a loss that diverged."
            )
        return scores

    def answer(self, features: Floats | Tensor, layers: Floats | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's class, and the confidence in it."""
        classes, confidences = [], []
        for start in range(0, len(features), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            scores = self.scores(features[block], None if layers is None else layers[block])
            classes.append(scores.argmax(dim=1))
            logits = (self.learner.logit_scale * scores.float()).nan_to_num()  # a score may be infinite
            confidences.append(logits.softmax(dim=1).amax(dim=1))
        return torch.cat(classes), torch.cat(confidences)

    def predict(self, features: Floats | Tensor, layers: Floats | Tensor | None = None) -> Tensor:
        """Return each row's class."""
        return self.answer(features, layers)[0]

    @property
    def reads_layers(self) -> bool:
        return self.learner.inputs == "layers" or self.learner.takes_layers

    def images_of(self, rows: Embeddings) -> Tensor:
        """Return the rows' images. They stand in for a tensor of rows, and are sliced as one is."""
        if self._images is None:
            raise RapfError(f"{self.method} trains on images, so it makes no model. Use it in `rapf run` or `sweep`.")
        return cast(Tensor, self._images.images(rows))

    def _inputs(self, features: Floats | Tensor, layers: Floats | Tensor | None) -> Tensor:
        """Return the rows as the method's `x`."""
        if self.learner.inputs == "features":
            return self._tensor(features)
        if layers is None:
            raise RapfError(f"{self.method} reads layers, and the cache {lacks('layers')}")
        return self._tensor(layers)

    @torch.no_grad()
    def label_by_text(self, rows: Embeddings) -> Integers:
        """Return the classes of another dataset's rows, from that dataset's text features."""
        assert rows.text is not None
        text, answers = normalize(self._tensor(rows.text)), []
        for start in range(0, len(rows.labels), _ROWS_AT_ONCE):
            x = self._tensor(rows.features[start : start + _ROWS_AT_ONCE])
            with self.calling("text_scores"):
                scores = self.learner.text_scores(x, text)
            if scores is None and not rows.backbone.aligned:
                raise RapfError(
                    f"{self.method} does not map images to text, and these features do not share the text's space. "
                    "Leave out --also-score, or use features of a CLIP model."
                )
            answers.append((normalize(x) @ text.T if scores is None else scores).argmax(dim=1))
        return torch.cat(answers).cpu().numpy()

    def diagnosis(self) -> Diagnosis:
        return self.learner.diagnose(self.history)

    def state(self) -> dict[str, Any]:
        """Return what the learner has learned. A parameter is part of that only if learning has changed it."""
        state = {}
        for name, value in self.learner.state().items():
            is_as_given = name in self._as_given and repr(value) == self._as_given[name]
            is_tool = name in self._tools and value is self._tools[name]
            if not is_as_given and not is_tool:
                state[name] = value
        return state

    def save(self) -> Saved:
        """Return the state as arrays and JSON. With `ids` and `history`, it is enough to go on from."""
        if self.method.source is None and not self._images:  # a built-in method's state is named tensors
            return Saved({name: tensor.numpy(force=True).copy() for name, tensor in self.state().items()}, None)
        return flatten(self.state(), self._nameable())

    def restore(self, saved: Saved, ids: Sequence[str], history: Sequence[Mapping[str, float]]) -> None:
        """Go on from where another trainer of this method and these parameters had come to."""
        self.ids, self.history = list(ids), [dict(metrics) for metrics in history]
        with self.calling("restore"):
            self.learner.restore(rebuild(saved, self._nameable(), self.device))

    def task_of(self, rows: Embeddings, copy: bool = True) -> Task:
        """Return the rows as the next task. New classes are numbered after the known ones."""
        numbers = {class_id: number for number, class_id in enumerate(dict.fromkeys([*self.ids, *rows.ids]))}
        classes = [numbers[class_id] for class_id in rows.ids]
        if not self.learner.merges and (again := [name for name in rows.ids if numbers[name] < len(self.ids)]):
            raise RapfError(
                f"This method cannot add rows to the classes that it knows: {some(again)}. "
                "Leave those classes out, or use a method that can, such as gda."
            )
        if self.learner.uses_text == "always" and rows.text is None:
            raise RapfError(
                "This method needs text features, and the cache has none. "
                "Extract it with --text-model, import the file with a text array, or use --method ncm."
            )
        if self.learner.inputs == "images":
            x = self.images_of(rows)
        elif copy or self.learner.inputs != "features":
            x = self._inputs(rows.features, rows.layers if self.learner.inputs == "layers" else None)
        else:
            x = torch.as_tensor(rows.features, device=self.device).float()
        return Task(
            x=x,
            y=torch.as_tensor(np.array(classes)[rows.labels], device=self.device),
            classes=classes,
            names=list(rows.names),
            text=None if rows.text is None else normalize(self._tensor(rows.text)),
            number=len(self.history),
            old_classes=len(self.ids),
            aligned=rows.backbone.aligned and rows.text is not None,
            seed=self.seed,
            rows=rows,
            tasks=self._tasks,
            pretrained=self._images.pretrained if self._images else None,
        )

    def record(self, rows: Embeddings, task: Task) -> None:
        """Note that the learner has had these rows."""
        self.ids = list(dict.fromkeys([*self.ids, *rows.ids]))
        self.figures = {
            name: value.item() if isinstance(value, Tensor | np.generic) and value.ndim == 0 else value
            for name, value in task.figures.items()
        }
        self.history.append({name: value for name, value in self.figures.items() if isinstance(value, int | float)})

    @contextmanager
    def calling(self, step: str) -> Iterator[None]:
        """Surround a call of the method's code.

        A user's code may draw from the global generators. They are seeded for the call, so that a run can be repeated,
        and then put back as they were.
        """
        with faults_of(f"{self.method}.{step}"), cpu_fallback(self.device):
            if self.method.source is None:
                yield
                return
            self.method.load()
            seed = int(random_stream(self.seed, len(self.history), step).integers(2**32))
            with _GLOBAL_GENERATORS, torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                numpy_state, python_state = np.random.get_state(), random.getstate()
                for set_seed in torch.manual_seed, np.random.seed, random.seed:
                    set_seed(seed)
                try:
                    yield
                finally:
                    np.random.set_state(numpy_state)
                    random.setstate(python_state)

    def _nameable(self) -> dict[str, Any]:
        """Return the classes and functions that a saved state may name: the user's, and those that its parents use."""
        parents = [kind for kind in type(self.learner).__mro__ if kind.__module__.startswith("rapf.")]
        used = [value for kind in parents for value in vars(sys.modules[kind.__module__]).values()]
        built_in = [kind for kind in used if isinstance(kind, type) and kind.__module__.startswith("rapf.incremental.")]
        of_images = self._images.nameable() if self._images else {}
        return of_images | {kind.__name__: kind for kind in built_in} | self.method.classes

    def _tensor(self, array: Floats | Tensor) -> Tensor:
        """Return a float32 copy on the device, which the learner may keep or change."""
        if isinstance(array, Tensor):
            return array.to(self.device, torch.float32, copy=True)
        return torch.tensor(array, dtype=torch.float32, device=self.device)


@contextmanager
def _naming_missed(method: Method, task: Task) -> Iterator[None]:
    """A method that fails on the None of `task.views`, say, needs another cache and not a traceback."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        if task.missed and "NoneType" in str(error):
            name = task.missed[-1]
            raise RapfError(f"{method} reads task.{name}, and the cache {lacks(name)}") from error
        raise


@torch.inference_mode(False)
@torch.enable_grad()
def learn_together(
    rows_of: Mapping[Trainer, Embeddings], weights: Tensor | None = None, precomputed: object = None
) -> None:
    """Give learners of one method their next tasks. Those that get the same rows must have had the same tasks."""
    together: dict[Trainer, Learning] = {}
    tasks: dict[Embeddings, Task] = {}
    for trainer, rows in rows_of.items():
        if trainer.learner.learns_together:
            shared = tasks[rows] = tasks.get(rows) or trainer.task_of(rows, copy=False)  # it only reads them
            task = replace(shared, seed=trainer.seed, figures={}, weights=weights, precomputed=precomputed)
            together[trainer] = Learning(trainer.learner, task, trainer.calling)
        else:
            task = replace(trainer.task_of(rows), weights=weights, precomputed=precomputed)
            with _naming_missed(trainer.method, task), trainer.calling("learn"):
                trainer.learner.learn(task)
            trainer.record(rows, task)
    if together:
        first = next(iter(together))
        with cpu_fallback(first.device):
            first.learner.learn_many(list(together.values()))
    for trainer, learning in together.items():
        trainer.record(rows_of[trainer], learning.task)
