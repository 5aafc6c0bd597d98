"""No copy of a test image is trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import image_tree, save_image
from PIL import Image

import rapf
from rapf.errors import RapfError


def photo(seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((96, 96))


def test_a_test_image_is_left_out_however_it_was_saved_and_its_likes_are_not(cli, photos, tiny_clip):
    picture, marked, train = photo(), photo(), photos / "train"
    picture.save(photos / "test/ant/photo.png")
    shutil.copy(photos / "test/ant/photo.png", train / "bee/same.png")
    picture.save(train / "ant/lossless.bmp")
    picture.save(train / "ant/lossy.jpg")
    picture.resize((64, 64)).save(train / "ant/smaller.png")
    marked.paste("white", (40, 40, 46, 46))
    marked.save(train / "cat_fish/marked.jpg")
    picture.rotate(0, translate=(2, 0)).save(train / "cat_fish/moved.jpg")
    picture.point(lambda value: value + 1).save(train / "cat_fish/lighter.png")
    done = cli("extract", "--dataset", photos, "--model", tiny_clip, "--decoders", 0)
    cache = rapf.load_cache(done.out.strip())
    assert (cache.train.counts().tolist(), len(cache.test.labels)) == ([4, 3, 7], 6)
    assert "Left out 4 of the 18 training images: copies of test images (ant/lossless.bmp is ant/photo.png" in done.err


def test_a_seeded_split_keeps_equal_files_together(tiny_clip):
    folder = image_tree(Path("set"), {"a": 1, "b": 2})
    for name in "a/0", "b/0", "b/1":
        for copy in range(4):
            shutil.copy(folder / f"{name}.png", folder / f"{name} ({copy}).png")
    cache = rapf.load_cache(rapf.extract_features(folder, model=tiny_clip, decoders=0))
    assert (cache.train.counts().tolist(), cache.test.counts().tolist()) == ([5, 5], [0, 5])


def test_a_class_of_nothing_but_test_images_is_refused(photos, tiny_clip):
    save_image(photos / "train/dog/a.png", seed=9)
    save_image(photos / "test/dog/b.png", seed=9)
    with pytest.raises(RapfError, match="Every training image of dog is a copy of a test image"):
        rapf.extract_features(photos, model=tiny_clip, decoders=0)
