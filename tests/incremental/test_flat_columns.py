"""Features with columns that never vary, as padding and dead units give."""

import numpy as np
import pytest
import torch
from helpers import blobs
from learners import ON_FEATURES, accuracy, trained

import rapf
from rapf.devices import eigh

WIDTH, FLAT = 256, 200
PARAMS = {"rapf": {"start": "identity", "epochs": 2}, "proof": {"epochs": 1}}


@pytest.mark.parametrize("value", [0, 0.5])
@pytest.mark.parametrize("method", ON_FEATURES)
def test_every_method_learns_from_the_other_columns(method, value):
    arrays = blobs(width=WIDTH, rows=100)
    for name in "train_x", "test_x", "text":
        arrays[name][:, np.random.default_rng(0).permutation(WIDTH)[:FLAT]] = value
    parts = [arrays[name] for name in ("train_x", "train_y", "test_x", "test_y")]
    cache = rapf.cache_from_arrays(*parts, text=arrays["text"], aligned=True)
    assert accuracy(trained(method, cache.train, **PARAMS.get(method, {})), cache.test) > 0.9


@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("rows", [10, 300])
def test_a_covariance_with_rows_of_zeros_is_decomposed(width, share, rows):
    for seed in range(5):
        random = np.random.default_rng(seed)
        x = torch.tensor(random.normal(size=(rows, width)) * (random.random(width) > share), dtype=torch.float32)
        covariance = x.T @ x / (rows * width)
        values, vectors = eigh(covariance)
        torch.testing.assert_close((vectors * values) @ vectors.T, covariance, atol=1e-6, rtol=0)
        torch.testing.assert_close(vectors.T @ vectors, torch.eye(width), atol=1e-4, rtol=0)
