"""`rapf learn` and `rapf predict` on folders of images."""

import json
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
from helpers import image_tree, save_image, shared
from huggingface_hub import hf_hub_download
from PIL import Image

import rapf
from rapf import Classifier, RapfError
from rapf.classifier.model import read_model
from rapf.extract import pipeline
from rapf.extract.encode import Encoder

MODEL = Path("m.h5")


def rows():
    return {c.label: c.rows for c in read_model(MODEL).header.classes}


def test_a_folder_gives_the_model_that_its_cache_gives(photos, tiny_clip):
    cache = rapf.load_cache(rapf.extract_features(photos, model=tiny_clip, precision="float32", decoders=0))
    of_folder, of_cache = (Classifier(model=tiny_clip, precision="float32", decoders=0) for _ in range(2))
    lesson = of_folder.learn(photos)
    assert (lesson.estimate.rows, lesson.estimate.correct) == (5, of_cache.learn(cache).estimate.correct)
    found, expected = of_cache.predict(photos / "test", top=3), of_folder.predict(cache, top=3)
    assert [p.labels for p in found] == [p.labels for p in expected]
    assert np.allclose([p.confidences for p in found], [p.confidences for p in expected], atol=1e-2)


def test_images_count_once_whatever_they_are_called(cli, photos, tiny_clip):
    assert "held out" in cli("learn", MODEL, photos / "train", "--model", tiny_clip).out
    before = MODEL.read_bytes()
    (photos / "train/ant/0.png").rename(photos / "train/ant/other.PNG")
    (photos / "train/bee").rename(photos / "train/wasp")
    again = cli("learn", MODEL, photos)
    assert "no new image" in again.out
    assert "3 of wasp as bee" in again.err
    assert MODEL.read_bytes() == before
    image_tree(photos / "train", {"moth": 1, "cat_fish": 1}, ending="bmp", seed=7)
    shutil.copy(photos / "train/moth/0.bmp", photos / "train/moth/copy.bmp")
    assert cli("learn", MODEL, photos / "train").code == 0
    assert rows() == {"ant": 4, "bee": 3, "cat_fish": 5, "moth": 1}


def test_single_classes_and_unreadable_images(cli, photos, tiny_clip):
    image_tree(Path("one"), {"moth": 3}, seed=5)
    Path("one/moth/00.png").write_text("not an image")
    first = cli("learn", MODEL, "one", "--model", tiny_clip, "--method", "joint", "--set", "c=1e6")
    assert "only one class" in first.out
    assert "00.png" in first.err
    assert "keeps features of single images" in first.err
    assert cli("learn", MODEL, photos / "train/ant").code == 0
    assert rows() == {"moth": 3, "ant": 4}
    done = cli("predict", MODEL, "one", "absent.png", photos / "train/ant/1.png", "--out", "p.jsonl")
    lines = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert done.code == 0
    assert [(Path(p["source"]).stem, p["label"], bool(p["error"])) for p in lines] == [
        ("0", "moth", False),
        ("00", None, True),
        ("1", "moth", False),
        ("2", "moth", False),
        ("absent", None, True),
        ("1", "ant", False),
    ]
    assert cli("predict", MODEL, "absent.png").code == 1


@pytest.mark.parametrize("folders", [("class_0", "class_1"), ("101", "102")])
def test_a_folder_is_one_class_with_or_without_its_class_file(tiny_clip, folders):
    def learn(seed, *names):
        Path("names.csv").write_text("\n".join(map(",".join, zip([*folders, "spare"], names, strict=False))))
        month = image_tree(Path(f"month{seed}"), dict.fromkeys(folders, 2), seed=seed)
        rapf.learn(MODEL, month, class_file="names.csv" if names else None, model=tiny_clip, method="ncm")

    learn(0, "cat", "dog", "elk")
    learn(1)
    with pytest.raises(RapfError, match=f"{folders[0]} was 'cat' and is now 'fox'"):
        learn(2, "fox", "dog")
    rapf.learn(MODEL, rapf.extract_features("month2", model=tiny_clip, decoders=0))
    assert rows() == {"cat": 5, "dog": 5}


def test_pil_images_are_labelled_as_their_files_and_odd_endings_are_reported(photos, tiny_clip, caplog):
    classifier = Classifier(model=tiny_clip, method="gda", precision="float32")
    classifier.learn(photos)
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [save_image(Path("inbox/a.jpg"), exif=turned), save_image(Path("inbox/b.png"), 1, mode="P")]
    shutil.copy(files[0], "inbox/c.jpg_large")
    expected = classifier.predict("inbox", top=3)
    assert "left out: c.jpg_large." in caplog.text
    with Image.open(files[0]) as first, Image.open(files[1]) as second:
        found = classifier.predict([first, second], top=3)
        assert classifier.predict(second)[0].label == expected[1].label
    assert [p.source for p in (*expected, *found)] == [*map(str, files), "0", "1"]
    assert [(p.labels, p.confidences) for p in found] == [(p.labels, p.confidences) for p in expected]


