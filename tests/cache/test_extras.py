"""Views, layers and prompts: importing them, joining them, and reading only those that a method uses."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import REPOSITORY, blobs

import rapf
from rapf import RapfError
from rapf.cache import hdf5


def with_extras(seed=0, views=3, **options):
    """Each view is its row plus the view's number, and each layer is a multiple of the row's start."""
    arrays = blobs(seed=seed, **options)
    arrays["train_views"] = arrays["train_x"][:, None] + np.arange(1, views + 1, dtype="f4")[:, None]
    for split in "train", "test":
        arrays[f"{split}_layers"] = arrays[f"{split}_x"][:, None, :12] * np.array([[2], [3]], "f4")
    noise = np.random.default_rng(seed).normal(0, 0.1, (len(arrays["text"]), 4, 16))
    return arrays | {"layers": np.array(["cls2", "mean1"]), "prompts": (arrays["text"][:, None] + noise).astype("f4")}


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_a_file_and_arrays_in_memory_give_the_same_cache(make_cache):
    arrays = with_extras()
    stored, held = rapf.load_cache(make_cache(arrays=arrays)), rapf.cache_from_arrays(**arrays)
    assert stored.sha256 == held.sha256 != rapf.cache_from_arrays(**blobs()).sha256
    expected = {name: array.copy() for name, array in arrays.items()}
    arrays["train_views"][:] = 1  # the cache has a copy
    for cache in stored, held:
        assert np.array_equal(cache.train.views, expected["train_views"])
        assert np.array_equal(cache.test.layers, expected["test_layers"])
        assert np.allclose(cache.train.prompts, unit(expected["prompts"]))
        assert (cache.test.views, cache.test.layer_names) == (None, ("cls2", "mean1"))


@pytest.mark.parametrize("role", ["text", "prompts"])
def test_prompts_alone_also_give_the_text(make_cache, role):
    prompts = with_extras()["prompts"]
    cache = rapf.load_cache(make_cache(**{"text": None, role: prompts}))
    assert np.allclose(cache.train.prompts, unit(prompts))
    assert np.allclose(cache.train.text, unit(unit(prompts).mean(axis=1)), atol=1e-6)


def test_arrays_that_only_have_such_names_are_passed_over(make_cache):
    plain = rapf.load_cache(make_cache())
    other = make_cache("other", prompts=np.array(["a photo of a {}"]), layers=np.array([12]), views=np.arange(120))
    assert rapf.load_cache(other).sha256 == plain.sha256


def test_held_out_rows_keep_their_layers_and_lose_their_views():
    arrays = with_extras()
    np.savez("all.npz", x=arrays["train_x"], y=arrays["train_y"], views=arrays["train_views"], h=arrays["train_layers"])
    cache = rapf.load_cache(rapf.import_features("all.npz", test_fraction=0.25, keys={"train_layers": "h"}))
    assert np.array_equal(cache.train.views[:, 0], cache.train.features + 1)
    assert np.array_equal(cache.test.layers[:, 0], cache.test.features[:, :12] * 2)
    assert (cache.test.views, cache.test.layer_names) == (None, ("layer1", "layer2"))


@pytest.mark.parametrize(
    ("role", "spoil", "message"),
    [
        ("train_views", lambda a: a.transpose(1, 0, 2), r"\(3, 120, 16\). Give it as \[120 training rows, views, 16\]"),
        ("train_views", lambda a: a[..., :8], "Give it as"),
        ("train_views", lambda a: a * (np.arange(120) != 7)[:, None, None], "view of zeros in row 7"),
        ("train_layers", lambda a: np.where(a == a[5, 1, 2], np.nan, a), "NaN or infinite values, in row 5"),
        ("test_layers", lambda a: None, "without test_layers"),
        ("test_layers", lambda a: a[:, :1], "same layers of one model"),
        ("layers", lambda a: ["cls2", "cls2"], "each of the 2 layers once"),
        ("prompts", lambda a: a[1:], r"\[6 classes, prompts, 16\]"),
        ("prompts", lambda a: a * (np.arange(6) != 2)[:, None, None], "class 2 .* all zeros"),
        ("prompts", lambda a: ["a photo of a {}"], "Give features"),
    ],
)
def test_a_wrong_array_is_refused(role, spoil, message):
    arrays = with_extras()
    with pytest.raises(RapfError, match=message):
        rapf.cache_from_arrays(**arrays | {role: spoil(arrays[role])})


def test_joined_caches_keep_what_all_of_them_have(make_cache, caplog):
    first, second = with_extras(), with_extras(seed=1, views=2)
    caches = [make_cache("a", first), make_cache("b", second, prompts=None)]
    joined = rapf.load_cache(rapf.concat_caches(caches, "both.h5"))
    assert np.array_equal(joined.test.layers, np.concatenate([first["test_layers"], second["test_layers"]]))
    assert (joined.train.views, joined.train.layer_names) == (None, ("cls2", "mean1"))
    assert "The views are left out" in caplog.text
    assert np.allclose(joined.train.prompts[:6], unit(first["prompts"]))
    assert np.allclose(joined.train.prompts[6:].sum(axis=1), unit(second["text"]))


class Looks(rapf.Learner):
    """Checks that each task's extras are those of its own rows."""

    def learn(self, task):
        assert torch.equal(task.views[:, 1], task.x + 2)
        assert torch.equal(task.layers[:, 0], 2 * task.x[:, :12])
        assert ((task.prompts @ task.text.T).mean(dim=1).argmax(dim=1) == torch.arange(len(task.classes))).all()
        task.figures["rows"], self.classes = len(task.views), task.classes_so_far

    def scores(self, x):
        return x[:, : self.classes]


def test_views_follow_their_rows_and_count_as_no_shot(make_cache):
    cache = make_cache(arrays=with_extras())
    (run,) = rapf.run(cache, method=Looks, increment=2, shots=3, label_noise=0.2, save=False).runs
    assert sum(run.train_rows) == 3 * 6
    results = rapf.sweep(cache, method=Looks, increment=2, validation=0.25, workers=1)
    assert results.to_frame("task")["task_rows"].tolist()[:3] == [30, 30, 30]


def test_a_run_reads_only_the_arrays_that_its_method_uses(make_cache, monkeypatch):
    cache, read, real = make_cache(arrays=with_extras()), [], hdf5._read_extra
    monkeypatch.setattr(hdf5, "_read_extra", lambda *given: read.append(given[1]) or real(*given))
    rapf.run(cache, epochs=1, increment=2)
    assert read == []
    rapf.run(cache, epochs=1, increment=2, views=2)
    assert read == ["train/views"]


def test_damage_to_an_extra_is_found_when_it_is_read(make_cache):
    path = make_cache(arrays=with_extras())
    with h5py.File(path, "r+") as file:
        file["train/layers"][3, 1, 1] += 1
    with pytest.raises(RapfError, match="train/layers does not match its checksum"):
        _ = rapf.load_cache(path).train.layers


def test_a_method_that_needs_more_than_a_cache_of_version_1_has_is_told_how_to_add_it():
    class OnLayers(Looks):
        inputs = "layers"

    cache = Path(REPOSITORY, "tests/fixtures/cache-v1.h5")
    for options, flag in ({"method": Looks}, "--views"), ({"views": 1}, "--views"), ({"method": OnLayers}, "--layers"):
        with pytest.raises(RapfError, match=f"rapf extract {flag}"):
            rapf.run(cache, base=1, increment=1, **options)
