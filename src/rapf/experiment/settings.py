"""A record of settled parameters. The methods' defaults need torch, and a finished sweep should not."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from rapf.errors import RapfError
from rapf.experiment.plan import Settle
from rapf.experiment.request import Setting
from rapf.files import file_hash, fingerprint, publish

_RECORD = TypeAdapter(tuple[str, dict[str, Setting]])  # a checksum, and the settings by what was asked


class SettingsRecord:
    """Remembers what `settle` answered, for as long as the methods' code and the machine stay the same."""

    def __init__(self, folder: Path, settle: Settle) -> None:
        package = Path(__file__).parents[1]
        code = [file_hash(path) for path in sorted([package / "devices.py", *package.glob("incremental/**/*.py")])]
        self._state = [code, version("torch"), platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")]
        self._path, self._settle = folder / ".settings", settle
        self._known: dict[str, Setting] = {}
        with suppress(OSError, ValueError):  # absent or damaged: everything is settled anew
            checksum, known = _RECORD.validate_json(self._path.read_bytes())
            self._known = known if checksum == self._checksum(known) else {}
        self._saved = len(self._known)

    def settle(self, method: str, params: Mapping[str, object], device: str) -> Setting:
        asked = fingerprint([method, {name: str(value) for name, value in params.items()}, device])
        if asked not in self._known:
            self._known[asked] = self._settle(method, params, device)
        return self._known[asked]

    def save(self) -> None:
        if len(self._known) > self._saved:
            with suppress(RapfError), publish(self._path) as temporary:  # finished runs can be read from any folder
                temporary.write_bytes(_RECORD.dump_json((self._checksum(self._known), self._known)))
            self._saved = len(self._known)

    def _checksum(self, known: dict[str, Setting]) -> str:
        return fingerprint([self._state, {asked: vars(setting) for asked, setting in known.items()}])
