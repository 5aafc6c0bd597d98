"""Exporting to ONNX, and serving the file."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, blobs, save_image
from learners import ON_FEATURES, SMALL
from PIL import Image
from torch.nn.functional import normalize

import rapf
from rapf import Classifier, RapfError
from rapf.extract.encode import Encoder
from rapf.extract.options import EncoderOptions

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
EXAMPLE = REPOSITORY / "examples/serve_onnx.py"
ARRAYS = blobs(noise=1.5)


def of_features(method, **params):
    """Return a model of classes with 1 to 20 rows."""
    y = ARRAYS["train_y"]
    kept = np.concatenate([np.flatnonzero(y == c)[:rows] for c, rows in enumerate([20, 1, 3, 20, 9, 20])])
    arrays = ARRAYS | {"train_x": ARRAYS["train_x"][kept], "train_y": y[kept]}
    classifier = Classifier(method=method, params=params)
    classifier.learn(rapf.cache_from_arrays(**arrays, aligned=True))
    return classifier


def check_same_answers(classifier):
    classifier.export("m.onnx")
    session, rows = onnxruntime.InferenceSession("m.onnx"), np.tile(ARRAYS["test_x"], (10, 1))
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    predictions = classifier.predict(rows, top=len(labels))
    answers = [dict(zip(p.labels, p.confidences, strict=True)) for p in predictions]
    expected = np.array([[answer[label] for label in labels] for answer in answers])
    for count in 1, len(rows):
        confidences, familiarity = session.run(["confidences", "familiarity"], {"features": rows[:count]})
        assert np.allclose(confidences, expected[:count], atol=1e-4)
        assert np.allclose(familiarity, [p.familiarity for p in predictions[:count]], atol=1e-4)


@pytest.mark.parametrize("method", ON_FEATURES)
def test_every_built_in_method_answers_the_same_in_onnx(method):
    check_same_answers(of_features(method, **SMALL.get(method, {})))


@pytest.mark.parametrize("rows", [1, 20])
def test_a_model_with_a_named_class_answers_the_same_in_onnx(rows):
    kept = np.concatenate([np.flatnonzero(ARRAYS["train_y"] == c)[:rows] for c in range(5)])
    x, y, classifier = ARRAYS["train_x"][kept], ARRAYS["train_y"][kept], Classifier()
    classifier.learn(rapf.cache_from_arrays(x, y, x + 0.1, y, text=ARRAYS["text"][:5], aligned=True))
    classifier.learn(classes={"named": ARRAYS["text"][5]})
    assert "named" in {p.label for p in classifier.predict(ARRAYS["test_x"])}
    check_same_answers(classifier)


def test_a_model_of_the_release_is_exported_without_a_familiarity_that_it_lacks():
    Classifier.load(REPOSITORY / "tests/release/stored/models/ncm.h5").export("m.onnx")
    assert [output.name for output in onnxruntime.InferenceSession("m.onnx").get_outputs()] == ["confidences"]


class Means(rapf.Learner):
    def learn(self, task):
        self.means = torch.stack([rows.mean(dim=0) for rows in task.by_class()])


class InALoop(Means):
    def scores(self, x):
        precision = torch.linalg.inv(self.means.T.cov() + torch.eye(x.shape[1]))
        scores = torch.zeros(len(x), len(self.means))
        for c, mean in enumerate(self.means):
            if mean.any():
                scores[:, c] = -((x - mean) @ precision * (x - mean)).sum(dim=1)
        return scores


class ByDistance(Means):
    def scores(self, x):
        return -torch.cdist(x, self.means)


class InNumpy(Means):
    def scores(self, x):
        return x.numpy() @ self.means.numpy().T


class Branching(Means):
    def scores(self, x):
        return (normalize(x) if x.norm() > 1000 else x) @ self.means.T


class ByBatch(Means):
    def scores(self, x):
        return (x - x.mean(dim=0)) @ self.means.T


class NoSuchOperator(Means):
    def scores(self, x):
        return torch.linalg.svdvals(x[:, :, None] * self.means.T)


@pytest.mark.parametrize("method", [InALoop, ByDistance])
def test_a_users_method_answers_the_same_in_onnx(method):
    check_same_answers(of_features(method))


@pytest.mark.parametrize(
    ("method", "cause"),
    [(InNumpy, "other answers"), (Branching, "Python number"), (ByBatch, "other answers"), (NoSuchOperator, "svd")],
)
def test_a_method_that_cannot_be_traced_is_refused_and_the_old_file_stays(method, cause, capfd):
    Path("m.onnx").write_text("old")
    classifier = of_features(method)
    capfd.readouterr()
    with pytest.raises(RapfError, match=f"Could not export the method {method.__name__}: .*{cause}"):
        classifier.export("m.onnx")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
    assert capfd.readouterr() == ("", "")


def test_the_model_itself_is_not_overwritten(cli):
    of_features("ncm").save("m.h5")
    assert "ends in .onnx" in cli("export", "m.h5", "--out", "m.h5").err
    assert len(Classifier.load("m.h5").labels) == 6


def test_the_example_serves_the_models_answers_without_torch(cli, photos, tiny_clip):
    (photos / "train/ant").rename(photos / 'train/fourmi "é"')
    cli("learn", "m.h5", photos / "train", "--model", tiny_clip, "--precision", "float32")
    done = cli("export", "m.h5", "--out", "served/m.onnx")
    assert (done.code, done.out, len(done.err.splitlines())) == (0, "", 1)
    assert [path.name for path in Path("served").iterdir()] == ["m.onnx"]
    for private in tiny_clip.parent, REPOSITORY, sys.prefix:
        assert str(private).encode() not in Path("served/m.onnx").read_bytes()

    exif = Image.Exif()
    exif[0x0112] = 6
    files = [str(path) for path in sorted(photos.glob("train/*/0.png"))]
    files += [str(save_image(Path(f"{mode}.tif"), size=(45, 70), mode=mode)) for mode in ("L", "P", "CMYK")]
    Image.merge("RGBA", (*Image.open(files[0]).split(), Image.open("L.tif").resize((40, 36)))).save("clear.png")
    files.append("clear.png")
    files.append(str(save_image(Path("turned.jpg"), size=(83, 40), exif=exif)))
    expected = Classifier.load("m.h5", precision="float32").predict(files)
    found = runpy.run_path(str(EXAMPLE))["Server"]("served/m.onnx").predict(files)
    assert found == [(p.label, pytest.approx(p.confidence, abs=1e-3)) for p in expected]

    bare = "import runpy, sys; sys.modules.update(torch=None, rapf=None, onnx=None); del sys.argv[0]; "
    command = [sys.executable, "-Xutf8", "-c", bare + "runpy.run_path(sys.argv[0], run_name='__main__')", EXAMPLE]
    lines = subprocess.check_output([*command, "served/m.onnx", *files], encoding="utf-8").splitlines()
    assert [line.split("\t")[1] for line in lines] == [p.label for p in expected]


def clip_with(tiny_clip, **preprocessing):
    Path("clip").mkdir()
    Path("clip/open_clip_model.safetensors").symlink_to(tiny_clip / "open_clip_model.safetensors")
    config = json.loads((tiny_clip / "open_clip_config.json").read_text())
    Path("clip/open_clip_config.json").write_text(json.dumps(config | {"preprocess_cfg": preprocessing}))
    return "clip"


def test_preprocessing_that_the_metadata_cannot_describe_is_refused(photos, tiny_clip):
    classifier = Classifier(model=clip_with(tiny_clip, resize_mode="longest"), method="ncm")
    classifier.learn(photos / "train")
    with pytest.raises(RapfError, match="its preprocessing is more than"):
        classifier.export("m.onnx")
    assert not Path("m.onnx").exists()


def check_same_pixels(library, description, transform, atol):
    from rapf.classifier.export import PREPROCESSING_OF

    prepare, preprocessing = runpy.run_path(str(EXAMPLE))["prepare"], PREPROCESSING_OF[library](json.loads(description))
    for size in (83, 40), (51, 97), (70, 64):
        image = Image.open(save_image(Path("a.png"), size=(9, 9))).resize(size, Image.Resampling.BILINEAR)
        assert np.allclose(preprocessing(image), transform(image), atol=atol)
        assert np.array_equal(prepare(image, **vars(preprocessing)), preprocessing(image))


def test_open_clips_squashing_is_described(tiny_clip):
    encoder = Encoder(EncoderOptions(clip_with(tiny_clip, resize_mode="squash"), device="cpu")).image
    check_same_pixels(encoder.library, encoder.preprocessing, encoder.transform, 1e-5)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_timms_preprocessing_is_described(crop_mode):
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config({"input_size": (3, 32, 32), "crop_pct": 0.9, "crop_mode": crop_mode})
    check_same_pixels("timm", json.dumps(config), create_transform(**config), 1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}, "do_normalize": False}),
        ("CLIP", {"size": 35, "crop_size": 32}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_hugging_faces_preprocessing_is_described(kind, options):
    processor = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessor")(**options)
    check_same_pixels(
        "transformers", processor.to_json_string(), lambda image: processor(image)["pixel_values"][0], 0.04
    )


def test_a_hugging_face_encoder_is_exported(photos):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=48, patch_size=8, **small)).save_pretrained("dino")
    transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32).save_pretrained("dino")
    classifier, files = Classifier(model="dino", method="ncm", precision="float32"), sorted(photos.glob("test/*/*"))
    classifier.learn(photos / "train")
    classifier.export("m.onnx")
    found = runpy.run_path(str(EXAMPLE))["Server"]("m.onnx").predict(files)
    assert found == [(p.label, pytest.approx(p.confidence, abs=0.01)) for p in classifier.predict(files)]
