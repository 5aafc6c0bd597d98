"""Undo, forget, rename and relabel: what each leaves of a model, and what each refuses."""

import json
import shutil
import subprocess
import sys
import threading
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import REPOSITORY, image_tree, shared, splits
from learners import ON_FEATURES

import rapf
from rapf import Classifier, RapfError, upgrade
from rapf.cache import container
from rapf.cache.embeddings import Cache, Provenance
from rapf.classifier.model import ENTRY, locked, read_model, write_model
from rapf.incremental.baselines.ncm import NearestClassMean
from rapf.incremental.scenario import ranks_in_class

MODEL = Path("m.h5")
QUICK = {"rapf": {"epochs": 2}, "ranpac": {"columns": 100}, "ranpac-star": {"columns": 300}}
FORGETTING = ["auto", "gda", "ncm", "fecam", "joint", "zero-shot"]
TRAIN, TEST = splits(rows=40, noise=1.5)
EARLY = ranks_in_class(TRAIN.labels, None) < 25


def part(classes, rows=True, names=None, train=TRAIN):
    """Return a cache of some classes' rows, under other classes' `names` if those are given."""
    named = train.select(names or classes)
    chosen = replace(train.select(classes, rows), ids=named.names, names=named.names, text=named.text)
    return Cache(Path("part.h5"), "", chosen, chosen, Provenance("part"))


FIRST, RIGHT, LAST = part([0, 1, 2, 3], EARLY), part([0, 1, 2], ~EARLY), part([4, 5])
WRONG = part([0, 1, 2], ~EARLY, names=[1, 2, 0])


def taught(*lessons, method="auto"):
    classifier = Classifier(method=method, params=QUICK.get(method), device="cpu")
    for lesson in lessons:
        classifier.learn(lesson)
    return classifier


def answers(classifier):
    return classifier.predict(TEST.features, top=9)


def assert_alike(classifier, expected):
    """The statistics are the same, and nearly all the answers: a method's own tuning may differ."""
    ours, theirs = classifier._model, expected._model
    assert ours.header.classes == theirs.header.classes
    for name in ours.state.keys() & {"counts", "means", "scatter", "text"}:
        np.testing.assert_allclose(ours.state[name], theirs.state[name], atol=1e-4)
    assert np.mean([a.label == b.label for a, b in zip(answers(classifier), answers(expected), strict=True)]) >= 0.95


@pytest.mark.parametrize("method", ON_FEATURES)
def test_undo_restores_the_predictions_exactly(method):
    rapf.learn(MODEL, FIRST, method=method, params=QUICK.get(method))
    before = answers(Classifier.load(MODEL))
    rapf.learn(MODEL, LAST)
    classifier = Classifier.load(MODEL)
    assert classifier.undo() == "learning 80 images of class 4, class 5"
    assert answers(classifier) == before
    with pytest.raises(RapfError, match="nothing to undo"):
        classifier.undo()
    assert classifier.learn(LAST).repeats == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.forget(RIGHT),
        lambda c: c.forget(classes="class 1"),
        lambda c: c.rename("class 1", "one"),
        lambda c: c.rename("class 1", "class 4", merge=True),
        lambda c: c.learn(WRONG, relabel=True),
    ],
)
def test_undo_takes_back_any_change(change):
    classifier = taught(FIRST, RIGHT, LAST)
    before = answers(classifier)
    change(classifier)
    assert answers(classifier) != before
    classifier.save(MODEL)
    classifier = Classifier.load(MODEL, device="cpu")
    classifier.undo()
    assert answers(classifier) == before


