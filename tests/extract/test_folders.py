"""Users' folders, and the files that split them and name their classes."""

import csv
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from helpers import image_tree, labelled, save_image, shared
from hypothesis import given
from hypothesis import strategies as st

from rapf import RapfError
from rapf.cache import limits
from rapf.extract.datasets import list_images
from rapf.extract.folders import read_folder
from rapf.extract.image_lists import file_split, seeded_split
from rapf.extract.text_tables import read_class_names


def keys(items):
    return [item.key for item in items]


def test_clutter_is_passed_over_and_every_image_is_found(tmp_path, caplog):
    folder = tmp_path / "set"
    for name in "b/1.JPG", "b/more/2.webp", "train/x y.tiff", unicodedata.normalize("NFD", "é/1.png"):
        save_image(folder / name)
    for name in "b/._1.png", "__MACOSX/b/1.png", "b/.ipynb_checkpoints/1.png", "loose.png":
        save_image(folder / name)
    (folder / "b/Thumbs.db").touch()
    (folder / "a-empty").mkdir()
    (folder / "b/more/loop").symlink_to(folder / "b")
    (folder / "b/up").symlink_to(folder)
    (folder / "c").symlink_to(image_tree(tmp_path / "elsewhere", {"c": 1}) / "c")
    images = read_folder(folder)
    assert images.ids == ("b", "c", "train", "é")
    assert labelled(images, "train") == {
        "b/1.JPG": "b",
        "b/more/2.webp": "b",
        "c/0.png": "c",
        "train/x y.tiff": "train",
        "é/1.png": "é",
    }
    assert "a-empty" in caplog.text
    assert "loose.png" in caplog.text


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("train", "val"), ("Train", "Valid")])
def test_a_class_missing_from_the_test_folder_shifts_no_label(tmp_path, train, test):
    image_tree(tmp_path / train, {"a": 1, "b": 1, "c": 1})
    image_tree(tmp_path / test, {"a": 1, "c": 1})
    assert labelled(read_folder(tmp_path), "test") == {"a/0.png": "a", "c/0.png": "c"}


def test_a_class_missing_from_the_training_folder_is_named(photos):
    image_tree(photos / "test", {"dog": 1})
    with pytest.raises(RapfError, match=r"but none in .*: dog"):
        read_folder(photos)


