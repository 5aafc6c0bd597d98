"""The pipeline, on a tiny CLIP."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from helpers import image_tree, save_image
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import cosine_similarity, normalize

import rapf
from rapf import RapfError
from rapf.devices import has_bfloat16
from rapf.extract import encode, images
from rapf.extract.datasets import BENCHMARKS, Benchmark
from rapf.extract.folders import read_folder
from rapf.extract.images import decode


@pytest.fixture
def extract(photos, tiny_clip):
    return lambda **options: rapf.load_cache(
        rapf.extract_features(photos, **{"model": tiny_clip, "device": "cpu", "precision": "float32"} | options)
    )


@pytest.fixture
def encoded(monkeypatch):
    """The number of images given to the encoder by each extraction."""
    counts, real = [], encode.Encoder.encode

    def counting(encoders, items, *wanted):
        counts.append(len(items))
        return real(encoders, items, *wanted)

    monkeypatch.setattr(encode.Encoder, "encode", counting)
    return counts


@pytest.fixture(scope="module")
def own(tiny_clip):
    """open_clip's own outputs for files, and for prompts."""
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{tiny_clip}")
    model.eval().requires_grad_(False)
    return (
        lambda paths: model.encode_image(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])),
        lambda prompts: model.encode_text(open_clip.tokenize(prompts), normalize=True),
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_cached_features_equal_open_clips_own(extract, photos, own, workers):
    for mode in "P", "RGBA", "L":
        save_image(photos / f"train/bee/{mode}.png", mode=mode)
    save_image(photos / "train/bee/CMYK.jpg", mode="CMYK")
    cache = extract(decoders=workers, batch_size=4)
    for name, split in ("train", cache.train), ("test", cache.test):
        paths = sorted((photos / name).glob("*/*"))
        assert np.allclose(split.features, own[0](paths), atol=1e-5)
        assert [split.names[label] for label in split.labels] == [path.parent.name for path in paths]
    assert np.allclose(
        cache.train.text, own[1]([f"a good photo of a {name}." for name in ("ant", "bee", "cat_fish")]), atol=1e-6
    )
    assert (cache.train.backbone.aligned, cache.train.backbone.activation) == (True, "QuickGELU")
    assert list(Path("cache").iterdir()) == [cache.path]


@pytest.mark.parametrize(
    ("device", "precision", "recorded"), [("cpu", "bfloat16", "bfloat16"), ("cuda", "auto", "float16")]
)
def test_mixed_precision_is_close_and_recorded(extract, device, precision, recorded):
    if not (torch.cuda.is_available() if device == "cuda" else has_bfloat16(torch.device("cpu"))):
        pytest.skip(f"there is no {device} with {recorded}")
    exact, mixed = extract().train, extract(device=device, precision=precision).train
    assert (mixed.backbone.precision, mixed.features.dtype) == (recorded, np.float16)
    assert cosine_similarity(torch.tensor(exact.features), torch.tensor(mixed.features).float()).min() > 0.999


def test_the_same_request_does_no_work(extract, monkeypatch):
    path = extract().path
    written = path.stat().st_ino
    monkeypatch.delattr(encode, "load_image_encoder")
    assert extract().path == path
    assert path.stat().st_ino == written


@pytest.mark.parametrize("out", [None, "mine.h5"])
def test_new_templates_encode_only_text_and_are_averaged(extract, own, encoded, out):
    first, second = extract(out=out), extract(out=out, templates=["a {}", "{} {x} or {}"])
    assert encoded == [16]
    assert np.array_equal(first.train.features, second.train.features)
    assert np.allclose(
        second.train.text[1], normalize(own[1](["a bee", "bee {x} or bee"]).mean(dim=0), dim=0), atol=1e-6
    )
    assert (first.path == second.path) == (out is not None)


def test_a_changed_image_is_never_answered_with_old_features(extract, photos, own):
    extract(out="mine.h5")
    changed = save_image(photos / "train/ant/0.png", seed=99)
    assert np.allclose(extract(out="mine.h5").train.features[:1], own[0]([changed]), atol=1e-5)


