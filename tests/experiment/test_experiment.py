"""The protocol, its metrics, presets, and saved results."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import blobs, shared
from learners import Spy, spy_on
from torch.nn.functional import normalize

import rapf
from rapf import RapfError
from rapf.incremental.scenario import seeded_order


def rows(x):
    return sorted(map(tuple, x))


def test_a_learner_sees_no_old_rows_and_no_future_names(make_cache, tmp_path):
    cache = rapf.load_cache(make_cache())
    (tmp_path / "order").write_text("5 0 3 1 4 2")
    spy, _ = spy_on(rapf.run, cache, base=4, increment=1, order_files="order")
    train, test, seen = cache.train, cache.test, []
    for task, scored, classes in zip(spy.tasks, spy.scored, [[5, 0, 3, 1], [4], [2]], strict=True):
        seen += classes
        x, text = task.x.numpy(), task.text.numpy()
        assert task.names == [f"class {c}" for c in classes]
        assert task.classes == [seen.index(c) for c in classes]
        assert torch.equal(task.text, normalize(torch.tensor(train.text[classes])))
        assert len(x) == 20 * len(classes)
        for c in classes:
            assert rows(x[task.y.numpy() == seen.index(c)]) == rows(train.features[train.labels == c])
        assert not np.shares_memory(x, train.features)
        assert not np.shares_memory(text, train.text)
        assert rows(scored) == rows(test.features[np.isin(test.labels, seen)])


class Scripted(rapf.Learner):
    """After task t, answers with each row's column t."""

    def learn(self, task):
        self.column, self.classes = task.number, task.classes_so_far

    def scores(self, x):
        return torch.nn.functional.one_hot(x[:, self.column].long(), self.classes)


def test_metrics_match_a_worked_example_with_tasks_of_unequal_size(make_cache, tmp_path):
    # Classes arrive as (3, 1), (0), (2), with 5, 2 and 3 test rows. Answers are places in that order.
    table = np.array([
        # label, answer after task 1, 2, 3
        [3, 0, 0, 0], [3, 0, 0, 3], [3, 1, 0, 2], [1, 1, 1, 1], [1, 0, 2, 3],  # 3, 4, then 2 of 5 are right
        [0, 0, 2, 2], [0, 0, 0, 2],  # 1, then 2 of 2
        [2, 0, 0, 3], [2, 0, 0, 3], [2, 0, 0, 0],  # 2 of 3
    ])[np.random.default_rng(0).permutation(10)]  # fmt: skip
    (tmp_path / "order").write_text("3 1 0 2")
    cache = make_cache(arrays=blobs(classes=4, width=4), test_x=np.c_[table[:, 1:], np.ones(10)], test_y=table[:, 0])
    (result,) = rapf.run(cache, method=Scripted, base=2, increment=1, order_files="order").runs
    assert result.accuracy == pytest.approx([60, 500 / 7, 60])
    assert result.avg == pytest.approx((60 + 500 / 7 + 60) / 3)
    assert result.last == 60
    assert result.forgetting == pytest.approx(((80 - 40) + (50 - 100)) / 2)
    assert result.predictions == [[3, 1, 0, 2][answer] for answer in table[:, 3]]


def test_the_same_seed_gives_the_same_result_and_no_seed_changes_an_order(make_cache):
    cache = make_cache(arrays=blobs(noise=2))
    first, again, other = (rapf.run(cache, orders=2, seed=seed, alpha=1.1).runs for seed in (1, 1, 2))
    assert [replace(run, seconds=0) for run in first] == [replace(run, seconds=0) for run in again]
    assert first[0].predictions != other[0].predictions
    assert [run.order for run in first] == [run.order for run in other] == [seeded_order(6, 0), seeded_order(6, 1)]


def test_the_spread_is_the_sample_standard_deviation(make_cache):
    summary = rapf.run(make_cache(arrays=blobs(noise=2)), method="ncm", orders=3)
    avgs = [run.avg for run in summary.runs]
    assert len(set(avgs)) > 1
    assert (summary.avg.mean, summary.avg.std) == pytest.approx((np.mean(avgs), np.std(avgs, ddof=1)))


def test_a_task_without_test_rows_is_refused(make_cache):
    arrays = blobs()
    keep = arrays["test_y"] != 2
    cache = make_cache(test_x=arrays["test_x"][keep], test_y=arrays["test_y"][keep])
    assert rapf.run(cache, method="ncm", increment=2).last.mean == 100
    with pytest.raises(RapfError, match="class 2 has no test rows"):
        rapf.run(cache, method="ncm", increment=1)


@pytest.fixture
def as_cifar100(make_cache):
    cache = rapf.load_cache(make_cache(arrays=blobs(classes=100, rows=2)))
    return replace(cache, provenance=replace(cache.provenance, benchmark="cifar100"))


@pytest.mark.parametrize(
    ("options", "preset", "expected"),
    [
        ({}, "cifar100-b0-inc10", {"alpha": 0.55, "batch_size": 100, "hinge_draws": 40, "margin": 0.1}),
        ({"alpha": 0.7}, "cifar100-b0-inc10", {"alpha": 0.7, "replay_classes": 2, "shrinkage": "off"}),
        ({"base": 50, "increment": 5}, "cifar100-b50-inc5", {"replay": 4000, "replay_classes": 4}),
        ({"preset": "none"}, None, {"alpha": 0.65, "fusion_bias": 0.6, "replay_classes": "all"}),
        ({"preset": "cub200"}, "cub200-b0-inc20", {"fusion_bias": 0.8}),
        ({"preset": "imagenet100-b50-inc5"}, "imagenet100-b50-inc5", {"replay": 1020}),
    ],
)
def test_a_value_comes_from_the_default_then_the_preset_then_the_user(as_cifar100, options, preset, expected):
    (result,) = rapf.run(as_cifar100, epochs=1, **options).runs
    assert result.preset == preset
    assert expected.items() <= result.params.items()
    assert preset is None or preset.endswith(f"b{result.base}-inc{result.increment}")


