"""`rapf errors` and `to_frame("row")`, on runs whose every answer is known, and then on real images."""

import csv
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from functools import partial
from hashlib import sha256
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY, blobs, image_tree
from PIL import Image
from report_inputs import HOSTILE, result, save

import rapf
from rapf.cache.hdf5 import read_rows, write_cache
from rapf.experiment.predictions import TaskPredictions
from rapf.experiment.result import Summary
from rapf.extract import thumbnails
from rapf.incremental.scenario import seeded_order
from rapf.report.compare import shared_runs
from rapf.terminal import plain

LABELS = [0, 0, 0, 0, 0, 1, 2, 3]
# Ant and bee come first, then cat, then dog. A column is a test row.
ANSWERS = [
    [0, 0, 0, 1, 1, 1, -1, -1],
    [2, 2, 2, 1, 0, 1, 2, -1],
    [3, 0, 2, 1, 3, 1, 0, 0],
]


def answering(answers=ANSWERS, labels=LABELS, **changes):
    classes = np.array(answers, np.int32)
    packed = TaskPredictions(classes, np.where(classes < 0, 0, 0.5 + np.arange(len(labels)) % 10 / 100)).packed()
    fields = {"order": (0, 1, 2, 3), "labels": labels, "predictions": answers[-1], "neighbours": [(0, 2, 0.4)]}
    fields |= {"base": 2, "increment": 1, "correct": [[1] * (task + 1) for task in range(len(answers))]}
    fields |= {"test_rows": [2] * len(answers), "tasks": [{"pairs": int(task == 1)} for task in range(len(answers))]}
    return result(**fields | {"predictions_sha256": sha256(packed).hexdigest(), "predictions_file": packed} | changes)


def page_text(name="e.html"):
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", Path(name).read_text(), flags=re.S)).split())


def pictures(name="e.html"):
    found = re.findall(r'base64,([^"]*)".*?class="key">([^<]*)', Path(name).read_text(), flags=re.S)
    return {key: Image.open(io.BytesIO(b64decode(data))) for data, key in found}


def test_an_image_is_forgotten_at_the_task_from_which_it_stays_wrong():
    errors = rapf.find_errors(answering())
    assert [(m.row, m.status, m.task, m.predicted, m.last_predicted, m.neighbours) for m in errors.images] == [
        (6, "forgotten", 3, "ant", "ant", True),
        (4, "forgotten", 3, "dog", "dog", False),  # wrong at first, and right in between
        (2, "forgotten", 2, "cat", "cat", True),
        (0, "forgotten", 2, "cat", "dog", True),
        (7, "never right", None, "ant", "ant", False),
        (3, "never right", None, "bee", "bee", False),
    ]
    record = errors.to_dict()
    assert [record[key] for key in ("rows", "wrong", "forgotten", "forgotten_by_task")] == [8, 6, 4, [0, 2, 2]]
    ant = errors.classes[0]
    assert (ant.label, ant.rows, ant.wrong, ant.forgotten) == ("ant", 5, 4, 3)
    assert (ant.first_accuracy, ant.last_accuracy) == (60, 20)
    assert [(to.label, to.count, to.neighbours) for to in ant.lost_to] == [("cat", 2, True), ("dog", 1, False)]
    assert re.search(r"ant +3 of 5 +cat† \(2\), dog \(1\) +60.0 +20.0", repr(errors))


def test_random_pairs_are_no_neighbours_and_unsaved_pairs_are_mentioned():
    assert "†" not in repr(rapf.find_errors(answering(params={"pairs": "random"})))
    assert "nearest pairs were saved" not in repr(rapf.find_errors(answering()))
    assert "nearest pairs were saved" in repr(rapf.find_errors(answering(tasks=[{"pairs": 2}] * 3)))