def test_changed_weights_are_never_answered_with_old_features(extract, tiny_clip):
    weights = Path(shutil.copytree(tiny_clip, "model"), "open_clip_model.safetensors")
    before = extract(model="model", out="mine.h5")
    state = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(state | {"visual.proj": 2 * state["visual.proj"]}, weights)
    assert np.allclose(extract(model="model", out="mine.h5").train.features, 2 * before.train.features, atol=1e-5)


def test_a_damaged_cache_is_made_again(extract):
    first = extract()
    first.path.write_bytes(first.path.read_bytes()[:3000])
    assert extract().sha256 == first.sha256


def test_unreadable_images_are_named_and_shift_no_label(extract, photos, caplog):
    clean = extract()
    for name in "00", "01", "02":  # a whole batch of them
        (photos / f"train/ant/{name}.png").write_text("not an image")
    cut = save_image(photos / "test/bee/0cut.jpg", size=(200, 200))
    cut.write_bytes(cut.read_bytes()[:5000])
    cache = extract(batch_size=2)
    for found, expected in (cache.train, clean.train), (cache.test, clean.test):
        assert np.allclose(found.features, expected.features, atol=1e-5)
        assert np.array_equal(found.labels, expected.labels)
    assert len(cache.provenance.unreadable) == 4
    assert str(cut) in cache.provenance.unreadable[-1]
    assert str(cut) in caplog.text


def test_a_class_with_no_readable_image_is_refused(extract, photos):
    for path in (photos / "train/bee").iterdir():
        path.write_bytes(b"")
    with pytest.raises(RapfError, match="No training image of bee"):
        extract()


def test_an_unsplit_folder_with_a_class_of_one_image_runs(tiny_clip, caplog):
    cache = rapf.load_cache(
        rapf.extract_features(image_tree(Path("set"), {"a": 5, "b": 1, "c": 5, "d": 5}), model=tiny_clip)
    )
    assert (cache.train.counts().tolist(), cache.test.counts().tolist()) == ([4, 1, 4, 4], [1, 0, 1, 1])
    assert "no test images" in caplog.text
    assert len(rapf.run(cache, epochs=1).runs[0].predictions) == 3


KILLED_AFTER_THREE_SHARDS = """
import os, signal, sys
import rapf
from rapf.extract import pipeline

pipeline._SECONDS_A_SHARD = -1
add = pipeline.Shards.add

def add_or_die(self, start, shard):
    if start == 12:
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, start, shard)

pipeline.Shards.add = add_or_die
rapf.extract_features(sys.argv[1], model=sys.argv[2], batch_size=4, decoders=0, device="cpu", precision="float32")
"""


def test_a_killed_extraction_resumes_to_the_same_cache(extract, photos, tiny_clip, encoded):
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_THREE_SHARDS, photos, tiny_clip])
    assert killed.returncode == -signal.SIGKILL
    assert not list(Path("cache").glob("*.h5"))
    shutil.copytree("cache", "damaged")
    second = sorted(Path("damaged").glob(".partial-*/*.npz"))[1]
    content = bytearray(second.read_bytes())
    content[300] ^= 1
    second.write_bytes(content)

    caches = [extract(batch_size=4, cache_dir=folder) for folder in ("cache", "damaged", "unbroken")]
    assert encoded == [4, 4, 4, 16]  # the rest; the damaged shard and the rest; everything
    assert len({cache.sha256 for cache in caches}) == 1
    assert list(Path("cache").iterdir()) == [caches[0].path]


@pytest.fixture
def stopped(cli, photos, tiny_clip, monkeypatch):
    """The command for a named dataset, after it has stopped at the tenth of its 16 images, and that image."""
    monkeypatch.setitem(BENCHMARKS, "named", Benchmark(lambda *_: read_folder(photos), (3, 11, 5)))
    broken = photos / "train/cat_fish/2.png"
    broken.write_text("not an image")
    command = "extract", "--dataset", "named", "--model", tiny_clip, "--batch-size", 2, "--decoders", 0
    assert "Could not read the image" in cli(*command).err
    return command, broken