def test_the_split_is_seeded_stratified_and_disjoint(tmp_path):
    whole = read_folder(image_tree(tmp_path, {"a": 20, "b": 10, "c": 2, "d": 1}))
    first, again, other = (seeded_split(whole, 0.2, seed) for seed in (0, 0, 1))
    assert keys(first.test) == keys(again.test) != keys(other.test)
    assert np.bincount([item.label for item in first.test], minlength=4).tolist() == [4, 2, 1, 0]
    assert sorted(keys(first.train + first.test)) == sorted(keys(whole.train))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_split_file_as_windows_saves_it(tmp_path, encoding):
    whole = read_folder(image_tree(tmp_path / "set", {"a": 2, "é": 2}))
    text = "train\r\né\\1.png\r\na/0.png \r\n\r\ntest\r\na/1.png\r\na/stray.py\r\né/0.png"
    (tmp_path / "split.txt").write_bytes(text.encode(encoding))
    images = file_split(whole, tmp_path / "split.txt")
    assert (keys(images.train), keys(images.test)) == (["a/0.png", "é/1.png"], ["a/1.png", "é/0.png"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train\na/0.png\ntest\na/0.png", "a/0.png more than once"),
        ("train\na/0.png\ntest\na/9.png", "lacks: a/9.png"),
        ("a/0.png", "under no heading"),
        ("train\na/0.png\nquery\nb/0.png\ntest\na/1.png", "'query' .* neither a heading nor one image"),
        ("train,test\na/0.png,a/1.png", "neither a heading nor one image"),
        ("train\na/0.png\ntest\nset/a/0.png", "a/0.png more than once"),
        ("train\na/0.png", "both training and test"),
    ],
)
def test_a_bad_split_file_names_the_fault(tmp_path, text, message):
    (tmp_path / "split.txt").write_text(text)
    with pytest.raises(RapfError, match=message):
        file_split(read_folder(image_tree(tmp_path / "set", {"a": 2, "b": 2})), tmp_path / "split.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "0\tn1\tcafé au lait\n1\tn2\ttea, black\n2\tn3\t7 up\n",
        "1\tcafé au lait\r\n2\ttea, black\r\n3\t7 up\r\n\r\n",
        "n3\t7 up\nn1\tcafé au lait\nn2\ttea, black",
        "2 7 up\n0 café au lait\n1 tea, black",
        "n1 café au lait\nn2 tea, black\nn3 7 up",
        'number,id,name\n0,n1,café au lait\n1,n2,"tea, black"\n2,n3,7 up\n,,\n',
        '0.0\t"café\nau lait"\n1.0\ttea, black\n2.0\t7 up',
        "1;café au lait\n2;tea, black\n3;7 up",
        "café au lait\ntea, black\n7 up\n",
    ],
)
def test_class_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "classes").write_bytes(text.encode(encoding))
    assert read_class_names(tmp_path / "classes", ("n1", "n2", "n3")) == ("café au lait", "tea, black", "7 up")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n1\ta\nn1\tb", "repeats class n1 and lacks class n2"),
        ("0\tn2\ta\n1\tn1\tb", "gives n1 the number 1"),
        ("a\nb\nc", "names 3 classes, but the dataset has 2"),
        ("n2\nn1", "in another order"),
        ("", "is empty"),
    ],
)
def test_a_bad_class_file_names_the_fault(tmp_path, text, message):
    (tmp_path / "classes").write_text(text)
    with pytest.raises(RapfError, match=message):
        read_class_names(tmp_path / "classes", ("n1", "n2"))


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("cub200", ("Black_footed_Albatross", "Common_Yellowthroat")),
        ("imagenet100", ("tench", "goose")),
        ("imagenet_R", ("goldfish", "acorn")),
    ],
)
def test_the_authors_class_files(name, ends):
    path = shared(f"official/{name}_classes.txt")
    rows = [line.split("\t") for line in path.read_text().splitlines()]
    names = read_class_names(path, tuple(row[1] if len(row) == 3 else f"{row[0]:0>3}.{row[1]}" for row in rows))
    assert (names[0], names[-1]) == ends


@pytest.mark.parametrize(
    "text",
    [
        'train,,\n"a/x, y.png",,\nb/0.png,,\n,,\ntest,,\nb/1.png,,',
        "# my split\n[Train]\na/x, y.png 0\nb/0.png 1\n\nval:\n./b/1.png 1",
        "train\na/x, y.png\nb/0.png\nval\nb/2.png\ntest\nb/1.png",
        'path,split\n"a/x, y.png",train\nb/1.png,test\nb/0.png,train',
        'split;file\ntrain;"C:\\set\\a\\x, y.png"\nvalid;C:\\set\\b\\1.png\ntrain;/data/set/b/0.png',
    ],
)
def test_split_files_from_spreadsheets_and_other_tools(tmp_path, text):
    lay_out(tmp_path / "set", "a/0.png b/0.png b/1.png b/2.png")
    (tmp_path / "set/a/0.png").rename(tmp_path / "set/a/x, y.png")
    (tmp_path / "split.csv").write_text(text)
    images = file_split(read_folder(tmp_path / "set"), tmp_path / "split.csv")
    assert (keys(images.train), keys(images.test)) == (["a/x, y.png", "b/0.png"], ["b/1.png"])


