"""The model file: damage, strangers' files, kills, a full disk and two writers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import h5py
import numpy as np
import pytest
from helpers import blobs
from learners import SMALL

import rapf
from rapf import Classifier, RapfError
from rapf.classifier import learning
from rapf.classifier.model import read_model, write_model
from rapf.extract.options import EncoderOptions

MODEL, ROWS = Path("m.h5"), blobs()["test_x"]


def names(prefix):
    return np.array([f"{prefix}{c}" for c in range(6)])


@pytest.fixture
def more(make_cache):
    """Make a model of six classes, and return a cache of six more."""
    rapf.learn(MODEL, make_cache(names=names("a")))
    return make_cache("more", blobs(seed=1), names=names("b"))


def test_a_version_1_model_opens_whole_and_goes_on(make_cache):
    """This file stands for what users have stored. Never make it again."""
    classifier = Classifier.load(Path(__file__).parents[1] / "fixtures/model-v1.h5")
    assert classifier.labels == ("café", "tea", "milk")
    assert [p.label for p in classifier.predict(np.eye(4)[[2, 0, 1]])] == ["milk", "café", "tea"]
    rows = np.eye(4)[[3] * 6] + np.random.default_rng(0).normal(0, 0.05, (6, 4))
    arrays = {"train_x": rows[1:], "train_y": [0] * 5, "test_x": rows[:1], "test_y": [0], "names": ["water"]}
    classifier.learn(make_cache(arrays=arrays))
    assert [p.label for p in classifier.predict(np.eye(4))] == ["café", "tea", "milk", "water"]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_model_opens_whole_and_is_undone_and_corrected(version, saved_again):
    """These files stand for what users have stored. Never make them again."""
    classifier = Classifier.load(Path(__file__).parents[1] / f"fixtures/model-v{version}.h5")
    if saved_again:
        classifier.save(MODEL)
        classifier = Classifier.load(MODEL)
    assert [p.label for p in classifier.predict(np.eye(4))] == ["café", "tea", "milk", "water"]
    assert classifier.predict(np.eye(4))[0].familiarity > classifier.predict(-np.ones(4))[0].familiarity
    assert classifier.undo() == "learning 8 images of water"
    assert classifier.forget(classes="tea").rows == {"tea": 8}
    assert [p.label for p in classifier.predict(np.eye(4)[[2, 0]])] == ["milk", "café"]


STORED_ARRAYS = {
    "rapf": "adapter text means factors ranks spreads variances neighbours",
    "auto": "counts means scatter directions text weights weight_precision evidence",
    "zero-shot": "text",
    "ncm": "counts means",
    "gda": "counts means scatter precision text weights losses task_losses",
    "fecam": "counts means factors",
    "ranpac": "totals factor gram targets weights exponent scale",
    "ranpac-star": "totals factor gram targets weights exponent scale",
    "proof": "image_map image_bias text_map text_bias contexts attention norm scale text prototypes rows labels",
    "joint": "rows labels weights choice",
}


@pytest.mark.parametrize("method", STORED_ARRAYS)
def test_a_built_in_method_stores_the_formats_arrays_whatever_version_it_began_in(make_cache, method):
    """To change a name is to change the format, which needs a step in upgrade.py."""
    rapf.learn(MODEL, make_cache(), method=method, params=SMALL.get(method))
    Classifier.load(Path(__file__).parents[1] / f"release/stored/models/{method}.h5").save("old.h5")
    for path in MODEL, "old.h5":
        with h5py.File(path) as file:
            assert (file.attrs["format_version"], set(file["state"])) == (4, set(STORED_ARRAYS[method].split()))


def test_no_row_is_stored_and_info_needs_no_torch(more):
    stored = MODEL.read_bytes()
    for row in blobs()["train_x"]:
        assert row[:3].tobytes() not in stored
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rapf", "info", MODEL], capture_output=True, text=True, check=True
    )
    assert "a0, a1, a2, a3, a4, a5" in done.stdout
    assert not {"torch", "sklearn"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_flipped_bit_is_refused_or_harmless(more):
    whole, expected, refused = MODEL.read_bytes(), Classifier.load(MODEL).predict(ROWS), 0
    for bit in np.random.default_rng(0).integers(8 * len(whole), size=60).tolist():
        MODEL.write_bytes(whole[: bit // 8] + bytes([whole[bit // 8] ^ 1 << bit % 8]) + whole[bit // 8 + 1 :])
        try:
            assert Classifier.load(MODEL).predict(ROWS) == expected
        except RapfError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("fault", ["link", "huge", "newer", "cut"])
def test_a_model_that_cannot_be_trusted_is_neither_used_nor_replaced(more, fault):
    with h5py.File(MODEL, "r+") as file:
        if fault == "newer":
            file.attrs["format_version"] += 1
        elif fault != "cut":
            del file["seen"]
            if fault == "link":
                file["seen"] = h5py.ExternalLink(str(more), "train/labels")
            else:
                file.create_dataset("seen", (10**12, 2), "i8")
    if fault == "cut":
        os.truncate(MODEL, MODEL.stat().st_size - 100)
    before = MODEL.read_bytes()
    with pytest.raises(
        RapfError, match={"link": "a link", "huge": "not a plain", "newer": "newer", "cut": "damaged"}[fault]
    ):
        rapf.learn(MODEL, more)
    assert MODEL.read_bytes() == before


def test_arrays_that_do_not_fit_the_method_are_refused(more):
    model = read_model(MODEL)
    for state in {}, model.state | {"means": model.state["means"][:, :3]}:
        write_model(MODEL, replace(model, state=state))
        with pytest.raises(RapfError, match="do not fit the method"):
            Classifier.load(MODEL).predict(ROWS)


@pytest.mark.parametrize(
    "encoder", ["hf-hub:someone/unknown", "someone/unknown", "timm/hf-hub:someone/unknown", "photos"]
)
def test_an_encoder_is_not_fetched_or_opened_on_a_files_word(more, photos, monkeypatch, encoder):
    monkeypatch.setattr("rapf.extract.encode.load_image_encoder", lambda *_: pytest.fail("it was loaded"))
    model = read_model(MODEL)
    write_model(
        MODEL, replace(model, header=replace(model.header, encoder=EncoderOptions(encoder, None, None, ("{}",))))
    )
    with pytest.raises(RapfError, match="name it yourself with --model"):
        Classifier.load(MODEL).predict(photos)


def test_a_link_and_permissions_survive(more):
    MODEL.chmod(0o640)
    Path("link.h5").symlink_to(MODEL)
    rapf.learn("link.h5", more)
    assert (Path("link.h5").is_symlink(), MODEL.stat().st_mode & 0o777) == (True, 0o640)
    assert len(Classifier.load(MODEL).labels) == 12


def test_writers_that_start_together_lose_no_update(make_cache, monkeypatch):
    caches = [make_cache(prefix, blobs(seed=seed), names=names(prefix)) for seed, prefix in enumerate("abc")]
    together, read = Barrier(3, timeout=60), learning.read_task
    monkeypatch.setattr(learning, "read_task", lambda *args, **named: (read(*args, **named), together.wait())[0])
    Path("link.h5").symlink_to(MODEL)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rapf.learn, [MODEL, "link.h5", MODEL], caches))
    assert sorted(Classifier.load(MODEL).labels) == [*names("a"), *names("b"), *names("c")]


def test_save_overwrites_neither_an_update_nor_another_kind_of_file(more):
    stale = Classifier.load(MODEL)
    stale.save(MODEL)
    stale.save(MODEL)
    rapf.learn(MODEL, more)
    for path, message in (MODEL, "has changed since"), (more, "not a rapf model"):
        with pytest.raises(RapfError, match=message):
            stale.save(path)
    assert len(Classifier.load(MODEL).labels) == 12


def test_save_replaces_a_model_that_it_never_loaded_only_if_told_to(more):
    fresh = Classifier()
    fresh.learn(more)
    with pytest.raises(RapfError, match=r"was not loaded from.*overwrite=True"):
        fresh.save(MODEL)
    assert Classifier.load(MODEL).labels == tuple(names("a"))
    with pytest.raises(RapfError, match="not a rapf model"):
        fresh.save(more, overwrite=True)
    fresh.save(MODEL, overwrite=True)
    assert Classifier.load(MODEL).labels == tuple(names("b"))


def test_a_full_disk_leaves_the_old_model_whole(more):
    resource = pytest.importorskip("resource")
    before, limits = MODEL.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(RapfError, match="Could not write"):
            rapf.learn(MODEL, more)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (MODEL.read_bytes(), list(Path().glob("*.tmp"))) == (before, [])


def test_a_kill_while_writing_leaves_the_old_model_and_no_lock(more):
    before = MODEL.read_bytes()
    script = (
        "import os, sys, rapf; from rapf.cache import container; "
        "container.write_header = lambda *_: os.kill(os.getpid(), 9); rapf.learn(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, MODEL, more]).returncode == -9
    assert MODEL.read_bytes() == before
    rapf.learn(MODEL, more)
    assert len(Classifier.load(MODEL).labels) == 12