def test_a_scenario_without_released_settings_uses_the_papers_values_and_says_so(as_cifar100, caplog):
    caplog.set_level("INFO", "rapf")
    (result,) = rapf.run(as_cifar100, increment=20, preset="cifar100", epochs=1).runs
    assert (result.preset, result.params["alpha"]) == ("paper", 0.65)
    assert "no settings for cifar100 at B0 Inc20" in caplog.text


def test_a_saved_result_is_whole(make_cache):
    cache = rapf.load_cache(make_cache(arrays=blobs(noise=2)))
    summary = rapf.run(cache, orders=2, margin=0.2)
    saved = [rapf.load_result(path) for path in summary.files]
    assert saved == list(summary.runs)
    assert (saved[0].cache.sha256, saved[0].params["margin"]) == (cache.sha256, 0.2)
    assert saved[0].versions["torch"].startswith(torch.__version__.partition("+")[0])
    assert saved[0].last == pytest.approx(100 * np.mean(saved[0].predictions == cache.test.labels))


def test_other_settings_never_replace_a_result(make_cache, tmp_path):
    cache = make_cache()
    for options in {}, {}, {"seed": 1}, {"margin": 0.2}, {"increment": 3}, {"seed": 2, "save": False}:
        rapf.run(cache, epochs=1, **options)
    assert len(list((tmp_path / "runs").glob("*.json"))) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["result"]["correct"][0].append(1), "checksum"),
        (lambda saved: saved.update(format_version=99), "newer rapf"),
        (lambda saved: saved.pop("format"), "not a rapf result"),
    ],
)
def test_a_changed_result_is_refused(make_cache, change, message):
    (path,) = rapf.run(make_cache(), method="ncm").files
    saved = json.loads(path.read_text())
    change(saved)
    path.write_text(json.dumps(saved))
    with pytest.raises(RapfError, match=message):
        rapf.load_result(path)


@pytest.mark.parametrize(
    ("data", "method", "last"),
    [
        ("cars", "zero-shot", 59.0),
        ("dtd", "zero-shot", 44.8),
        ("imagenet1k", "zero-shot", 61.1),
        ("cars", "ncm", 63.7),
        ("dtd", "ncm", 63.3),
    ],
)
def test_baselines_on_real_clip_features(data, method, last):
    cache = rapf.import_features(shared(f"data/{data}-clip-b32.npz"))
    assert rapf.run(cache, method=method).last.mean == pytest.approx(last, abs=0.1)


def test_rapf_matches_the_authors_loop_on_dtd():
    cache = rapf.import_features(shared("data/dtd-clip-b32.npz"))
    theirs = {
        "alpha": 0.45,
        "batch_size": 32,
        "replay": 800,
        "replay_classes": 10,
        "fusion_bias": 0.8,
        "shrinkage": "on",
    }
    runs = [rapf.run(cache, base=7, increment=10, seed=seed, preset="paper", **theirs).runs[0] for seed in range(3)]
    assert np.mean([(run.avg, run.last) for run in runs], axis=0) == pytest.approx((74.75, 67.40), abs=1)
    assert not any(run.warnings for run in runs)


def test_numpy_numbers_serve_as_plain_ones(make_cache):
    cache = make_cache()
    plain = rapf.run(cache, orders=2, increment=3, seed=1, epochs=1, alpha=0.5)
    whole = {"orders": np.int64(2), "increment": np.int32(3), "seed": np.int64(1), "epochs": np.int64(1)}
    assert rapf.run(cache, alpha=np.float32(0.5), **whole).files == plain.files
    with pytest.raises(RapfError, match="a whole number"):
        rapf.run(cache, increment=2.5)


def test_label_noise_changes_that_share_of_training_labels_and_no_test_label(make_cache):
    cache = rapf.load_cache(make_cache())
    truth = {tuple(row): f"class {label}" for row, label in zip(cache.train.features, cache.train.labels, strict=True)}
    spy, summary = spy_on(rapf.run, cache, label_noise=0.25)
    (result,) = summary.runs
    names = [name for task in spy.tasks for name in task.names]
    given = {tuple(x): names[y] for task in spy.tasks for x, y in zip(task.x.numpy(), task.y, strict=True)}
    assert given.keys() == truth.keys()
    assert sum(given[row] != truth[row] for row in truth) == 30
    assert (result.labels, result.label_noise) == (cache.test.labels.tolist(), 0.25)
    assert np.array_equal(cache.train.labels, blobs()["train_y"])


def test_heavy_label_noise_leaves_every_class_a_row(make_cache):
    cache = make_cache(arrays=blobs(classes=40, rows=2))
    spy, _ = spy_on(rapf.run, cache, label_noise=0.5)
    assert torch.cat([task.y for task in spy.tasks]).unique().tolist() == list(range(40))
    with pytest.raises(RapfError, match="too few rows"):
        rapf.run(cache, method=Spy, label_noise=0.6)


def test_a_result_that_an_editor_laid_out_anew_opens_whole(make_cache):
    summary = rapf.run(make_cache(), epochs=1)
    (path,) = summary.files
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2) + "\n", newline="\r\n")
    assert rapf.load_result(path) == summary.runs[0]