def test_undo_keeps_only_what_changed_and_can_be_discarded(cli):
    train = splits(classes=60, rows=64, width=64)[0]
    taught(part(range(59), train=train), part([59], train=train)).save(MODEL)
    size, stored = MODEL.stat().st_size, read_model(MODEL).header.arrays
    sizes = {name: np.prod(record.shape) * np.dtype(record.dtype).itemsize for name, record in stored.items()}
    for_undo = sum(size for name, size in sizes.items() if name.startswith("undo/"))
    assert 0 < for_undo < 0.1 * (sum(sizes.values()) - for_undo)
    assert cli("undo", MODEL, "--discard").code == 0
    assert len(Classifier.load(MODEL).labels) == 60
    assert not any(name.startswith("undo/") for name in read_model(MODEL).header.arrays)
    assert MODEL.stat().st_size < size
    assert "nothing to undo" in cli("undo", MODEL).err


def test_a_damaged_record_is_not_undone():
    taught(FIRST, LAST).save(MODEL)
    with h5py.File(MODEL, "r+") as file:  # the file's own checksums are made to agree
        header, name = json.loads(file.pop("header")[()]), "undo/rows/state/scatter"
        header["arrays"][name] = asdict(container.write_array(file, name, 2 * file.pop(name)[()]))
        container.write_header(file, json.dumps(header).encode())
    with pytest.raises(RapfError, match="last change is damaged"):
        Classifier.load(MODEL).undo()


@pytest.mark.parametrize("method", FORGETTING)
def test_forgetting_and_relabelling_an_earlier_lesson_repair_it(method):
    forgetting, relabelling = (taught(FIRST, WRONG, LAST, method=method) for _ in range(2))
    assert forgetting.forget(WRONG).rows == {"class 0": 15, "class 1": 15, "class 2": 15}
    assert_alike(forgetting, taught(FIRST, LAST, method=method))
    assert forgetting.learn(RIGHT).repeats == 0
    assert relabelling.learn(RIGHT, relabel=True).relabelled == 45
    assert_alike(relabelling, taught(FIRST, RIGHT, LAST, method=method))


@pytest.mark.parametrize("method", FORGETTING)
def test_a_class_goes_with_its_last_row_or_by_its_name(method):
    by_rows, by_name = taught(FIRST, LAST, method=method), taught(FIRST, LAST, method=method)
    expected = taught(part([0, 2, 3], EARLY), LAST, method=method)
    assert by_rows.forget(part([1])).removed == by_name.forget(classes=["class 1"]).removed == ("class 1",)
    assert_alike(by_rows, expected)
    assert by_name.labels == expected.labels
    assert by_name.evaluate(LAST).accuracy == pytest.approx(expected.evaluate(LAST).accuracy, abs=3)
    assert by_name.learn(FIRST).repeats == 75


@pytest.mark.parametrize("method", [*FORGETTING, "ranpac"])
def test_merging_equals_teaching_both_under_one_name(method):
    twin, more = part([1], ~EARLY, names=[4]), part([1], ~EARLY)
    classifier = taught(FIRST, twin, part([5]), method=method)
    classifier.rename("class 4", "class 1", merge=True)
    assert_alike(classifier, taught(FIRST, more, part([5]), method=method))
    assert classifier.learn(more).conflicts == 0


@pytest.mark.parametrize("method", ["auto", "rapf"])
def test_any_method_forgets_its_last_lesson_exactly(method):
    for what in {"source": LAST}, {"classes": ["class 5", "class 4"]}:
        classifier = taught(FIRST, LAST, method=method)
        classifier.forget(**what)
        assert answers(classifier) == answers(taught(FIRST, method=method))


def test_relabelling_the_last_lesson_or_the_only_one_is_exact():
    for earlier in [FIRST], []:
        classifier = taught(*earlier, WRONG)
        lesson = classifier.learn(RIGHT, relabel=True)
        assert not any(c.new for c in lesson.classes)
        assert answers(classifier) == answers(taught(*earlier, RIGHT))


@pytest.mark.parametrize("method", ["auto", "gda"])
def test_a_class_that_was_added_by_name_outlives_its_images(method):
    def named(*lessons):
        classifier = taught(FIRST, method=method)
        classifier.learn(classes={"class 5": TRAIN.text[5]})
        for lesson in lessons:
            classifier.learn(lesson)
        return classifier

    classifier = named(part([5]), part([4]))
    assert classifier.forget(part([5])).removed == ()
    assert_alike(classifier, named(part([4])))
    classifier.forget(classes=[f"class {c}" for c in range(5)])
    assert {p.label for p in answers(classifier)} == {"class 5"}