def test_runs_add_up_and_an_image_that_most_forgot_is_first(cli):
    only_row_0 = [[0, 0, 0, 0, 0, 1, -1, -1], [0, 0, 0, 0, 0, 1, 2, -1], [3, 0, 0, 0, 0, 1, 2, 3]]
    save(answering(order=0), answering(only_row_0, order=0, seed=1), answering(only_row_0, order=(1, 0, 2, 3)))
    record = json.loads(cli("errors", "--json").out)
    assert [(run["order"], run["seed"]) for run in record["runs"]][:2] == [(0, 0), (0, 1)]
    assert [(m["row"], m["task"]) for m in record["images"][:4]] == [(0, 2), (0, 3), (0, 3), (6, 3)]
    assert [record["classes"][0][key] for key in ("rows", "forgotten")] == [15, 5]
    assert re.search(r"0 +ant +3 of 3 +order 0, seed 0 +2 +cat†", cli("errors").out)


@pytest.mark.parametrize(
    ("run", "words", "wrong"),
    [
        (answering([ANSWERS[-1]], base=4), "With one task nothing can be forgotten", 6),
        (answering([[1, 0, 0, 0, 0, 1, -1, -1], [1, *LABELS[1:]]], increment=2), "Nothing was forgotten", 1),
        (answering([LABELS], base=4), "Every test image is right", 0),
        (answering(predictions_sha256=None), "of an earlier release has only the last task's predictions", 6),
    ],
)
def test_with_nothing_forgotten_or_nothing_known_the_wrong_images_are_shown(cli, run, words, wrong):
    save(run)
    assert cli("errors", "--out", "e.html").code == 0
    for text in cli("errors").out, page_text():
        assert words in text
        assert "Lost to" not in text
        assert ("Taken for" in text) == bool(wrong)
    assert page_text().count("Test row ") == wrong
    assert json.loads(cli("errors", "--json").out)["forgotten"] == (0 if run.predictions_sha256 else None)


def test_a_run_whose_predictions_are_lost_is_left_out_and_said_to_be(cli):
    save(answering(), answering(seed=1))[0].with_suffix(".predictions").write_bytes(b"damaged")
    record = json.loads(cli("errors", "--json").out)
    assert ([run["seed"] for run in record["runs"]], record["forgotten"]) == ([1], 4)
    assert re.match("1 of the 2 runs .* missing or damaged", record["notes"][0])


def test_a_sweep_reuses_results_that_were_copied_without_their_predictions(make_cache):
    sweep = partial(rapf.sweep, make_cache(), method="ncm", orders=2, workers=1)
    first = sweep()
    lost, damaged = Path("runs").glob("*.predictions")
    assert lost.stat().st_size < lost.with_suffix(".json").stat().st_size
    lost.unlink()
    damaged.write_bytes(b"damaged")
    again = sweep()
    assert (again.reused, again.trained, again.best.last) == (1, 1, first.best.last)
    assert "1 of the 2 runs had to be left out" in repr(rapf.find_errors(again.best))


def test_reports_and_errors_give_an_order_one_number_where_tasks_are_datasets():
    run = answering(base=0, increment=0, task_sizes=(2, 1, 1))
    order = run.scenario.arranged(seeded_order(4, 0))
    assert order != seeded_order(4, 0)
    save(replace(run, order=order))
    assert shared_runs(rapf.load_results().groups[0].rows)[1] == "order 0, seed 0"
    assert rapf.find_errors().to_dict()["runs"][0]["order"] == 0


def test_the_results_of_the_last_release_give_their_last_task(cli):
    shutil.copytree(REPOSITORY / "tests/release/stored-0.2/runs", "runs")
    record = json.loads(cli("errors", "--json").out)
    assert (record["forgotten"], "repeat the `rapf run`" in record["notes"][0]) == (None, True)
    results = rapf.load_results()
    frame, runs = results.to_frame("row"), [run for summary in results.summaries for run in summary.runs]
    assert (len(frame), frame["confidence"].count()) == (sum(len(run.labels) for run in runs), 0)
    assert frame["correct"].sum() == sum(sum(run.correct[-1]) for run in runs)


