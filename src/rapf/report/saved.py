"""Finding saved results, and reading many of them quickly."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.experiment.experiment_file import ENDINGS
from rapf.experiment.result import Result, named_alike
from rapf.experiment.store import read_result
from rapf.files import PathLike, user_path
from rapf.parallel import Forked, cores
from rapf.report.layout import Layout, layout_of, read_layouts, warn_if_edited
from rapf.terminal import log

_FILES_A_CALL = 50
_REMEDY = "some with `rapf run` or `rapf sweep`"


def read_saved(files: list[Path], places: Sequence[PathLike], may_fork: bool) -> dict[Path, Result]:
    """Read the files that were found in these places. A damaged one is named and left out."""
    found: dict[Path, Result] = {}
    for path, result in (_read_side_by_side(files) if may_fork else _read(files)).items():
        if isinstance(result, Result):
            found[path] = result
        else:
            log.warning("%s It is left out.", result)
    if places and not found:
        raise RapfError(
            f"There is no {'readable result' if files else 'result'} in {some(places)}. "
            f"Make {_REMEDY}, or name the folder that has them: rapf report FOLDER."
        )
    return dict(zip(found, named_alike(list(found.values())), strict=True))


def _read_side_by_side(files: list[Path]) -> dict[Path, Result | RapfError]:
    """Parsing is most of a large report's time. Only forked processes start quickly enough to help."""
    batches = [files[start : start + _FILES_A_CALL] for start in range(0, len(files), _FILES_A_CALL)]
    processes = min(len(batches) // 3, cores(), 8)  # each needs a few batches to repay its start
    if processes < 2 or sys.platform != "linux":
        return _read(files, whole=False)
    read = sorted(Forked(processes).map([partial(_read, batch, whole=False) for batch in batches]))
    return {path: result for _, batch in read for path, result in batch.items()}


def _read(files: list[Path], whole: bool = True) -> dict[Path, Result | RapfError]:
    """Unless `whole`, drop the test rows and neighbours, which are most of a result. `Row.whole` reads them again."""
    found: dict[Path, Result | RapfError] = {}
    for path in files:
        try:
            run = read_result(path)
            found[path] = run if whole else replace(run, labels=[], predictions=[], neighbours=run.neighbours[:1])
        except RapfError as error:
            found[path] = error
    return found


def _age(path: Path) -> int:
    """Sort files oldest first. A broken link has no time, and is found out when it is read."""
    return path.stat().st_mtime_ns if path.exists() else 0


def find_saved(places: Sequence[PathLike], runs_dir: Path) -> tuple[list[Path], list[Layout]]:
    """Return the results in these places, oldest first, and their tables. An experiment file stands for its runs."""
    files, layouts = [], list[tuple[Layout, Path]]()
    for place in map(user_path, places):
        if place.is_dir():
            files += sorted(path for path in place.iterdir() if path.suffix == ".json" and path.name[0] != ".")
            layouts += [(layout, place) for layout in read_layouts(place)]
        elif place.suffix.lower() in ENDINGS:
            layouts.append((layout := layout_of(place, runs_dir), runs_dir))
            files += [path for name in layout.run_names if (path := runs_dir / name).exists()]
        elif place.is_file():
            files.append(place)
        else:
            raise RapfError(f"There is no result or folder of results at {place}. Check the path, or make {_REMEDY}.")
    distinct = {(folder.resolve(), layout.file): layout for layout, folder in layouts}
    for (folder, _), layout in distinct.items():
        warn_if_edited(layout, folder)
    return sorted({path.resolve(): path for path in files}.values(), key=_age), list(distinct.values())
