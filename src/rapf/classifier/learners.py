"""Between a saved model and a live learner: all that a classifier uses of `rapf.incremental`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapf.cache.embeddings import Floats
from rapf.classifier.model import KnownClass, Model, ModelHeader
from rapf.classifier.options import DEFAULT_METHOD, ClassifierOptions
from rapf.devices import pick_device
from rapf.errors import RapfError, reason, some
from rapf.incremental.learner import Learner as Learner
from rapf.incremental.methods import METHODS, create_learner
from rapf.incremental.rows import held_out_rows as held_out_rows

NEED_TEXT = "rapf", "zero-shot", "proof"
IGNORE_TEXT = "ncm", "fecam", "ranpac", "ranpac-star", "joint"  # the rest use text that is aligned

_OF_THE_MACHINE = "precision"  # this parameter is chosen anew wherever the model is opened
_ROWS_AT_ONCE = 2048


def uses_text(method: str, aligned: bool) -> bool:
    return method in NEED_TEXT or (aligned and method not in IGNORE_TEXT)


def method_of(header: ModelHeader | None, options: ClassifierOptions) -> str:
    return header.method if header else options.method or DEFAULT_METHOD


def check_mergeable(method: str, classes: Iterable[KnownClass]) -> None:
    """Refuse more rows of known classes if the method cannot take them."""
    if not METHODS[method].merges and (known := [c.label for c in classes if c.rows]):
        raise RapfError(
            f"The method {method} cannot add images to classes that it knows: {some(known)}. Nothing was learned. "
            "Leave those classes out, or make a model with a method that can: "
            f"{', '.join(name for name, kind in METHODS.items() if kind.merges)}."
        )


def saved_parameters(learner: Learner) -> dict[str, Any]:
    return {name: value for name, value in learner.parameters().items() if name != _OF_THE_MACHINE}


def blank_learner(header: ModelHeader | None, options: ClassifierOptions) -> Learner:
    """Return a learner with the model's settings that has learned nothing. Options that contradict them are refused."""
    device = pick_device(options.device)
    if header is None:
        return create_learner(method_of(header, options), options.params, options.seed or 0, device)
    for flag, given, own in ("method", options.method, header.method), ("seed", options.seed, header.seed):
        if given not in (None, own):
            raise _contradiction(f"--{flag} {own}", f"--{flag} {given}")
    try:
        remembered = create_learner(header.method, header.params, header.seed, device)
    except RapfError as error:
        raise RapfError(f"This rapf cannot run the model, so upgrade it. {error}") from error
    if header.method_version > remembered.version:
        raise RapfError(f"The model was made by a newer version of the method {header.method}. Upgrade rapf.")
    learner = create_learner(header.method, {**header.params, **options.params}, header.seed, device)
    for name, value in saved_parameters(learner).items():
        if value != getattr(remembered, name):
            raise _contradiction(f"{name}={getattr(remembered, name)}", f"--set {name}={value}")
    return learner


def _contradiction(own: str, given: str) -> RapfError:
    return RapfError(f"The model was made with {own}, and that cannot change. Leave out {given}, or use a new file.")


def restored_learner(model: Model, options: ClassifierOptions) -> Learner:
    """Return a learner that goes on from the model, and shares no memory with it."""
    header = model.header
    learner = blank_learner(header, options)
    if not header.classes:
        return learner
    learner.ids, learner.history = [c.id for c in header.classes], [dict(task) for task in header.history]
    try:
        learner.restore({name: torch.tensor(array) for name, array in model.state.items()})
        probe = learner.scores(np.ones((1, header.width), np.float32))
        if probe.shape != (1, len(header.classes)) or not probe.isfinite().all():
            raise ValueError("it does not give a score for each class")
    except (LookupError, ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        raise RapfError(
            f"The model is damaged: its arrays do not fit the method {header.method} ({reason(error)}). "
            "Copy it again, or make it anew."
        ) from error
    return learner


def with_learned(header: ModelHeader, learner: Learner) -> tuple[ModelHeader, Mapping[str, NDArray[Any]]]:
    """Return the header with the learner's history, and its state in types that any machine has."""
    state = {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().contiguous().numpy()
        for name, tensor in learner.state().items()
    }
    if any(np.isnan(array).any() for array in state.values()):
        raise RapfError("Learning gave NaN, so the model was left as it is. Scale the features down.")
    return replace(header, history=tuple(learner.history), method_version=learner.version), state


def log_confidences(learner: Learner, features: Floats) -> Iterator[Tensor]:
    """Yield [rows, classes] logarithms of confidences, a block of rows at a time."""
    for start in range(0, len(features), _ROWS_AT_ONCE):
        rows = np.array(features[start : start + _ROWS_AT_ONCE], np.float32)  # torch wants a writable array
        yield (learner.logit_scale * learner.scores(rows).cpu().double()).log_softmax(dim=1)
