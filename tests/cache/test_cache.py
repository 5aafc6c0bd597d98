"""The cache file, and importing into it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import blobs

import rapf
from rapf import RapfError
from rapf.cache import limits
from rapf.cache.catalog import SAMPLE
from rapf.experiment.store import save_result

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_import_keeps_every_value(make_cache, dtype):
    arrays = blobs()
    names = ["crane", "crane", "a/b", "café 猫", "[bold]", ""]
    x = np.asfortranarray(arrays["train_x"].astype(dtype))
    cache = rapf.load_cache(make_cache(train_x=x, names=np.array(names)))
    assert np.array_equal(cache.train.features, x)
    assert np.array_equal(cache.test.features, arrays["test_x"])
    assert np.array_equal(cache.train.labels, arrays["train_y"])
    assert np.array_equal(cache.test.labels, arrays["test_y"])
    assert np.array_equal(cache.train.text, arrays["text"])
    assert cache.test.names == tuple(names)


def test_the_hash_follows_the_contents_alone(make_cache):
    first, copy, other = (
        rapf.load_cache(path) for path in (make_cache("a"), make_cache("b"), make_cache("a", blobs(seed=1)))
    )
    assert first.sha256 == copy.sha256 != other.sha256
    assert first.path != other.path


def test_alignment_is_measured_and_can_be_overridden(make_cache):
    assert rapf.load_cache(make_cache()).train.backbone.aligned
    assert not rapf.load_cache(rapf.import_features("blobs.npz", aligned=False)).train.backbone.aligned
    assert not rapf.load_cache(make_cache(text=np.roll(blobs()["text"], 1, axis=0))).train.backbone.aligned
    assert not rapf.load_cache(make_cache(text=blobs(width=8)["text"])).train.backbone.aligned


def test_without_text_ncm_still_runs(make_cache):
    cache = make_cache(text=None, names=None)
    assert rapf.run(cache, method="ncm").last.mean == 100
    with pytest.raises(RapfError, match="needs text features"):
        rapf.run(cache)


def with_value(name, row, value):
    array = blobs()[name].astype(float)
    array[row] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_value("train_x", 7, np.nan), "training features hold NaN or infinite values, in row 7 "),
        (with_value("test_x", 3, 1e300), "test features hold NaN or infinite values, in row 3 "),
        (with_value("text", 1, np.inf), "text features hold NaN"),
        (with_value("text", 1, 0), "class 1 are all zeros"),
        (with_value("test_x", slice(None), 0), "test_x is all zeros in row 0, 1, 2, 3, 4 and 55 more"),
        (with_value("train_x", 9, 0), "train_x is all zeros in row 9 "),
        (with_value("train_y", 0, 0.5), "whole numbers"),
        (with_value("test_y", 0, -1), "test_y holds the label -1"),
        ({"train_y": blobs()["train_y"] + 1}, "no training rows: 0. Check that both splits"),
        ({"train_y": blobs()["train_y"] % 5}, "no training rows: 5"),
        ({"train_y": np.zeros(3)}, "one label a row"),
        ({"test_x": np.ones((60, 3))}, "16 wide and test features 3"),
        ({"test_x": np.ones(60)}, "Give a matrix"),
        ({"text": np.ones((5, 16))}, "there are 6 classes"),
        ({"test_y": None}, "lacks test_y"),
    ],
)
def test_bad_arrays_are_refused_and_nothing_is_written(make_cache, changes, message):
    with pytest.raises(RapfError, match=message):
        make_cache(**changes)
    assert not Path("cache").exists()


def test_out_replaces_a_cache_and_nothing_else(make_cache):
    path = make_cache("old", blobs(classes=4))
    make_cache()
    assert len(rapf.load_cache(rapf.import_features("blobs.npz", out=path)).train.ids) == 6
    with h5py.File("theirs.h5", "w") as file:
        file["x"] = 1
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 3
    for out in Path("theirs.h5"), Path("blobs.npz"), path:
        before = out.read_bytes()
        with pytest.raises(RapfError, match="left as it is"):
            rapf.import_features("blobs.npz", out=out)
        assert out.read_bytes() == before


def test_out_leaves_a_cache_that_another_program_is_changing(make_cache):
    path = make_cache()
    before = rapf.load_cache(path).sha256
    np.savez("other.npz", **blobs(classes=4))
    with h5py.File(path, "r+") as file:
        file.move("header", "aside")
        file.flush()
        with pytest.raises(RapfError, match=r"left as it is\. Close any program"):
            rapf.import_features("other.npz", out=path)
        file.move("aside", "header")
    assert rapf.load_cache(path).sha256 == before


@pytest.mark.parametrize("step", ["__enter__", "close"])
def test_ctrl_c_waits_until_h5py_has_closed_and_the_old_cache_stays(make_cache, monkeypatch, step):
    path = make_cache()
    before, real, interrupted = path.read_bytes(), getattr(h5py.File, step), []

    def with_ctrl_c(file):
        if file.mode != "r":
            interrupted.append(file)
            signal.raise_signal(signal.SIGINT)
        return real(file)

    monkeypatch.setattr(h5py.File, step, with_ctrl_c)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            rapf.import_features("blobs.npz", out=path, aligned=False)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert [bool(file) for file in interrupted] == [False]
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_flipped_bit_in_any_dataset_is_caught(make_cache):
    path = make_cache()
    whole = path.read_bytes()
    with h5py.File(path) as file:
        names = "header", "text", "train/features", "train/labels", "test/features", "test/labels"
        offsets = [file[name].id.get_offset() + 40 for name in names]
    for offset in offsets:
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :])
        with pytest.raises(RapfError, match=r"damaged.*checksum"):
            rapf.load_cache(path)


def test_a_cut_file_is_caught(make_cache):
    path = make_cache()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RapfError, match="damaged"):
        rapf.load_cache(path)


@pytest.mark.parametrize("trick", ["link", "external", "huge"])
def test_a_cache_cannot_point_outside_itself_or_claim_any_size(make_cache, trick):
    path = make_cache()
    shutil.copy(path, "other.h5")
    blobs()["text"].tofile("other.bin")
    with h5py.File(path, "r+") as file:
        del file["text"]
        if trick == "link":
            file["text"] = h5py.ExternalLink("other.h5", "text")
        elif trick == "external":
            file.create_dataset("text", (6, 16), "f4", external="other.bin")
        else:
            file.create_dataset("text", (10**6, 10**6), "f4")
    with pytest.raises(RapfError, match=r"is a link|not a plain array"):
        rapf.load_cache(path)


def test_a_full_disk_leaves_the_old_cache_whole(make_cache):
    resource = pytest.importorskip("resource")
    path = make_cache()
    before = path.read_bytes()
    np.savez("large.npz", **blobs(rows=2000))
    done = subprocess.run(
        [sys.executable, "-m", "rapf", "import", "large.npz", "--out", path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Could not write" in done.stderr
    assert "Traceback" not in done.stderr
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_sample_is_small_and_made_by_extract():
    sample = rapf.load_cache()
    assert SAMPLE.stat().st_size < 3_000_000
    assert (sample.path, sample.train.features.shape) == (SAMPLE, (2500, 384))
    assert sample.train.backbone.model == "facebook/dinov2-small"


def test_version_1_files_open_whole():
    """These two files stand for what users have stored. Never make them again."""
    cache, result = rapf.load_cache(FIXTURES / "cache-v1.h5"), rapf.load_result(FIXTURES / "result-v1.json")
    assert cache.train.features.tolist() == [[1, 0], [2, 0.5], [0, 1], [0.5, 2]]
    assert cache.test.features.tolist() == [[3, 1], [1, 3], [2, 1]]
    assert (cache.train.labels.tolist(), cache.test.labels.tolist()) == ([0, 0, 1, 1], [0, 1, 1])
    assert (cache.train.names, cache.train.text.tolist()) == (("café", "tea"), [[1, 0], [0, 1]])
    assert (cache.provenance.dataset, cache.train.backbone.aligned) == ("drinks", True)
    assert result.cache.sha256 == cache.sha256
    assert (result.method, result.order, result.predictions) == ("ncm", (0, 1), [0, 1, 0])
    assert result.accuracy == pytest.approx([100, 200 / 3])


def test_a_version_2_result_opens_whole(tmp_path):
    """This file stands for what users have stored. Never make it again."""
    path = FIXTURES / "result-v2.json"
    result = rapf.load_result(path)
    assert str(result.scenario) == "2+1+3, 3-shot, imbalance 4, tail last, label noise 0.1"
    assert (result.method, result.classes, result.validation.fraction) == ("rapf", [2, 3, 6], 0.25)
    assert (result.train_rows, result.state_bytes, result.correct[-1]) == ([12, 2, 8], 544, [12, 10, 15])
    assert result.group_accuracy == pytest.approx({"head": 60, "middle": 70, "tail": 55})
    assert result.also_scored == {"other": pytest.approx([250 / 3] * 3)}
    again = json.loads(save_result(result, tmp_path / "again.json").read_text())["result"]
    assert again.items() >= json.loads(path.read_text())["result"].items()


def test_a_version_2_cache_opens_whole():
    """This file stands for what users have stored. Never make it again."""
    cache = rapf.load_cache(FIXTURES / "cache-v2.h5")
    train, test, origin = cache.train, cache.test, cache.provenance
    assert (train.features.tolist(), train.labels.tolist()) == ([[1, 0], [2, 0.5], [0, 1], [0.5, 2]], [0, 0, 1, 1])
    assert (test.features.tolist(), test.labels.tolist()) == ([[3, 1], [1, 3], [1, 2]], [0, 1, 0])
    assert np.array_equal(train.views, np.stack([train.features + 0.25, train.features + 0.5], axis=1))
    assert (test.views, train.layer_names, train.text.tolist()) == (None, ("cls1", "mean2"), [[1, 0], [0, 1]])
    for split, rows in (train, 4), (test, 3):
        assert np.array_equal(split.layers, np.arange(rows * 6).reshape(rows, 2, 3))
        assert np.array_equal(split.extra("digests"), np.arange(rows * 8).reshape(rows, 8))
    assert np.allclose(train.prompts, [[[0.8, 0.6], [0.8, -0.6]], [[0, 1], [0, 0]]])
    assert train.images == [f"train/{name}/{n}.png" for name in ("café", "tea") for n in (1, 2)]
    assert test.images == ["test/café/1.png", "test/tea/1.png", "test/café/2.png"]
    assert (origin.view_seed, origin.descriptions, origin.places[0].from_cache) == (7, "drinks.json", "../drinks")
    assert cache.identified() is cache


def test_a_version_3_result_and_its_tables_open_whole(tmp_path):
    """These files stand for what users have stored. Never make them again."""
    (path,) = (FIXTURES / "runs-v3").glob("*.json")
    result = rapf.load_result(path)
    assert result.cache.sha256 == rapf.load_cache(FIXTURES / "cache-v2.h5").sha256
    assert [each.tolist() for each in result.by_task()] == [[[0, -1, 0], [0, 1, 1]], [[1, 0, 1], [1, 1, 1]]]
    again = json.loads(save_result(result, tmp_path / "again.json").read_text())["result"]
    assert again.items() >= json.loads(path.read_text())["result"].items()
    (lost,) = rapf.find_errors("Means", runs_dir=path.parent).images
    assert (lost.image, lost.task, lost.predicted) == ("test/café/2.png", 2, "tea")

    results = rapf.load_results(path.parent)
    table = results.main_tables()[0]
    assert {row[0].text + row[0].marks: [cell.text for cell in row[1:]] for row in table.cells} == {
        "Means": ["83.33", "66.67"],
        "Logged¶": ["80.00", "70.00"],
        "Made up†‖": ["90.00 ± 1.50", "80.00"],
    }
    (layout,) = results.layouts
    assert (layout.captions["main"], layout.entries[2].quote.source) == (("Two drinks.", "tab:drinks"), "An example")


@pytest.mark.parametrize(
    ("limit", "found"), [("CLASSES", "6 classes"), ("WIDTH", "16 numbers"), ("DATA_FILE", "bytes")]
)
def test_a_cache_past_a_limit_is_refused(make_cache, monkeypatch, limit, found):
    path = make_cache()
    monkeypatch.setattr(limits, limit, replace(getattr(limits, limit), most=5))
    with pytest.raises(RapfError, match=f"{found}.*the limit is 5"):
        rapf.load_cache(path)


def test_a_killed_writers_leftover_goes_after_a_day_and_nothing_else_does(make_cache, tmp_path):
    (tmp_path / "cache").mkdir()
    old, fresh, users = (tmp_path / "cache" / name for name in (f".{'a' * 16}.tmp", f".{'b' * 16}.tmp", ".notes.tmp"))
    for path in old, fresh, users:
        path.touch()
    for path in old, users:
        os.utime(path, (1, 1))
    make_cache()
    assert [path.exists() for path in (old, fresh, users)] == [False, True, True]
