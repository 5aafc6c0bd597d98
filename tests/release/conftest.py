"""On the release itself, run these with its source on PYTHONPATH and `--confcutdir tests/release`."""

import shutil

import pytest
from release_inputs import STORED


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    """Work in a folder that holds the release's two caches."""
    monkeypatch.chdir(tmp_path)
    for name in "RAPF_CACHE_DIR", "RAPF_RUNS_DIR":
        monkeypatch.delenv(name, raising=False)
    for name in "first.h5", "later.h5":
        shutil.copy(STORED / name, tmp_path)
