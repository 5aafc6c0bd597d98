"""A model's learner: made new, restored from the model's arrays, and saved into them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Floats, check_finite, check_told_apart
from rapf.classifier.layers import made_up_rows
from rapf.classifier.model import KnownClass, Model, ModelHeader, Seen, blank_model
from rapf.classifier.options import DEFAULT_METHOD, ClassifierOptions
from rapf.devices import pick_device
from rapf.errors import RapfError, is_out_of_memory, reason, some
from rapf.extract.imports.stored import as_array
from rapf.extract.options import EncoderOptions
from rapf.incremental.learner import DataProfile, Learner
from rapf.incremental.methods import METHODS, Method, find_method
from rapf.incremental.state import Saved
from rapf.incremental.trainer import Trainer
from rapf.terminal import log

_ROWS_AT_ONCE = 2048
_LATER_ROWS = 100  # a class: defaults never count on more, since a model's later tasks may be smaller than its first


def method_of(header: ModelHeader | None, options: ClassifierOptions) -> Method:
    """Return the model's method. A user's own must be given again: no code is imported on a file's word."""
    given = options.method
    if given and given.load().inputs not in ("features", "layers"):
        raise RapfError(
            f"The method {given} trains on images, and a model holds only a method on a frozen encoder's features. "
            f"Measure it with `rapf run`, without --out-model, or make the model with --method {DEFAULT_METHOD}."
        )
    if header is None:
        return given or find_method(DEFAULT_METHOD)
    if given and given.name != header.method:
        raise _contradiction(f"--method {header.method}", f"--method {given}")
    if given or (header.method in METHODS and header.method_source is None):
        return given or find_method(header.method)
    if header.method_source is None:
        raise RapfError(f"This rapf cannot run the model, so upgrade it. There is no method '{header.method[:80]}'.")
    raise RapfError(
        f"The model was made with the method {header.method_source[:200]}, and opening a model never runs code that "
        "it names. Give the class again, with --method FILE.py:Class or, in Python, method=Class."
    )


def able_methods(can: Callable[[type[Learner]], bool]) -> str:
    """List the built-in methods that can do something, for a message."""
    return ", ".join(name for name in METHODS if can(find_method(name).load()))


def uses_text(options: ClassifierOptions, aligned: bool, at_hand: bool) -> bool:
    """Say whether a new model gets text features: `aligned` ones, or others that are `at_hand` or can be made."""
    wanted = method_of(None, options).load().uses_text
    return {"always": True, "optional": aligned or at_hand, "aligned": aligned, "never": False}[wanted]


def given_text(features: Mapping[Any, Any], width: int | None) -> Floats:
    """Return the text features that a user gives for each class. Without a `width`, the first one sets it."""
    rows = [as_array(feature) for feature in features.values()]
    width = width or rows[0].size
    if any(row.shape != (width,) or row.dtype.kind not in "fiu" or not row.any() for row in rows):
        raise RapfError(f"A text feature must be {width} numbers, not all 0. Give each class such a row.")
    text = np.array(rows, np.float32)
    check_finite(text, "text features")
    unit = normalize(torch.tensor(text)).numpy()
    check_told_apart(tuple(map(str, features)), unit, "The method", "Give each class its own.")
    return text


def check_mergeable(method: Method, classes: Iterable[KnownClass]) -> None:
    """Refuse more rows of known classes if the method cannot take them."""
    if not method.load().merges and (known := [c.label for c in classes if c.rows]):
        raise RapfError(
            f"The method {method} cannot add images to classes that it knows: {some(known)}. Nothing was learned. "
            f"Leave those classes out, or make a model with a method that can: {able_methods(lambda m: m.merges)}."
        )


def _given_params(method: Method, options: ClassifierOptions) -> dict[str, object]:
    return {name.removeprefix(f"{method}."): value for name, value in options.params.items()}


def _saved_params(trainer: Trainer) -> dict[str, Any]:
    return {name: value for name, value in trainer.params.items() if name not in trainer.learner.machine_parameters}


def first_trainer(options: ClassifierOptions, task: Embeddings | None = None) -> Trainer:
    """Return a new model's learner. Its defaults may follow its first task."""
    method = method_of(None, options)
    params = _given_params(method, options)
    if task is not None:
        counts = task.counts()
        rows = min(float(np.median(counts[counts > 0])), _LATER_ROWS)
        if defaults := method.defaults(DataProfile.of(task, rows), params):
            log.info("Defaults that follow the data: %s.", ", ".join(f"{k}={v}" for k, v in defaults.items()))
        params = defaults | params
    trainer = Trainer(method, params, options.seed or 0, pick_device(options.device))
    if options.layers and not trainer.reads_layers:
        able = able_methods(lambda kind: kind.inputs == "layers" or kind.takes_layers)
        raise RapfError(f"The method {method} reads no layers. Leave out --layers, or use one that does: {able}.")
    if options.layers == () and trainer.learner.inputs == "layers":
        raise RapfError(f"The method {method} cannot do without layers. Leave out --layers, or name some.")
    return trainer


