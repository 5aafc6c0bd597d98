"""The public `Classifier` and `learn`. torch is imported only when a model learns or predicts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rapf.cache.embeddings import Cache, Floats
from rapf.classifier.model import (
    Model,
    check_writable,
    locked,
    read_model,
    real_path,
    stored_revision,
    write_model,
)
from rapf.classifier.options import ClassifierOptions, explaining_memory
from rapf.classifier.outcomes import Forgotten, Lesson, Prediction, Score
from rapf.errors import RapfError
from rapf.files import PathLike, user_path

if TYPE_CHECKING:
    from rapf.classifier.learning import Names
    from rapf.classifier.prediction import Predictor
    from rapf.classifier.sources import Source
    from rapf.extract.images import GivenImage


class Classifier:
    """A classifier to which classes can be added at any time. Its keywords are the options of `rapf learn`."""

    def __init__(self, **options: Any) -> None:
        self._options = ClassifierOptions(**options)
        self._model: Model | None = None
        self._predictor: Predictor | None = None
        self._revisions: dict[Path, bytes | None] = {}  # of each file, as it was when this last read or wrote it

    @classmethod
    @explaining_memory()
    def load(cls, path: PathLike, **options: Any) -> Self:
        """Read and verify a model file."""
        classifier, file = cls(**options), user_path(path)
        classifier._revisions[real_path(file)] = stored_revision(file)
        classifier._model = read_model(file)
        return classifier

    @classmethod
    @contextmanager
    def editing(cls, path: PathLike, **options: Any) -> Iterator[Self]:
        """Yield the file's classifier under its lock, and write it back if the block succeeds."""
        file = user_path(path)
        if stored_revision(file) is None:
            read_model(file)  # which says that there is none, before the lock makes a folder for it
        check_writable(file)
        with locked(file), explaining_memory():
            yield (classifier := cls.load(file, **options))
            write_model(file, classifier._learned())

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, in the order in which they were added."""
        return tuple(c.label for c in self._model.header.classes) if self._model else ()

    @property
    def calibrated(self) -> bool:
        """Whether held-out images back the confidences as probabilities."""
        return self._learned().header.calibrated

    @explaining_memory()
    def learn(
        self,
        source: "Source | None" = None,
        labels: Iterable[Any] | None = None,
        *,
        classes: "Names | None" = None,
        class_file: PathLike | None = None,
        relabel: bool = False,
        dry_run: bool = False,
    ) -> Lesson:
        """Learn a folder, a table, a cache, or images with their `labels`. After an error, nothing has changed.

        `relabel` moves images that are known under another class. `dry_run` only says what would happen.
        `classes`, in place of a source, adds classes by their names alone.
        """
        from rapf.classifier.learning import learn_task, read_task

        task = read_task(self._model, self._options, source, labels, classes, class_file, relabel)
        model, lesson = learn_task(self._model, task, self._options, relabel)
        if not dry_run:
            self._model = model
        return lesson

    @explaining_memory()
    def predict(
        self, inputs: "GivenImage | Iterable[GivenImage] | Cache | Floats", *, top: int = 1, reject: float | None = None
    ) -> list[Prediction]:
        """Label images, as paths, bytes or PIL's, and folders of them; rows of features; or a cache's test rows.

        With `reject`, about that fraction of the known classes' images get no `label`, and so do any as unfamiliar.
        """
        return self._live().predict(inputs, top, reject or 0)

    @explaining_memory()
    def evaluate(
        self, source: "Source", labels: Iterable[Any] | None = None, *, class_file: PathLike | None = None
    ) -> Score:
        """Score the model on any source that `learn` takes: on its test part, if it has one."""
        from rapf.classifier.sources import read_source, training_data

        live, read = self._live(), read_source(source, labels)
        if not isinstance(read, Cache):
            read = replace(read, train=read.test or read.train, test=[])
        return live.score(training_data(read, live.model, self._options, class_file))

    @explaining_memory()
    def forget(
        self, source: "Source | GivenImage | None" = None, *, classes: str | int | Iterable[str | int] = ()
    ) -> Forgotten:
        """Take out what was learned from a source or from some images, and whole classes, by their labels."""
        from rapf.classifier.corrections import forget
        from rapf.classifier.sources import read_unlabelled, training_data

        model, data = self._learned(), None
        several = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
        labels = [str(label) for label in several]
        if source is None and not labels:
            raise RapfError("There is nothing to forget. Give the images, or name a class with --class.")
        if source is not None:
            read = read_unlabelled(source)
            data = training_data(read if isinstance(read, Cache) else replace(read, test=[]), model, self._options)
        self._model, forgotten = forget(model, data, labels, self._options)
        return forgotten

    @explaining_memory()
    def rename(self, old: str, new: str, *, merge: bool = False) -> None:
        """Give a class another label or, with `merge`, make it part of the class `new`."""
        from rapf.classifier.corrections import rename

        self._model = rename(self._learned(), str(old), str(new), merge, self._options)

    @explaining_memory()
    def undo(self) -> str:
        """Take back the last `learn`, `forget` or `rename`, and say what that was."""
        change, self._model = self._learned().header.last_change, self._learned().undone()
        assert change is not None
        return change.what

    def discard_undo(self) -> None:
        """Erase what the model keeps from before its last change."""
        self._model = self._learned().without_undo()

    @explaining_memory()
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model atomically. It takes `overwrite` to replace a model other than the one that this read."""
        file, model = user_path(path), self._learned()
        stored_revision(file)  # which refuses a file that is no model, before a lock is put beside it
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

    @explaining_memory()
    def export(self, path: PathLike) -> None:
        """Write the encoder and the head as one ONNX file, which needs neither rapf nor torch to run."""
        from rapf.classifier.export import export_model

        export_model(self._learned(), self._options, user_path(path))

    def _learned(self) -> Model:
        if self._model is None:
            raise RapfError("The classifier has no classes yet. Call its learn first.")
        return self._model

    def _live(self) -> "Predictor":
        from rapf.classifier.prediction import Predictor

        if self._predictor is None or self._predictor.model is not self._model:
            self._predictor = Predictor(self._learned(), self._options)
        return self._predictor


@explaining_memory()
def learn(
    path: PathLike,
    source: "Source | None" = None,
    labels: Iterable[Any] | None = None,
    *,
    classes: "Names | None" = None,
    class_file: PathLike | None = None,
    relabel: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> Lesson:
    """Create the model file or add to it, as `rapf learn` does. Calls at the same time each keep their update."""
    from rapf.classifier.learning import learn_task, read_task

    file, chosen = user_path(path), ClassifierOptions(**options)
    revision = stored_revision(file)
    model = read_model(file) if revision else None
    if dry_run:
        task = read_task(model, chosen, source, labels, classes, class_file, relabel)
        return learn_task(model, task, chosen, relabel)[1]
    check_writable(file)
    task = read_task(model, chosen, source, labels, classes, class_file, relabel, scratch=real_path(file).parent)
    with locked(file):
        if (now := stored_revision(file)) != revision:
            model = read_model(file) if now else None
        after, lesson = learn_task(model, task, chosen, relabel)
        if after is not model:
            write_model(file, after)
    return lesson
