"""On release 0.2 itself, run these with its source on PYTHONPATH and `--confcutdir tests/release`."""

import shutil

import pytest
from release_inputs import METHOD_FILES, STORED, save_clip


@pytest.fixture
def release():
    """A test of several releases is parametrised by this name."""
    return "0.2"


@pytest.fixture(autouse=True)
def stored_files(release, tmp_path, monkeypatch):
    """Work in a folder that holds the release's caches and a user's methods."""
    monkeypatch.chdir(tmp_path)
    for name in "RAPF_CACHE_DIR", "RAPF_RUNS_DIR":
        monkeypatch.delenv(name, raising=False)
    for file in [*STORED[release].glob("*.h5"), *METHOD_FILES]:
        shutil.copy(file, tmp_path)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip"))