def test_classes_that_share_a_name_are_told_apart():
    errors = rapf.find_errors(answering(names=("crane", "bee", "crane", "dog"), label_noise=0.2))
    assert (errors.classes[0].label, errors.classes[0].lost_to[0].label) == ("crane (class 0)", "crane (class 2)")
    assert "Label noise changed only training labels" in repr(errors)


def test_users_text_stays_text(cli):
    save(answering(names=HOSTILE, method=HOSTILE[0]))
    assert [cli("errors", "--out", name).code for name in ("e.html", "e.csv")] == [0, 0]
    assert not re.search("<script|<img|\x1b", Path("e.html").read_text())
    assert all(plain(name).plain in page_text() for name in (HOSTILE[0], *HOSTILE[2:]))
    with Path("e.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["label"] for line in lines[:2]] == [HOSTILE[2], HOSTILE[0]]
    assert lines[1]["predicted"] == f"'{HOSTILE[3]}"
    assert "\x1b" not in cli("errors").out


def test_the_setting_is_the_one_named_or_saved_last_or_a_sweeps_best(cli):
    def shown(*words):
        return json.loads(cli("errors", *words, "--json").out)["setting"]

    def save_in_turn(*runs):
        for run in runs:
            time = len(list(Path().glob("runs/*.json")))
            os.utime(save(run)[0], (time, time))

    save_in_turn(answering(method="ncm"), answering(), answering(method="gda"))
    assert (shown(), shown("ncm")) == ("gda", "ncm")
    save_in_turn(*(answering(held_out=score, params={"alpha": score / 100}) for score in (40, 70, 50)))
    assert shown() == "rapf alpha=0.7"
    assert "--table" in cli("errors", "rapf").err
    assert shown("alpha=0.5", "--table", "validation") == "rapf alpha=0.5"
    save_in_turn(*(answering(held_out=score, params={"alpha": score / 100}, method_code="new") for score in (30, 20)))
    assert shown() == "rapf (newest code) alpha=0.3"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("proof", "There is no setting 'proof'"),
        ("--out e.txt", "Choose from: .html, .csv"),
        ("--out runs", "is a folder"),
        ("--runs-dir nowhere", "There is no result in nowhere"),
        ("--root . --out e.html", "--root cannot be used"),
    ],
)
def test_bad_input_gets_one_error_and_writes_nothing(cli, words, message):
    save(answering())
    done = cli("errors", *words.split())
    assert (done.code, done.out, message in done.err, os.listdir()) == (1, "", True, ["runs"])  # noqa: PTH208


def test_a_frame_has_every_answer_of_unsaved_runs_in_memory():
    arrays = blobs(noise=2)
    summary = rapf.run(rapf.cache_from_arrays(**arrays), method="ncm", increment=2, orders=2, save=False)
    frame = summary.to_frame("row")
    assert (len(frame), frame["image"].count(), os.listdir()) == (2 * (20 + 40 + 60), 0, [])  # noqa: PTH208
    assert list(frame["label"]) == list(arrays["names"][arrays["test_y"][frame["row"]]])
    assert frame["confidence"].between(1 / 6, 1).all()
    frame["right"] = 100 * (frame["label"] == frame["predicted"])
    joined = summary.to_frame("task").join(frame.groupby(["order", "task"])["right"].mean(), on=["order", "task"])
    assert list(joined["right"]) == pytest.approx(list(joined["accuracy"]))
    assert joined["accuracy"].min() < 100
    assert "made or changed in memory" in repr(rapf.find_errors(summary))


def test_a_frame_of_rows_has_what_tells_settings_apart():
    save(*(answering(params={"alpha": alpha, "label": alpha}) for alpha in (0.5, 0.6)))
    frame = rapf.load_results().to_frame("row")
    assert {"method", "setting", "alpha", "param_label"} <= set(frame) and "epochs" not in frame
    assert frame.groupby("alpha").size().to_dict() == {0.5: 21, 0.6: 21}


def test_an_imported_cache_is_said_to_have_no_images(cli, make_cache):
    rapf.run(make_cache(), method="ncm")
    assert "holds imported features" in cli("errors").out


