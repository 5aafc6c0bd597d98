"""File systems without flock, and files that another program has open."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
from filelock import Timeout
from helpers import blobs

import rapf
from rapf import RapfError, files

fcntl = pytest.importorskip("fcntl")

HOLDER = (
    "import h5py, sys\nwith h5py.File(sys.argv[1], sys.argv[2]) as file: exec(sys.argv[3]); print(flush=True); input()"
)


@pytest.mark.filterwarnings("error::UserWarning")
def test_extraction_needs_no_flock(no_flock, photos, tiny_clip):
    path = rapf.extract_features(photos, model=tiny_clip, decoders=0)
    assert len(rapf.load_cache(path).train.labels) == 11
    assert list(Path("cache").iterdir()) == [path]


def test_without_flock_no_update_of_a_model_is_lost(no_flock, make_cache):
    Path(".m.h5.lock").touch()  # as a machine with flock leaves it
    caches = [
        make_cache(name, blobs(seed=n), names=np.array([f"{name}{c}" for c in range(6)]))
        for n, name in enumerate("abc")
    ]
    with ThreadPoolExecutor(3) as writers:
        list(writers.map(lambda cache: rapf.learn("m.h5", cache, method="ncm"), caches))
    assert len(rapf.Classifier.load("m.h5").labels) == 18


@pytest.mark.parametrize("no_flock", ["ENOLCK"], indirect=True)
def test_a_lease_holds_while_its_holder_lives_and_no_longer(no_flock, monkeypatch):
    monkeypatch.setattr(files, "_LEASE_SECONDS", 2)
    with files.acquire(Path("lock"), "testing"), ThreadPoolExecutor(1) as other:
        with pytest.raises(Timeout):
            other.submit(files.acquire, Path("lock"), "testing", 1).result()
        claim = Path("lock.lease").read_text()
    Path("lock.lease").write_text(claim)  # nothing renews it, as after a kill on another node
    start = time.monotonic()
    with files.acquire(Path("lock"), "testing", 10):
        assert time.monotonic() - start > 2


def test_hdf5_asks_for_no_lock_whatever_the_environment_says(make_cache):
    """HDF5's flock, which a test cannot make fail, would be refused here."""
    path = make_cache()
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        command = [sys.executable, "-m", "rapf", "info", path]
        done = subprocess.run(command, env=os.environ | {"HDF5_USE_FILE_LOCKING": "TRUE"}, capture_output=True)
    assert done.returncode == 0, done.stderr


@contextmanager
def open_elsewhere(path, mode, change="pass"):
    with subprocess.Popen([sys.executable, "-c", HOLDER, path, mode, change], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline()
        try:
            yield
        finally:
            holder.communicate(b"\n")


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("opener", [h5py.File, open_elsewhere])
def test_files_that_h5py_has_open_are_read(make_cache, opener, mode):
    path = make_cache()
    rapf.learn("m.h5", path, method="ncm")
    sha256 = rapf.load_cache(path).sha256
    with opener(path, mode), opener("m.h5", mode):
        assert rapf.load_cache(path).sha256 == rapf.load_cache().sha256 == sha256
        assert len(rapf.Classifier.load("m.h5").predict(path)) == 60


def test_a_cache_that_is_being_changed_is_refused_with_that_cause(make_cache):
    path = make_cache()
    change = "file['train/features'][0] = 0; file.flush()"
    with open_elsewhere(path, "r+", change), pytest.raises(RapfError, match="program that is writing to it"):
        rapf.load_cache(path)
