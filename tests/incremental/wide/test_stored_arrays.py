"""To change a name is to change the model format, which needs a step in upgrade.py."""

import h5py
import pytest
from helpers import blobs

import rapf

GAUSSIANS, SCALING = "counts means directions scatter", "centre deviation basis"
REGRESSION = "factor gram targets weights offsets"
PARTS = {"gaussians": GAUSSIANS, "views_gaussians": GAUSSIANS, "layers_gaussians": GAUSSIANS}
PARTS |= {"scaling": SCALING, "layers_scaling": SCALING, "regression": REGRESSION, "layers_regression": REGRESSION}
WIDE = {"text", "evidence", "scale_evidence", "coarse_evidence"}
WIDE |= {f"{part}.{name}" for part in PARTS for name in PARTS[part].split()}
VIS = {"tokens", "down", "up", "factor", "gram", "targets", "weights", "chosen", "scale"}


@pytest.mark.parametrize(("method", "params", "names"), [("wide", {}, WIDE), ("vis", {"columns": 50}, VIS)])
def test_a_model_stores_the_formats_arrays(make_cache, method, params, names):
    layers = {f"{split}_layers": blobs()[f"{split}_x"][:, None].repeat(2, axis=1) for split in ("train", "test")}
    rapf.learn("model.h5", make_cache(layers=["cls1", "cls2"], **layers), method=method, params=params)
    with h5py.File("model.h5") as file:
        assert set(file["state"]) == names
