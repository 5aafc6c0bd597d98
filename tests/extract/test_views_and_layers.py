"""Extractions with views and layers: what they hold, that they repeat, and what they reuse."""

import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from rapf import RapfError
from rapf.api.caches import check_extraction
from rapf.cache import limits
from rapf.extract import encode, identity, images
from rapf.extract.options import parse_model
from rapf.extract.views import random_crop, views_of


def close(found, expected):
    return found.shape == expected.shape and np.allclose(found, expected, atol=1e-5)


def test_crops_have_their_area_and_shape_and_half_are_mirrored():
    ramp = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (160, 1)))
    crops = [np.asarray(crop) for crop in views_of(ramp, "a/1.png", range(400), 0)]
    areas, aspects = np.array([(crop.size / 200 / 160, crop.shape[1] / crop.shape[0]) for crop in crops]).T
    assert 0.49 < areas.min() < 0.52 < 0.9 < areas.max()
    assert 0.74 < aspects.min() < 0.8 < 1.3 < aspects.max() < 1.35
    assert 160 < sum(crop[0, 0] > crop[0, -1] for crop in crops) < 240
    assert len({crop.min() for crop in crops}) > 30
    others = [np.asarray(crop).shape for crop in views_of(ramp, "a/2.png", range(4), 0)]
    assert others != [crop.shape for crop in crops[:4]]


@pytest.mark.parametrize(("size", "expected"), [((1, 1), (1, 1)), ((900, 3), (4, 3)), ((30, 400), (30, 40))])
def test_a_tiny_or_thin_picture_gives_the_largest_crop_that_fits(size, expected):
    assert random_crop(Image.new("RGB", size), 0.5, np.random.default_rng(0)).size == expected


@torch.no_grad()
def test_each_row_has_the_views_and_layers_of_its_own_image(cache_with, photos, tiny_clip):
    (photos / "train/ant/00.png").write_text("not an image")
    plain, cache = cache_with(cache_dir="plain"), cache_with(views=3, layers="mean2,cls1", batch_size=16)
    model = encode.load_image_encoder(parse_model(str(tiny_clip)), torch.device("cpu"))
    for key, views in zip(cache.train.images, cache.train.views, strict=True):
        crops = views_of(Image.open(photos / key), key.removeprefix("train/"), range(3), 0)
        assert close(views, model.encode(torch.stack([model.transform(crop) for crop in crops])))
    for split, without in (cache.train, plain.train), (cache.test, plain.test):
        tokens = []
        with model.blocks.modules[0].register_forward_hook(lambda *call, tokens=tokens: tokens.append(call[2])):
            model.encode(torch.stack([model.transform(Image.open(photos / key)) for key in split.images]))
        assert close(split.layers[:, 1], tokens[0][:, 0])
        assert np.array_equal(split.features, without.features)
    assert (cache.test.views, cache.test.layer_names) == (None, ("mean2", "cls1"))


def test_views_depend_on_the_seed_and_the_image_alone(cache_with, photos):
    first = cache_with(views=3).train
    copy = Path(shutil.copytree(photos, "elsewhere/renamed"))
    (copy / first.images[0]).unlink()
    again = cache_with(dataset=copy, views=2, batch_size=1, decoders=2, cache_dir="again")
    assert close(again.train.views, first.views[1:, :2])
    assert not close(cache_with(views=3, view_seed=1).train.views, first.views)


KILLED_AMONG_THE_VIEWS = """
import os, signal, sys
import rapf
from rapf.extract import pipeline

pipeline._SECONDS_A_SHARD = -1
add = pipeline.Shards.add

def add_or_die(self, start, shard):
    if shard.features.ndim == 3 and start == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, start, shard)

pipeline.Shards.add = add_or_die
rapf.extract_features(
    sys.argv[1], model=sys.argv[2], views=2, layers="cls1", batch_size=4, decoders=0, device="cpu", precision="float32"
)
"""


def test_a_killed_extraction_resumes_to_the_same_views_and_layers(cache_with, photos, tiny_clip, passes):
    killed = subprocess.run([sys.executable, "-c", KILLED_AMONG_THE_VIEWS, photos, tiny_clip])
    assert killed.returncode == -signal.SIGKILL
    shutil.copytree("cache", "changed")
    asked = {"views": 2, "layers": "cls1", "batch_size": 4}
    resumed = cache_with(**asked)
    assert passes == [(5, 0, 1)]
    assert list(Path("cache").iterdir()) == [resumed.path]
    assert resumed.sha256 == cache_with(**asked, cache_dir="unbroken").sha256
    passes.clear()
    cache_with(**asked | {"view_seed": 1, "layers": "cls2"}, cache_dir="changed")
    assert passes == [(16, "cls2"), (11, 0, 1)]


