"""The public `Classifier` and `learn`. torch is imported only when a model learns or predicts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rapf.cache.embeddings import Cache, Floats
from rapf.classifier.memory import explaining_memory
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
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.outcomes import Forgotten, Lesson, Prediction, Score
from rapf.classifier.undo import last_change, undone, without_undo
from rapf.errors import RapfError
from rapf.files import PathLike, user_path

if TYPE_CHECKING:
    from rapf.classifier.encoders import EncoderLoader
    from rapf.classifier.naming import Names
    from rapf.classifier.prediction import Predictor
    from rapf.classifier.training_data import Source, TrainingData
    from rapf.extract.images import GivenImage, ImageSet


class Classifier:
    """A classifier to which classes can be added at any time. Its keywords are the options of `rapf learn`."""

    def __init__(self, **options: Any) -> None:
        self._options = ClassifierOptions(**options)
        self._model: Model | None = None
        self._predictor: Predictor | None = None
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
        """Whether held-out images back the confidences as probabilities."""
        return self._learned().header.calibrated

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
        return self._update(self._training_data(source, labels, classes, class_file, None, relabel), relabel, dry_run)

    @explaining_memory()
    def predict(
        self, inputs: "GivenImage | Iterable[GivenImage] | Cache | Floats", *, top: int = 1, reject: float | None = None
    ) -> list[Prediction]:
        """Label images, as paths, bytes or PIL's, and folders of them; rows of features; or a cache's test rows.

        With `reject`, about that share of the known classes' images get no `label`, and so do any as unfamiliar.
        """
        from rapf.classifier.prediction import Predictor

        if self._predictor is None or self._predictor.model is not self._model:
            self._predictor = Predictor(self._learned(), self._options, self._loader)
        return self._predictor.predict(inputs, top, reject or 0)

    @explaining_memory()
    def evaluate(
        self, source: "Source", labels: Iterable[Any] | None = None, *, class_file: PathLike | None = None
    ) -> Score:
        """Score the model on any source that `learn` takes: on its test part, if it has one."""
        from rapf.classifier.evaluation import score
        from rapf.classifier.training_data import read_source

        model, read = self._learned(), read_source(source, labels)
        if not isinstance(read, Path | Cache):
            read = replace(read, train=read.test or read.train, test=[])
        return score(model, self._encoded(read, class_file, only_new=False), self._options)

    @explaining_memory()
    def forget(
        self, source: "Source | GivenImage | None" = None, *, classes: str | int | Iterable[str | int] = ()
    ) -> Forgotten:
        """Take out what was learned from a source or from some images, and whole classes, by their labels."""
        from rapf.classifier.corrections import forget
        from rapf.classifier.training_data import read_unlabelled

        model, data = self._learned(), None
        several = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
        labels = [str(label) for label in several]
        if source is None and not labels:
            raise RapfError("There is nothing to forget. Give the images, or name a class with --class.")
        if source is not None:
            read = read_unlabelled(source)
            data = self._encoded(read if isinstance(read, Path | Cache) else replace(read, test=[]), only_new=False)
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
        change = last_change(self._learned())
        self._model = undone(self._learned())
        return change.what

    def discard_undo(self) -> None:
        """Erase what the model keeps from before its last change."""
        self._model = without_undo(self._learned())

    @explaining_memory()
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

    @explaining_memory()
    def export(self, path: PathLike) -> None:
        """Write the encoder and the head as one ONNX file, which needs neither rapf nor torch to run."""
        from rapf.classifier.export.onnx_file import export_model

        export_model(self._learned(), self._options, user_path(path))

    @cached_property
    def _loader(self) -> "EncoderLoader":
        from rapf.classifier.encoders import EncoderLoader

        return EncoderLoader(self._options.encoder)

    @explaining_memory()
    def _training_data(
        self,
        source: "Source | None",
        labels: Iterable[Any] | None,
        names: "Names | None",
        class_file: PathLike | None,
        scratch: Path | None,
        relabel: bool,
    ) -> "TrainingData | Names":
        """Do the slow part of learning, which needs no lock: read a cache, or encode the images."""
        from rapf.classifier.learning import check_options
        from rapf.classifier.training_data import read_source

        check_options(self._model, self._options)
        if names is not None:
            if source is not None or labels is not None or class_file or relabel:
                raise RapfError("--class adds a class by its name alone. Give the images in a lesson of their own.")
            return names
        if source is None:
            raise RapfError("There is nothing to learn. Give a folder, a table or a cache, or a name with --class.")
        return self._encoded(read_source(source, labels), class_file, scratch, only_new=not relabel)

    def _encoded(
        self,
        read: "ImageSet | Cache | Path",
        class_file: PathLike | None = None,
        scratch: Path | None = None,
        *,
        only_new: bool,
    ) -> "TrainingData":
        from rapf.classifier.training_data import from_cache, from_images

        class_file = user_path(class_file) if class_file else None
        if isinstance(read, Path | Cache):
            return from_cache(read, class_file)
        return from_images(read, class_file, self._model, self._options, self._loader, scratch, only_new)

    @explaining_memory()
    def _update(self, data: "TrainingData | Names", relabel: bool, dry_run: bool) -> Lesson:
        from rapf.classifier.learning import update
        from rapf.classifier.naming import add_names
        from rapf.classifier.training_data import TrainingData

        if isinstance(data, TrainingData):
            model, lesson = update(self._model, data, self._options, self._loader, relabel)
        else:
            model, lesson = add_names(self._model, data, self._options, self._loader)
        if not dry_run:
            self._model = model
        labels = tuple(c.label for c in model.header.classes)
        return replace(lesson, method=model.header.method, labels=labels, calibrated=model.header.calibrated)

    def _learned(self) -> Model:
        if self._model is None:
            raise RapfError("The classifier has no classes yet. Call its learn first.")
        return self._model

    @explaining_memory()
    def _read(self, path: Path) -> None:
        """Take up the model that is at `path` now."""
        if self._model is None or stored_revision(path) != self._revisions.get(real_path(path)):
            self._model = read_model(path)
            self._revisions[real_path(path)] = revision(self._model.header)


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
    file, classifier = user_path(path), Classifier(**options)

    def current() -> Model | None:
        if file.exists():
            classifier._read(file)
        else:
            classifier._model = None
        return classifier._model

    current()
    if dry_run:
        return classifier.learn(source, labels, classes=classes, class_file=class_file, relabel=relabel, dry_run=True)
    check_writable(file)
    data = classifier._training_data(source, labels, classes, class_file, real_path(file).parent, relabel)
    with locked(file):
        before = current()
        lesson = classifier._update(data, relabel, dry_run=False)
        if classifier._model is not before:
            write_model(file, classifier._learned())
    return lesson


@contextmanager
def editing(path: PathLike, **options: Any) -> Iterator[Classifier]:
    """Yield the file's classifier under its lock, and write it back if the block succeeds."""
    file = user_path(path)
    classifier = Classifier.load(file, **options)
    check_writable(file)
    with locked(file), explaining_memory():
        classifier._read(file)
        yield classifier
        write_model(file, classifier._learned())
