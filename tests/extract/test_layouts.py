"""Folders that hold more than they seem to: other systems' files, and deeper classes."""

from pathlib import Path

import pytest
from helpers import image_tree

from rapf.extract.folders import read_folder


@pytest.mark.parametrize(
    "name", ["@eaDir", "#recycle", "@Recycle", "#snapshot", "$RECYCLE.BIN", "$Recycle.Bin", "lost+found", "@__thumb"]
)
def test_a_systems_own_folders_are_neither_classes_nor_images(name, caplog):
    folder = image_tree(Path("set"), {"a": 1, "b": 1, name: 1, f"a/{name}/0.png": 1})
    assert [item.key for item in read_folder(folder).train] == ["a/0.png", "b/0.png"]
    assert not caplog.text


def test_classes_with_names_like_those_are_kept():
    names = "#", "$", "@", "@ann", "recycle", "recycler", "thumbs"
    assert read_folder(image_tree(Path("set"), dict.fromkeys(names, 1))).ids == names


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        ("a/alley a/attic b/barn b/beach", "a/alley, a/attic, b/barn, b/beach"),
        ("a/alley b/barn", "a/alley, b/barn"),
        ("a a/old a/new b b/old b/new", "a/new, a/old, b/new, b/old"),
        ("a/images b/images", None),
        ("a a/more b b/extra", None),
    ],
)
def test_classes_that_may_lie_deeper_get_a_warning(caplog, folders, named):
    assert read_folder(image_tree(Path("set"), dict.fromkeys(folders.split(), 1))).ids == ("a", "b")
    assert f"taken to be a, b, although their images lie in further folders: {named}." in caplog.text or not named
    assert named or not caplog.text
