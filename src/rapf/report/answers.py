"""What a run answered for each test row, and the names of those rows' classes and images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rapf.cache.catalog import SAMPLE, cache_folder, list_caches
from rapf.cache.extras import lacks, unpacked_keys
from rapf.cache.hdf5 import read_header, read_rows
from rapf.errors import RapfError
from rapf.experiment.predictions import NOT_SCORED, TaskPredictions
from rapf.experiment.result import Result, Source, Summary
from rapf.files import PathLike


class Answers(NamedTuple):
    by_task: TaskPredictions
    lacking: str = ""  # if only the last task's classes are known: why, and what to run


def answers(run: Result) -> Answers:
    """Return the predictions after every task or, where those were not kept, the last ones, which the JSON has."""
    try:
        return Answers(run.by_task())
    except RapfError:
        cause = "whose .predictions file is missing or damaged" if run.predictions_sha256 else "of an earlier release"
    classes = np.full((len(run.correct), len(run.labels)), NOT_SCORED, np.int32)
    classes[-1] = run.predictions
    return Answers(
        TaskPredictions(classes, np.full(classes.shape, np.nan)),
        f"A result {cause} has only the last task's predictions. "
        "For the rest, repeat the `rapf run` that made it, or the `rapf sweep` with a new --runs-dir.",
    )


def class_labels(names: Sequence[str]) -> list[str]:
    """Return the classes' names. One that several share, as "crane" in ImageNet, is followed by the class's number."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} (class {number})" for number, name in enumerate(names)]


def cache_with_keys(summary: Summary, cache_dir: PathLike | None = None) -> Path:
    """Return a cache that has these runs' test rows and knows their images, or raise the reason why there is none."""
    source = summary.runs[0].cache
    if source.in_memory:
        raise RapfError("The features were made or changed in memory, so no file says which image a row is of.")
    keyless, others = None, []
    for path in _likely_caches(source, summary.files, cache_dir):
        with suppress(RapfError):  # absent, or not a cache
            header = read_header(path)
            if "test/images" in header.arrays:
                if header.sha256 == source.sha256:
                    return path
                others.append((path, header))
            elif header.sha256 == source.sha256:
                keyless = keyless or (path, header)
    if not keyless:
        raise RapfError(
            f"No cache with the hash {source.sha256[:12]} is at {source.path}, in the cache folder or beside the runs. "
            "If it has moved, name its folder with --cache-dir."
        )
    path, header = keyless
    for newer, its in others:  # extracted again, a cache of version 1 may gain prompts or views, and so another hash
        if all(its.arrays[name] == header.arrays[name] for name in ("test/features", "test/labels")):
            return newer
    if path == SAMPLE:
        raise RapfError("The bundled sample has no images. `rapf extract` makes a cache that knows its own.")
    if header.backbone.weights_sha256 is None:
        raise RapfError(f"{path} holds imported features, so it does not know their images.")
    raise RapfError(f"{path} {lacks('images')}")


def _likely_caches(source: Source, results: Sequence[Path], cache_dir: PathLike | None) -> Iterator[Path]:
    """The recorded path may be relative, to a folder that the command is not now run in."""
    yield Path(source.path)
    yield from list_caches(cache_folder(cache_dir))
    yield from list_caches(Path(source.path).parent)
    for runs in (file.absolute().parent for file in results[:1]):
        yield runs.parent / source.path
        for folder in runs, runs.parent, runs.parent / "cache":
            yield from list_caches(folder)


def image_keys(cache: Path) -> list[str]:
    """Return the key of each test row's image, without reading the features."""
    return [key for block in read_rows(cache, "test").extras["images"] for key in unpacked_keys(block)]