@given(st.lists(st.from_regex(r"[a-zé猫][a-z ,;'é猫-]{0,12}[a-z]", fullmatch=True), min_size=2, max_size=12), st.data())
def test_any_names_come_back_from_a_table_in_any_order(tmp_path_factory, names, data):
    ids = tuple(f"n{number:02}" for number in range(len(names)))
    keyed = data.draw(st.sampled_from([ids, range(len(ids)), range(1, len(ids) + 1)]))
    rows = data.draw(st.permutations(list(zip(keyed, names, strict=True))))
    path = tmp_path_factory.getbasetemp() / "classes.csv"
    with path.open("w", newline="", encoding=data.draw(st.sampled_from(["utf-8-sig", "utf-16"]))) as file:
        table = csv.writer(file, delimiter=data.draw(st.sampled_from("\t,;")))
        table.writerows([*data.draw(st.sampled_from([[], [("id", "name")]])), *rows])
    assert read_class_names(path, ids) == tuple(" ".join(name.split()) for name in names)


def test_short_utf8_is_read_as_utf8(tmp_path):
    (tmp_path / "classes").write_bytes("n00\taa\r\nn01\t猫aaa\r\n".encode())
    assert read_class_names(tmp_path / "classes", ("n00", "n01")) == ("aa", "猫aaa")


DIGITS = tuple(sorted(map(str, range(12))))
WORDS = "apple", "bear", "bed", "bee"