@pytest.fixture(scope="module")
def extracted(tmp_path_factory, tiny_clip):
    """A folder with images, their cache and a run. Each test image is wide, and its EXIF turns it upright."""
    project = tmp_path_factory.mktemp("project")
    image_tree(project / "photos/train", dict.fromkeys(["ant", "bee", "cat", "dog"], 3))
    (exif := Image.Exif())[0x0112] = 6
    for number, name in enumerate(["ant", "bee", "cat", "dog"] * 4):
        (folder := project / "photos/test" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (400, 200), (15 * number, 255 - 15 * number, 0)).save(folder / f"{number}.jpg", exif=exif)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        cache = rapf.extract_features("photos", model=tiny_clip, cache_dir="cache", device="cpu")
        run = rapf.run(cache, method="ncm", base=2, increment=1, save=False).runs[0]
    # In the first task every row is right, and by the last every row of the first task's classes is wrong.
    first = [label if label < 2 else -1 for label in run.labels]
    save(answering([first, first, [3] * 16], run.labels, cache=run.cache), folder=project / "runs")
    return project


@pytest.fixture
def project(extracted, tmp_path):
    """A copy in the working folder, whose original is gone."""
    shutil.copytree(extracted, tmp_path, dirs_exist_ok=True)
    gone = extracted.rename(extracted.with_name("gone"))
    yield
    gone.rename(extracted)


def test_the_page_shows_the_forgotten_images_upright_and_decodes_no_others(cli, project, monkeypatch):
    decoded, decode = [], thumbnails.try_decode
    monkeypatch.setattr(thumbnails, "try_decode", lambda item, upright: decoded.append(item) or decode(item, upright))
    assert vars(cli("errors", "--out", "e.html")) == {"code": 0, "out": "e.html\n", "err": ""}
    shown = pictures()
    assert set(shown) == {f"test/{name}/{n + 4 * k}.jpg" for n, name in enumerate(["ant", "bee"]) for k in range(4)}
    assert len(decoded) == 8
    for key, picture in shown.items():
        assert picture.size == (96, 192)
        assert picture.getpixel((9, 9))[0] == pytest.approx(15 * int(Path(key).stem), abs=5)


def test_images_that_moved_or_changed_are_named_and_a_wrong_root_is_an_error(cli, project):
    Path("photos").rename("moved")
    done = cli("errors", "--out", "e.html")
    assert (done.code, pictures(), "--root" in done.err) == (0, {}, True)
    assert "test/ant/0.jpg" in page_text() and "not shown" in page_text()
    assert cli("errors", "--root", "runs").code == 1
    assert cli("errors", "--root", "moved", "--out", "e.html").code == 0
    assert len(pictures()) == 8
    shutil.copy("moved/test/dog/3.jpg", "moved/test/ant/0.jpg")
    Path("moved/test/bee/1.jpg").unlink()
    done = cli("errors", "--root", "moved", "--out", "e.html")
    assert (done.code, "have changed" in done.err, len(pictures())) == (0, True, 6)
    Path("moved").rename("photos")
    assert cli("errors", "--out", "e.html").code == 0
    assert set(pictures()) == {f"test/{'bee' if n % 2 else 'ant'}/{n}.jpg" for n in (4, 5, 8, 9, 12, 13)}
    assert re.search("Some images are .* lacks .*: test/bee/1.jpg.* have changed .*: test/ant/0.jpg", page_text())


