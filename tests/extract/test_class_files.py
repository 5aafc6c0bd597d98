"""Class names reach the prompts as the user wrote them, and split files are read in each of their forms."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, image_tree

import rapf
from rapf import RapfError
from rapf.extract.folders import read_folder
from rapf.extract.image_lists import file_split
from rapf.extract.text_tables import read_class_names

CODES = "n00000011", "n00000022", "n00000033"


@pytest.fixture(params=["extract", "learn", "import"])
def names_from(request, tiny_clip):
    """Return the names that each command finds in a file, for classes that are numbered 0, 1 and 2."""

    def read(text, encoding="utf-8"):
        Path("set").mkdir(exist_ok=True)
        Path("set/names.txt").write_bytes(text.encode(encoding))
        if request.param == "import":
            np.savez("set/arrays.npz", **{key: array for key, array in blobs(3).items() if "_" in key})
            return rapf.load_cache(rapf.import_features("set")).train.names
        folder = image_tree(Path("images"), dict.fromkeys("012", 2))
        if request.param == "extract":
            return rapf.load_cache(
                rapf.extract_features(folder, model=tiny_clip, class_file="set/names.txt")
            ).train.names
        rapf.learn("model.h5", folder, model=tiny_clip, method="ncm", class_file="set/names.txt")
        return rapf.Classifier.load("model.h5").labels

    return read


@pytest.fixture
def extract(tiny_clip):
    def call(folders, text=None, file="names.txt"):
        folder = image_tree(Path("images"), dict.fromkeys(folders, 2))
        Path(file).write_text(text or "")
        return rapf.load_cache(rapf.extract_features(folder, model=tiny_clip, class_file=text and file)).train.names

    return call


@pytest.mark.parametrize(
    "names",
    [
        ("2012 Alpha Coupe", "2007 Beta Van", "2012 Gamma Sedan"),
        ("1 euro coin", "2 euro coin", "banknote"),
        ("banknote", "1 euro coin", "2 pound coin"),
    ],
)
def test_a_number_that_belongs_to_a_name_stays(names_from, names):
    assert names_from("\n".join(names)) == names


@pytest.mark.parametrize("names", [("1 euro coin", "2 euro coin", "3 euro coin"), ("0 toes", "1 toe", "2 toes")])
def test_a_number_that_counts_the_lines_but_tells_the_names_apart_needs_quotes(names_from, names):
    with pytest.raises(RapfError, match=f"the number in '{names[0]}' may be a part of the name"):
        names_from("\n".join(names))
    assert names_from("\n".join(f'"{name}"' for name in names)) == names


def test_a_number_that_counts_the_lines_is_left_out(names_from):
    assert names_from("0 star\n1 moon\n2 sun") == ("star", "moon", "sun")


def test_a_number_that_may_be_the_names_gets_a_warning(extract, caplog):
    assert extract(["x", "y"], "1 euro coin\n2 pound coin") == ("euro coin", "pound coin")
    assert any("'1 euro coin' is taken" in each.message for each in caplog.records if each.levelname == "WARNING")


@pytest.mark.parametrize(
    ("folders", "text"),
    [
        (("heron", "newt"), "heron\nnewt\n"),
        (("heron", "newt"), "1 heron\n2 newt\n"),
        (("x", "y"), "0 heron\n1 newt\n"),
        (("x", "y"), "2012 Alpha Coupe\n2007 Beta Van\n"),
        (CODES[:2], "{} 449 heron\n{} 12 newt\n".format(*CODES)),
    ],
)
def test_an_ordinary_file_gets_no_warning(extract, folders, text, caplog):
    assert extract(folders, text) in (("heron", "newt"), ("2012 Alpha Coupe", "2007 Beta Van"))
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


def test_names_that_come_out_alike_are_announced(extract, caplog):
    extract(["x", "y"], "1,000 yen\n2,000 yen")
    assert "several classes the name '000 yen'" in caplog.text


def test_a_list_among_other_entries_is_not_taken_for_the_names(extract):
    with pytest.raises(RapfError, match="class file"):
        extract(["x", "y"], "nc: 2\ntrain: [part1, part2]", "data.yaml")
    lists = {"x": ["heron"], "y": ["newt"], "z": ["otter"], "w": ["vole"]}
    assert extract(["x", "y"], json.dumps(lists), "names.json") == ("heron", "newt")


def test_a_name_with_a_comma_needs_quotes(names_from):
    with pytest.raises(RapfError, match="put quotes round a name that has a comma"):
        names_from("0,1,000 yen\n1,cat\n2,record")
    assert names_from('0,"1,000 yen"\n1,a "big" cat\n2,"12"" record"') == ("1,000 yen", 'a "big" cat', '12" record')


def test_a_note_is_no_part_of_a_name(names_from):
    assert names_from("id,name,note\n0,cat,new\n1,dog,\n2,fox,") == ("cat", "dog", "fox")


@pytest.mark.parametrize("heading", ["Species", "Common name", "My birds:"])
def test_a_heading_that_is_taken_for_a_name_is_announced(names_from, heading, caplog):
    names_from(f"{heading}\nheron\negret")
    assert f"'{heading}', is taken for a name" in caplog.text


def test_an_empty_name_under_a_heading_is_refused(names_from):
    with pytest.raises(RapfError, match="lack a name"):
        names_from("id,name,note\n0,,new\n1,,old\n2,,rare")


@pytest.mark.parametrize(
    "text",
    ["{0}\t\n{1}\t\n{2}\t", '"{0}",""\n"{1}",""\n"{2}",""', "0,{0},\n1,{1},\n2,{2},", "0,{0},cat\n1,{1},\n2,{2},"],
)
def test_an_empty_column_beside_codes_is_refused(extract, text):
    with pytest.raises(RapfError, match=r"no names beside them|is ambiguous"):
        extract(CODES, text.format(*CODES))


def test_empty_and_undecodable_names_in_an_array_are_announced(make_cache, caplog):
    make_cache(names=np.array([b"cat", b"", "кот".encode("cp1251"), b"dog", b"elk", b"fox"]))
    assert "not UTF-8: 1, 2." in caplog.text


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("кошка", "собака", "лошадь"), "cp1251"),
        (("飞机", "汽车", "青蛙"), "gbk"),
        (("飛行機", "自動車", "カエル"), "shift_jis"),
    ],
)
def test_names_in_a_national_encoding(names_from, names, encoding, caplog):
    assert names_from("\r\n".join(names), encoding) == names
    assert f"as in '{names[0]}'" in caplog.text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["café\ntea", "Käse\nMöwe", "jalapeño\npea", "Brewer\u2019s blackbird\nowl"])
def test_short_western_files(tiny_clip, text, encoding):
    Path("names.txt").write_bytes(text.encode(encoding))
    folder = image_tree(Path("images"), {"x": 2, "y": 2})
    path = rapf.extract_features(folder, model=tiny_clip, class_file="names.txt")
    assert rapf.load_cache(path).train.names == tuple(text.split("\n"))


@pytest.mark.parametrize(
    "text",
    [
        "{2} 1 otter\n{0} 2 heron\n{1} 3 newt",
        "{2},1,otter\n{0},2,heron\n{1},3,newt",
        "{0}\theron\nn00000015\tegret\n{1}\tnewt\n{2}\totter\nn00000044\tvole",
    ],
)
def test_imagenets_own_lists(extract, text):
    assert extract(CODES, text.format(*CODES)) == ("heron", "newt", "otter")


def test_a_file_of_several_lists_is_refused(extract):
    lists = {"pond": ["heron", "newt"], "many": [f"thing {number}" for number in range(500)]}
    with pytest.raises(RapfError, match="several columns or lists, as in many, thing 0"):
        extract(["x", "y"], json.dumps(lists), "labels.json")


@pytest.mark.parametrize("codes", [("001.Albatross", "Class 3", "c0"), ("class_3", "item_003", "n01440764")])
def test_a_code_in_a_prompt_is_announced(tiny_clip, codes, caplog):
    folder = image_tree(Path("images"), dict.fromkeys([*codes, "7 up", "heron"], 2))
    for command in rapf.extract_features, partial(rapf.learn, "model.h5", method="zero-shot"):
        caplog.clear()
        command(folder, model=tiny_clip)
        assert f"go into the prompts as they are: {', '.join(codes)}." in caplog.text


def paths(number):
    return [f"{folder}/{number}.png" for folder in ("heron", "newt")]


@pytest.mark.parametrize(
    "files",
    [
        {"split.json": {side: [[p, 0, "x"] for p in paths(n)] for n, side in enumerate(["train", "val", "test"])}},
        {"split.json": {"train": paths(0), "test": paths(2)}},
        {"train.txt": paths(0), "test.txt": paths(2)},
        {"TestImages.txt": paths(2), "val1.txt": paths(1), "TrainImages.txt": paths(0)},
        {"trainval.txt": [f"{path} 1" for path in paths(0)], "val_list.txt": paths(2)},
        {"retrieval_train.txt": paths(0), "retrieval_test.txt": paths(2)},
        {"train.csv": [f"{path},train" for path in paths(0)], "test.csv": [f"{path},train" for path in paths(2)]},
        {"train_val_list.txt": paths(0), "test_list.txt": paths(2)},
        {"train.json": [[path, 0, "x"] for path in paths(0)], "test.json": paths(2)},
    ],
)
def test_split_files_by_side(cli, tiny_clip, files):
    image_tree(Path("images"), {"heron": 3, "newt": 3})
    Path("plain.txt").write_text("\n".join(["train", *paths(0), "test", *paths(2)]))
    for name, content in files.items():
        Path(name).write_text(json.dumps(content, indent=4) if name.endswith("json") else "\n".join(content))
    command = "extract", "--dataset=images", f"--model={tiny_clip}"
    done = cli(*command, *(f"--split-file={name}" for name in files), "--out=a.h5")
    assert done.code == 0, done.err
    assert "left out: heron/1.png, newt/1.png" in done.err
    cli(*command, "--split-file=plain.txt", "--out=b.h5")
    assert rapf.load_cache("a.h5").sha256 == rapf.load_cache("b.h5").sha256


def test_paths_with_no_ending_are_refused_for_that(tiny_clip):
    Path("train.txt").write_text("heron/0\nnewt/0")
    with pytest.raises(RapfError, match=r"names no image: heron/0, newt/0\. .*its ending"):
        rapf.extract_features(image_tree(Path("images"), {"heron": 2, "newt": 2}), split_file="train.txt")


def test_accents_are_read_in_an_ascii_locale():
    Path("a.txt").write_text("café\nthé", "utf-8")
    code = "from rapf.extract import text_tables as c; print(ascii(c.read_class_names(c.Path('a.txt'), ('a', 'b'))))"
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | locale, text=True)
    assert printed.strip() == ascii(("café", "thé"))


@pytest.mark.parametrize(
    "text",
    [
        "['heron',\n'newt',\n'otter']\n",
        '[\r\n  "heron",\r\n  "newt",\r\n  "otter"\r\n]',
        "['heron', 'newt', 'otter']",
        "# ours\nCLASSES = (  # sorted\n    'heron', \"newt\",\n    u'otter',\n)\n",
        "{0: 'heron',\n 1: 'newt',\n 2: 'otter'}",
        '{"c": "otter",\n"a": "heron",\n"b": "newt"}',
    ],
)
def test_a_python_or_json_literal_in_a_text_file(text):
    Path("names.txt").write_text(text)
    assert read_class_names(Path("names.txt"), ("a", "b", "c")) == ("heron", "newt", "otter")


@pytest.mark.parametrize(
    "text",
    [
        "['heron',\n'newt',\n'otter'",
        "['heron'\n 'newt'\n 'otter']",
        "[heron,\nnewt,\notter]",
        "'heron',\n'newt',\n'otter'",
    ],
)
def test_a_broken_literal_gives_no_names(text):
    Path("names.txt").write_text(text)
    with pytest.raises(RapfError, match=r"Python or JSON list|names 1 classes"):
        read_class_names(Path("names.txt"), ("a", "b", "c"))


@pytest.mark.parametrize("heading", ["path,label,split", "Split;Class;File", ",path,category,fold", "set\tpath\tlabel"])
def test_a_split_table_may_have_classes_called_train_and_test(heading):
    images = read_folder(image_tree(Path("set"), {"train": 2, "test": 2, "bus": 2}), adding=True)
    mark = next(mark for mark in ",;\t" if mark in heading)
    lines = [heading]
    for item in images.train:
        label, side = item.key.split("/")[0], "test" if item.key.endswith("1.png") else "train"
        cells = {"": "7", "path": item.key, "file": item.key} | dict.fromkeys(("split", "set", "fold"), side)
        lines.append(mark.join(cells.get(title, label) for title in heading.lower().split(mark)))
    Path("split.csv").write_text("\n".join(lines))
    assert [item.key for item in file_split(images, Path("split.csv")).test] == [
        "bus/1.png",
        "test/1.png",
        "train/1.png",
    ]