def first_model(trainer: Trainer, like: Embeddings, encoder: EncoderOptions | None) -> Model:
    """Return a model with the trainer's settings that has learned nothing. It takes rows and text `like` these."""
    layers = like.layers if trainer.reads_layers else None
    header = ModelHeader(
        method=trainer.method.name,
        method_version=trainer.learner.version,
        method_source=trainer.method.source,
        params=_saved_params(trainer),
        seed=trainer.seed,
        keeps_rows=trainer.learner.keeps_rows,
        backbone=like.backbone,
        width=like.features.shape[1],
        text_width=None if like.text is None else like.text.shape[1],
        encoder=encoder,
        layer_names=() if layers is None else like.layer_names,
        layer_width=None if layers is None else layers.shape[2],
    )
    return blank_model(header)


def blank_trainer(header: ModelHeader, options: ClassifierOptions) -> Trainer:
    """Return a learner with the model's settings that has learned nothing. Options that contradict them are refused."""
    device, method = pick_device(options.device), method_of(header, options)
    if options.seed not in (None, header.seed):
        raise _contradiction(f"--seed {header.seed}", f"--seed {options.seed}")
    if options.layers is not None and set(options.layers) != set(header.layer_names):
        own, given = (f"--layers {','.join(names) or 'none'}" for names in (header.layer_names, options.layers))
        raise _contradiction(own, given)
    remedy = "Give the class as it was when it made the model." if method.source else "Upgrade rapf."
    if header.method_version > method.load().version:
        raise RapfError(f"The model was made by a newer version of the method {method}. {remedy}")
    try:
        remembered = Trainer(method, header.params, header.seed, device)
    except RapfError as error:
        raise RapfError(f"This version of {method} cannot run the model. {remedy} {error}") from error
    if not options.params:
        return remembered
    trainer = Trainer(method, header.params | _given_params(method, options), header.seed, device)
    for name, value in _saved_params(trainer).items():
        if value != remembered.params[name]:
            raise _contradiction(f"{name}={remembered.params[name]}", f"--set {name}={value}")
    return trainer


def _contradiction(own: str, given: str) -> RapfError:
    return RapfError(f"The model was made with {own}, and that cannot change. Leave out {given}, or use a new file.")


def restored_trainer(model: Model, options: ClassifierOptions) -> Trainer:
    """Return a learner that goes on from the model, and shares no memory with it."""
    header = model.header
    trainer = blank_trainer(header, options)
    if not header.classes:
        return trainer
    method = trainer.method
    if method.source and method.code != header.method_code:
        log.warning("The code of %s is not the code that made this model, so its answers may differ.", method)
    try:
        trainer.restore(Saved(model.state, header.layout), [c.id for c in header.classes], header.history)
        if not trainer.scores(*made_up_rows(header, 1)).isfinite().any():
            raise ValueError("it does not give a score for each class")
    except (LookupError, ValueError, TypeError, RuntimeError, ArithmeticError, AttributeError, RapfError) as error:
        if method.source or is_out_of_memory(error):  # the file may well be whole
            raise
        raise RapfError(
            f"The model is damaged: its arrays do not fit the method {method} ({reason(error)}). "
            "Copy it again, or make it anew."
        ) from error
    return trainer


def saved_model(
    before: Model, trainer: Trainer, classes: tuple[KnownClass, ...], seen: Seen, saved: Saved | None = None
) -> Model:
    """Return the model that holds the trainer's state. It has the settings and `sums` of `before`, and no undo."""
    arrays, layout = saved or trainer.save()
    if any(np.isnan(array).any() for array in arrays.values()):
        raise RapfError("Learning gave NaN, so the model was left as it is. Scale the features down.")
    header = replace(
        before.header.now(),
        method_version=trainer.learner.version,
        method_code=trainer.method.code,
        method_source=trainer.method.source,
        classes=classes,
        history=tuple(trainer.history),
        layout=layout,
    )
    return Model(header, arrays, seen, before.sums)


def as_given(learner: Learner, features: Tensor, layers: Tensor | None) -> list[Any]:
    """Return rows as the learner takes them: its `x`, and then their layers if it `takes_layers`."""
    x = layers if learner.inputs == "layers" else features
    return [x, layers] if learner.takes_layers else [x]


def log_confidences(trainer: Trainer, features: Floats, layers: Floats | None) -> Iterator[Tensor]:
    """Yield [rows, classes] logarithms of confidences, a block of rows at a time."""
    for start in range(0, len(features), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        scores = trainer.scores(features[block], None if layers is None else layers[block])
        yield (trainer.learner.logit_scale * scores.cpu().double()).log_softmax(dim=1)
