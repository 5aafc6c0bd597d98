"""A cache knows its images, wherever they lie now."""

import os
import pickle
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
from helpers import image_tree, save_image
from PIL import Image

import rapf
from rapf import RapfError
from rapf.cache import places
from rapf.cache.extras import Extra, packed_keys
from rapf.cache.hdf5 import read_rows, write_cache
from rapf.extract import identity
from rapf.extract.datasets import list_images
from rapf.extract.encode import Encoder
from rapf.extract.images import DECODER_VERSION
from rapf.extract.locate import find_images
from rapf.files import fingerprint


@pytest.fixture
def extract(tiny_clip):
    return partial(rapf.extract_features, model=tiny_clip, decoders=0, device="cpu", precision="float32")


@pytest.fixture
def forbid(monkeypatch):
    return lambda owner, name: monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def paths(cache, split="test", **options):
    return [Path(item.source) for item in find_images(cache, split, **options)]


def test_each_row_has_the_path_of_its_image(photos, extract):
    (photos / "train/ant/1.png").write_bytes(b"no picture")
    shutil.copy(photos / "test/bee/0.png", photos / "train/bee/0.png")
    cache = rapf.load_cache(extract(photos))
    assert cache.train.images[:5] == [f"train/{name}.png" for name in ("ant/0", "ant/2", "ant/3", "bee/1", "bee/2")]
    assert [key.split("/")[1] for key in cache.test.images] == [cache.test.ids[c] for c in cache.test.labels]
    assert paths(cache, "train") == [photos / key for key in cache.train.images]
    assert paths(cache, rows=[4, 0]) == [photos / "test/cat_fish/0.png", photos / "test/ant/0.png"]
    assert cache.train.select([1]).images == ["train/bee/1.png", "train/bee/2.png"]


@pytest.mark.parametrize("original", ["gone", "there", "changed"])
def test_a_folder_and_its_cache_work_in_a_copy(extract, tmp_path, monkeypatch, forbid, cli, original):
    image_tree(tmp_path / "mine/sets/photos", {"ant": 5, "bee": 5})
    monkeypatch.chdir("mine")
    first = rapf.load_cache(extract("sets/photos"))
    shutil.copytree(tmp_path / "mine", tmp_path / "theirs", copy_function=shutil.copy)
    monkeypatch.chdir("../theirs")
    if original == "gone":
        shutil.rmtree(tmp_path / "mine")
    elif original == "changed":
        save_image(tmp_path / "mine/sets/photos/ant/0.png", seed=7)
    for dataset in None, "photos", "sets/photos":
        cache = rapf.load_cache(dataset=dataset)
        assert cache.sha256 == first.sha256
        assert paths(cache) == [tmp_path / "theirs/sets/photos" / key for key in cache.test.images]
        forbid(places, "folder_content")  # they are read through only once
    done = cli("run", "--method", "ncm", "--base", 1, "--increment", 1)
    assert (done.code, "changed" in done.err) == (0, False)

    forbid(Encoder, "__init__")
    again = rapf.load_cache(extract("sets/photos"))
    assert (again.path, again.sha256) == (first.path, first.sha256)
    assert again.provenance.source == str(tmp_path / "theirs/sets/photos")
    forbid(identity, "digests")
    assert extract("sets/photos") == first.path


def test_a_copy_is_read_through_once_where_no_note_of_it_can_be_kept(photos, extract, monkeypatch):
    cache, reads, read = extract(photos), [], places.folder_content
    shutil.copytree(photos, "elsewhere/photos")
    Path("cache/.copies").touch()
    monkeypatch.setattr(places, "folder_content", lambda folder: reads.append(folder) or read(folder))
    assert (rapf.load_cache(dataset="elsewhere/photos").path, len(reads)) == (cache, 1)


def test_a_moved_folder_is_found_by_root_or_once_it_has_been_named(photos, extract, tmp_path):
    cache = rapf.load_cache(extract(photos))
    (tmp_path / "disk").mkdir()
    moved = photos.rename(tmp_path / "disk/photos")
    with pytest.raises(RapfError, match=r"not in .*photos.*--root"):
        paths(cache)
    assert paths(cache, root="disk") == paths(cache, root=moved) == [moved / key for key in cache.test.images]
    with pytest.raises(RapfError, match=r"lacks these images.*test/ant/0\.png.*--root"):
        paths(cache, root=moved / "train")
    with pytest.raises(RapfError, match="no folder at nowhere"):
        paths(cache, root="nowhere")
    renamed = shutil.copytree(moved, tmp_path / "disk/pictures")
    assert rapf.load_cache(dataset="disk/pictures").sha256 == cache.sha256
    assert paths(cache)[0] == renamed / "test/ant/0.png"