@pytest.mark.parametrize(
    ("ids", "text", "message"),
    [
        (DIGITS, "\n".join("abcdefghijkl"), "10 comes before 2 as text"),
        (DIGITS, "\n".join(f"{n + 1}\tname" for n in range(12)), "sort in two ways"),
        (tuple(f"c{n}" for n in DIGITS), "\n".join(f"{n},name" for n in range(12)), "c10 comes before c2"),
        (("Zebra", "ant"), "an insect\na horse", "Zebra comes before ant"),
        (WORDS, "apple pie\nbear cub\nbed frame\nbee hive", "'apple' may be the class's folder"),
        (WORDS, "0 apple pie\n1 bear cub\n2 bed frame\n3 bee hive", "'apple' may be the class's folder"),
        (WORDS, "\n".join(f"{key},a name,7" for key in WORDS), "any of a name, 7 may be the name"),
        (WORDS, "Apple\nBed\nbrown bear\nBee", "bear would be 'Bed'"),
        (("cat", "dog"), "Dog,a dog\nCat,a cat", "none holds numbers or the folders' exact names"),
        (("cat", "dog"), "Dog a puppy\nCat a kitten", "cat would be 'Dog a puppy'"),
        (("n1", "n2"), "fox n2\ncat n1", "n1 would be 'fox n2'"),
        (("n1", "n2", "n3"), "n3,fox\nn1,cat\nn02,dog", "lacks class n2"),
        (("n1", "n2", "n3"), "n3 fox\nn1 cat\nm2 dog", "lacks class n2"),
        (("a", "b", "c"), "2 fox\n0 cat\nl dog", "lacks class"),
        (("n1", "n2"), "n1,cat\nn2,", "lack a name, such as number 2"),
        (("cat", "dog"), "cat,0\ndog,1", "numbers where the names belong: 0, 1"),
        (("cat", "dog"), "0\tcat\t120\n1\tdog\t80", "numbers where the names belong"),
        (WORDS, "0\tbee\n1\tbed\n2\tbear\n3\tapple", "apple would be 'bee'"),
    ],
)
def test_an_ambiguous_class_file_is_refused_and_the_remedy_works(tmp_path, ids, text, message):
    (tmp_path / "classes").write_text(text)
    with pytest.raises(RapfError, match=f"{message}.*folder<tab>name"):
        read_class_names(tmp_path / "classes", ids)
    (tmp_path / "classes").write_text("\n".join(f"{key}\t{key} pie" for key in reversed(ids)))
    assert read_class_names(tmp_path / "classes", ids) == tuple(f"{key} pie" for key in ids)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "name\ncat\nhot dog"),
        ("a.txt", "0: cat\n1: hot dog"),
        ("a.csv", "name,label\nhot dog,1\ncat,0"),
        ("a.csv", "id,images,class name,note\n0,7,cat,new\n1,9,hot\xa0dog,old"),
        ("a.csv", "name,folder\nhot dog,n2\ncat,n1"),
        ("a.csv", "note,name,id\nx,hot dog,1\ny,cat,0"),
        ("a.csv", "hot dog;n2\ncat;n1"),
        ("a.tsv", "id\tname\tcount\n0\tcat\t120\n1\thot dog\t80"),
        ("a.tsv", "folder\tname\tnote\nn2\thot dog\tx\nn1\tcat\ty"),
        ("a.tsv", "hot dog\t2\ncat\t1"),
        ("a.csv", "sep=;\nMy classes;\n;\nid;name\n0;cat\n1;hot dog"),
        ("a.json", '["cat", "hot dog"]'),
        ("a.json", '{"n2": "hot dog", "n1": "cat"}'),
        ("a.json", '{"hot dog": 1, "cat": 0}'),
        ("a.json", '{"0": ["n1", "cat"], "1": ["n2", "hot dog"]}'),
        ("a.yaml", "path: x\nnames:\n  0: cat\n  1: hot dog"),
    ],
)
def test_class_files_from_other_tools(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig")
    assert read_class_names(tmp_path / name, ("n1", "n2")) == ("cat", "hot dog")


def test_a_column_of_numbers_is_not_the_names(tmp_path):
    (tmp_path / "a.tsv").write_text("id\tname\tcount\n0\tcat\t120\n1\tdog\t80")
    assert read_class_names(tmp_path / "a.tsv", ("cat", "dog")) == ("cat", "dog")
    (tmp_path / "a.json").write_text('{"cat": 0, "dog": 1}')
    with pytest.raises(RapfError, match="numbers where the names belong"):
        read_class_names(tmp_path / "a.json", ("cat", "dog"))


@pytest.mark.parametrize("line", ["n{0},{1}", "n{0} {1}", "{1},n{0}", "{0}\tn{0}\t{1}", "{0},{1}"])
def test_a_class_file_may_name_other_folders(tmp_path, line):
    names, path = ["ant", "bee", "cat", "dog", "elk", "fox", "gnu"], tmp_path / "classes"
    path.write_text("\n".join(line.format(number, name) for number, name in enumerate(names)))
    ids = ("n2", "n4") if "n" in line else ("2", "4")
    assert read_class_names(path, ids, spare=True) == read_class_names(path, ids) == ("cat", "elk")
    for others, spare in (("x", "y"), True), ((ids[0], "9"), True):
        with pytest.raises(RapfError):
            read_class_names(path, others, spare=spare)


def test_a_cut_utf16_file_is_refused(tmp_path):
    (tmp_path / "classes").write_bytes("cat\ndog\n".encode("utf-16")[:-1])
    with pytest.raises(RapfError, match="cut short"):
        read_class_names(tmp_path / "classes", ("n1", "n2"))


def lay_out(folder, paths):
    for path in paths.split():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return folder


TRAIN = "train/a/1.png train/b/2.png "


@pytest.mark.parametrize(
    ("paths", "tested"),
    [
        (TRAIN + "eval/a/3.png eval/b/4.png", ["a/3.png", "b/4.png"]),
        (TRAIN + "dev/b/4.png", ["b/4.png"]),
        (TRAIN + "val/a/3.png test/b/4.png", ["b/4.png"]),
        (TRAIN + "val/a/3.png test/unknown/4.png", ["a/3.png"]),
        (TRAIN + "val/a/3.png test/4.png annotations/a/1.png", ["a/3.png"]),
        (TRAIN + "val/a/3.png train_extra/a/5.png", ["a/3.png"]),
        (TRAIN + "test/unknown/4.png", []),
        (TRAIN + "annotations/a/1.xml", []),
        ("seg_train/a/1.png seg_train/b/2.png seg_test/a/3.png seg_pred/4.png", ["a/3.png"]),
        ("TrainingSet/a/1.png TrainingSet/b/2.png testset/a/3.png", ["a/3.png"]),
    ],
)
def test_split_folders_are_never_taken_for_classes(tmp_path, paths, tested):
    images = read_folder(lay_out(tmp_path, paths))
    assert (keys(images.train), keys(images.test)) == (["a/1.png", "b/2.png"], tested)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (TRAIN + "annotations/a/1.png", "ambiguous: train may be a class beside annotations"),
        ("bus/1.png train/1.png train/steam/2.png", "train may be a class beside bus"),
        (TRAIN + "other/a/3.png other/b/4.png", "ambiguous"),
        (TRAIN + "test/A/3.png test/B/4.png", "but none in .*: A, B"),
        ("train/1.png test/2.png", "are splits and not classes"),
        ("val/a/1.png test/a/2.png", "are splits and not classes"),
        ("train1/a/1.png train2/a/1.png test/a/2.png", "several training folders"),
        ("a/train/1.png a/test/2.png b/train/3.png b/test/4.png", "a holds splits: test, train"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, paths, message):
    with pytest.raises(RapfError, match=message):
        read_folder(lay_out(tmp_path, paths))


@pytest.mark.parametrize(
    ("paths", "given", "message"),
    [
        ("hamster/train/1.png hamster/test/2.png", "hamster", "are splits and not classes"),
        ("hamster/train/1.png", "hamster/train", "are splits and not classes"),
        ("feb/feb/fox/1.png feb/feb/owl/2.png", "feb", "may be one class, or hold the classes fox, owl"),
        ("fox/1.png fox/more/2.png", "fox", "holds images, and also the folder more"),
        ("a/train/1.png a/test/2.png b/train/3.png b/test/4.png", ".", "a holds splits"),
        ("a/notes.txt", ".", "needs one or more folders of images"),
    ],
)
def test_an_ambiguous_task_is_refused(tmp_path, paths, given, message):
    with pytest.raises(RapfError, match=message):
        read_folder(lay_out(tmp_path, paths) / given, adding=True)


def test_a_task_may_have_one_class_and_test_others(tmp_path, caplog):
    images = read_folder(lay_out(tmp_path, "train/b/1.png train/b/odd test/a/2.png test/b/3.png"), adding=True)
    assert labelled(images, "train") | labelled(images, "test") == {"b/1.png": "b", "a/2.png": "a", "b/3.png": "b"}
    alone = read_folder(tmp_path / "train/b", adding=True)
    assert labelled(alone, "train") == {"1.png": "b"}
    assert "left out: odd." in caplog.text


@pytest.mark.parametrize(
    ("paths", "ids"),
    [
        ("bus/1.png train/1.png", ("bus", "train")),
        ("bullet_train/old/1.png bus/1.png test_tube/1.png", ("bullet_train", "bus", "test_tube")),
    ],
)
def test_a_class_may_be_called_train(tmp_path, paths, ids):
    assert read_folder(lay_out(tmp_path, paths)).ids == ids


def test_links_between_classes_mislabel_nothing(tmp_path, caplog):
    lay_out(tmp_path, "a/1.png a/z/2.png b/3.png b/4.cr2 b/notes.txt")
    for link, target in ("a/to-b", "b"), ("b/to-a", "a/z"), ("a/again", "a/z"), ("a/self", "a/self"):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert keys(read_folder(tmp_path).train) == ["a/1.png", "a/z/2.png", "b/3.png"]
    assert "to-b is a link into another class's folder" in caplog.text
    assert "left out: a/self, b/4.cr2." in caplog.text


def test_names_in_any_script_and_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = "sea lion", "Ærø", "кошка", "猫"
    image_tree(tmp_path / "my photos", dict.fromkeys(names, 2))
    files = {"split_files": (), "class_file": None}
    images = list_images(dataset="~/my photos", root=tmp_path, test_fraction=0.2, split_seed=0, **files)
    assert [images.names[item.label] for item in images.test] == [item.key.split("/")[0] for item in images.test]
    assert (images.names, len(images.test)) == (names, 4)


def test_too_many_classes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CLASSES", replace(limits.CLASSES, most=2))
    with pytest.raises(RapfError, match="3 classes, and the limit is 2"):
        read_folder(lay_out(tmp_path, "a/1.png b/1.png c/1.png"))