def test_the_page_shows_a_named_datasets_images_and_those_of_joined_caches_that_moved_apart(project, tiny_clip):
    (folder := Path("data/cifar-100-python")).mkdir(parents=True)
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "baby"]}))
    for split, greys in ("train", [10, 30]), ("test", [60, 200]):
        data = np.repeat(np.array(greys, np.uint8)[:, None], 3072, axis=1)
        (folder / split).write_bytes(pickle.dumps({"data": data, "fine_labels": [0, 1]}))
    (photos,) = Path("cache").glob("*.h5")
    named = rapf.extract_features("cifar100", model=tiny_clip, device="cpu")

    def greys_shown(cache, **where):
        run = rapf.run(cache, method="ncm", increment=2, save=False).runs[0]
        wrong = [(label + 1) % len(run.names) for label in run.labels]
        rapf.find_errors(answering([wrong], run.labels, cache=run.cache, names=run.names), out="e.html", **where)
        return {key: picture.getpixel((9, 9))[0] for key, picture in pictures().items()}

    assert greys_shown(named) == pytest.approx({"apple/test-0": 60, "baby/test-1": 200}, abs=2)
    both = rapf.concat_caches([photos, named], "both.h5")
    Path("data").rename("disk")
    assert (len(greys_shown(both)), "Some images are named" in page_text()) == (16, True)
    shown = greys_shown(both, root="disk")
    assert (len(shown), "not shown" in page_text()) == (18, False)
    assert [shown["1:test/bee/5.jpg"], shown["2:baby/test-1"]] == pytest.approx([75, 200], abs=5)


def test_a_cache_without_keys_gets_them_from_a_new_extraction_that_holds_more(project, tiny_clip):
    (path,) = Path("cache").glob("*.h5")
    cache = rapf.load_cache(path)
    train, splits = cache.train, {split: replace(read_rows(path, split), extras={}) for split in ("train", "test")}
    write_cache(path, splits, train.ids, train.names, train.text, train.backbone, cache.provenance)
    rapf.extract_features(image_tree(Path("others"), dict.fromkeys("abcd", 20)), model=tiny_clip, device="cpu")
    assert "has no keys of its images" in repr(rapf.find_errors())
    newer = rapf.extract_features("photos", model=tiny_clip, device="cpu", templates=["a {}", "the {}"])
    assert rapf.load_cache(newer).sha256 != cache.sha256
    rapf.find_errors(out="e.html")
    assert len(pictures()) == 8


def test_keys_come_only_from_a_cache_with_the_runs_hash(project, make_cache, monkeypatch):
    def keys(runs="runs", **where):
        return set(rapf.load_results(runs).to_frame("row", **where).query("label == 'ant'")["image"].dropna())

    ants, (cache,) = {f"test/ant/{number}.jpg" for number in (0, 4, 8, 12)}, Path("cache").glob("*.h5")
    assert keys() == ants
    monkeypatch.chdir("photos")
    assert keys("../runs") == ants
    monkeypatch.chdir("..")
    renamed = cache.rename("cache/renamed.h5")
    make_cache().rename(cache)  # another cache takes its place
    assert keys() == ants
    renamed.rename("photos/renamed.h5")
    assert (keys(), keys(cache_dir="photos")) == (set(), ants)


def test_a_page_has_a_bounded_number_of_images():
    labels = list(range(50)) * 40
    run = answering([labels, [49 - label for label in labels]], labels, order=tuple(range(50)), neighbours=[])
    rapf.find_errors(Summary((replace(run, names=tuple(map(str, range(50)))),)), out="e.html")
    assert (page_text().count("Test row "), page_text().count("And 26 more")) == (280, 20)


def test_the_page_is_made_without_torch(project):
    command = [sys.executable, "-X", "importtime", "-m", "rapf", "errors", "--out", "e.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert len(pictures()) == 8


def test_an_experiment_files_row_is_found_by_its_name(make_cache):
    datasets = {"Blobs": {"cache": str(make_cache()), "scenarios": {"Pairs": {"increment": 2}}}}
    rows = {"Class means": "ncm", "Text alone": "zero-shot"}
    Path("paper.yaml").write_text(json.dumps({"orders": 1, "datasets": datasets, "rows": rows}))
    assert rapf.sweep("paper.yaml").to_frame("row")["setting"].unique().tolist() == list(rows)
    errors = rapf.find_errors("Class means")
    assert (errors.setting, errors.table, errors.runs[0].method) == ("Class means", "Blobs, Pairs", "ncm")