@pytest.mark.parametrize("out", [None, "mine.h5"])
def test_only_what_no_cache_holds_is_encoded(cache_with, photos, passes, monkeypatch, out):
    (photos / "train/bee/00.png").write_text("not an image")
    whole = cache_with(views=3, layers="cls1,mean2", cache_dir="whole")
    monkeypatch.setattr("rapf.cache.container._BYTES_A_BLOCK", 800)
    paths = set()
    for views, layers, encoded in [
        (0, [], [(17,)]),
        (2, [], [(11, 0, 1)]),
        (3, ["cls1", "mean2"], [(17, "cls1", "mean2"), (11, 2)]),
        (1, ["mean2"], []),
        (0, [], []),
    ]:
        passes.clear()
        cache = cache_with(views=views, layers=layers, out=out)
        assert passes == encoded
        assert close(cache.train.views, whole.train.views[:, :views]) if views else cache.train.views is None
        for split, its in (cache.train, whole.train), (cache.test, whole.test):
            assert close(split.layers, its.layers[:, -len(layers) :]) if layers else split.layers is None
            assert (split.images, split.layer_names) == (its.images, tuple(layers))
        paths.add(cache.path)
    assert len(paths) == (1 if out else 4)


def test_damaged_views_are_found_by_info_and_are_not_reused(cache_with, cli, passes):
    first = cache_with(views=1, layers="cls2")
    described = " ".join(cli("info", first.path).out.split())
    assert "Views 1 of each training image, with the seed 0 Layers cls2; 64 wide" in described
    assert "1 view, 1 layer" in cli("info").out
    content = bytearray(first.path.read_bytes())
    content[content.index(first.train.views[5].tobytes())] ^= 1
    first.path.write_bytes(content)
    assert "is damaged" in cli("info", first.path).err
    cache_with(views=2)
    assert passes[-1] == (11, 0, 1)


def test_a_repeated_request_for_layers_loads_no_model(cache_with, monkeypatch):
    path = cache_with(layers="cls1").path
    monkeypatch.delattr(encode, "load_image_encoder")
    assert cache_with(layers=["cls1"], view_seed=5).path == path


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"layers": "cls0"}, "no layer 'cls0'.*counting from 1"),
        ({"layers": [10]}, "no layer '10'"),
        ({"layers": "cls1,cls1"}, "named 2 times"),
        ({"layers": "cls1,mean3"}, "no layer mean3.*from 1 to 2"),
        ({"views": -1}, "--views is -1"),
        ({"views": 1.5}, "whole number"),
        ({"views": 10**9}, "limit is 256"),
        ({"templates": "{description}"}, "--descriptions"),
    ],
)
def test_a_bad_request_is_refused_before_an_image_is_read(cache_with, photos, tiny_clip, monkeypatch, asked, message):
    monkeypatch.setattr(images, "decode", lambda *_: pytest.fail("an image was decoded"))
    monkeypatch.setattr(identity, "digests", lambda *_: pytest.fail("an image was read"))
    with pytest.raises(RapfError, match=message):
        cache_with(**asked)
    with pytest.raises(RapfError, match=message):
        check_extraction(photos, model=tiny_clip, **asked)


def test_a_model_that_is_no_vit_has_no_layers(cache_with, monkeypatch):
    load = encode.load_image_encoder
    monkeypatch.setattr(encode, "load_image_encoder", lambda *given: replace(load(*given), blocks=None))
    with pytest.raises(RapfError, match=r"not a plain vision transformer.*Leave out --layers"):
        cache_with(layers="cls1")


def test_a_cache_that_would_be_too_large_to_open_is_not_begun(cache_with, passes, monkeypatch):
    size = 4 * (32 * (16 + 2 * 11) + 64 * 16)
    monkeypatch.setattr(limits, "DATA_FILE", replace(limits.DATA_FILE, most=size - 1))
    with pytest.raises(RapfError, match=f"{size:,} bytes.*fewer --views"):
        cache_with(views=2, layers="cls1")
    assert not passes