def test_forgotten_rows_no_longer_back_the_calibration():
    classifier = taught(FIRST, LAST)
    classifier.forget(FIRST)
    assert [figures["held_out_rows"] for figures in classifier._model.header.history] == [0, 80]


def test_another_label_without_relabel_is_pointed_out(caplog):
    classifier = taught(FIRST, WRONG)
    before = answers(classifier)
    assert classifier.learn(RIGHT).conflicts == 45
    assert "--relabel" in caplog.text
    assert answers(classifier) == before


class Extended(NearestClassMean):
    """Its parent's steps know nothing of `bias`."""

    def learn(self, task):
        super().learn(task)
        self.bias = torch.zeros(task.classes_so_far)


class Forgetful(Extended):
    def forget_classes(self, classes):
        super().forget_classes(classes)
        self.bias = self.bias[len(classes) :]


@pytest.mark.parametrize("method", ["rapf", "proof", Extended])
def test_a_method_that_cannot_says_so_and_changes_nothing(method):
    classifier = taught(FIRST, LAST, method=method)
    model = classifier._model
    for change, message in [
        (lambda: classifier.forget(part([0], EARLY)), "cannot forget a class"),
        (lambda: classifier.forget(classes="class 0"), "cannot forget a class"),
        (lambda: classifier.forget(part([4], EARLY)), "cannot forget images"),
        (lambda: classifier.learn(part([4], EARLY, names=[0]), relabel=True), "cannot forget images"),
        (lambda: classifier.rename("class 0", "class 1", merge=True), "cannot merge"),
    ]:
        with pytest.raises(RapfError, match=message):
            change()
        assert classifier._model is model
    classifier.rename("class 0", "zero")
    assert classifier.labels[0] == "zero"


def test_a_users_own_step_is_used():
    classifier = taught(FIRST, LAST, method=Forgetful)
    classifier.forget(classes="class 0")
    assert classifier._model.state["bias"].shape == (5,)


@pytest.mark.parametrize("method", ["auto", "gda"])
def test_what_a_model_of_the_release_learns_later_is_discounted(method, caplog):
    stored = REPOSITORY / "tests/release/stored"
    classifier = Classifier.load(stored / f"models/{method}.h5")
    weights, later = classifier._model.state["weights"], rapf.load_cache(stored / "later.h5")
    classifier.learn(later)
    classifier.discard_undo()
    classifier.forget(later)
    np.testing.assert_allclose(classifier._model.state["weights"], weights, rtol=0.01)
    assert "did not record" not in caplog.text


def test_a_renamed_class_answers_as_before_and_frees_its_old_name():
    classifier = taught(FIRST)
    before = answers(classifier)
    classifier.rename("class 0", "class 5")
    assert [p.confidences for p in answers(classifier)] == [p.confidences for p in before]
    assert [c.new for c in classifier.learn(part([0], ~EARLY, names=[5])).classes] == [False]
    assert [c.new for c in classifier.learn(part([4], names=[0])).classes] == [True]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["forget"], "nothing to forget"),
        (["forget", "--class", "class 1", "--class", "clas 2"], "Did you mean 'class 2'"),
        (["forget", *(f"--class=class {c}" for c in range(4))], "no class"),
        (["forget", "absent"], "There is no folder"),
        (["rename", "class 0", "class 1"], "--merge"),
        (["rename", "class 0", "other", "--merge"], "no class 'other'"),
        (["rename", "class 0", "class 0", "--merge"], "into itself"),
        (["rename", "class 0", " "], "not a new name"),
        (["undo"], "nothing to undo"),
    ],
)
def test_bad_input_leaves_the_file_as_it_was(cli, words, message):
    taught(FIRST).save(MODEL)
    before = MODEL.read_bytes()
    done = cli(words[0], MODEL, *words[1:])
    assert (done.code, MODEL.read_bytes()) == (1, before)
    assert message in done.err