@pytest.mark.parametrize("remedy", ["skip", "replace", "delete"])
def test_every_remedy_for_an_unreadable_image_resumes(cli, encoded, stopped, remedy):
    command, broken = stopped
    if remedy == "skip":
        command = *command, "--skip-unreadable"
    elif remedy == "replace":
        save_image(broken, seed=7)
    else:
        broken.unlink()
    resumed, unbroken = (Path(cli(*command, "--cache-dir", folder).out.strip()) for folder in ("cache", "unbroken"))
    assert encoded[1:] == ([7, 15] if remedy == "delete" else [8, 16])
    assert rapf.load_cache(resumed).sha256 == rapf.load_cache(unbroken).sha256
    assert list(Path("cache").iterdir()) == [resumed]


@pytest.mark.parametrize("change", ["an image", "the precision"])
def test_kept_shards_never_answer_for_something_else(cli, encoded, stopped, monkeypatch, change):
    monkeypatch.setattr(encode, "check_precision", lambda *_, **__: None)
    command = *stopped[0], "--skip-unreadable"
    if change == "an image":
        save_image(Path("photos/train/ant/0.png"), seed=7)
    else:
        command = *command, "--precision", "float32" if has_bfloat16(torch.device("cpu")) else "bfloat16"
    resumed, unbroken = (Path(cli(*command, "--cache-dir", folder).out.strip()) for folder in ("cache", "unbroken"))
    assert rapf.load_cache(resumed).sha256 == rapf.load_cache(unbroken).sha256
    assert list(Path("cache").iterdir()) == [resumed]


def test_images_that_were_left_out_are_tried_again(extract, monkeypatch):
    def denied_to_bees(item, upright):
        if item.key.startswith("bee/"):
            raise PermissionError("denied")
        return decode(item, upright)

    with monkeypatch.context() as patched:
        patched.setattr(images, "decode", denied_to_bees)
        with pytest.raises(RapfError, match="No training image of bee"):
            extract(decoders=0)
    assert extract().provenance.unreadable == ()


@pytest.mark.parametrize("decoders", [0, 2])
def test_an_interruption_keeps_the_work_and_says_so(cli, photos, tiny_clip, encoded, monkeypatch, decoders):
    def interrupted(item, upright):
        if item.key == "cat_fish/2.png":
            raise KeyboardInterrupt
        return decode(item, upright)

    command = "extract", "--dataset", photos, "--model", tiny_clip, "--batch-size", 4, "--decoders", decoders
    with monkeypatch.context() as patched:
        patched.setattr(images, "decode", interrupted)
        done = cli(*command, "--precision", "float32")
    assert done.code == 130
    assert "work is kept, and the same command resumes" in done.err
    assert cli(*command, "--precision", "float32").code == 0
    assert encoded == [16, 8]


def test_an_up_to_date_cache_becomes_the_one_made_last(extract):
    first, second = extract().path, extract(templates="a {}").path
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    extract()
    assert rapf.load_cache().path == first


@pytest.mark.parametrize(
    ("out", "warned"), [("cache/x", True), ("cache/.x.h5", True), ("cache/x.h5", False), ("x", False)]
)
def test_a_name_that_hides_a_cache_in_the_folder_gets_a_warning(extract, make_cache, caplog, out, warned):
    make_cache()
    extract(out=out)
    rapf.import_features("blobs.npz", out=Path(out).absolute())
    assert caplog.text.count("does not list") == 2 * warned


def test_a_damaged_cache_gives_no_features_to_another(extract, encoded):
    first = extract()
    content = bytearray(first.path.read_bytes())
    content[content.index(first.train.features[5].tobytes())] ^= 1
    first.path.write_bytes(content)
    assert np.array_equal(extract(templates="a {}").train.features, first.train.features)
    assert encoded == [16, 16]


def test_class_names_that_are_codes_get_a_warning_that_a_class_file_ends(tiny_clip, caplog):
    folder = image_tree(Path("set"), {"n01440764": 2, "n01443537": 2})
    Path("names.txt").write_text("n01443537 goldfish\nn01440764 tench")
    named = rapf.load_cache(rapf.extract_features(folder, model=tiny_clip, class_file="names.txt"))
    assert named.train.names == ("tench", "goldfish")
    assert "are codes" not in caplog.text
    rapf.extract_features(folder, model=tiny_clip)
    assert "are codes" in caplog.text
