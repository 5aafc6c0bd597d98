"""Learning and predicting on features: every method, class identity, repeats, the estimate, and the outputs."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, splits
from learners import ON_FEATURES

import rapf
from rapf import Classifier, RapfError
from rapf.cache.embeddings import Backbone, Cache, Provenance
from rapf.classifier.model import read_model
from rapf.classifier.outcomes import Estimate
from rapf.classifier.sources import identify, match
from rapf.incremental.methods import find_method
from rapf.incremental.trainer import Trainer

QUICK = {"rapf": {"epochs": 3}, "ranpac": {"columns": 100}, "ranpac-star": {"columns": 300}}
TRAIN, TEST = splits(noise=1.5)
CPU = torch.device("cpu")


def part(classes, rows=True, **changes):
    """Return an imported cache of some of the classes, numbered from 0 as any import is."""
    changes = {"ids": tuple(map(str, range(len(classes))))} | changes
    train, test = replace(TRAIN.select(classes, rows), **changes), replace(TEST.select(classes), **changes)
    return Cache(Path("part.h5"), "".join(map(str, classes)), train, test, Provenance("part"))


def confidences(classifier):
    found = [dict(zip(p.labels, p.confidences, strict=True)) for p in classifier.predict(TEST.features, top=99)]
    return np.array([[row[label] for label in classifier.labels] for row in found])


@pytest.mark.parametrize(
    ("method", "params"),
    [(method, QUICK.get(method, {})) for method in ON_FEATURES]
    + [("rapf", {"epochs": 3} | more) for more in ({"alpha": "auto"}, {"sampler": "pass"}, {"sampler": "napa"})],
)
def test_saving_and_loading_between_tasks_equals_an_unbroken_run(method, params):
    tasks = [0], [1, 2], [3, 4], [5]
    for classes in tasks:
        rapf.learn(
            "m.h5",
            part(classes),
            device="cpu",
            **({} if classes != [0] else {"method": method, "params": params, "seed": 3}),
        )
    chosen = read_model(Path("m.h5")).header.params  # some defaults follow the first task
    assert params.items() <= chosen.items()
    unbroken = Trainer(find_method(method), chosen, 3, CPU)
    for classes in tasks:
        unbroken.learn(TRAIN.select(classes))
    saved, scores = Classifier.load("m.h5", device="cpu"), unbroken.scores(TEST.features)
    assert [p.label for p in saved.predict(TEST.features)] == [TEST.names[c] for c in scores.argmax(dim=1)]
    assert np.allclose(confidences(saved), (unbroken.learner.logit_scale * scores).softmax(dim=1), atol=1e-4)


@pytest.mark.parametrize("method", ON_FEATURES)
def test_a_method_uses_text_as_it_says(method):
    def scores(text, aligned):
        learner = Trainer(find_method(method), QUICK.get(method, {}), 0, CPU)
        learner.learn(replace(TRAIN, text=text, backbone=Backbone("test", aligned=aligned)))
        return learner.scores(TEST.features)

    uses_text = find_method(method).load().uses_text
    if uses_text == "always":
        with pytest.raises(RapfError, match="text"):
            scores(None, False)
    else:
        assert torch.equal(scores(None, False), scores(TRAIN.text, False))
        assert torch.equal(scores(None, False), scores(TRAIN.text, True)) == (uses_text == "never")


def test_more_rows_of_known_classes_are_merged_and_repeats_count_once():
    early, classifier = np.arange(120) < 50, Classifier(method="ncm")
    classifier.learn(part([0, 1, 2], early))
    lesson = classifier.learn(part([2, 3, 1, 0]))
    assert lesson.repeats == (TRAIN.labels[early] < 3).sum()
    assert [c.new for c in lesson.classes] == [False, True, False, False]
    classifier.save("m.h5")
    model = read_model(Path("m.h5"))
    assert [c.rows for c in model.header.classes] == [20] * 4
    assert np.allclose(
        model.state["means"], [TRAIN.features[TRAIN.labels == c].mean(axis=0) for c in range(4)], atol=1e-5
    )


def test_a_method_that_cannot_merge_says_so_and_changes_nothing():
    rapf.learn("m.h5", part([0, 1], np.arange(120) < 50), method="rapf", params={"epochs": 1})
    before = Path("m.h5").read_bytes()
    with pytest.raises(RapfError, match="rapf cannot add images to classes that it knows: class 1\\."):
        rapf.learn("m.h5", part([1, 2]))
    assert Path("m.h5").read_bytes() == before


def test_imported_classes_are_never_merged_by_their_numbers():
    classifier = Classifier(method="ncm")
    for classes in [0, 1], [2, 3], [0, 1]:
        classifier.learn(part(classes, names=("0", "1")))
    classifier.learn(part([4, 5], names=("crane", "crane")))
    assert classifier.labels == ("0", "1", "0 (2)", "1 (2)", "crane", "crane (2)")
    means = np.stack([TRAIN.features[TRAIN.labels == c].mean(axis=0) for c in range(6)])
    assert tuple(p.label for p in classifier.predict(means)) == classifier.labels


def test_imported_names_in_digits_are_names():
    classifier, early = Classifier(method="ncm"), np.arange(120) < 60
    for rows in early, ~early:
        classifier.learn(part([0, 1], rows, names=("2019", "2020")))
    assert classifier.labels == ("2019", "2020")
    classifier.learn(part([2], ids=("2019",), names=("2019",)))  # a label with no name
    assert classifier.labels == ("2019", "2020", "2019 (2)")


@pytest.mark.parametrize(("method", "warned"), [("rapf", True), ("auto", False)])
def test_a_lesson_that_did_not_take_gets_a_warning(caplog, method, warned):
    text = np.random.default_rng(0).normal(size=(6, 8)).astype("f4")
    few = part(range(6), np.arange(120) < 30, text=text, backbone=Backbone("test"))
    Classifier(method=method, params={"epochs": 1} if warned else {}).learn(few)
    assert ("just learned rightly. Make a new model with --method auto" in caplog.text) == warned
    assert ("just learned" in caplog.text) == warned


def test_tensors_are_labelled_as_arrays():
    classifier, rows = Classifier(method="ncm"), torch.tensor(TEST.features).bfloat16()
    classifier.learn(part([0, 1, 2]))
    expected = classifier.predict(rows.float().numpy())
    assert classifier.predict(rows) == classifier.predict(rows.float().requires_grad_()) == expected
    with pytest.raises(RapfError, match="Cannot label these inputs"):
        classifier.predict(None)


@pytest.mark.parametrize(
    ("ids", "names", "labels"),
    [
        (["n1"], ["n1"], ["tench"]),  # by folder, without the class file
        (["tench"], ["tench"], ["tench"]),  # by the label that predictions show
        (["n2", "n3"], ["crane", "crane"], ["crane", "crane (2)"]),
        (["0", "1"], ["bee", "tench"], ["bee", "tench"]),
        (["n1", "tench"], ["n1", "tench"], ["tench", "tench (2)"]),  # never two classes into one
    ],
)
def test_classes_are_matched_by_folder_or_name(ids, names, labels):
    known = identify(["n1", "n2"], ["tench", "crane"])
    assert [c.label for c in match(known, identify(ids, names))] == labels


def test_the_estimate_is_the_accuracy_on_unlearned_test_rows():
    classifier = Classifier()
    classifier.learn(part([0, 1, 2]))
    cache = part([3, 4, 5])
    leaky = replace(cache.test, features=cache.test.features.copy())
    leaky.features[:4] = cache.train.features[:4]
    estimate = classifier.learn(replace(cache, test=leaky)).estimate
    right = [p.label == leaky.names[c] for p, c in zip(classifier.predict(leaky.features), leaky.labels, strict=True)]
    assert (estimate.correct, estimate.rows) == (sum(right[4:]), 26)
    assert Estimate(8, 10, "").interval == pytest.approx((49.0, 94.3), abs=0.05)


def test_without_test_rows_a_copy_is_tried_and_the_model_learns_every_row():
    cache, tried, plain = part([0, 1, 2]), Classifier(method="joint"), Classifier(method="joint")
    noise = replace(cache.train, features=np.random.default_rng(0).normal(size=(60, 200)).astype("f4"), text=None)
    estimate = tried.learn(replace(cache, train=noise, test=noise)).estimate
    plain.learn(replace(cache, train=noise, test=replace(noise, features=-noise.features)))
    assert (estimate.rows, "held out" in estimate.how) == (12, True)
    assert estimate.accuracy < 70  # rows that had been learned would all be right
    assert tried.predict(noise.features) == plain.predict(noise.features)


def test_a_twin_of_an_old_class_is_named_as_its_confusion():
    classifier, early = Classifier(), np.arange(120) < 60
    classifier.learn(part([0, 1, 2], early))
    (twin,) = classifier.learn(part([1], ~early, names=("twin",))).classes
    assert next(iter(twin.confused_with)) == "class 1"
    assert twin.confused_with["class 1"] > 0.2


REAL = Backbone("real", "a" * 64, "GELU", '{"size": 224}', "float32", "real", "a" * 64, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights_sha256": "b" * 64}, "the weights differ"),
        ({"weights_sha256": None}, "another backbone, imported"),
        ({"activation": "QuickGELU"}, "activation is QuickGELU, not GELU"),
        ({"preprocessing": '{"size": 112}'}, "preprocessing differs"),
        ({"text_weights_sha256": "b" * 64}, "different text models"),
    ],
)
def test_another_backbone_is_refused_but_not_another_precision(changes, message):
    classifier = Classifier()
    classifier.learn(part([0, 1], backbone=REAL))
    with pytest.raises(RapfError, match=message):
        classifier.learn(part([2], backbone=replace(REAL, **changes)))
    alike = replace(REAL, model="renamed", precision="float16", preprocessing='{"size": 224, "newer": 1}')
    classifier.learn(part([3], backbone=alike))
    assert classifier.labels == ("class 0", "class 1", "class 3")


def test_a_model_trained_in_bfloat16_goes_on_without_it(monkeypatch):
    for native, classes in (True, [0, 1]), (False, [2, 3]):
        for module in "rapf.devices", "rapf.incremental.rapf.definition":
            monkeypatch.setattr(f"{module}.has_bfloat16", lambda device, native=native: native)
        params = {"epochs": 2} | ({"precision": "bfloat16"} if native else {})
        rapf.learn("m.h5", part(classes), method="rapf", params=params, device="cpu")
    assert confidences(Classifier.load("m.h5")).shape == (60, 4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learn m.h5 CACHE --method ncm", "made with --method gda"),
        ("learn m.h5 CACHE --set a=2", "made with a=1.0"),
        ("learn m.h5 CACHE --seed 1", "made with --seed 0"),
        ("learn m.h5 CACHE --model ViT-B-32", "has no encoder"),
        ("learn m.h5 NARROW", "8 wide and the model's 16"),
        ("learn m.h5 photos", "cannot read images"),
        ("learn m.h5 nowhere", "no folder or cache at nowhere"),
        ("learn CACHE CACHE", "not a rapf model"),
        ("learn blobs.npz CACHE", "not a rapf model"),
        ("learn photos m.h5", "not a rapf model"),
        ("learn blobs.npz/m.h5 CACHE", "cannot be written"),
        ("predict m.h5 photos", "cannot read images"),
        ("predict m.h5 NARROW", "8 wide and the model's 16"),
        ("predict m.h5 CACHE --top 0", "--top 1 or more"),
        ("predict m.h5 CACHE --out m.h5", "ends in .csv or .jsonl"),
        ("predict nowhere.h5 CACHE", "no model at nowhere.h5"),
    ],
)
def test_a_mistake_gives_one_message_and_changes_nothing(cli, make_cache, photos, command, message):
    caches = {"CACHE": make_cache(), "NARROW": make_cache("narrow", blobs(width=8))}
    assert cli("learn", "m.h5", caches["CACHE"], "--method", "gda", "--set", "a=1").code == 0
    before = {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}
    done = cli(*(caches.get(word, word) for word in command.split()))
    assert (done.code, done.out) == (1, "")
    assert message in done.err
    assert {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()} == before


def test_names_stay_text_in_every_output(cli, make_cache):
    names, arrays = ["=1+1", "[bold]x[/bold]", "a\x1b[31m", 'café, "猫"', "a/b", "@x"], blobs()
    learned = cli("learn", "m.h5", make_cache(names=np.array(names)), "--method", "ncm")
    np.save("rows.npy", arrays["test_x"])
    printed, truth = cli("predict", "m.h5", "rows.npy"), [names[c] for c in arrays["test_y"]]
    for done in learned, printed, cli("info", "m.h5"):
        assert "[bold]x[/bold]" in done.out
        assert "a\\x1b[31m" in done.out
    assert "uncalibrated" in printed.err
    for out in "p.csv", "p.jsonl":
        assert cli("predict", "m.h5", "rows.npy", "--top", 2, "--out", out).out == ""
    lines = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert [(p["label"], len(p["labels"]), p["calibrated"]) for p in lines] == [(name, 2, False) for name in truth]
    rows = list(csv.DictReader(Path("p.csv").read_text(encoding="utf-8").splitlines()))
    assert [row["label"] for row in rows if row["rank"] == "1"] == ["'" * (name[0] in "=@") + name for name in truth]
    assert (rows[3]["source"], float(rows[3]["confidence"])) == ("rows.npy:1", round(lines[1]["confidences"][1], 6))
