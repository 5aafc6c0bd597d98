"""Layers, views and prompts in a classifier."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, blobs, image_tree
from learners import SMALL, new_learner
from torch.nn.functional import normalize, pad

import rapf
from rapf import Classifier, RapfError
from rapf.classifier import sources
from rapf.classifier.model import read_model

MODEL = Path("m.h5")
NAMES = ["cls1", "cls2"]
ARRAYS = blobs()


class OfLayers(rapf.Learner):
    """The nearest mean of a row's layers."""

    inputs = "layers"
    merges = takes_names = True
    uses_text = "aligned"

    def __init__(self):
        self.sums = torch.zeros(0, 0)

    def learn(self, task):
        self.add(task.x.flatten(1), task.y, task.classes_so_far)

    def add(self, x, y, classes):
        self.sums = pad(self.sums, (0, x.shape[1] - self.sums.shape[1], 0, classes - len(self.sums))).index_add(0, y, x)

    def forget_rows(self, x, y):
        self.add(-x.flatten(1), y, len(self.sums))

    def scores(self, x):
        return 10 * normalize(x.flatten(1)) @ normalize(self.sums).T


class OfBoth(OfLayers):
    inputs = "features"
    takes_layers = True

    def learn(self, task):
        self.add(joined(task.x, task.layers), task.y, task.classes_so_far)

    def forget_rows(self, x, y, layers):
        super().forget_rows(joined(x, layers), y)

    def scores(self, x, layers):
        return super().scores(joined(x, layers))


def joined(x, layers):
    return x if layers is None else torch.cat([x, layers.flatten(1)], dim=1)


class OnImages(OfLayers):
    inputs = "images"


def layered(classes=range(6), names=NAMES, rows=slice(None), width=8):
    """Return a cache whose features are noise, so that only its layers tell the classes apart."""
    arrays = {"names": ARRAYS["names"][list(classes)]}
    for part in "train", "test":
        x, y = ARRAYS[f"{part}_x"], ARRAYS[f"{part}_y"]
        chosen = np.flatnonzero(np.isin(y, classes))[rows if part == "train" else slice(None)]
        noise = 0.1 * np.random.default_rng(len(x)).normal(size=x.shape).astype("f4")
        arrays |= {f"{part}_x": noise[chosen], f"{part}_y": np.searchsorted(classes, y[chosen])}
        layers = {"cls1": x[chosen, :width], "cls2": x[chosen, -width:], "mean1": noise[chosen, :width]}
        if names:
            arrays |= {f"{part}_layers": np.stack([layers[name] for name in names], axis=1), "layers": names}
    return rapf.cache_from_arrays(**arrays)


def confidences(classifier, source):
    return np.array([p.confidences for p in classifier.predict(source, top=3)])


@pytest.mark.parametrize("method", [OfLayers, OfBoth])
def test_a_later_cache_gives_the_models_layers_by_name(method):
    rapf.learn(MODEL, layered([0, 1, 2]), method=method)
    lesson = rapf.learn(MODEL, layered([3, 4, 5], ["mean1", "cls2", "cls1"]), method=method)
    assert lesson.estimate.accuracy > 95
    assert lesson.harms is None
    classifier, at_once = Classifier.load(MODEL, method=method), Classifier(method=method)
    at_once.learn(layered())
    assert classifier.evaluate(layered(names=["cls2", "cls1"])).accuracy > 95
    assert np.allclose(confidences(classifier, layered(names=["cls2", "cls1"])), confidences(at_once, layered()))


@pytest.mark.parametrize("method", [OfLayers, OfBoth])
def test_a_source_without_the_models_layers_is_refused(method):
    classifier = Classifier(method=method)
    classifier.learn(layered([0, 1, 2]))
    for changes, message in [
        ({"names": []}, "has none.*--layers cls1,cls2"),
        ({"names": ["cls1", "mean1"]}, "has cls1,mean1"),
        ({"width": 4}, "4 wide"),
    ]:
        for step in classifier.learn, classifier.predict, classifier.evaluate:
            with pytest.raises(RapfError, match=message):
                step(layered(**changes))
    with pytest.raises(RapfError, match="rows of features lack"):
        classifier.predict(ARRAYS["test_x"])
    assert len(classifier.labels) == 3


