"""What a run on images keeps while it is unfinished, so that the same command can resume it. It needs no torch."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from rapf.cache import container
from rapf.errors import RapfError
from rapf.terminal import log

FOLDER = ".checkpoints"  # within the folder of results

_FORMAT = container.Format("checkpoint", version=1, if_absent="", if_foreign="")
_LIBRARIES = "rapf", "torch", "numpy", "pillow"  # another version of one may give other numbers

Arrays = dict[str, NDArray[Any]]


class Checkpoint:
    """A folder under the run's name, which stands for its cache, code, setting, order and seed."""

    def __init__(self, runs_folder: Path, name: str) -> None:
        self.folder = runs_folder.absolute() / FOLDER / name
        self._state, self._progress, self._finished = (self.folder / n for n in ("state.h5", "progress", "finished"))
        self._key = [name, *map(version, _LIBRARIES)]

    # The command's own process calls these.

    def begin(self) -> int:
        """Make the folder ready, and return how many tasks the run has done already."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._finished.unlink(missing_ok=True)
        self._progress.write_text("0")
        for unfinished in self.folder.glob(".*.tmp"):  # of a write that was killed
            unfinished.unlink(missing_ok=True)
        found = self.read(with_arrays=False)
        return len(found[0]["history"]) if found else 0

    def reported(self) -> int:
        with suppress(OSError, ValueError):  # it is being written
            return int(self._progress.read_text())
        return 0

    def finish(self) -> None:
        """Keep only a mark that the result is stored, lest the command be interrupted in a later run."""
        with suppress(FileNotFoundError):  # another command has removed the folder
            self._progress.replace(self._finished)
        self._state.unlink(missing_ok=True)

    @property
    def is_finished(self) -> bool:
        return self._finished.exists()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # other runs have theirs there
            self.folder.parent.rmdir()

    # The process that trains calls these.

    def report(self, passes: int) -> None:
        """Tell the command how far the run has come, where they share no memory."""
        with suppress(OSError):  # nor do they share a disk
            self._progress.write_text(str(passes))

    def write(self, facts: dict[str, Any], arrays: Arrays) -> None:
        """Replace the state atomically."""
        if not self.folder.is_dir():
            raise RapfError(f"{self.folder} is not there. Give --runs-dir a folder that every worker has at one path.")
        with container.create(self._state, _FORMAT) as file:
            records = {name: container.write_array(file, str(n), arrays[name]) for n, name in enumerate(arrays)}
            listed = {name: asdict(record) for name, record in records.items()}
            container.write_header(file, json.dumps({"key": self._key, "facts": facts, "arrays": listed}).encode())

    def read(self, with_arrays: bool = True) -> tuple[dict[str, Any], Arrays] | None:
        """Return what was written last. One that is damaged, or is not this run's, is deleted."""
        if not self._state.exists():
            return None
        fault = "was made for another run, or with other versions of the libraries"
        try:
            with container.opened(self._state, _FORMAT) as file:
                header = json.loads(container.verified_header(file))
                if header["key"] == self._key:
                    listed = header["arrays"] if with_arrays else {}
                    records = {
                        str(n): container.ArrayRecord(tuple(each["shape"]), each["dtype"], each["sha256"])
                        for n, each in enumerate(listed.values())
                    }
                    arrays = container.verified_arrays(file, records).values()
                    return header["facts"], dict(zip(listed, arrays, strict=True))
        except RapfError:
            fault = "is damaged"
        log.warning("The checkpoint %s %s, so the run starts again.", self._state, fault)
        self._state.unlink(missing_ok=True)
        return None