def test_another_text_in_a_copy_encodes_no_image(photos, extract, forbid, monkeypatch):
    first = rapf.load_cache(extract(photos))
    shutil.copytree(photos, "elsewhere/photos")
    forbid(Encoder, "encode")
    second = rapf.load_cache(extract("elsewhere/photos", templates="a drawing of a {}"))
    assert np.array_equal(second.train.features, first.train.features)
    assert second.train.images == first.train.images
    monkeypatch.chdir("cache")
    assert rapf.load_cache(dataset="photos", cache_dir=".").sha256 == second.sha256  # one dataset, seen in two places


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_change_that_keeps_names_sizes_and_times_is_noticed(extract, is_copy):
    folder = image_tree(Path("photos"), {"ant": 5, "bee": 5}, "bmp")
    cache = rapf.load_cache(extract("photos"))
    os.utime(folder / "ant/0.bmp")
    assert rapf.load_cache(dataset="photos").path == cache.path
    folder = shutil.copytree(folder, Path("other/photos")) if is_copy else folder
    image = folder / cache.test.images[0]
    before = image.stat()
    save_image(image, seed=99)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert image.stat().st_size == before.st_size
    with pytest.raises(RapfError, match="changed"):
        rapf.load_cache(dataset=str(folder))
    with pytest.raises(RapfError, match=f"have changed since the cache was made: {cache.test.images[0]}"):
        paths(cache, root=folder)
    assert len(paths(cache, "train", root=folder)) == 8
    assert extract(folder) != cache.path
    assert rapf.load_cache(cache.path).sha256 == cache.sha256


def test_a_copy_may_spell_accents_otherwise(extract):
    image_tree(Path("photos"), {"café": 3, "thé": 3})
    cache = rapf.load_cache(extract("photos"))
    for name in "café", "thé":
        shutil.copytree(Path("photos", name), Path("mac/photos", normalize("NFD", name)))
    assert rapf.load_cache(dataset="mac/photos").path == cache.path
    assert all(path.is_file() and "mac" in path.parts for path in paths(cache, root="mac"))


def test_a_key_leads_nowhere_outside_the_dataset(photos, extract, tmp_path):
    cache = rapf.load_cache(extract(photos))
    outside = shutil.copy(photos / "test/ant/0.png", tmp_path / "outside.png")
    for key in "../outside.png", str(outside):
        test = replace(cache.test, extras={**cache.test.extras, "images": Extra.of(packed_keys([key] * 5))})
        with pytest.raises(RapfError, match="lacks these images"):
            paths(replace(cache, test=test), rows=[0])


def test_a_named_dataset_is_found_in_its_archive_and_never_downloaded(extract):
    folder, random = Path("data/cifar-100-python"), np.random.default_rng(0)
    folder.mkdir(parents=True)
    pixels = {split: random.integers(256, size=(4, 3072), dtype=np.uint8) for split in ("train", "test")}
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "baby"]}))
    for split, data in pixels.items():
        (folder / split).write_bytes(pickle.dumps({"data": data, "fine_labels": [0, 1, 1, 0]}))
    cache = rapf.load_cache(extract("cifar100"))
    assert cache.test.images == ["apple/test-0", "baby/test-1", "baby/test-2", "apple/test-3"]
    Path("data").rename("moved")
    (item,) = find_images(cache, "test", [2], root="moved")
    assert np.array_equal(item.source.transpose(2, 0, 1).ravel(), pixels["test"][2])
    with pytest.raises(RapfError, match="--root"):
        find_images(cache, "test", root="cache")


def test_joined_caches_find_each_datasets_images(photos, extract, tmp_path):
    folders = [photos, *(image_tree(tmp_path / name, {"x": 3, "y": 3}, seed=n) for n, name in enumerate("ab", 5))]
    caches = [rapf.load_cache(extract(folder)) for folder in folders]
    joined = rapf.load_cache(rapf.concat_caches([caches[0], rapf.concat_caches(caches[1:], "ab.h5")], "all.h5"))
    assert paths(joined) == [path for cache in caches for path in paths(cache)]
    assert joined.test.images[-1] == f"3:{caches[2].test.images[-1]}"


def test_a_cache_without_keys_names_the_extract_that_adds_them_from_its_features(photos, extract, forbid):
    (photos / "train/ant/1.png").write_bytes(b"no picture")
    cache = rapf.load_cache(extract(photos))
    train, made = cache.train, cache.train.backbone
    state = list_images(str(photos), Path(), (), None, 0.2, 0).digest()
    encoder = made.weights_sha256, made.activation, made.preprocessing, made.precision
    released = {"images_key": fingerprint([state, encoder, True, DECODER_VERSION]), "request_key": "old", "places": ()}
    origin = replace(cache.provenance, folder_content=None, images_state=None, images_content=None, **released)
    splits = {split: replace(read_rows(cache.path, split), extras={}) for split in ("train", "test")}
    write_cache(Path("cache/old.h5"), splits, train.ids, train.names, train.text, made, origin)
    expected = train.images
    cache.path.unlink()
    with pytest.raises(RapfError, match=r"has no keys of its images.*rapf extract"):
        paths(rapf.load_cache(dataset="photos"))
    forbid(Encoder, "encode")
    again = rapf.load_cache(extract(photos))
    assert (again.sha256, again.train.images) == (cache.sha256, expected)
    assert Image.open(paths(again)[0]).size == (40, 36)
