"""Learning from tables and from lists of images."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import save_image
from PIL import Image

import rapf
from rapf import Classifier, RapfError
from rapf.classifier.model import read_model
from rapf.extract.image_lists import read_table

PAIRS = [("a/1.png", "bee, wild"), ("a/2.png", "café"), ("b 3.png", "007")]


@pytest.fixture
def table():
    for seed, (name, _) in enumerate(PAIRS):
        save_image(Path("data", name), seed)
    return Path("data/labels.csv")


@pytest.fixture
def classifier(tiny_clip):
    return Classifier(model=tiny_clip, method="ncm", precision="float32", decoders=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'path,label\na/1.png,"bee, wild"\na/2.png,café\nb 3.png,007\n',
        'a/1.png,"bee, wild"\na/2.png,café\nb 3.png,007',
        "sep=;\r\nPhotos;;\r\n;;\r\nClass;File;\r\nbee, wild;a\\1.png;\r\n;;\r\n café ;a\\2.png;\r\n007;b 3.png;\r\n",
        "\tname\timage\tLabel\n0\t1.png\ta/1.png\tbee, wild\n1\t2.png\t./a/2.png\tcafé\n2\tb 3.png\tb 3.png\t007\n",
        'path,label\na/1.png,"bee, wild"\npath,label\na/2.png,café\nb 3.png,007\n',
    ],
)
def test_a_table_as_spreadsheets_save_it(table, text, encoding):
    table.write_bytes(text.encode(encoding))
    images = read_table(table)
    found = [(Path(item.source), images.ids[item.label]) for item in images.train]
    assert found == [(Path("data", name).absolute(), label) for name, label in PAIRS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line with both"),
        ("path\na/1.png\n", "no line with both"),
        ("path,label\na/1.png,\na/2.png,ant\n", "Line 2 "),
        ("path,label\na/1.png,ant\n,ant\n", "Line 3 "),
        ("path,label\n,ant\na/1.png,ant\n", "Line 2 "),
        ("path,label\na/1.png,bee, wild\n", "Line 2 "),
        ("a/1.png,bee,3\na/2.png,ant,4\n", "ambiguous"),
    ],
)
def test_a_faulty_table_is_refused(table, text, message):
    table.write_text(text)
    with pytest.raises(RapfError, match=message):
        read_table(table)


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ("ant", "Ant.", "'Ant.' on line 3 is much like 'ant'"),
        ("ant", "#N/A", "'#N/A' on line 3 may mean that the label is missing"),
        ("1", "10", None),
    ],
)
def test_a_label_that_looks_like_a_slip_is_kept_and_pointed_out(table, caplog, first, second, warning):
    table.write_text(f"path,label\na/1.png,{first}\na/2.png,{second}\n")
    assert set(read_table(table).ids) == {first, second}
    assert warning in caplog.text if warning else not caplog.text


def test_a_label_may_lie_outside_the_locale(table):
    table.write_text("path,label\na/1.png,café\n", encoding="utf-8")
    code = f"import rapf.extract.image_lists as t; print(ascii(t.read_table(t.Path({str(table)!r})).ids))"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=ascii_locale, text=True).strip() == ascii(
        ("café",)
    )


def test_a_whole_number_with_a_point_is_that_number(table):
    table.write_text("path,label\na/1.png,12.0\na/2.png,12\nb 3.png,1.5\n")
    assert read_table(table).ids == ("1.5", "12")


def test_a_table_gives_the_model_that_its_folder_gives(cli, photos, tiny_clip):
    lines = [f"{path.relative_to(photos)},{path.parent.name}" for path in sorted(photos.glob("train/*/*"))]
    (photos / "t.csv").write_text("\n".join(["path,label", *lines, "gone.png,ant"]))
    assert "gone.png" in cli("learn", "table.h5", photos / "t.csv", "--model", tiny_clip).err
    cli("learn", "folder.h5", photos / "train", "--model", tiny_clip)
    found, expected = (read_model(Path(name)) for name in ("table.h5", "folder.h5"))
    assert found.header.classes == expected.header.classes
    assert np.allclose(found.state["means"], expected.state["means"], atol=1e-2)
    assert "Save its sheet as CSV" in cli("learn", "table.h5", "t.xlsx").err


FORMS = [str, Path.read_bytes, Image.open]


@pytest.mark.parametrize("first", FORMS)
def test_an_image_is_the_same_as_path_bytes_or_pil(classifier, photos, first):
    paths = sorted(photos.glob("train/*/*"))
    labels = [path.parent.name for path in paths]
    classifier.learn(map(first, paths), labels)
    assert classifier.labels == ("ant", "bee", "cat_fish")
    expected = [p.confidences for p in classifier.predict(paths)]
    for form in FORMS:
        assert not classifier.learn([(form(paths[5]), labels[5])]).classes
        assert [p.confidences for p in classifier.predict([form(path) for path in paths])] == expected
    assert not classifier.learn(photos / "train").classes
    assert classifier.predict(paths[0].read_bytes())[0].source == "0"


def test_a_changed_pil_image_is_not_its_file(classifier, photos):
    path = photos / "train/ant/0.png"
    changed = Image.open(path)
    changed.paste((255, 0, 0), (0, 0, 30, 30))
    lesson = classifier.learn([path, changed, changed, b"no image"], torch.tensor([1, 2, 2, 2]))
    assert classifier.labels == ("1", "2")
    assert [p.label for p in classifier.predict([path, changed])] == ["1", "2"]
    assert lesson.unreadable == ("3 (cannot identify image file)",)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (["a.png"], None, "labels="),
        (["a.png"], ["x", "y"], "1 images and 2 labels"),
        (["a.png"], "x", "two lists"),
        (".", ["x"], "two lists"),
        (["a.png"], [float("nan")], "has the label nan"),
        (np.ones((2, 3)), [0, 1], "Estimator"),
        ([], [], "no images"),
        (["a.png"], ["x"], "could be read"),
    ],
)
def test_faulty_lists_are_refused(tiny_clip, images, labels, message):
    with pytest.raises(RapfError, match=message):
        rapf.learn("m.h5", images, labels, model=tiny_clip)
    assert not Path("m.h5").exists()


def test_heic_is_read_upright(classifier):
    upright = Image.new("RGB", (64, 96), "red")
    upright.paste("blue", (0, 0, 64, 48))
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(stream, "HEIF", exif=exif.tobytes(), quality=95)
    Path("IMG_1.HEIC").write_bytes(stream.getvalue())
    classifier.learn([upright.rotate(angle, expand=True) for angle in (0, 90, 180, 270)], [0, 90, 180, 270])
    assert [p.label for p in classifier.predict(["IMG_1.HEIC", stream.getvalue(), Image.open(stream)])] == ["0"] * 3
