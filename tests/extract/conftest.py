from functools import cache

import pytest

import rapf
from rapf.extract import encode

load_once = cache(encode.load_image_encoder)


@pytest.fixture
def passes(monkeypatch):
    """What the encoder was asked for: the number of images, the layers, and the numbers of the views."""
    asked, real = [], encode.Encoder.encode

    def noting(encoder, items, wanted):
        asked.append((len(items), *wanted.layers, *wanted.views))
        return real(encoder, items, wanted)

    monkeypatch.setattr(encode.Encoder, "encode", noting)
    return asked


@pytest.fixture
def cache_with(photos, tiny_clip, monkeypatch):
    """Extract the photos with a model that is loaded once for all such tests."""
    monkeypatch.setattr(encode, "load_image_encoder", load_once)
    usual = {"dataset": photos, "model": tiny_clip, "device": "cpu", "precision": "float32", "decoders": 0}
    return lambda **options: rapf.load_cache(rapf.extract_features(**usual | options))
