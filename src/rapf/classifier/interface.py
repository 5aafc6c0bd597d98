"""The public `Classifier` and `learn`. torch is imported only when a model learns or predicts."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rapf.cache.embeddings import Cache, Floats
from rapf.classifier.model import (
    Model,
    check_writable,
    locked,
    read_model,
    real_path,
    revision,
    stored_revision,
    write_model,
)
from rapf.classifier.options import Options
from rapf.classifier.outcomes import Lesson, Prediction
from rapf.errors import RapfError
from rapf.files import PathLike, user_path

if TYPE_CHECKING:
    from PIL.Image import Image

    from rapf.classifier.engine import Engine


class Classifier:
    """A classifier to which classes can be added at any time. Its keywords are the options of `rapf learn`."""

    def __init__(self, **options: Any) -> None:
        self._options = Options(**options)
        self._model: Model | None = None
        self._revisions: dict[Path, str] = {}  # of each file, as it was when this last read or wrote it

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """Read and verify a model file."""
        classifier = cls(**options)
        classifier._read(user_path(path))
        return classifier

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, in the order in which they were added."""
        return tuple(c.label for c in self._model.header.classes) if self._model else ()

    @property
    def calibrated(self) -> bool:
        """Whether the method fits its confidences to be probabilities."""
        return self._learned().header.calibrated

    def learn(self, source: PathLike | Cache, *, class_file: PathLike | None = None) -> Lesson:
        """Learn a folder of class folders, or a cache's training rows. After an error, nothing has changed."""
        material = self._engine.gather(self._model, *_paths(source, class_file), scratch=None)
        self._model, lesson = self._engine.learn(self._model, material)
        return lesson

    def predict(
        self, inputs: "PathLike | Image | Iterable[PathLike | Image] | Cache | Floats", *, top: int = 1
    ) -> list[Prediction]:
        """Label images, as paths or PIL's, and folders of them; rows of features; or a cache's test rows."""
        from PIL.Image import Image

        from rapf.cache.imports.stored import as_array

        model = self._learned()
        if top < 1:
            raise RapfError(f"Cannot give the best {top} classes. Give --top 1 or more.")
        if isinstance(inputs, Cache):
            return list(self._engine.predict_rows(model, inputs, top))
        if hasattr(inputs, "__array__") and (rows := as_array(inputs)).dtype.kind not in "OU":
            return list(self._engine.predict_rows(model, rows, top))
        given: list[Any] = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
        if not all(isinstance(source, str | os.PathLike | Image) for source in given):
            raise RapfError("Cannot label these inputs. Give paths, PIL images, a cache, or one array of features.")
        sources = [source if isinstance(source, Image) else user_path(source) for source in given]
        return list(self._engine.predict_sources(model, sources, top))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model atomically. It takes `overwrite` to replace a model other than the one that this read."""
        file, model = user_path(path), self._learned()
        stored_revision(file)
        check_writable(file)
        with locked(file):
            stored, read = stored_revision(file), self._revisions.get(real_path(file))
            if stored not in (None, read) and not overwrite:
                cause = "has changed since it was loaded" if read else "holds a model that this one was not loaded from"
                raise RapfError(
                    f"{file} {cause}, and saving would lose what it has learned. Save to another file, "
                    "use rapf.learn, which adds to the file as it is, or replace it with overwrite=True."
                )
            self._revisions[real_path(file)] = write_model(file, model)

    @cached_property
    def _engine(self) -> "Engine":
        from rapf.classifier.engine import Engine

        return Engine(self._options)

    def _learned(self) -> Model:
        if self._model is None:
            raise RapfError("The classifier has no classes yet. Call its learn first.")
        return self._model

    def _read(self, path: Path) -> None:
        """Take up the model that is at `path` now."""
        if self._model is None or stored_revision(path) != self._revisions.get(real_path(path)):
            self._model = read_model(path)
            self._revisions[real_path(path)] = revision(self._model.header)


def learn(path: PathLike, source: PathLike | Cache, *, class_file: PathLike | None = None, **options: Any) -> Lesson:
    """Create the model file or add to it, as `rapf learn` does. Calls at the same time each keep their update."""
    file, classifier = user_path(path), Classifier(**options)

    def current() -> Model | None:
        if not file.exists():
            return None
        classifier._read(file)
        return classifier._model

    before = current()
    check_writable(file)
    material = classifier._engine.gather(before, *_paths(source, class_file), scratch=real_path(file).parent)
    with locked(file):
        before = current()
        after, lesson = classifier._engine.learn(before, material)
        if after is not before:
            write_model(file, after)
    return lesson


def _paths(source: PathLike | Cache, class_file: PathLike | None) -> tuple[Path | Cache, Path | None]:
    return source if isinstance(source, Cache) else user_path(source), user_path(class_file) if class_file else None
