"""What a run has learned, kept as a model: `rapf run --out-model`. Nothing is trained again."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from rapf.cache.container import has_format
from rapf.cache.embeddings import Cache
from rapf.cache.hdf5 import read_cache
from rapf.classifier.familiarity import with_familiarity
from rapf.classifier.layers import model_layers
from rapf.classifier.learners import first_model, method_of, restored_trainer, saved_model, uses_text
from rapf.classifier.model import MODEL, KnownClass, Model, check_writable, locked, read_header, real_path, write_model
from rapf.classifier.options import ClassifierOptions
from rapf.classifier.sources import cache_classes, hashed_rows, match
from rapf.devices import pick_device
from rapf.errors import RapfError, within
from rapf.experiment.result import Result
from rapf.experiment.spec import Setting
from rapf.extract.recorded import recorded_options
from rapf.incremental.methods import Method
from rapf.incremental.scenario import divide_rows
from rapf.incremental.trainer import Trainer
from rapf.terminal import log


def check_keepable(path: Path, setting: Setting, runs_dir: Path) -> None:
    """Refuse, before any training, a setting that cannot become a model at this path."""
    if (orders := len(setting.order_files) or setting.orders or 1) > 1:
        raise RapfError(
            f"--out-model keeps what one run has learned, and {orders:,} orders are {orders:,} runs. "
            "Leave out --orders, or give one --order-file."
        )
    method = method_of(None, ClassifierOptions(method=setting.method))
    if real_path(runs_dir).is_relative_to(real_path(path)):
        raise RapfError(f"--out-model {path} is a folder that results go to. Name a file, such as model.h5.")
    _check_replaceable(path, setting.cache)
    check_writable(path)
    if method.source:
        _check_savable(method, setting)


def _check_savable(method: Method, setting: Setting) -> None:
    """Save what `__init__` has made. The run tries again after its first task."""
    try:
        new = _cpu_trainer(method, setting.params, setting.seeds[0])
        new.state()
    except Exception:  # its `state` may count on what learning makes, and the run reports any other fault
        return
    new.save()


def _cpu_trainer(method: Method, params: Mapping[str, object], seed: int) -> Trainer:
    """The run's device may be a worker's, and so may the parameters that go with it."""
    portable = {name: value for name, value in params.items() if name not in method.load().machine_parameters}
    return Trainer(method, portable, seed, pick_device("cpu"))


def _check_replaceable(path: Path, cache: Cache) -> None:
    """Only a model that another run on this cache could make again may be lost."""
    if not path.exists():
        return
    if not has_format(path, MODEL):
        raise RapfError(f"{path} exists and is not a model, so it was left as it is. Give --out-model a new file.")
    if read_header(path).run_cache != cache.sha256:
        raise RapfError(
            f"{path} holds a model that has learned other things than a run on this cache, and they would be lost. "
            "Give --out-model a new file, or delete that one first."
        )


def keep_run(path: Path, setting: Setting, result: Result, given: Cache | Path) -> None:
    """Write the run's model. `given` is its cache as the user has it, with any copies of test rows still in."""
    cache, options = setting.cache, ClassifierOptions(method=setting.method, device="cpu")
    with within("The run has ended, but its model was not kept"):
        # Imported classes with no names go by their cache's hash, which must be the one that `learn` will see.
        whole = cache if not cache.in_memory else given.identified() if isinstance(given, Cache) else read_cache(given)
        model = _model_of(result, cache, match((), cache_classes(whole)), options)
        _warn_of_other_answers(model, result, cache, options)
        with locked(path):
            _check_replaceable(path, cache)
            write_model(path, model)
    log.info("Kept the model in %s.", path)
    if model.header.keeps_rows:
        log.warning("The method %s keeps features of single images in the model.", result.method)


def _model_of(result: Result, cache: Cache, named: list[KnownClass], options: ClassifierOptions) -> Model:
    train, order, scenario, method = cache.train, result.order, result.scenario, method_of(None, options)
    kept = scenario.rows_kept(train.counts(), order)
    divided = divide_rows(train.labels, kept, 0, order, scenario.label_noise, result.seed)
    numbers = np.argsort(order)[divided.labels]  # the learner's, of the class that each row was learned as
    task_of_class = np.searchsorted(result.classes, np.arange(len(order)), side="right")
    learned = np.flatnonzero(divided.learned)
    learned = learned[task_of_class[numbers[learned]].argsort(kind="stable")]
    rows = hashed_rows(replace(train, labels=numbers).take(learned))
    counts = np.bincount(rows.labels, minlength=len(order)).tolist()
    classes = tuple(replace(named[c], rows=count) for c, count in zip(order, counts, strict=True))

    trainer = _cpu_trainer(method, result.params, result.seed)
    text = train.text if uses_text(options, train.backbone.aligned, at_hand=True) else None
    blank = first_model(trainer, replace(train, text=text), recorded_options(cache))
    trainer.restore(result.state, [c.id for c in classes], result.tasks)
    model = saved_model(blank, trainer, classes, rows.entries(task_of_class[rows.labels]), result.state)
    model = with_familiarity(model, blank, trainer.learner, rows.features, rows.labels)
    run = f"{cache.provenance.dataset}, {scenario}"
    return replace(model, header=replace(model.header, run=run, run_cache=cache.sha256))


def _warn_of_other_answers(model: Model, result: Result, cache: Cache, options: ClassifierOptions) -> None:
    layers = model_layers(model.header, cache.test)
    answers = restored_trainer(model, options).predict(cache.test.features, layers).numpy()
    if differing := int((np.array(result.order)[answers] != result.predictions).sum()):
        log.warning(
            "The model labels %s of the %s test rows otherwise than the run did. Rounding may move a few close calls. "
            "More means that the method is random, or keeps something outside its attributes: try rapf.check_method.",
            *(f"{differing:,}", f"{len(answers):,}"),
        )
