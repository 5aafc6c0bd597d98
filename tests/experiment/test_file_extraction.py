"""An experiment file that says how its datasets are extracted."""

import json
import shutil
from pathlib import Path

import pytest

import rapf

FILE = """\
datasets:
  Photos:
    cache: features/photos.h5
    extract:
      dataset: photos
      model: clip
      templates: ["a {}.", "the {}."]
      descriptions: texts.json
      views: 2
      layers: [cls1, mean2]
    scenarios: {Each: {increment: 1}}
  Again:
    extract: {descriptions: {ant: [red], bee: [busy], cat_fish: [wet]}, dataset: photos, model: clip}
    scenarios: {Whole: {increment: 3}}
rows: {Means: ncm}
"""


@pytest.fixture
def write(photos, tiny_clip):
    Path("paper").mkdir()
    photos.rename("paper/photos")
    shutil.copytree(tiny_clip, "paper/clip")
    Path("paper/texts.json").write_text(json.dumps({name: ["small"] for name in ("ant", "bee", "cat_fish")}))

    def write(old="", new=""):
        assert old in FILE
        Path("paper/paper.yaml").write_text(FILE.replace(old, new))
        return "paper/paper.yaml"

    return write


def test_the_file_and_the_images_are_enough_and_caches_are_reused(write, monkeypatch):
    assert rapf.sweep(write(), workers=1).trained == 2
    train = rapf.load_cache("paper/features/photos.h5").train
    assert (train.views.shape[1], train.layer_names, train.prompts.shape[1] > 2) == (2, ("cls1", "mean2"), True)

    with monkeypatch.context() as patched:
        patched.setattr("rapf.extract.extraction.Encoder", None)  # loading a model would fail
        assert rapf.sweep("paper/paper.yaml").reused == 2
        shutil.copytree("paper", "copy", ignore=shutil.ignore_patterns("features"))
    assert rapf.sweep("copy/paper.yaml", cache_dir="theirs", workers=1).summaries[0].runs[0].names == train.names
    assert Path("copy/features/photos.h5").exists()
    Path("elsewhere").mkdir()
    Path("paper/photos").rename("elsewhere/photos")
    with pytest.raises(rapf.RapfError, match="Again: There is no folder of images at paper/photos"):
        rapf.sweep("paper/paper.yaml")  # Photos has its own cache, which is used as it is
    for root in "elsewhere", "elsewhere/photos":
        assert len(rapf.sweep("paper/paper.yaml", root=root, workers=1).finished) == 2


def test_a_datasets_warning_is_given_once(write, cli):
    path = write()
    shutil.copy("paper/photos/test/ant/0.png", "paper/photos/train/loose.png")
    done = cli("sweep", path, "--workers", 1)
    assert (done.code, done.err.count("loose.png")) == (0, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model: clip}", "modle: clip}", "Again: extract: There is no key 'modle'. Did you mean 'model'?"),
        ("model: clip}", "model: ./absent}", "no file or folder at"),
        ("model: clip}", "model: clip, views: many}", "--views cannot be 'many'"),
        ("model: clip}", "model: clip, templates: a photo}", "no place for the class name"),
        ("model: clip}", "model: clip, layers: cls9}", "cls9"),
        ("model: clip}", "model: [clip, clip]}", "model: Give one value"),
        ("increment: 3", "increment: 2", "on Again, Whole"),
        ("ncm", "{method: rapf, set: {alhpa: 1}}", "Did you mean 'alpha'?"),
        ("ncm", "{method: rapf, preset: papr}", "Did you mean 'paper'?"),
        ("ncm}", "ncm, Theirs: {paper: CODAA}}", "Did you mean 'CODA'?"),
        ("rows", "out: a.doc\nrows", "names no format"),
        ("rows", "orders: 0\nrows", "cannot be 0 orders"),
    ],
)
def test_a_fault_anywhere_is_named_before_the_first_extraction(write, cli, old, new, message):
    done = cli("sweep", write(old, new))
    assert (done.code, message in done.err) == (1, True), done.err
    assert not list(Path().rglob("*.h5"))
