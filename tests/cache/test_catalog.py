"""Which cache a command takes."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import blobs, image_tree, save_image

import rapf
from rapf import RapfError


def test_a_folder_never_gets_the_cache_of_another_with_its_name(cli, tiny_clip, monkeypatch):
    for parent in "abc":
        image_tree(Path(parent, "photos"), {f"{parent}1": 2, f"{parent}2": 2})
    first = rapf.extract_features("a/photos", model=tiny_clip, decoders=0)
    assert rapf.load_cache(dataset="photos").path == first
    rapf.extract_features("b/photos", model=tiny_clip, decoders=0)
    Path("link").symlink_to("a/photos")
    for spelling in "a/photos", "./a/photos/", str(Path("a/photos").resolve()), "link":
        assert rapf.load_cache(dataset=spelling).train.ids == ("a1", "a2")
    with pytest.raises(RapfError, match=r"several datasets called 'photos': .*a/photos, .*b/photos"):
        rapf.load_cache(dataset="photos")
    with pytest.raises(RapfError, match=r"no cache made from .*c/photos"):
        rapf.load_cache(dataset="c/photos")
    assert ["Source", str(Path("a/photos").resolve())] in [line.split() for line in cli("info", first).out.splitlines()]
    assert str(Path("b/photos").resolve()) in cli("info").out
    first.unlink()
    monkeypatch.chdir("c")
    with pytest.raises(RapfError, match=r"no cache made from .*c/photos"):
        rapf.load_cache(dataset="photos", cache_dir="../cache")


def test_a_foreign_file_is_passed_over_but_a_damaged_cache_is_not(make_cache, caplog):
    ours = make_cache()
    os.utime(ours, (1, 1))
    with h5py.File("cache/keras.h5", "w") as file:
        file["weights"] = [1, 2]
    Path("cache/notes.h5").write_text("notes")
    assert rapf.load_cache().path == ours
    assert "keras.h5 is not a rapf cache" in caplog.text
    os.truncate(shutil.copy(ours, "cache/cut.h5"), 3000)
    with pytest.raises(RapfError, match=r"cut\.h5 is damaged"):
        rapf.load_cache()


CHANGES = {
    "added": lambda photos: save_image(photos / "train/ant/new.png"),
    "replaced": lambda photos: save_image(photos / "test/bee/0.png", seed=9),
    "removed": lambda photos: (photos / "train/ant/0.png").unlink(),
    "moved": lambda photos: (photos / "train/ant/3.png").rename(photos / "train/bee/3.png"),
    "class removed": lambda photos: [shutil.rmtree(photos / side / "bee") for side in ("train", "test")],
    "unused folder": lambda photos: save_image(photos / "val/ant/0.png"),
}
RUN = "--method", "ncm", "--base", 1, "--increment", 1


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_folder_is_not_answered_with_its_old_cache(cli, photos, tiny_clip, change):
    extract = "extract", "--dataset", "photos", "--model", tiny_clip, "--decoders", 0, "--out", "cache/photos.h5"
    cli(*extract)
    CHANGES[change](photos)
    Path("plan.yaml").write_text("datasets: {photos: {scenarios: {A: {}}}}\nrows: {Means: {method: ncm}}")
    for command in ("run", "--dataset", "photos", *RUN), ("sweep", "--dataset", photos, *RUN), ("sweep", "plan.yaml"):
        done = cli(*command)
        assert done.code == 1
        assert "photos has changed since its cache was made" in done.err
    assert "has changed" in cli("run", *RUN).err
    assert cli("run", "--cache", "cache/photos.h5", *RUN).code == cli("info", "photos").code == 0
    cli(*extract)
    assert cli("run", "--dataset", "photos", *RUN).code == 0


def test_a_folder_with_new_clutter_or_that_is_gone_keeps_its_cache_and_no_image_is_opened(photos, tiny_clip):
    path = rapf.extract_features(photos, model=tiny_clip, decoders=0)
    for name in "train/ant/.DS_Store", "train/notes.txt", "figure.png":
        (photos / name).touch()
    check = "import rapf, sys; rapf.load_cache(dataset='photos'); assert not {'PIL', 'open_clip'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
    shutil.rmtree(photos)
    assert rapf.load_cache(dataset=str(photos)).path == path
    photos.mkdir()  # as an unmounted disk leaves it
    assert rapf.load_cache(dataset=str(photos)).path == path


def test_a_changed_file_is_not_answered_with_its_old_import(make_cache):
    path = make_cache()
    assert rapf.load_cache(dataset="blobs").path == path
    os.utime("blobs.npz", (time.time() + 2,) * 2)
    assert rapf.load_cache(dataset="blobs").path == path
    np.savez("blobs.npz", **blobs(seed=1))
    with pytest.raises(RapfError, match=r"blobs\.npz has changed.*rapf import"):
        rapf.load_cache(dataset="blobs")


@pytest.mark.parametrize("change", ["labels", "names", "part"])
def test_a_changed_folder_of_arrays_is_not_answered_with_its_old_import(change):
    arrays = blobs(2)
    Path("emb/img_emb").mkdir(parents=True)
    np.save("emb/img_emb/img_emb_0.npy", arrays["train_x"])
    np.save("emb/labels.npy", arrays["train_y"])
    Path("emb/names.txt").write_text("heron\nnewt")
    path = rapf.import_features("emb", test_fraction=0.2)
    Path("emb/notes.md").touch()
    assert rapf.load_cache(dataset="emb").path == path
    if change == "labels":
        np.save("emb/labels.npy", 1 - arrays["train_y"])
    elif change == "names":
        Path("emb/names.txt").write_text("heron\notter")
    else:
        np.save("emb/img_emb/img_emb_1.npy", arrays["test_x"])
    with pytest.raises(RapfError, match=r"emb has changed.*rapf import"):
        rapf.load_cache(dataset="emb")


@pytest.mark.parametrize("option", ["class_file", "split_file"])
def test_a_changed_class_file_or_split_file_is_announced(tiny_clip, option, caplog):
    image_tree(Path("photos"), {"x": 2, "y": 2})
    text = "heron\nnewt" if option == "class_file" else "train\nx/0.png\ny/0.png\ntest\nx/1.png\ny/1.png"

    def warns_after(content, extract):
        Path("list.txt").write_text(content)
        if extract:
            rapf.extract_features("photos", model=tiny_clip, decoders=0, **{option: "list.txt"})
        caplog.clear()
        rapf.load_cache(dataset="photos")
        return "list.txt has changed" in caplog.text

    assert not warns_after(text, extract=True)
    assert not warns_after(text, extract=False)
    assert warns_after(f"# a note\n{text}", extract=False)
    assert not warns_after(f"# a note\n{text}", extract=True)
