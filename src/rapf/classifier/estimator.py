"""A scikit-learn estimator over any of the methods. It needs the `sklearn` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from rapf.cache.embeddings import Backbone, Embeddings, Floats, Integers
from rapf.cache.extras import Extra
from rapf.classifier.learners import first_trainer, given_text, log_confidences
from rapf.classifier.options import DEFAULT_METHOD, ClassifierOptions, explaining_memory
from rapf.errors import RapfError, is_out_of_memory, missing_extra, some
from rapf.extract.imports.stored import as_array
from rapf.incremental.learner import Learner
from rapf.incremental.trainer import Trainer

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets, unique_labels
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise missing_extra("rapf.Estimator", "sklearn") from error


class Estimator(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Each call of `partial_fit` is a task, and may bring classes that were never announced.

    `text` maps each label to its text feature. `aligned` says that those share the rows' space.
    If `layers` names some, a row of X is its features and then each of those layers, `layer_width` numbers each.
    """

    def __init__(
        self,
        method: str | type[Learner] = DEFAULT_METHOD,
        *,
        params: Mapping[str, object] | None = None,
        text: Mapping[Any, ArrayLike] | None = None,
        aligned: bool = False,
        layers: Sequence[str] = (),
        layer_width: int = 0,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self.method, self.params, self.text, self.aligned = method, params, text, aligned
        self.layers, self.layer_width, self.seed, self.device = layers, layer_width, seed, device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Forget everything, and learn these rows as the first task."""
        with self._restored_on_error():
            self.__dict__.pop("classes_", None)
            return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn one more task. A class in `classes` has probability 0 until it has rows.

        A row counts as `sample_weight` rows. After an error, nothing has changed.
        """
        with self._restored_on_error() as before:
            if hasattr(self, "classes_"):
                before["_trainer"] = _backup(self._trainer)
            self._learn(X, y, classes, sample_weight)
        return self

    @contextmanager
    def _restored_on_error(self) -> Iterator[dict[str, Any]]:
        """Yield the attributes that an error brings back."""
        before = dict(vars(self))
        try:
            with explaining_memory():
                yield before
        except BaseException:
            self.__dict__ = before
            raise

    def _learn(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None, sample_weight: ArrayLike | None) -> None:
        first = not hasattr(self, "classes_")
        X, y = _plain(X), _plain(y)
        rows, targets = validate_data(self, X, y, reset=first, dtype=np.float32, order="C", force_writeable=True)
        check_classification_targets(targets)
        weights = _checked_weights(sample_weight, len(rows))
        others = [np.asarray(more) for more in (classes, getattr(self, "classes_", None)) if more is not None]
        every = unique_labels(targets, *others) if others else np.unique(targets)
        if first:
            options = ClassifierOptions(method=self.method, params=self.params, seed=self.seed, device=self.device)
            self._trainer, self._numbers = first_trainer(options), dict[Any, int]()
        if not weights.all():
            rows, targets, weights = (each[weights > 0] for each in (rows, targets, weights))
        present, labels = np.unique(targets, return_inverse=True)
        rows, labels, row_weights = self._weighted(rows, labels, weights)
        arrivals = dict.fromkeys([*self._numbers, *present.tolist()])
        numbers = {label: number for number, label in enumerate(arrivals)}
        features, layers = self._split(rows)
        ids = tuple(str(numbers[label]) for label in present.tolist())
        text = self._text(present.tolist(), features.shape[1])
        backbone = Backbone("imported", aligned=self.aligned and text is not None)
        extras = {} if layers is None else {"layers": Extra.of(layers)}
        task = Embeddings(features, labels.astype(np.int64), ids, ids, text, backbone, extras, tuple(self.layers))
        if first:  # again, since its defaults may follow the task
            self._trainer = first_trainer(options, task)
        self._trainer.learn(task, row_weights)
        self._numbers, self.classes_ = numbers, every

    @explaining_memory()
    def predict_log_proba(self, X: ArrayLike) -> Floats:
        """Return the logarithms of `predict_proba`, which stay finite where a confidence rounds to 0."""
        check_is_fitted(self, "classes_")
        rows = validate_data(self, _plain(X), reset=False, dtype=np.float32)
        columns = {label: column for column, label in enumerate(self.classes_.tolist())}
        logs = np.full((len(rows), len(columns)), -np.inf)
        logs[:, [columns[label] for label in self._numbers]] = torch.cat(
            list(log_confidences(self._trainer, *self._split(rows)))
        )
        return logs

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return [rows, classes] confidences, in the order of `classes_`. `auto` and `wide` calibrate them."""
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return `predict_log_proba`, or with two classes the [rows] log-odds of the second."""
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        best = self.predict_proba(X).argmax(axis=1)
        labels: NDArray[Any] = self.classes_[best]
        return labels

    def _split(self, rows: Floats) -> tuple[Floats, Floats | None]:
        """Return the rows' features, and their [rows, layers, layer_width] layers."""
        trainer = self._trainer
        if not len(self.layers) and trainer.learner.inputs == "features":
            return rows, None
        if not trainer.reads_layers:
            raise RapfError(f"The method {trainer.method} reads no layers. Leave them out, of X too.")
        width = rows.shape[1] - len(self.layers) * self.layer_width
        least = 1 if trainer.learner.inputs == "features" else 0
        if isinstance(self.layers, str) or not least <= width < rows.shape[1]:
            raise RapfError(
                f"The method {trainer.method} reads layers, and they cannot be found in the {rows.shape[1]:,} columns "
                "of X. Give each row's features and then its layers, side by side, and name those, as in "
                "layers=['cls10', 'cls12'], layer_width=768."
            )
        return rows[:, :width], rows[:, width:].reshape(len(rows), len(self.layers), self.layer_width)

    def _weighted(self, rows: Floats, labels: Integers, weights: Floats) -> tuple[Floats, Integers, Floats | None]:
        """Return the rows, labels and weights that the method is given. None means a weight of 1 for each."""
        if self._trainer.learner.takes_weights:
            # Equal rows become one, so that none is held out while its copy is learned.
            first, kind = _equal_rows(rows, labels)
            if len(first) < len(rows) or (weights != 1).any():
                return rows[first], labels[first], np.bincount(kind, weights).astype(np.float32)
        elif (weights != 1).any():
            if (weights % 1).any():
                raise RapfError(
                    f"The method {self._trainer.method} cannot weight rows, and can only repeat them. "
                    "Give whole numbers as sample_weight, or use auto, gda or ncm."
                )
            return rows.repeat(weights.astype(int), axis=0), labels.repeat(weights.astype(int)), None
        return rows, labels, None

    def _text(self, labels: list[Any], width: int) -> Floats | None:
        if self.text is None and self._trainer.learner.uses_text != "always":
            return None
        known = {} if self.text is None else self.text
        if not isinstance(known, Mapping):
            raise RapfError(
                "text does not say which feature is which label's. Give a dict, such as text=dict(zip(labels, rows))."
            )
        if missing := [label for label in labels if label not in known]:
            raise RapfError(f"There is no text feature for {some(missing)}. Give text={{label: feature, ...}}.")
        return given_text({label: known[label] for label in labels}, width if self.aligned else None)


def _backup(trainer: Trainer) -> Trainer:
    """Return a copy, since a method may learn in place. If it cannot be copied, return the trainer itself."""
    try:
        return deepcopy(trainer)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return trainer


def _checked_weights(given: ArrayLike | None, rows: int) -> Floats:
    if given is None:
        return np.ones(rows)
    weights: Floats = check_array(_plain(given), ensure_2d=False, dtype=np.float32, input_name="sample_weight")
    if weights.shape != (rows,) or weights.min() < 0 or not weights.any():
        raise ValueError(f"Give a sample_weight for each of the {rows:,} rows: none below zero, and some above.")
    return weights


def _equal_rows(rows: Floats, labels: Integers) -> tuple[Integers, Integers]:
    """Return the place of one of each distinct row and label, in an order of their own, and which of them each is."""
    labelled = np.column_stack([rows.view(np.int32), labels.astype(np.int32)])
    as_bytes = labelled.view(f"V{labelled[0].nbytes}")[:, 0]  # far quicker to sort than rows of numbers
    _, first, kind = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first, kind


def _plain(value: Any) -> Any:
    """scikit-learn cannot read a tensor that has a gradient, is in bfloat16, or lies on a GPU."""
    return as_array(value) if isinstance(value, torch.Tensor) else value
