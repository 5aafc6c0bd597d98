"""Features that rapf 0.1 computed otherwise: what it stored stays usable, and is never mixed with today's."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import image_tree
from PIL import Image
from safetensors.torch import save_file

import rapf
from rapf import RapfError
from rapf.cache.hdf5 import read_rows, write_cache
from rapf.extract import pipeline
from rapf.extract.datasets import list_images
from rapf.extract.encoders import timm_models
from rapf.files import fingerprint

OPENAI, OPENAI_QUICK = "timm/vit_base_patch32_clip_224.openai", "timm/vit_base_patch32_clip_quickgelu_224.openai"


@pytest.fixture
def extract(photos, tiny_clip):
    return partial(rapf.extract_features, photos, model=tiny_clip, decoders=0, device="cpu", precision="float32")


def as_version_0_1_wrote_it(path):
    """Give a cache the keys of rapf 0.1, and no record of its folder's state."""
    cache, path = rapf.load_cache(path), path.rename("cache/old.h5")
    rows, backbone = cache.train, cache.train.backbone
    digest = list_images(cache.provenance.source, Path(), (), None, 0.2, 0).digest()
    key = fingerprint([digest, [backbone.weights_sha256, backbone.activation, backbone.preprocessing, "float32"], True])
    origin = replace(cache.provenance, images_key=key, request_key="old", folder_state=None)
    write_cache(
        path,
        {side: read_rows(path, side) for side in ("train", "test")},
        rows.ids,
        rows.names,
        rows.text,
        backbone,
        origin,
    )
    return path


def test_another_decoders_shards_are_not_resumed_from(monkeypatch):
    open_shards = partial(pipeline.Shards, Path(), "key", np.array([b"a", b"b"]), lambda _: False)
    open_shards().add(0, pipeline.Shard(np.ones((1, 4)), [""]))
    assert open_shards().gaps() == [range(1, 2)]
    monkeypatch.setattr(pipeline, "DECODER_VERSION", pipeline.DECODER_VERSION + 1)
    assert open_shards().gaps() == [range(2)]


@pytest.fixture
def small_timm_clip(monkeypatch):
    """Shrink timm's models, and return the options that load one. Its tables of names stay real."""
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, embed_dim=24, depth=1))
    torch.manual_seed(0)
    state = timm.create_model(OPENAI.removeprefix("timm/")).state_dict()
    save_file({name: torch.randn_like(tensor) for name, tensor in state.items()}, "weights.safetensors")
    return {"weights": "weights.safetensors", "decoders": 0, "device": "cpu", "precision": "float32"}


@pytest.mark.parametrize(
    ("model", "quick"),
    [(OPENAI, True), (OPENAI_QUICK, True), ("folder", True), (f"{OPENAI}_ft_in1k", False)],
)
@torch.no_grad()
def test_a_timm_name_builds_the_activation_that_its_weights_need(photos, small_timm_clip, model, quick):
    create = partial(timm.create_model, pretrained=True, pretrained_cfg_overlay={"file": "weights.safetensors"})
    timm.models._hub.save_for_hf(create(OPENAI.removeprefix("timm/")), "folder", safe_serialization=True)
    right = create((OPENAI_QUICK if quick else model).removeprefix("timm/"), num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(right))
    expected = right(torch.stack([transform(Image.open(path)) for path in sorted(photos.glob("test/*/*"))]))
    options = small_timm_clip | ({"weights": None} if model == "folder" else {})
    features = rapf.load_cache(rapf.extract_features(photos, model=model, **options)).test.features
    assert np.allclose(features, expected, atol=1e-5)


def test_a_model_made_with_the_wrong_activation_keeps_it_and_says_so(photos, small_timm_clip, monkeypatch, caplog):
    more = image_tree(Path("more"), {"dog": 3}, seed=5)
    with monkeypatch.context() as version_0_1:
        version_0_1.setattr(timm_models, "_needs_quick_gelu", lambda _: False)
        rapf.learn("old.h5", photos, model=OPENAI, **small_timm_clip)
        rapf.learn(shutil.copy("old.h5", "unbroken.h5"), more, **small_timm_clip)
        expected = list(rapf.Classifier.load("unbroken.h5", **small_timm_clip).predict(photos / "test"))
    assert "need QuickGELU" not in caplog.text
    rapf.learn("old.h5", more, **small_timm_clip)
    assert list(rapf.Classifier.load("old.h5", **small_timm_clip).predict(photos / "test")) == expected
    assert "need QuickGELU" in caplog.text

    caches = [rapf.extract_features(photos, model=model, **small_timm_clip) for model in (OPENAI, OPENAI_QUICK)]
    for cache in caches:
        with pytest.raises(RapfError, match="the activation is QuickGELU, not GELU"):
            rapf.learn("old.h5", cache)
        rapf.learn("new.h5", cache)
