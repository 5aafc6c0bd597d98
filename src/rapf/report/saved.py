"""Finding and reading the saved results that a report is about."""

import os
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.experiment.result import Result, named_alike
from rapf.experiment.store import read_result
from rapf.terminal import log

_FILES_A_PROCESS = 150  # fewer do not repay its start
_REMEDY = "some with `rapf run` or `rapf sweep`"


def read_saved(places: Sequence[Path], whole: bool) -> tuple[dict[Path, Result], list[Path]]:
    """Return the results in these files and folders, oldest first, and the files that had to be left out.

    Results that need not be whole are read in brief, by several processes. Only the command line may ask for that:
    a new process can run a user's script again.
    """
    files, saved = _result_files(places), {}
    for path, found in zip(files, map(_read, files) if whole else _read_all_in_brief(files), strict=True):
        if isinstance(found, Result):
            saved[path] = found
        else:
            log.warning("%s It is left out.", found)
    if not saved:
        raise RapfError(
            f"There is no {'readable ' * bool(files)}result in {some(places)}. "
            f"Make {_REMEDY}, or name the folder that has them: rapf report FOLDER."
        )
    oldest_first = sorted(saved, key=lambda path: path.stat().st_mtime_ns)
    results = named_alike([saved[path] for path in oldest_first])
    return dict(zip(oldest_first, results, strict=True)), [path for path in files if path not in saved]


def _read(path: Path, whole: bool = True) -> Result | RapfError:
    """In brief, a result lacks its test rows and all neighbours but one, which are most of its size."""
    try:
        result = read_result(path)
    except RapfError as error:
        return error
    return result if whole else replace(result, labels=[], predictions=[], neighbours=result.neighbours[:1])


def _read_all_in_brief(files: list[Path]) -> list[Result | RapfError]:
    """Parsing and verifying take most of a large report's time, so many files are shared among processes."""
    read, workers = partial(_read, whole=False), min(len(files) // _FILES_A_PROCESS, os.cpu_count() or 1, 8)
    if workers < 2:
        return list(map(read, files))
    # Ctrl-C is the parent's to handle.
    with ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)) as pool:
        return list(pool.map(read, files, chunksize=25))


def _result_files(places: Sequence[Path]) -> list[Path]:
    files = []
    for place in places:
        if place.is_dir():
            files += sorted(path for path in place.iterdir() if path.suffix == ".json" and path.name[0] != ".")
        elif place.is_file():
            files.append(place)
        else:
            raise RapfError(f"There is no result or folder of results at {place}. Check the path, or make {_REMEDY}.")
    return list({path.resolve(): path for path in files}.values())
