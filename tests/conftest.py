import errno
import logging
import os
import sys
from importlib import import_module
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import blobs, image_tree, save_tiny_clip
from hypothesis import settings

import rapf
from rapf.cli import main
from rapf.extract.datasets import benchmarks
from rapf.incremental import methods

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "RAPF_CACHE_DIR", "RAPF_RUNS_DIR":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    """One test's own method must not send the next test's built-in ones to other processes."""
    for name in methods.METHODS:  # before a test can patch them
        import_module(f"rapf.incremental.{methods.METHODS[name].partition(':')[0]}")
    vars(methods).get("_loaded", set()).clear()


@pytest.fixture(autouse=True)
def no_dataset_from_outside(monkeypatch):
    """A miniature dataset that rapf does not recognise must fail its test, and not start the real download."""
    real = benchmarks._download

    def local(archive, file):
        if urlsplit(archive.url).hostname != "127.0.0.1":
            pytest.fail(f"the test would download {archive.url}")
        real(archive, file)

    monkeypatch.setattr(benchmarks, "_download", local)


@pytest.fixture(params=["ENOLCK", "ENOSYS", "EOPNOTSUPP"])
def no_flock(request, monkeypatch):
    """As on a cluster's file system that has no locks."""

    def refuse(*_):
        number = getattr(errno, request.param)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process. An exception other than an exit fails the test."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["rapf", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    yield call
    logging.getLogger("rapf").handlers.clear()


@pytest.fixture
def make_cache(tmp_path):
    """Import blobs, with any arrays replaced, or left out if given as None."""

    def make(name="blobs", arrays=None, **changes):
        arrays = (arrays or blobs()) | changes
        np.savez(tmp_path / f"{name}.npz", **{key: array for key, array in arrays.items() if array is not None})
        return rapf.import_features(tmp_path / f"{name}.npz")

    return make


@pytest.fixture
def photos(tmp_path):
    image_tree(tmp_path / "photos/train", {"ant": 4, "bee": 3, "cat_fish": 4})
    image_tree(tmp_path / "photos/test", {"ant": 2, "bee": 2, "cat_fish": 1}, seed=1)
    return tmp_path / "photos"


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return save_tiny_clip(tmp_path_factory.mktemp("tiny-clip"))