def test_a_model_from_a_cache_finds_a_local_encoder_or_asks_where_it_is(photos, tiny_clip):
    cache = rapf.load_cache(rapf.extract_features(photos, model=tiny_clip, decoders=0))
    rapf.learn("placed.h5", cache)
    assert len(Classifier.load("placed.h5").predict(photos / "test")) == 5
    rapf.learn(MODEL, replace(cache, provenance=replace(cache.provenance, model=None)))  # as earlier releases wrote it
    with pytest.raises(RapfError, match=r"does not say where the files are\. Give the --model"):
        Classifier.load(MODEL).predict(photos / "test")
    rapf.learn(MODEL, photos, model=tiny_clip)
    assert len(Classifier.load(MODEL).predict(photos / "test")) == 5


def test_an_interrupted_encoding_resumes_and_gives_the_same_model(photos, tiny_clip, monkeypatch):
    options = {"model": tiny_clip, "method": "ncm", "batch_size": 4, "decoders": 0, "precision": "float32"}
    rapf.learn("unbroken.h5", photos, **options)
    encode, asked = Encoder.encode, []

    def interrupted(encoders, items, *wanted):
        asked.append(len(items))
        for number, batch in enumerate(encode(encoders, items, *wanted)):
            if number == 2:
                raise KeyboardInterrupt
            yield batch

    monkeypatch.setattr(Encoder, "encode", interrupted)
    monkeypatch.setattr(pipeline, "_WORTH_RESUMING", 1)
    with pytest.raises(KeyboardInterrupt):
        rapf.learn(MODEL, photos, **options)
    rapf.learn(MODEL, photos, **options)
    assert (asked, list(Path().glob(".partial-*"))) == ([16, 8], [])
    assert np.array_equal(read_model(MODEL).state["means"], read_model(Path("unbroken.h5")).state["means"])


def test_the_encoder_is_remembered_and_may_move_but_not_change(photos, tiny_clip, monkeypatch):
    shutil.copytree(tiny_clip, "clip")
    path = MODEL.absolute()
    rapf.learn(path, photos, model="clip", templates="a {}")
    monkeypatch.chdir(photos)
    expected = Classifier.load(path).predict("test")
    moved = Path("../clip").rename("moved")
    with pytest.raises(RapfError, match=r"is gone\. Say where it is now with --model"):
        Classifier.load(path).predict("test")
    with pytest.raises(RapfError, match="Leave out --template"):
        rapf.learn(path, "train", templates="the {}")
    rapf.learn(path, "train", model=moved)
    assert Classifier.load(path).predict("test") == expected
    config = moved / "open_clip_config.json"
    config.write_text(config.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    with pytest.raises(RapfError, match=r"another backbone.*activation"):
        rapf.learn(path, "test")


def test_an_image_only_encoder_needs_a_text_model_only_if_the_method_does(photos):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "resnet", safe_serialization=True)
    with pytest.raises(RapfError, match="Add --text-model"):
        rapf.learn(MODEL, photos, model="resnet", method="rapf")
    rapf.learn(MODEL, photos, model="resnet")
    assert rows() == {"ant": 4, "bee": 3, "cat_fish": 4}


@pytest.mark.hub
def test_five_classes_then_five_more_after_the_first_images_are_gone():
    archive, encoder = shared("data/cifar100-sample.tar.gz"), "timm/resnet18.a1_in1k"
    try:
        hf_hub_download(encoder, "config.json")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    with tarfile.open(archive) as tar:
        files = [member for member in tar if member.isfile()]
        classes = sorted({Path(member.name).parent.name for member in files})[:10]
        tar.extractall(members=[member for member in files if Path(member.name).parent.name in classes], filter="data")
    for five, options in (classes[:5], ["--model", encoder]), (classes[5:], []):
        for name in five:
            shutil.move(f"cifar100-sample/train/{name}", f"now/{name}")
        subprocess.run([sys.executable, "-m", "rapf", "learn", MODEL, "now", *options], check=True)
        shutil.rmtree("now")
    right = [p.label == Path(p.source).parent.name for p in Classifier.load(MODEL).predict("cifar100-sample/test")]
    print(f"Right: {sum(right[:50])} of the first 50 and {sum(right[50:])} of the last {len(right) - 50}")
    assert len(right) == 100
    assert min(sum(right[:50]), sum(right[50:])) >= 30
