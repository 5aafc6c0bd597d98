"""No copy of a test row is trained on, and test rows that do not fit their labels are named."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, shared, splits
from scipy.spatial import KDTree

import rapf
from rapf.cache.copies import close_pairs
from rapf.cache.embeddings import Provenance
from rapf.cache.hdf5 import Rows, write_cache
from rapf.errors import RapfError

COPIES = {
    "equal": lambda x: x,
    "float16": lambda x: x.astype("f2"),
    "bfloat16": lambda x: torch.tensor(x).bfloat16().float().numpy(),
    "unit": lambda x: (x / np.linalg.norm(x, axis=1, keepdims=True)).astype("f2"),
}


def with_rows(arrays, x, y):
    return arrays | {"train_x": np.r_[arrays["train_x"], x], "train_y": np.r_[arrays["train_y"], y]}


def leaky_file(path, **provenance):
    """Write a cache as a version that did not look for copies."""
    train, test = splits()
    rows = {"train": Rows(np.r_[train.labels, test.labels], [train.features, test.features])}
    rows["test"] = Rows(test.labels, [test.features])
    write_cache(Path(path), rows, train.ids, train.names, train.text, train.backbone, Provenance(path, **provenance))
    return rapf.load_cache(path)


@pytest.mark.parametrize("form", COPIES)
def test_copies_of_test_rows_are_left_out_whatever_their_label(cli, form):
    clean = blobs()
    leaky = with_rows(clean, COPIES[form](clean["test_x"]), clean["test_y"][::-1])
    np.savez("leaky.npz", **leaky)
    done = cli("import", "leaky.npz")
    assert "Left out 60 of the 180 training rows" in done.err
    assert "60 training rows, as copies" in cli("info", done.out.strip()).out
    caches = rapf.load_cache(done.out.strip()), rapf.cache_from_arrays(**leaky), rapf.cache_from_arrays(**clean)
    assert len({cache.sha256 for cache in caches}) == 1


def test_rows_that_are_only_close_are_kept():
    a = blobs(width=64)
    near = with_rows(a, a["test_x"] + 0.02 * np.random.default_rng(1).normal(size=(60, 64)), a["test_y"])
    offset = a | {"train_x": a["train_x"] + 1000, "test_x": a["test_x"] + 1000}
    for arrays in near, offset, blobs(width=2, rows=200):
        assert len(rapf.cache_from_arrays(**arrays).train.labels) == len(arrays["train_y"])


def test_a_class_of_nothing_but_test_rows_is_refused():
    a = blobs()
    a["train_x"][a["train_y"] == 2] = a["test_x"][0]
    with pytest.raises(RapfError, match="Every training row of class 2 is a copy of a test row"):
        rapf.cache_from_arrays(**a)


def test_a_test_fraction_keeps_copies_together():
    a = blobs()
    x = np.concatenate([copy(a["train_x"]) for copy in COPIES.values()] * 3)
    np.savez("all.npz", x=x, y=np.tile(a["train_y"], 12))
    cache = rapf.load_cache(rapf.import_features("all.npz", test_fraction=0.25))
    assert (set(cache.train.counts()), set(cache.test.counts())) == ({15 * 12}, {5 * 12})
    assert (COPIES["unit"](cache.train.features).astype(float) @ COPIES["unit"](cache.test.features).T).max() < 0.995


def test_concat_leaves_out_the_rows_that_another_cache_tests_on(make_cache):
    first = blobs()
    second = with_rows(blobs(seed=1), first["test_x"][:7], first["test_y"][:7])
    joined = rapf.load_cache(rapf.concat_caches([make_cache("a", first), make_cache("b", second)], "both.h5"))
    assert (len(joined.train.labels), joined.provenance.copies_left_out) == (240, 7)


def test_a_cache_that_was_never_searched_is_trained_on_without_its_copies():
    from rapf.cache.copies import without_copies

    old, official = leaky_file("old.h5"), leaky_file("official.h5", benchmark="cifar100")
    assert len(old.train.labels) == 180
    assert np.array_equal(without_copies(old).train.features, blobs()["train_x"])
    assert without_copies(old).sha256 != old.sha256  # so no stored result of the leaky rows is reused
    assert sum(rapf.run("old.h5", method="ncm").runs[0].train_rows) == 120
    assert without_copies(official) is official
    searched = rapf.cache_from_arrays(**blobs())
    assert len(without_copies(replace(searched, train=old.train).identified()).train.labels) == 120


@pytest.mark.parametrize(
    ("relabel", "said"),
    [
        (lambda y: np.argsort(sorted(range(20), key=str))[y], "The test rows do not fit their labels"),
        (np.random.default_rng(0).permutation, "The test rows do not fit their labels"),
        (lambda y: np.where(y < 2, 1 - y, y), "The test rows of class 0, class 1 do not fit their labels"),
    ],
)
def test_test_rows_that_do_not_fit_their_labels_are_named(cli, caplog, relabel, said):
    a = blobs(classes=20)
    a["test_y"] = relabel(a["test_y"])
    rapf.cache_from_arrays(**a)
    assert said in caplog.text
    np.savez("mixed.npz", **a)
    assert said in cli("import", "mixed.npz").err
    assert said in cli("run", "--method", "ncm").err


@pytest.mark.parametrize("rows", [1, 2, 5, 50])
@pytest.mark.parametrize("noise", [0.5, 3, 30])
def test_hard_sets_and_few_rows_raise_no_alarm(rows, noise):
    assert not rapf.cache_from_arrays(**blobs(classes=30, rows=rows, width=64, noise=noise)).provenance.caveats


@pytest.mark.parametrize("name", ["cars-clip-b32", "dtd-clip-b32", "imagenet1k-clip-b32"])
def test_real_sets_lose_no_row_and_raise_no_alarm(name):
    provenance = rapf.cache_from_arrays(**np.load(shared(f"data/{name}.npz"))).provenance
    assert (provenance.copies_left_out, provenance.caveats) == (0, {})


@pytest.mark.parametrize("kind", ["no text", "other text", "untested classes", "concat"])
def test_the_printed_next_command_works_with_no_warning(cli, kind):
    a = blobs()
    if kind == "other text":
        a["text"] = a["text"][:, :9]
    else:
        del a["text"]
    if kind == "untested classes":
        a["test_x"], a["test_y"] = (a[part][a["test_y"] == 0] for part in ("test_x", "test_y"))
    np.savez("a.npz", **a)
    done = cli("import", "a.npz", "--out", "my cache.h5")
    if kind == "concat":
        np.savez("b.npz", **{role: array for role, array in blobs(classes=5, seed=1).items() if role != "text"})
        done = cli("concat", "my cache.h5", rapf.import_features("b.npz"), "--out", "both.h5")
    ran = cli(*shlex.split(done.err.partition("Next: rapf ")[2]))
    assert ran.code == 0
    assert "warning" not in ran.err.lower()


@pytest.mark.parametrize("count", [1, 700])
def test_close_pairs_are_those_of_a_tree(count):
    random = np.random.default_rng(0)
    others = random.normal(size=(300, 16))
    points = others[random.integers(300, size=count)] + random.uniform(-0.0105, 0.0105, (count, 16))
    expected = [
        (row, other) for row, near in enumerate(KDTree(others).query_ball_point(points, 0.01, np.inf)) for other in near
    ]
    assert list(zip(*close_pairs(points, others, 0.01), strict=True)) == expected
    assert count == 1 or 0 < len(expected) < count