def test_images_are_moved_and_forgotten_one_by_one(cli, tiny_clip):
    def rows():
        return {c.label: c.rows for c in read_model(MODEL).header.classes}

    image_tree(Path("photos"), {"ant": 4, "bee": 4})
    rapf.learn(MODEL, "photos", model=str(tiny_clip))
    Path("photos/ant/0.png").rename("photos/bee/moved.png")
    done = cli("learn", MODEL, "photos")
    assert "--relabel" in done.err and "Conflicts" in done.out
    Path("moved.csv").write_text("path,label\nphotos/bee/moved.png,bee\nphotos/ant/1.png,ant\n")
    assert "1 moved from another class" in cli("learn", MODEL, "moved.csv", "--relabel").out
    assert rows() == {"ant": 3, "bee": 5}
    assert cli("forget", MODEL, "photos/bee/0.png").code == 0
    assert "has not learned any" in cli("forget", MODEL, "photos/bee/0.png").err
    assert rows() == {"ant": 3, "bee": 4}
    classifier = Classifier.load(MODEL)
    twice = ["photos/bee/1.png", Path("photos/bee/1.png").read_bytes()]
    assert classifier.forget(twice).rows == {"bee": 1}
    assert "removed" in cli("forget", MODEL, "photos/ant").out
    assert rows() == {"bee": 4}


@pytest.mark.parametrize("method", ["auto", "gda", "ncm", "fecam"])
def test_a_model_of_the_release_is_corrected(method, caplog):
    stored = REPOSITORY / "tests/release/stored"
    classifier, first = Classifier.load(stored / f"models/{method}.h5"), rapf.load_cache(stored / "first.h5")
    labels, before = classifier.labels, classifier.predict(first, top=3)
    with pytest.raises(RapfError, match="nothing to undo"):
        classifier.undo()
    assert classifier.forget(replace(first, train=first.train.select([0]), test=first.test.select([0]))).removed
    assert ("did not record in which task" in caplog.text) == (method in ("auto", "gda"))
    classifier.save(MODEL)
    classifier = Classifier.load(MODEL)
    assert classifier.labels == labels[1:]
    assert classifier.evaluate(first).accuracy > 60
    classifier.undo()
    assert classifier.predict(first, top=3) == before


@pytest.mark.parametrize("command", ["undo", "forget --class=a", "rename a b --merge", "learn moved.h5 --relabel"])
def test_a_kill_leaves_the_old_model_or_the_new_one(make_cache, cli, command):
    """The process is killed just before the new file takes the old one's place, and just after."""
    rapf.learn(MODEL, make_cache(names=list("abcdef")))
    shutil.copy(make_cache("moved", names=list("bacdef")), "moved.h5")
    cli("rename", MODEL, "f", "g")
    verb, *rest = command.split()
    shutil.copy(MODEL, "whole.h5")
    assert cli(verb, "whole.h5", *rest).code == 0
    old, new = MODEL.read_bytes(), answers(Classifier.load("whole.h5"))
    script = (
        "import os, pathlib; from rapf.cli import main; "
        "pathlib.Path.replace = lambda *paths: ({}, os.kill(os.getpid(), 9)); main()"
    )
    assert subprocess.run([sys.executable, "-c", script.format("None"), verb, MODEL, *rest]).returncode == -9
    assert MODEL.read_bytes() == old
    assert subprocess.run([sys.executable, "-c", script.format("os.replace(*paths)"), verb, MODEL, *rest]).returncode
    assert answers(Classifier.load(MODEL)) == new