def test_a_model_that_began_without_layers_stays_without():
    with pytest.raises(RapfError, match=r"reads layers.*rapf extract --layers"):
        Classifier(method=OfLayers).learn(layered(names=[]))
    began, told = Classifier(method=OfBoth), Classifier(method=OfBoth, layers="none")
    began.learn(layered([0, 1, 2], names=[]))
    began.learn(layered([3, 4, 5]))
    told.learn(layered())
    assert np.allclose(confidences(began, layered()), confidences(told, layered().test.features))


def test_the_layers_can_be_chosen_once(cli):
    rapf.learn(MODEL, layered([0, 1, 2]), method=OfBoth, layers="cls2")
    assert "cls2; 8 wide" in cli("info", MODEL).out
    with pytest.raises(RapfError, match="made with --layers cls2"):
        rapf.learn(MODEL, layered(), method=OfBoth, layers=NAMES)
    assert "auto reads no layers" in cli("learn", "other.h5", "absent", "--layers", "cls2").err


@pytest.mark.parametrize("method", [OfLayers, OfBoth])
def test_forgetting_takes_the_rows_layers_out(method):
    corrected, clean = Classifier(method=method), Classifier(method=method)
    corrected.learn(layered())
    corrected.forget(layered(names=["cls2", "cls1"], rows=slice(40)))
    clean.learn(layered(rows=slice(40, None)))
    assert np.allclose(confidences(corrected, layered()), confidences(clean, layered()), atol=1e-5)


def test_images_give_the_layers_that_their_cache_has(photos, tiny_clip):
    encoder = {"model": tiny_clip, "precision": "float32", "decoders": 0}
    cache = rapf.load_cache(rapf.extract_features(photos, layers="mean1,cls2,mean2", **encoder))
    rapf.learn(MODEL, photos / "train", method=OfLayers, **encoder)
    assert read_model(MODEL).header.layer_names == ("cls2", "mean1", "mean2")
    of_images, of_cache = Classifier.load(MODEL, method=OfLayers, **encoder), Classifier(method=OfLayers, **encoder)
    of_cache.learn(cache)
    assert np.allclose(confidences(of_images, cache), confidences(of_cache, photos / "test"), atol=1e-4)
    assert of_cache.learn(photos / "train").repeats == 11
    assert of_cache.learn(image_tree(Path("more"), {"moth": 2}, seed=5)).labels[-1] == "moth"
    assert of_cache.learn(classes="wasp").labels[-1] == "wasp"

    by_name = Classifier(method=OfBoth, **encoder)
    by_name.learn(classes=["ant", "wasp"])
    assert by_name.learn(cache).labels == ("ant", "wasp", "bee", "cat_fish")


def test_views_and_prompts_reach_the_method_and_held_out_views_do_not(monkeypatch):
    tasks = []
    monkeypatch.setattr(OfBoth, "learn", lambda self, task: tasks.append(task) or self.add(task.x, task.y, 6))
    views = ARRAYS["train_x"][:, None] * np.array([2, 3], "f4")[:, None]
    prompts = normalize(torch.tensor(np.stack([ARRAYS["text"], ARRAYS["text"] + 1], axis=1)), dim=2)
    cache = rapf.cache_from_arrays(**ARRAYS, train_views=views, prompts=prompts, aligned=True)
    # With its test rows learned, the estimate has to hold some training rows out.
    classifier = Classifier(method=OfBoth)
    swapped = {"train_x": ARRAYS["test_x"], "train_y": ARRAYS["test_y"], "test_x": ARRAYS["test_x"] + 0.1}
    classifier.learn(rapf.cache_from_arrays(**ARRAYS | swapped, aligned=True))
    assert "held out" in classifier.learn(cache).estimate.how
    assert [len(task.x) for task in tasks] == [60, 96, 120]
    for task in tasks[1:]:
        assert torch.allclose(task.views, task.x[:, None] * torch.tensor([[2.0], [3.0]]))
        assert torch.allclose(task.prompts, prompts, atol=1e-6)


