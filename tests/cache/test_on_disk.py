"""A run reads a large cache's training rows from the file, with the same results."""

import pickle

import numpy as np
import pytest
from helpers import blobs

import rapf
from rapf import RapfError
from rapf.cache import hdf5, on_disk
from rapf.cache.hdf5 import read_cache
from rapf.cache.on_disk import RowsOnDisk
from rapf.experiment.options import training_cache


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(hdf5, "_MOST_NUMBERS_IN_MEMORY", 0)
    monkeypatch.setattr(on_disk, "_BYTES_AT_ONCE", 1000)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_its_rows_are_those_in_memory(make_cache, dtype):
    path = make_cache(**{name: blobs()[name].astype(dtype) for name in ("train_x", "test_x")})
    stored, whole = read_cache(path, to_run=True).train.features, rapf.load_cache(path).train.features
    assert (type(stored), type(whole)) == (RowsOnDisk, np.ndarray)
    for chosen in slice(None), slice(5, 9999, 7), np.array([-1, 3, 77, 3]), np.array([], int), whole[:, 0] > 0:
        np.testing.assert_array_equal(stored[chosen], whole[chosen], strict=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stored)), whole, strict=True)


@pytest.mark.parametrize("options", [{"orders": 2, "epochs": 2}, {"method": "auto", "shots": 3, "out_model": "m.h5"}])
def test_a_run_is_the_same(make_cache, request, options):
    path = make_cache()
    expected = rapf.run(path, save=False, increment=2, **options | {"out_model": None})
    request.getfixturevalue("large")
    assert isinstance(training_cache(path).train.features, RowsOnDisk)
    found = rapf.run(path, save=False, increment=2, **options)
    assert [run.predictions_sha256 for run in found.runs] == [run.predictions_sha256 for run in expected.runs]


@pytest.mark.usefixtures("large")
def test_the_file_may_be_replaced_but_not_written_over(make_cache):
    path = make_cache()
    whole, content = rapf.load_cache(path).train.features, path.read_bytes()
    stored = read_cache(path, to_run=True).train.features
    path.unlink()
    path.write_bytes(content)
    assert np.array_equal(stored[:], whole)

    stored = read_cache(path, to_run=True).train.features
    for other in content.replace(whole[9].tobytes(), whole[8].tobytes()), content[:100]:
        path.write_bytes(other)
        with pytest.raises(RapfError, match="was overwritten while a run was reading it"):
            stored[:]


@pytest.mark.usefixtures("large")
def test_damage_is_refused_before_any_training(make_cache):
    path = make_cache()
    row = rapf.load_cache(path).train.features[9].tobytes()
    path.write_bytes(path.read_bytes().replace(row, row[::-1]))
    with pytest.raises(RapfError, match="is damaged"):
        read_cache(path, to_run=True)
