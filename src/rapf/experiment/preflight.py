"""Before runs on images train: refuse those that could not end, and say how long the others will take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache as memoised
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from rapf.cache.embeddings import Cache
from rapf.cache.extras import IMAGE_EXTRAS
from rapf.devices import gpu_faults, limited_threads, pick_device
from rapf.errors import RapfError, within
from rapf.experiment.dispatch import threads_on_images, workers_on_images
from rapf.experiment.result import Source
from rapf.experiment.rows import divided_rows
from rapf.experiment.selection import gather
from rapf.experiment.spec import Experiment, RunSpec, TaskWork
from rapf.incremental.backbone.inputs import ImageInputs
from rapf.incremental.backbone.workload import TaskSize, Workload
from rapf.incremental.trainer import Trainer
from rapf.parallel import Pool, Spawned, free_memory
from rapf.terminal import log

_LONG = 60  # seconds
_HALF_PRECISION = "bfloat16", "float16"
_ACTIVATIONS_IN_HALF = 0.6  # of their bytes in float32
_COPIES_LOADED = 3  # of the backbone's weights beside a learner's own: the encoder with its text tower, and a network


class Needs(NamedTuple):
    """What one run will take."""

    work: tuple[TaskWork, ...]
    host_bytes: int
    seconds_a_pass: float  # 0 unless it trains on a CPU


def checked(
    specs: Sequence[RunSpec], caches: Mapping[Source, Cache], experiment: Experiment, cluster: Pool | None
) -> dict[RunSpec, Needs]:
    """Look at the images, the backbone and the memory, on a machine that is to train these runs."""
    on_machine = on_gpu = 1  # how many of them train at once. On a CPU, no more are started than fit
    if isinstance(cluster, Spawned):
        on_machine = min(len(specs), cluster.size)
        on_gpu = min(len(specs), math.ceil(cluster.size / max(gpu_faults().count(None), 1)))
    found: dict[RunSpec, Needs] = {}
    for alike in gather(specs, lambda spec: spec.source):
        cache = caches[alike[0].source]
        cache.read_extras(IMAGE_EXTRAS)  # a worker may not see the file
        call = partial(_examine, alike, cache, threads_on_images(experiment.workers), on_machine, on_gpu)
        found |= dict(zip(alike, cluster.call(call) if cluster else call(), strict=True))
    return found


def prepared(
    specs: Sequence[RunSpec], caches: Mapping[Source, Cache], experiment: Experiment, cluster: Pool | None
) -> list[RunSpec]:
    """Check the runs, and return each with the work that is left of it, and with the memory that it needs."""
    ready, seconds = [], []
    for spec, needs in checked(specs, caches, experiment, cluster).items():
        if done := spec.checkpoint.begin() if spec.checkpoint else 0:
            _say_resumed(spec, done)
        resolved = spec.resolved._replace(working_bytes=spec.resolved.working_bytes + needs.host_bytes)
        ready.append(replace(spec, resolved=resolved, work=(TaskWork(0, 0),) * done + needs.work[done:]))
        seconds.append(ready[-1].steps * needs.seconds_a_pass)
    at_once = cluster.size if cluster else workers_on_images(ready, caches, experiment.workers)
    if (total := max(sum(seconds) / at_once, *seconds)) >= _LONG:
        runs = "This run" if len(ready) == 1 else f"These {len(ready):,} runs"
        log.warning("%s on images will take about %s on the CPU. A GPU is far quicker.", runs, _duration(total))
    if len(ready) > 1 and not cluster and ready[0].resolved.device == "cuda" and (gpus := gpu_faults().count(None)) > 1:
        log.info("These runs take turns on one GPU. To use all %d, give --workers %d.", gpus, gpus)
    return ready


def _say_resumed(spec: RunSpec, done: int) -> None:
    assert spec.checkpoint
    log.info("A run of %s resumes after task %d of %d.", spec.method, done, len(spec.tasks))
    if spec.method.source:
        log.warning("If files that %s reads have changed since then, delete %s.", spec.method, spec.checkpoint.folder)


def _duration(seconds: float) -> str:
    unit, size = ("days", 86_400) if seconds > 2 * 86_400 else ("hours", 3600) if seconds > 5400 else ("minutes", 60)
    return f"{seconds / size:,.{1 if seconds < 10 * size else 0}f} {unit}"


def _examine(specs: Sequence[RunSpec], cache: Cache, threads: int, on_machine: int, on_gpu: int) -> list[Needs]:
    device = pick_device(specs[0].resolved.device)
    inputs = ImageInputs.of(cache, specs[0].root, device)
    network, seconds_a_pass, found = inputs.pretrained, memoised(inputs.seconds_a_pass), []
    weights = 4 * network.pretrained_weights
    for spec in specs:
        trainer = Trainer(spec.method, spec.resolved.params, spec.seed, device)
        with within(spec.method), trainer.calling("check_backbone"):
            trainer.learner.check_backbone(network)
        loads, work = _workloads(trainer, spec, cache)
        precision = trainer.params.get("precision")
        precision = precision if precision in _HALF_PRECISION else "float32"
        an_image = network.activation_bytes * (1 if precision == "float32" else _ACTIVATIONS_IN_HALF)
        training = max(load.copies * weights + load.batch * an_image for load in loads)
        saving = max(load.copies for load in loads) * weights  # a checkpoint is a copy of the state
        if device.type == "cuda":
            torch.cuda.empty_cache()
            _check_memory(spec, "GPU", training, on_gpu, torch.cuda.mem_get_info(device)[0])
        on_host = saving if device.type == "cuda" else max(training, 2 * saving)
        free = free_memory() + _COPIES_LOADED * weights  # which this check has loaded too
        _check_memory(spec, "machine", on_host := on_host + _COPIES_LOADED * weights, on_machine, free)
        with limited_threads(threads):
            found.append(Needs(work, int(on_host), seconds_a_pass(precision) if device.type == "cpu" else 0))
    return found


def _workloads(trainer: Trainer, spec: RunSpec, cache: Cache) -> tuple[list[Workload], tuple[TaskWork, ...]]:
    """Return what the learner says of each task, and the passes that this comes to with its scoring."""
    labels, learned, held, _ = divided_rows(cache.train, spec)
    scored_labels = np.concatenate([cache.test.labels, cache.train.labels[held]])
    loads, work, old_rows, old_classes, scored = [], [], 0, 0, 0
    for number, classes in enumerate(spec.tasks):
        rows = int(np.isin(labels[learned], classes).sum())
        size = TaskSize(number, rows, old_rows, old_classes + len(classes), old_classes, len(spec.tasks))
        with trainer.calling("workload"):
            loads.append(load := trainer.learner.workload(size))
        old_rows, old_classes = old_rows + rows, size.classes
        scored += int(np.isin(scored_labels, classes).sum())
        work.append(
            TaskWork(math.ceil(load.images * load.passes + load.unaugmented + scored * load.scoring), load.passes)
        )
    return loads, tuple(work)


def _check_memory(spec: RunSpec, where: str, needed: float, runs: int, free: int) -> None:
    if needed * runs <= free:
        return
    if needed <= free:
        remedy = f"{runs} would train on it at once. Give fewer --workers: at most one for each GPU"
    elif size := spec.resolved.params.get("batch_size"):
        remedy = f"Lower its batch_size from {size} with --set, or use a smaller backbone or a larger {where}"
    else:
        remedy = f"Use a smaller backbone, or a larger {where}"
    raise RapfError(
        f"A run of {spec.method} needs about {needed / 1e9:,.1f} GB of memory, and the {where} has "
        f"{free / 1e9:,.1f} GB free. {remedy}."
    )
