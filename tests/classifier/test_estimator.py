"""The scikit-learn estimator."""

import numpy as np
import pytest
import torch
from helpers import splits
from learners import trained

import rapf

checks = pytest.importorskip("sklearn.utils.estimator_checks")
TRAIN, TEST = splits(noise=1.5)


def test_passes_scikit_learns_checks():
    results = checks.check_estimator(rapf.Estimator(), on_fail=None, on_skip=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 40


@pytest.mark.parametrize(
    "labels", [[50, -3, 7, 0, 2, 1], ["f", "bb", "e", "a", "dddd", "c"], [9.0, 8.0, 7.0, 1.0, 2.0, 3.0]]
)
def test_partial_fit_takes_new_classes_with_any_labels(labels):
    labels = np.array(labels)
    estimator = rapf.Estimator("gda", text=dict(zip(labels.tolist(), TRAIN.text, strict=True)), aligned=True)
    for task in range(3):
        rows = TRAIN.labels // 2 == task
        estimator.partial_fit(TRAIN.features[rows], labels[TRAIN.labels[rows]])
    expected = trained("gda", TRAIN).scores(TEST.features).softmax(dim=1).numpy()
    assert estimator.classes_.tolist() == sorted(labels)
    assert np.allclose(estimator.predict_proba(TEST.features), expected[:, labels.argsort()], atol=1e-3)
    assert estimator.predict(TEST.features).tolist() == labels[expected.argmax(axis=1)].tolist()


def test_a_class_that_is_only_announced_gets_no_probability():
    rows = TRAIN.labels > 2
    estimator = rapf.Estimator().partial_fit(TRAIN.features[rows], TRAIN.labels[rows], classes=range(6))
    assert estimator.predict_proba(TEST.features).any(axis=0).tolist() == [False] * 3 + [True] * 3
    with pytest.raises(rapf.RapfError, match="no text feature for 0, 1"):
        rapf.Estimator("rapf").fit(TRAIN.features, TRAIN.labels)


def test_logarithms_and_decisions_agree_with_the_probabilities():
    estimator = rapf.Estimator("ncm").fit(TRAIN.features, TRAIN.labels)
    expected = (50 * trained("ncm", TRAIN).scores(TEST.features)).log_softmax(dim=1).numpy()
    assert np.allclose(estimator.predict_log_proba(TEST.features), expected, atol=1e-3)
    assert np.allclose(estimator.decision_function(TEST.features), expected, atol=1e-3)
    rows = TRAIN.labels < 2
    odds = estimator.fit(TRAIN.features[rows], TRAIN.labels[rows]).decision_function(TEST.features)
    assert np.allclose(odds, expected[:, 1] - expected[:, 0], atol=1e-3)


@pytest.mark.parametrize("method", ["auto", "gda", "ncm", "fecam"])
def test_a_whole_weight_is_that_many_rows(method):
    weights = np.random.default_rng(0).integers(4, size=len(TRAIN.labels))
    weighted, repeated = rapf.Estimator(method), rapf.Estimator(method)
    for rows in slice(70), slice(70, None):
        x, y, times = TRAIN.features[rows], TRAIN.labels[rows], weights[rows]
        weighted.partial_fit(x, y, sample_weight=times)
        repeated.partial_fit(x.repeat(times, axis=0), y.repeat(times))
    assert np.allclose(weighted.predict_proba(TEST.features), repeated.predict_proba(TEST.features), atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "gda"])
def test_any_weights_give_the_weighted_means_and_scatter(method):
    weights, estimator = np.random.default_rng(0).exponential(size=len(TRAIN.labels)), rapf.Estimator(method)
    for rows in slice(9), slice(9, None):
        estimator.partial_fit(TRAIN.features[rows], TRAIN.labels[rows], sample_weight=weights[rows])
    u = TRAIN.features / np.linalg.norm(TRAIN.features, axis=1, keepdims=True)
    means = np.array([np.average(u, axis=0, weights=weights * (TRAIN.labels == c)) for c in range(6)])
    deviations, learner = u - means[TRAIN.labels], estimator._trainer.learner
    assert np.allclose(learner.means, means[list(estimator._numbers)], atol=1e-5)
    assert np.allclose(learner.scatter, deviations.T * weights @ deviations, atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "gda", "ncm"])
def test_wrong_labels_of_little_weight_do_little_harm(method):
    x, y, rows = TRAIN.features, TRAIN.labels, len(TRAIN.labels)

    def accuracy(*data):
        return rapf.Estimator(method).fit(*data).score(TEST.features, TEST.labels)

    clean, both = accuracy(x, y), (np.tile(x, (2, 1)), np.concatenate([y, (y + 1) % 6]))
    assert accuracy(*both) < clean - 0.2
    assert accuracy(*both, np.repeat([1, 0.01], rows)) == pytest.approx(clean, abs=0.04)
    assert accuracy(x, y, np.full(rows, 1 / rows)) == pytest.approx(clean, abs=0.07)  # as boosting gives them


def test_a_class_of_no_weight_is_never_predicted():
    estimator = rapf.Estimator().fit(TRAIN.features, TRAIN.labels, TRAIN.labels > 0)
    assert estimator.predict_proba(TEST.features).any(axis=0).tolist() == [False] + [True] * 5


def test_a_method_that_cannot_weight_rows_says_so():
    with pytest.raises(rapf.RapfError, match="fecam cannot weight rows"):
        rapf.Estimator("fecam").fit(TRAIN.features, TRAIN.labels, np.full(len(TRAIN.labels), 0.5))


def test_tensors_count_as_arrays_and_text_needs_its_labels():
    x, text = (torch.tensor(array).bfloat16().requires_grad_() for array in (TRAIN.features, TRAIN.text))
    found, expected = (
        rapf.Estimator("gda", text=dict(enumerate(t)), aligned=True).fit(rows, TRAIN.labels).predict_proba(rows)
        for rows, t in ((x, text), (x.detach().float().numpy(), text.detach().float().numpy()))
    )
    assert np.array_equal(found, expected)
    with pytest.raises(rapf.RapfError, match="Give a dict"):
        rapf.Estimator(text=TRAIN.text).fit(TRAIN.features, TRAIN.labels)


def test_labels_with_one_text_feature_are_refused():
    with pytest.raises(rapf.RapfError, match=r"apart.*0, 5"):
        rapf.Estimator("rapf", text=dict(enumerate(TRAIN.text[[0, 1, 2, 3, 4, 0]]))).fit(TRAIN.features, TRAIN.labels)


def test_a_method_that_learns_many_runs_together_gets_the_weights():
    given = []

    class Together(rapf.Learner):
        takes_weights = learns_together = True
        learn = scores = None

        @classmethod
        def learn_many(cls, runs):
            given.append(runs[0].task.weights)

    rapf.Estimator(Together).fit(TRAIN.features, TRAIN.labels, np.full(len(TRAIN.labels), 0.5))
    assert given[0].tolist() == [0.5] * len(TRAIN.labels)
