"""Finding and reading the saved results that a report is about."""

import os
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.experiment.result import Result
from rapf.experiment.store import read_result
from rapf.terminal import log

_FILES_A_PROCESS = 150  # fewer do not repay its start


@dataclass(frozen=True)
class Saved:
    """A result without its test rows and neighbours, which are most of its size. Its file still has them."""

    result: Result
    path: Path
    has_neighbours: bool


def read_saved(places: Sequence[Path]) -> tuple[list[Saved], list[Path]]:
    """Return the results in these files and folders, oldest first, and the files that had to be left out."""
    files, saved, left_out = _result_files(places), [], []
    for path, found in zip(files, _read_all(files), strict=True):
        if isinstance(found, Saved):
            saved.append(found)
        else:
            log.warning("%s It is left out.", found)
            left_out.append(path)
    if not saved:
        raise RapfError(
            f"There is no {'readable ' * bool(left_out)}result in {some(places)}. "
            "Make some with `rapf run` or `rapf sweep`, or name the folder that has them: rapf report FOLDER."
        )
    return sorted(saved, key=lambda run: run.path.stat().st_mtime_ns), left_out


def _read(path: Path) -> Saved | RapfError:
    try:
        result = read_result(path)
    except RapfError as error:
        return error
    return Saved(replace(result, labels=[], predictions=[], neighbours=[]), path, bool(result.neighbours))


def _read_all(files: list[Path]) -> list[Saved | RapfError]:
    """Parsing and verifying take most of a large report's time, so many files are shared among processes."""
    workers = min(len(files) // _FILES_A_PROCESS, os.cpu_count() or 1, 8)
    if workers < 2:
        return list(map(_read, files))
    # Ctrl-C is the parent's to handle.
    with ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)) as pool:
        return list(pool.map(_read, files, chunksize=25))


def _result_files(places: Sequence[Path]) -> list[Path]:
    files = []
    for place in places:
        if place.is_dir():
            files += sorted(path for path in place.iterdir() if path.suffix == ".json" and path.name[0] != ".")
        elif place.is_file():
            files.append(place)
        else:
            raise RapfError(
                f"There is no result or folder of results at {place}. "
                "Check the path, or make some with `rapf run` or `rapf sweep`."
            )
    return list({path.resolve(): path for path in files}.values())