def test_each_template_is_a_prompt_of_a_folders_classes(monkeypatch, photos, tiny_clip):
    tasks = []
    monkeypatch.setattr(OfBoth, "learn", lambda self, task: tasks.append(task) or self.add(task.x, task.y, 3))
    Classifier(method=OfBoth, layers=(), model=tiny_clip, templates=["a {}", "the {}"]).learn(photos)
    assert tasks[0].prompts.shape == (3, 2, 32)
    assert torch.allclose(normalize(tasks[0].prompts.mean(dim=1)), tasks[0].text, atol=1e-6)


def test_refusals_come_before_any_image_is_encoded(monkeypatch, photos, tiny_clip):
    described = {name: [f"the {name} is small"] for name in ("ant", "bee", "cat_fish")}
    rapf.learn(MODEL, rapf.extract_features(photos, model=tiny_clip, descriptions=described))
    monkeypatch.setattr(sources, "encode_to_memory", lambda *_: pytest.fail("it encoded"))
    with pytest.raises(RapfError, match="extract --descriptions"):
        rapf.learn(MODEL, image_tree(Path("more"), {"moth": 2}, seed=5), model=tiny_clip)
    with pytest.raises(RapfError, match="trains on images"):
        rapf.learn("other.h5", photos, method=OnImages, model=tiny_clip)


@pytest.mark.parametrize(("method", "features"), [(OfLayers, 0), (OfLayers, 16), (OfBoth, 16)])
def test_the_estimator_finds_layers_in_its_last_columns(method, features):
    pytest.importorskip("sklearn")
    cache = layered()
    train, test = (np.hstack([s.features[:, :features], s.layers.reshape(-1, 16)]) for s in (cache.train, cache.test))
    estimator = rapf.Estimator(method, layers=NAMES, layer_width=8).fit(train, cache.train.labels)
    classifier = Classifier(method=method)
    classifier.learn(cache)
    assert np.allclose(estimator.predict_proba(test).max(axis=1), confidences(classifier, cache)[:, 0])
    with pytest.raises(RapfError, match="cannot be found"):
        rapf.Estimator(method, layers=NAMES, layer_width=80).fit(train, cache.train.labels)


def test_an_exported_encoder_gives_its_own_layers(photos, tiny_clip):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    classifier = Classifier(method=OfBoth, model=tiny_clip, precision="float32")
    classifier.learn(photos)
    classifier.export("m.onnx")
    server = runpy.run_path(str(REPOSITORY / "examples/serve_onnx.py"))["Server"]("m.onnx")
    files = sorted((photos / "test").rglob("*.png"))
    assert server.predict(files) == [
        (p.label, pytest.approx(p.confidence, abs=1e-3)) for p in classifier.predict(files)
    ]


@pytest.mark.parametrize("method", ["wide", "vis"])
def test_a_built_in_method_goes_on_from_its_file_and_is_exported(method):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    unbroken, test = new_learner(method), layered().test
    for classes in [0, 1, 2], [3, 4, 5]:
        lesson = rapf.learn(MODEL, layered(classes), method=method, params=SMALL.get(method), device="cpu")
        unbroken.learn(layered().train.select(classes))
    assert lesson.calibrated == (method == "wide")
    assert lesson.estimate.accuracy > 90
    expected = (unbroken.learner.logit_scale * unbroken.scores(test.features, test.layers)).softmax(dim=1)
    classifier = Classifier.load(MODEL, device="cpu")
    assert np.allclose(confidences(classifier, layered())[:, 0], expected.amax(dim=1), atol=1e-4)
    classifier.export("m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["layers"]) == NAMES
    (found,) = session.run(["confidences"], {"features": test.features, "layers": test.layers})
    assert np.allclose(found, expected, atol=1e-4)
