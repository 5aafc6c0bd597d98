"""Which cache a command takes."""

import os
import shutil
from pathlib import Path

import h5py
import pytest
from helpers import image_tree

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
