"""Results on disk: one JSON file a run, with its predictions beside it, as docs/formats.md describes it."""

import glob
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rapf import upgrade
from rapf.errors import RapfError, reason, some
from rapf.experiment.result import Result, named_alike
from rapf.experiment.spec import Pruned, RunSpec
from rapf.files import PathLike, fingerprint, publish, user_path
from rapf.terminal import log

FORMAT = "rapf-result"
VERSION = 3

_TRIALS = ".trials"  # a search's runs wait here until their trial ends, so that no report takes a part for the whole
_RETIRED = ".retired"  # runs of a setting that has since come out differently
_PREDICTIONS = ".predictions"  # the ending of the file beside a result
_RESULT = TypeAdapter(Result)
_BEFORE_CONTENT = b', "result": '


def runs_folder(folder: PathLike | None) -> Path:
    return user_path(folder or os.environ.get("RAPF_RUNS_DIR") or "runs")


class Store:
    """A folder of results, as one command uses it."""

    def __init__(self, folder: Path, reuse: str) -> None:
        self.folder, self._reuse = folder, reuse
        self.trained = self.reused = 0
        self._ended: dict[str, RunSpec] = {}  # the runs of this command, by name
        self.retired: set[str] = set()  # the names of the runs that it has found stale, and not yet replaced
        self._say_once = cache(log.info)

    def path(self, spec: RunSpec) -> Path:
        return self.folder / f"{spec.name}.json"

    def _trial_path(self, spec: RunSpec, ending: str = "json") -> Path:
        return self.folder / _TRIALS / f"{spec.name}.{ending}"

    def check_writable(self) -> None:
        """Find out before training, and not after it, that results cannot be saved."""
        nearest = next(path for path in (self.folder.absolute(), *self.folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise RapfError(
                f"Results cannot be saved in {self.folder}. Name a folder that you can write to with --runs-dir."
            )

    def _trusts(self, spec: RunSpec) -> bool:
        """A user's code may read files that have changed since it last ran."""
        if spec.checkpoint and spec.checkpoint.is_finished and spec.name not in self._ended:
            self._say_once(f"The runs of {spec.method} that ended before the interruption are kept.")
            return True
        return self._reuse == "all" or (self._reuse == "built-in" and spec.method.is_stock) or spec.name in self._ended

    def find(self, spec: RunSpec) -> Result | Pruned | None:
        """Return how the run ended before, if that is stored whole and is trusted."""
        if not self._trusts(spec):
            if self._reuse != "nothing" and (self.path(spec).exists() or self._trial_path(spec).exists()):
                self._say_once(
                    f"{spec.method} is trained again, since your code may read what has changed. "
                    "To trust its stored runs, as after an interruption, give --reuse."
                )
            return None
        result = self._read(spec, self.path(spec))
        if spec.thresholds is None:
            return result
        result = result or self._read(spec, self._trial_path(spec))
        validation = result.validation if result else None
        curve = validation.accuracy if validation else _read_curve(self._trial_path(spec, "pruned"))
        return result if (task := spec.pruned_after(curve)) is None else Pruned(curve[: task + 1])

    def _read(self, spec: RunSpec, path: Path) -> Result | None:
        """Return a stored result, with the paths and names that this command gives its cache, method and preset."""
        if not path.exists():
            return None
        try:
            result = read_result(path)
            if result.predictions_sha256 and _predictions_path(path).exists():  # a JSON copied alone has every metric
                result = replace(result, predictions_file=result.packed_predictions())
        except RapfError:
            log.warning("The result %s is damaged, so it is computed again.", path)
            return None
        scored = {each.sha256: each for each in result.retention.values()}
        if any(test.sha256 not in scored for test in spec.also_score):  # only a live learner can score another cache
            return None
        self.reused += 1
        retention = {test.name: scored[test.sha256] for test in spec.also_score}
        result = replace(result, params=spec.resolved.params, preset=spec.preset, paper_values=spec.paper_values)
        return replace(result, cache=spec.source, method_source=spec.method.source, retention=retention)

    def save(self, spec: RunSpec, ending: Result | Pruned) -> None:
        """Store a run. If it came out differently before, its setting's older runs are stale, and are moved away."""
        earlier = None
        with suppress(RapfError):  # absent or damaged
            earlier = read_result(self.path(spec) if self.path(spec).exists() else self._trial_path(spec))
        if earlier and not _comes_out_alike(earlier, ending):
            self._retire(spec)
            earlier = None
        self._ended[spec.name] = spec
        self.retired.discard(spec.name)
        if isinstance(ending, Pruned):
            with publish(self._trial_path(spec, "pruned")) as temporary:
                temporary.write_text(json.dumps([fingerprint(ending.curve), ending.curve]))
            return
        if earlier:  # keep the other caches that it scored then
            earlier, ending = named_alike([earlier, ending])
            ending = replace(ending, retention=earlier.retention | ending.retention)
        save_result(ending, self.path(spec) if spec.thresholds is None else self._trial_path(spec))
        self.trained += 1

    def _retire(self, spec: RunSpec) -> None:
        pattern, retired = f"{glob.escape(spec.name.rpartition('-')[0])}-*", self.folder / _RETIRED
        files = [*self.folder.glob(pattern), *(self.folder / _TRIALS).glob(pattern)]
        retired.mkdir(exist_ok=True)
        now = time.time_ns()
        for file in (file for file in files if file.stem not in self._ended):
            self.retired.add(file.stem)
            with suppress(FileNotFoundError):  # another command has moved it
                file.replace(retired / f"{file.stem}-{now}{file.suffix}")
        log.info(
            "A run of %s came out differently than before, so its setting's older runs go to %s.", spec.method, retired
        )

    def finish_trial(self, specs: Sequence[RunSpec]) -> tuple[Path, ...]:
        """Put a finished trial's runs where reports find them."""
        for spec in specs:
            with suppress(FileNotFoundError):  # it was in place already
                _predictions_path(self._trial_path(spec)).replace(_predictions_path(self.path(spec)))
            with suppress(FileNotFoundError):
                self._trial_path(spec).replace(self.path(spec))
        return tuple(map(self.path, specs))

    def say_how_to_resume(self) -> None:
        own = {spec.method.name for spec in self._ended.values() if not (spec.method.is_stock or spec.checkpoint)}
        if own and self._reuse != "nothing":
            remedy = "To go on from them, repeat the command with --reuse. Without it they are trained again."
            log.warning("The finished runs of %s are saved. %s", some(own), remedy)


def _comes_out_alike(earlier: Result, ending: Result | Pruned) -> bool:
    if isinstance(ending, Pruned):
        return earlier.validation is not None and earlier.validation.accuracy[: len(ending.curve)] == ending.curve
    return all(getattr(earlier, name) == getattr(ending, name) for name in ("correct", "predictions", "validation"))


def _read_curve(path: Path) -> list[float]:
    """Return the validation accuracies that a run reached before it was pruned, if it ever was."""
    if not path.exists():
        return []
    with suppress(OSError, ValueError, TypeError):
        checksum, curve = json.loads(path.read_bytes())
        if checksum == fingerprint(curve):
            return list(curve)
    log.warning("The record %s is damaged, so it is computed again.", path)
    return []


def save_result(result: Result, path: Path) -> Path:
    """Write a result atomically, after the predictions that it refers to."""
    if result.predictions_sha256:
        with publish(_predictions_path(path)) as temporary:
            temporary.write_bytes(result.packed_predictions())
    content = json.dumps(_RESULT.dump_python(result, mode="json"), sort_keys=True).encode()  # as `fingerprint` has it
    envelope = json.dumps({"format": FORMAT, "format_version": VERSION, "sha256": sha256(content).hexdigest()})
    with publish(path) as temporary:
        temporary.write_bytes(envelope.encode()[:-1] + _BEFORE_CONTENT + content + b"}")
    return path


def _predictions_path(path: Path) -> Path:
    return path.with_suffix(_PREDICTIONS)


def read_result(path: Path) -> Result:
    """Read a result, and verify it. Its predictions by task are read only when they are asked for."""
    try:
        data = path.read_bytes()
        beside = {"predictions_file": _predictions_path(path.absolute()), "state": None}
        if result := _read_as_written(data, beside):
            return result
        envelope = json.loads(data)
        if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
            raise RapfError(f"{path} is not a rapf result. Give one of the files that `rapf run` saves.")
        if envelope["format_version"] > VERSION:
            raise RapfError(f"{path} was written by a newer rapf. Upgrade rapf.")
        if fingerprint(envelope["result"]) != envelope["sha256"]:
            raise ValueError("it does not match its checksum")
        return _RESULT.validate_python(upgrade.result(envelope["result"], envelope["format_version"]) | beside)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RapfError(
            f"Could not read the result {path}: {reason(error)}. Check the path, or run it again."
        ) from error


def _read_as_written(data: bytes, beside: dict[str, Any]) -> Result | None:
    """Read a file that is byte for byte as rapf wrote it. pydantic's own parser halves the time of a large report."""
    head, _, content = data.removesuffix(b"}").partition(_BEFORE_CONTENT)
    with suppress(ValueError, KeyError):  # it is damaged or reformatted, or has a path that is not valid Unicode
        envelope = json.loads(head + b"}")
        is_known = envelope["format"] == FORMAT and envelope["format_version"] <= VERSION
        if is_known and envelope["sha256"] == sha256(content).hexdigest():
            return Result(**upgrade.result(vars(_RESULT.validate_json(content)), envelope["format_version"]) | beside)
    return None