def test_a_correction_waits_for_the_lock_and_keeps_the_other_writers_update(monkeypatch):
    from rapf.cli.classifier import rename

    taught(FIRST).save(MODEL)
    waiting = threading.Event()
    monkeypatch.setattr("rapf.terminal.log.info", lambda *_: waiting.set())
    renaming = threading.Thread(target=rename, args=(MODEL, "class 0", "zero"))
    with locked(MODEL):
        renaming.start()
        assert waiting.wait(60)
        write_model(MODEL, taught(FIRST, LAST)._model)
    renaming.join()
    assert Classifier.load(MODEL).labels == ("zero", *(f"class {c}" for c in range(1, 6)))


def test_on_real_features_a_repaired_model_is_within_a_point():
    cars = rapf.load_cache(rapf.import_features(shared("data/cars-clip-b32.npz")))
    early, old = ranks_in_class(cars.train.labels, None) < 14, list(range(60))
    first, last = part(old, early, train=cars.train), part(range(60, 90), train=cars.train)
    right, wrong = part(old, ~early, train=cars.train), part(old, ~early, [*old[1:], 0], cars.train)
    forgetting = taught(first, wrong, last)
    relabelling, clean = copy(forgetting), taught(first, last).evaluate(cars).accuracy
    assert forgetting.evaluate(cars).accuracy < clean - 10
    forgetting.forget(wrong)
    assert forgetting.evaluate(cars).accuracy > clean - 1
    relabelling.learn(right, relabel=True)
    assert relabelling.evaluate(cars).accuracy > taught(first, right, last).evaluate(cars).accuracy - 1


def test_version_1s_record_keeps_an_images_digests_together():
    stored = np.array([[1, 0], [2, 0], [3, 1], [4, 1], [5, 0], [6, 0]])  # class 0 of images, class 1 of a cache
    header = {"method": "ncm", "classes": [{"rows": 2}] * 2, "history": [{}]}
    seen = upgrade.model(header, {"seen": stored}, 1)[1]["seen"].view(ENTRY)[:, 0]
    assert (seen["digests"].tolist(), seen["class"].tolist()) == ([[1, 2], [3, 3], [4, 4], [5, 6]], [0, 1, 1, 0])


def test_any_method_forgets_the_lesson_that_followed_a_lone_class():
    classifier = taught(part([0]), LAST, method="ranpac")
    assert classifier.forget(LAST).removed == ("class 4", "class 5")
    assert answers(classifier) == answers(taught(part([0]), method="ranpac"))


def test_reject_says_that_it_has_nothing_to_go_by_once_one_class_is_left(caplog):
    classifier = taught(part([0, 1]))
    classifier.forget(classes="class 0")
    classifier.predict(TEST.features, reject=0.05)
    assert "scores of 0 held-out images" in caplog.text


def test_a_new_name_is_read_as_a_folder_of_that_name_would_be():
    classifier, decomposed = taught(FIRST), "rose\u0301"
    classifier.rename("class 0", f"{decomposed} ")
    classifier.rename("class 1", "caf\udce9")  # from a terminal in Latin-1
    classifier.rename("class 2", "2")
    classifier.save(MODEL)
    assert Classifier.load(MODEL).labels == ("ros\u00e9", "caf\\xe9", "2", "class 3")
    with pytest.raises(RapfError, match="into itself"):
        classifier.rename("ros\u00e9", decomposed, merge=True)
    assert classifier.forget(classes=decomposed).removed == ("ros\u00e9",)
    assert classifier.forget(classes=2).removed == ("2",)


def test_a_row_given_under_two_labels_stays_though_its_whole_lesson_is_relabelled():
    classifier, given = taught(part([0, 1, 2])), part([0, 1, 2]).train
    moved, torn = np.flatnonzero(given.labels == 0)[:2]
    labels = np.where(np.arange(len(given.labels)) == moved, 1, given.labels)
    given = replace(given, features=np.vstack([given.features[torn], given.features]), labels=np.append(2, labels))
    lesson = classifier.learn(Cache(Path("part.h5"), "", given, given, Provenance("part")), relabel=True)
    assert (lesson.relabelled, lesson.conflicts) == (1, 1)
    assert [c.rows for c in classifier._model.header.classes] == [39, 41, 40]
